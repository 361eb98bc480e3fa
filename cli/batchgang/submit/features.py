"""What a job needs of its image, which may be older than this command. No I/O."""

from collections.abc import Sequence

from batchgang.aws.cluster import FleetInfo
from batchgang.submit.spec import JobSpec
from batchgang_infra.names import UNKNOWN_FEATURES
from batchgang_runtime.model.data_sets import DataSet
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.secret_reference import SecretReference
from batchgang_runtime.model.variables import OUTPUT_DIR

Features = Sequence[str] | None  # None where only the node can tell

_NOT_FLAGS = {
    "secret_key": "the key in --secret",
    "starts_launcher": "the launches in the script",
    "job_outputs": "the job in --data",
    "uv": "the pyproject.toml",
}


def image_features(fleet: FleetInfo, image: str | None) -> Features:
    return None if image or fleet.features == UNKNOWN_FEATURES else fleet.features


def lacks(features: Features, feature: str) -> bool:
    return features is not None and feature not in features


def needed_features(spec: JobSpec, options: JobOptions) -> list[str]:
    """An option that asks for what every image does needs nothing."""
    used = {
        "output": options.output,
        "output_limit": options.output_limit,  # the first release uploads what 0 does
        "checkpoints": options.checkpoints,
        "data": options.data,
        "setup": options.setup,
        "setup_timeout": options.setup and options.setup_timeout != JobOptions().setup_timeout,
        "idle_timeout": options.idle_timeout,
        "spares": options.spares,
        "min_nodes": options.min_nodes,
        "hold_on_failure": options.hold_on_failure,
        "starts_launcher": options.starts_launcher,
        "max_cost": spec.max_cost,
        "job_outputs": any(DataSet.parse(each).outputs for each in options.data),
        "from": spec.copy_checkpoints,
        "secret_key": any(
            SecretReference.parse(each).secret_id != each for each in spec.secrets.values()
        ),
    }
    return [feature for feature, value in used.items() if value]


def refuse_missing_features(needs: Sequence[str], features: Features, fleet: str) -> None:
    if flags := [_flag(each) for each in needs if lacks(features, each)]:
        raise ConfigError(
            f"the image of fleet {fleet} has an older batchgang, which would ignore "
            + ", ".join(flags),
            "Run `cdk deploy --all` with this batchgang to deploy again.",
        )


def _flag(feature: str) -> str:
    return _NOT_FLAGS.get(feature) or "--" + feature.replace("_", "-")


def lost_files_warning(
    spec: JobSpec, options: JobOptions, features: Features, fleet: str
) -> str | None:
    """For a job that counts on getting its working folder's files back, and may not."""
    if not spec.command or options.output_limit == 0:
        return None
    if lacks(features, "output"):
        return (
            f"the image of fleet {fleet} has an older batchgang, so what the job writes in its "
            "working folder will not come back. Run `cdk deploy --all` to deploy again, or name "
            f"the folder that the script writes to: --env {OUTPUT_DIR}=DIR --output-limit 0"
        )
    if features is None and not needed_features(spec, options):
        return (
            "if this image has an older batchgang, what the job writes in its working folder "
            "will not come back. With --output PATH, such an image refuses the job"
        )
    return None
