"""Which of a job's nodes train, as its main node has stored that in S3."""

from contextlib import suppress

from batchgang.aws.session import Aws
from batchgang.watch.jobs.fetch import parse_report
from batchgang.watch.jobs.stored import read_object
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.lineup import Lineup


def stored_lineup(aws: Aws, place: JobPlace, folder: int) -> Lineup | None:
    """None before the first ranks start, and for a job that needs all its nodes."""
    with suppress(ValueError):
        return Lineup.from_json(read_object(aws, place, place.lineup_key(folder)) or b"")
    return None


def last_gang(aws: Aws, place: JobPlace, folder: int) -> tuple[int, ...]:
    """In the order of their ranks. Empty if neither the report nor the lineup tells."""
    report = parse_report(read_object(aws, place, place.report_key(folder)))
    latest = report if report and report.gang else stored_lineup(aws, place, folder)
    return latest.gang if latest else ()
