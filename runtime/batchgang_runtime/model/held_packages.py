"""The packages that a job may not replace: the image's torch and its NCCL."""

from collections.abc import Mapping

UV_CACHE = "batchgang-cache/uv"  # in the scratch folder, which a warm host keeps
_OTHER_TORCH_ADVICE = (
    "Loosen the requirement; for a uv.lock, run `uv lock --upgrade-package torch=={version}`. Or "
    "build that torch into the image: set `base` under [images.gpu] or [images.cpu] in "
    "batchgang.toml to an image that has it, and run `cdk deploy --all`."
)


def public(version: str) -> str:
    """Without the build, as in 2.13.0+cu130."""
    return version.partition("+")[0]


def other_torch_advice(held: Mapping[str, str]) -> str:
    return _OTHER_TORCH_ADVICE.format(version=public(held.get("torch", "VERSION")))
