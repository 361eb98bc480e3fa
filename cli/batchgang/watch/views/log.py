"""`batchgang logs`, without --follow."""

from batchgang.aws.session import Aws
from batchgang.watch.jobs.patience import BRIEF_S, Patience
from batchgang.watch.jobs.record import Job
from batchgang.watch.logs.events import Selection, job_events
from batchgang.watch.logs.lines import LogLine
from batchgang.watch.logs.printer import LogPrinter, Style
from batchgang.watch.terminal import Terminal
from batchgang.watch.views.facts import iso_time


def show_log(
    aws: Aws, job: Job, selection: Selection, style: Style, timestamps: bool = False
) -> None:
    selection.check(job)
    terminal = Terminal()
    printer, attempt = LogPrinter(terminal, style, job, timestamps), 0
    try:
        for event in job_events(aws, job, selection, False, Patience(BRIEF_S), terminal.warn):
            if isinstance(event, LogLine):
                if event.attempt != attempt and job.attempt > 1:
                    terminal.say(f"attempt {event.attempt}")
                attempt = event.attempt
                printer.add(event)
            else:
                printer.flush()
    finally:
        printer.flush()
    if job.is_forgotten and not any(run.has_log for run in job.runs):
        terminal.say(
            "Batch has forgotten this job, and no node left the name of its log. If any started, "
            f"look in CloudWatch's log group {job.log_group}, after {iso_time(job.created_ms)}"
        )
    elif not printer.lines and selection.since_ms:
        terminal.say(f"no lines since {iso_time(selection.since_ms)}: the job is {job.status}")
    elif not printer.lines:
        of_rank = "" if selection.rank is None else f" of rank {selection.rank}"
        terminal.say(
            f"no lines{of_rank}{'' if job.has_ended else ' yet'}: the job is {job.status}; "
            f"see `batchgang status {job.short_id}`"
        )
