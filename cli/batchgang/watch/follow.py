"""Follows a job to its verdict: why it waits, what it prints, how it ended and what it cost."""

import time
from contextlib import suppress
from dataclasses import replace

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import BOTO_ERRORS, AwsError, explain, is_denied
from batchgang.aws.session import Aws
from batchgang.watch.api import Ending, ending, until_ended
from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.explain.waiting import explain_unfinished
from batchgang.watch.explain.words import usage
from batchgang.watch.jobs.fetch import JobNotShownError
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.patience import LONG_S, Patience
from batchgang.watch.jobs.record import QUEUED, Job, now_ms
from batchgang.watch.jobs.surroundings import look_around, price_of
from batchgang.watch.logs.events import Polled, Selection, job_events
from batchgang.watch.logs.lines import LogLine
from batchgang.watch.logs.printer import LogPrinter, Style
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import (
    EXIT_INTERRUPTED,
    Outcome,
    Verdict,
    outcome_of_line,
    render,
)

_EXPLAIN_EVERY_S = 30
_MOST_CULPRITS_QUOTED = 3


def follow(
    aws: Aws,
    cluster: Cluster,
    job_id: str,
    selection: Selection = Selection(),  # noqa: B008 (frozen)
    style: Style = Style.LIKE_LOCAL,
    timestamps: bool = False,
) -> int:
    """Returns the job's exit code, or 130 after Ctrl-C, which leaves the job running."""
    terminal = Terminal()
    where = f"{job_id} --cluster {cluster.name} --region {cluster.region}"
    way_back = f"Follow it: batchgang logs -f {where}\nCancel it: batchgang cancel {where}"
    try:
        patience = Patience(LONG_S, lambda fault: terminal.warn(f"{fault}; trying again"))
        job = patience.call(find_job, aws, cluster, job_id)
        selection.check(job)
        printer = LogPrinter(terminal, style, job, timestamps)
        return _Follower(aws, cluster, terminal, printer, patience).run(job, selection)
    except KeyboardInterrupt:
        terminal.say(f"stopped following, which leaves the job running\n{way_back}")
        return EXIT_INTERRUPTED
    except JobNotShownError as error:
        raise JobNotShownError(str(error), f"{error.advice}\n{way_back}") from None
    except BOTO_ERRORS as error:
        raise AwsError(explain(error), f"The job is not affected.\n{way_back}") from error


class _Follower:
    def __init__(
        self,
        aws: Aws,
        cluster: Cluster,
        terminal: Terminal,
        printer: LogPrinter,
        patience: Patience,
    ) -> None:
        self._aws, self._cluster, self._patience = aws, cluster, patience
        self._terminal, self._printer = terminal, printer
        self._state: object = None
        self._explained_at = 0.0
        self._said: list[str] = []

    def run(self, job: Job, selection: Selection) -> int:
        try:
            job = self._stream(job, selection)
        except ClientError as error:
            if not is_denied(error) or error.operation_name != "FilterLogEvents":
                raise
            self._terminal.warn(f"{explain(error)}\nWaiting for the job's end without its log.")
            job = job if job.has_ended else until_ended(self._aws, job.id)
        finally:
            self._printer.flush()
        report = self._report(job, min(selection.attempt or job.attempt, job.attempt))
        if job.has_ended and (node_hours := job.node_hours()):
            self._terminal.say(usage(node_hours, price_of(self._aws, self._cluster, job)))
        self._terminal.verdict(report.verdict, report.time_use)
        return report.verdict.exit_code

    def _stream(self, job: Job, selection: Selection) -> Job:
        warn = self._terminal.warn
        for event in job_events(self._aws, job, selection, True, self._patience, warn):
            if isinstance(event, LogLine):
                self._printer.add(event)
                continue
            job = event.job
            if isinstance(event, Polled):
                self._printer.flush(event.until_ms)
                self._explain(job)
            elif event.attempt < job.attempt and not selection.attempt:
                self._printer.flush()
                verdict = self._report(job, event.attempt).verdict
                self._terminal.warn(f"attempt {event.attempt} ended with {render(verdict)}")
                self._terminal.say(f"retrying: attempt {event.attempt + 1} of {job.most_attempts}")
                self._printer.verdicts.clear()
        return job

    def _explain(self, job: Job) -> None:
        """Speaks when the state changes, and now and then if there is other news."""
        all_started = sum(bool(run.started_ms) for run in job.runs_of(job.attempt)) == job.nodes
        lost = len(job.lost_runs(job.attempt))
        state = (job.status, job.reason, job.attempt, job.cancelled, all_started, lost)
        if state == self._state and time.monotonic() - self._explained_at < _EXPLAIN_EVERY_S:
            return
        self._state, self._explained_at = state, time.monotonic()
        around = None
        with suppress(*BOTO_ERRORS):  # the job matters more than the explanation
            around = look_around(self._aws, self._cluster, job)
        lines = explain_unfinished(job, around, now_ms())
        lines[0] = f"{job.status}: {lines[0]}"
        for line in lines:
            if line not in self._said:
                self._terminal.say(line)
        # A look-up that failed must not make the next one seem new.
        self._said = lines if around or job.status not in QUEUED else [*{*self._said, *lines}]

    def _report(self, job: Job, attempt: int) -> Report:
        try:
            end = self._patience.call(ending, self._aws, job, attempt)
        except ClientError as error:
            if not is_denied(error):
                raise
            self._terminal.warn(f"the report cannot be read: {explain(error)}")
            end = Ending(job, attempt, attempt_verdict(job, attempt, None))
        return replace(end.report, verdict=_with_last_words(end, self._printer.verdicts))


def _with_last_words(end: Ending, logged: dict[int, list[str]]) -> Verdict:
    """Adds what only the log tells: the main node's verdict if no report has it, or a culprit's."""
    verdict, main_node = end.verdict, end.job.main_node
    if not verdict.exit_code:
        return verdict
    main_said = logged.get(main_node, [])
    quotes = []
    is_reported = end.reported and end.reported.verdict.exit_code
    if main_said and not is_reported and outcome_of_line(main_said[0]) is not Outcome.SUCCEEDED:
        quotes += [f"node {main_node} said: {main_said[0]}", *main_said[1:-1]]  # less its exit code
    dissent = [
        f"node {node} said: {said[0]}"
        for node in dict.fromkeys(culprit.node for culprit in verdict.culprits)
        if (said := logged.get(node)) and said[:1] != main_said[:1]
        if verdict.summary not in said[0]
    ]
    quotes += dissent[:_MOST_CULPRITS_QUOTED]
    return replace(verdict, evidence="\n".join(filter(None, [verdict.evidence, *quotes])))
