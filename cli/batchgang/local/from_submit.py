"""What `local` borrows from `submit` and loads only if asked: a job file, and a job's outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgang.aws.cluster import open_cluster
from batchgang.aws.errors import aws_errors
from batchgang.notices import Notices
from batchgang.submit.arguments import JOB_OUTPUTS
from batchgang.submit.chaining import find_source
from batchgang.submit.job_toml import read_job_toml
from batchgang.submit.settings import as_flag_texts, from_flags, merged
from batchgang_runtime.model.errors import ConfigError


def with_file_and_outputs(given: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """`given` has the keys of a job file. Returns them as flags. Raises ConfigError."""
    in_file = read_job_toml(Path(given["file"]), environ) if "file" in given else {}
    in_file = {key: value for key, value in in_file.items() if key not in ("detach", "dry_run")}
    flags = as_flag_texts(merged(in_file, from_flags(given, environ)))
    flags["copy_from"] = flags.pop("from", None)
    flags["data"] = [
        _in_s3(each, flags) if JOB_OUTPUTS in each else each for each in flags.get("data", [])
    ]
    return flags


@aws_errors()
def _in_s3(option: str, flags: Mapping[str, Any]) -> str:
    source = find_source(
        *open_cluster(flags.get("cluster"), flags.get("region")), option, Notices()
    )
    if not source.job.has_ended:
        raise ConfigError(
            f"job {source.job.short_id} is {source.job.status}, and `local` does not wait for it",
            f"`batchgang logs -f {source.job.short_id}` does.",
        )
    return source.for_nodes
