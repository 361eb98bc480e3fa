"""The verdict on an ended job, from what Batch says and the report, if there is one.

Only both together make a success: the report is first stored before the outputs are.
"""

import re
from contextlib import suppress
from dataclasses import replace

from batchgang.watch.explain.children import FULL_DISK, FULL_DISK_ADVICE, with_childrens_faults
from batchgang.watch.explain.reason_codes import blockage_in
from batchgang.watch.jobs.record import HOST_LOST, OUT_OF_MEMORY, Job, NodeRun
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.limits import CostCap
from batchgang_runtime.model.phrases import describe_exit, duration
from batchgang_runtime.model.verdict import (
    EXIT_BAD_NODE,
    EXIT_MISCONFIGURED,
    NOT_SAVED,
    Cause,
    Note,
    Outcome,
    Verdict,
    bad_node,
    failed,
    misconfigured,
    stopped,
    succeeded,
)

_EXIT_KILLED = 137
_INCOMPLETE = Note(NOT_SAVED, "The outputs in S3 may be incomplete.")
_UNCONFIRMED = Note(
    NOT_SAVED, "Batch has forgotten this job, so nothing confirms that its last upload ended."
)
_HOST_FAULT = re.compile(r"Cannot(Create|Start|Inspect)ContainerError|DockerTimeoutError")
_AUTO_CANCELLED = "JobStateTimeLimit"
# Stopping a job can cause these, so they do not say why it ended.
_ECHOES_OF_A_STOP = (Outcome.STOPPED, Outcome.BAD_NODE, Outcome.SUCCEEDED)


def attempt_verdict(job: Job, attempt: int, reported: Verdict | None) -> Verdict:
    """For an attempt that has ended. That of the last attempt is the job's."""
    if job.is_forgotten:
        return _from_the_report_alone(job, reported)
    main = NodeRun(job.main_node, attempt, reason=job.reason)
    main = job.attempts[attempt - 1] if attempt <= len(job.attempts) else main
    verdict = with_childrens_faults(_weigh(job, main, reported), job, attempt)
    notes = _notes_on_outputs(job, main, reported)
    return verdict.with_notes(*(each for each in notes if each not in verdict.notes))


def without_a_report(job: Job, verdict: Verdict) -> Verdict:
    """For when S3 says that there is none: batchgang-node never exits 0 before storing one."""
    if verdict.exit_code or not job.place:
        return verdict
    summary = "the main node exited 0 but left no report, so nothing shows that the command ran"
    advice = "Check its log, and that the image sets no ENTRYPOINT."
    return misconfigured(Cause.IMAGE_UNUSABLE, summary, [], advice)


def _from_the_report_alone(job: Job, reported: Verdict | None) -> Verdict:
    if reported is None:
        summary = "the attempt left no report, and Batch has forgotten why"
        return failed(Cause.UNKNOWN, summary, f"See `batchgang logs {job.short_id}`.")
    return _as_failure(reported) if reported.exit_code else reported.with_notes(_UNCONFIRMED)


def _notes_on_outputs(job: Job, main: NodeRun, reported: Verdict | None) -> list[Note]:
    """They hold even where Batch's reason, such as a cancel, replaces the report's verdict."""
    notes = reported.notes_on_outputs if reported else []
    was_killed = main.exit_code == _EXIT_KILLED or HOST_LOST in main.reason
    return [*notes, _INCOMPLETE] if job.place and main.started_ms and was_killed else notes


def _weigh(job: Job, main: NodeRun, reported: Verdict | None) -> Verdict:
    is_last = job.has_ended and main.attempt == job.attempt
    if reported and reported.outcome not in _ECHOES_OF_A_STOP:
        return _as_failure(reported)
    if HOST_LOST in main.reason and reported and reported.outcome is not Outcome.SUCCEEDED:
        reported = None  # a host that shuts down signals its containers, as a cancel does
    if is_last and job.status == "FAILED" and (stop := _stopped_by_batch(job, main)):
        if job.cancelled and _awaited_retry(job, main):
            before = reported or _unreported_failure(job, main)
            note = f"It was waiting for a retry, as {before.summary}."
            return replace(stop, evidence=f"{stop.evidence}\n{note}")
        return stop
    if reported and reported.outcome is not Outcome.SUCCEEDED:
        return _as_failure(reported)
    if is_last and job.status == "SUCCEEDED":
        return reported or _unreported_success(job)
    verdict = _unreported_failure(job, main)
    if reported:
        summary = f"every rank succeeded, but then {verdict.summary}"
        advice = "That is not the script's fault." if _HOST_FAULT.search(main.reason) else ""
        return replace(verdict, summary=summary, advice=advice).with_notes(_INCOMPLETE)
    return verdict


def _awaited_retry(job: Job, main: NodeRun) -> bool:
    of_the_host = HOST_LOST in main.reason or bool(_HOST_FAULT.search(main.reason))
    retryable = main.exit_code == EXIT_BAD_NODE or of_the_host or "CannotPull" in main.reason
    return retryable and main.attempt < job.most_attempts and job.reason not in main.reason


def _as_failure(reported: Verdict) -> Verdict:
    return replace(reported, exit_code=reported.exit_code or 1)


def _stopped_by_batch(job: Job, main: NodeRun) -> Verdict | None:
    if _AUTO_CANCELLED in job.reason and (blockage := blockage_in(job.reason)):
        summary = f"Batch cancelled the job, as it waited too long: {blockage.meaning}"
        if blockage.code.startswith("MISCONFIGURATION"):
            return misconfigured(Cause.QUEUE_BLOCKED, summary, [], blockage.advice, job.reason)
        return stopped(Cause.QUEUE_BLOCKED, summary, blockage.advice, job.reason)
    if job.timed_out:
        if _was_limited_by_its_cap(job):
            summary = "the job had not ended when its --max-cost was used up, so Batch stopped it"
            return stopped(Cause.COST_CAP, summary).with_notes(_INCOMPLETE)
        limit = f" of {duration(job.timeout_s)}" if job.timeout_s else ""
        summary = f"the job timed out: Batch stopped it at its time limit{limit}"
        advice = "Raise --timeout. It also counts the wait for the other nodes."
        return stopped(Cause.TIME_LIMIT, summary, advice)
    if job.cancelled:
        when = "" if any(each.started_ms for each in job.attempts) else " before it started"
        return stopped(Cause.CANCELLED, f"the job was cancelled{when}", evidence=job.reason)
    if job.dependency_failed:
        advice = f"See `batchgang status {job.depends_on[0]}`." * (len(job.depends_on) == 1)
        summary = "the job never ran, as a job that it waited for did not succeed"
        return stopped(Cause.EARLIER_JOB_FAILED, summary, advice)
    return None


def _was_limited_by_its_cap(job: Job) -> bool:
    with suppress(ConfigError):
        cap = CostCap.of(job.variables, job.nodes)
        return bool(cap and int(cap.seconds) == job.timeout_s)
    return False


def _unreported_success(job: Job) -> Verdict:
    if job.place:
        return succeeded("the main node exited 0; its report cannot be read")
    caveat = "Batch judges a job by its main node alone." if job.nodes > 1 else ""
    return succeeded("the main node exited 0", caveat)


def _unreported_failure(job: Job, main: NodeRun) -> Verdict:
    reason = (main if main.reason else replace(main, reason=job.reason)).fault
    code, nodes = main.exit_code, [main.node]
    see_log = f"See `batchgang logs {job.short_id} --attempt {main.attempt} --node {main.node}`."
    if HOST_LOST in reason:
        return bad_node(Cause.MAIN_NODE_LOST, "the main node's host was lost", nodes, "", reason)
    if FULL_DISK in reason:
        summary = "the disk of the main node's host is full"
        return misconfigured(Cause.IMAGE_UNUSABLE, summary, nodes, FULL_DISK_ADVICE, reason)
    if "CannotPull" in reason:
        advice = "Check the image's name, and that the hosts may reach and read its registry."
        return misconfigured(
            Cause.IMAGE_UNUSABLE, "the main node could not pull the image", nodes, advice, reason
        )
    if "executable file not found" in reason or "exec format error" in reason:
        advice = "The image must have batchgang-node on its PATH, for the fleet's kind of CPU."
        advice = advice if job.place else ""
        return misconfigured(
            Cause.IMAGE_UNUSABLE, "the image lacks the job's program", nodes, advice, reason
        )
    if "Overrides length" in reason:
        advice = "Shorten its command and variables. `batchgang submit` has no such limit."
        return misconfigured(
            Cause.BAD_INPUT, "the job's overrides are too long for Batch", [], advice, reason
        )
    if OUT_OF_MEMORY in reason:
        summary = "the main node ran out of memory"
        return failed(Cause.OUT_OF_MEMORY, summary, see_log, reason, code or _EXIT_KILLED)
    if found := _HOST_FAULT.search(reason):
        advice = "That points at the host or its network, not at the script. Run the job again."
        summary = f"the main node's host could not run its container ({found[0]})"
        return bad_node(Cause.MAIN_NODE_LOST, summary, nodes, advice, reason)
    if code is None:
        what = "the main node ended with no exit code" if main.started_ms else "it never started"
        return failed(Cause.UNKNOWN, f"Batch failed the job: {what}", "", reason)
    outcomes = {EXIT_BAD_NODE: Outcome.BAD_NODE, EXIT_MISCONFIGURED: Outcome.MISCONFIGURED}
    summary = f"the main node {describe_exit(code)}" if code else "Batch failed the job"
    return Verdict(outcomes.get(code, Outcome.FAILED), code or 1, summary, (), reason, see_log)
