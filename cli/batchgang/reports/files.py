"""Reads a report from a file or from a job, and writes it as an HTML page."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from batchgang.reports.page import render_page
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import VERSION, Report

if TYPE_CHECKING:
    from batchgang.watch.api import Ending

_ADVICE = "Name a file that --report or --json wrote."


def names_a_file(source: str) -> bool:
    """A job's name or id holds no dot and no slash."""
    return "." in source or "/" in source


def load_report(source: str, cluster: str | None, region: str | None) -> Report:
    if names_a_file(source):
        return read_report(Path(source))
    return fetch_ending(source, None, cluster, region).report


def fetch_ending(
    job: str | None, attempt: int | None, cluster: str | None, region: str | None
) -> "Ending":
    """Imports boto3 only now, so that reading a file stays quick."""
    from batchgang.aws.cluster import open_cluster
    from batchgang.aws.errors import aws_errors
    from batchgang.watch.api import ending
    from batchgang.watch.jobs.find import find_job

    with aws_errors():
        aws, found = open_cluster(cluster, region)
        return ending(aws, find_job(aws, found, job), attempt)


def read_report(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes())  # from bytes, it copes with a BOM and with UTF-16
        if data["version"] != VERSION:
            problem = f"{path} has version {data['version']}, and this batchgang reads {VERSION}"
            raise ConfigError(problem, "Upgrade batchgang.")
        texts = data["summary"], data["evidence"], data["advice"], data["job_id"] or ""
        if not all(isinstance(each, str) for each in texts):
            raise TypeError
        return Report.from_json(json.dumps(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", _ADVICE) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ConfigError(f"{path} is not a batchgang report", _ADVICE) from None


def check_writable(path: Path) -> None:
    """Raises ConfigError if the page could not be written. Call it before starting a paid job."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write --html {path}", "Name a file in a folder that exists.")
    if path.suffix.lower() == ".json":
        raise ConfigError(f"--html {path} could overwrite a report", "Name an .html file.")


def write_page(
    path: Path,
    report: Report,
    earlier: Report | None = None,
    startup: Mapping[str, float] | None = None,
) -> None:
    check_writable(path)
    try:
        path.write_text(render_page(report, earlier, startup), "utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"cannot write --html {path}: {error.strerror}") from None
    print(f"wrote {path}", file=sys.stderr)
