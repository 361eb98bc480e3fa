"""Prints a report as text or as JSON, for `batchgang report`."""

import sys

from batchgang.watch.api import Ending
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.bench import render_table
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report


def show_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(report.to_json(), end="")
        return
    table = render_table(report.bench) if report.bench else ()
    Terminal().out("\n".join([*table, report.render()]))


def show_stored(end: Ending) -> None:
    """Prints the report as stored. Raises ConfigError if it says success but the job failed."""
    if end.stored is None:
        raise ConfigError(
            f"attempt {end.attempt} of job {end.job.short_id} left no report "
            f"({end.verdict.summary})",
            f"`batchgang status {end.job.short_id} --json` gives what Batch knows.",
        )
    sys.stdout.buffer.write(end.stored)
    sys.stdout.flush()
    if end.reported and not end.reported.verdict.exit_code and end.verdict.exit_code:
        raise ConfigError(f"this report is out of date, and the job failed: {end.verdict.summary}")
