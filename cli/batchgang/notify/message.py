"""The words of a message about a job. No I/O."""

from dataclasses import dataclass

from batchgang.watch.explain.reason_codes import blockage_in
from batchgang.watch.explain.words import usage
from batchgang.watch.jobs.record import Job
from batchgang.watch.terminal import harmless
from batchgang_runtime.model.phrases import count, duration, shorten
from batchgang_runtime.model.verdict import Verdict

_MOST_SUBJECT_CHARACTERS = 99  # SNS refuses more
_MOST_LINE_CHARACTERS = 1000


@dataclass(frozen=True)
class Message:
    subject: str
    text: str
    attributes: dict[str, str]  # for a subscription's filter


def of_an_end(job: Job, verdict: Verdict, cluster: str, region: str) -> Message:
    """It has no evidence: mail is kept and passed on, and a traceback may quote a secret."""
    outcome, heading = verdict.outcome.value, verdict.outcome.heading
    lines = [f"{heading}: {verdict.summary}", *(note.text for note in verdict.notes_on_outputs)]
    if node_hours := job.node_hours():
        ran_s = node_hours * 3600 / job.nodes
        attempts = f", in {job.attempt} attempts" * (job.attempt > 1)
        lines.append(
            f"It ran for {duration(ran_s)} on {count(job.nodes, 'node')}{attempts}: "
            f"{usage(node_hours, job.node_price)}."
        )
    return _message(job, outcome, heading, lines, cluster, region)


def of_a_blockage(job: Job, cluster: str, region: str) -> Message:
    blockage = blockage_in(job.reason)
    why = blockage.meaning if blockage else job.reason or "Batch gives no reason"
    lines = [f"BLOCKED: {why}", "The jobs behind it in the queue wait too."]
    lines += [blockage.advice] if blockage else []
    return _message(job, "blocked", "BLOCKED", lines, cluster, region)


def _message(
    job: Job, outcome: str, heading: str, lines: list[str], cluster: str, region: str
) -> Message:
    whose = f" of {job.user}" if job.user else ""
    text = [
        _one_line(f"Job {job.name} ({job.id}){whose}, in cluster {cluster}"),
        "",
        *map(_one_line, lines),
        "",
        f"batchgang status {job.id} --cluster {cluster} --region {region}",
    ]
    subject = shorten(f"{heading}: {job.name} ({job.short_id})", _MOST_SUBJECT_CHARACTERS)
    attributes = {"cluster": cluster, "job_id": job.id, "outcome": outcome, "user": job.user}
    return Message(subject, "\n".join(text), {k: v for k, v in attributes.items() if v})


def _one_line(text: str) -> str:
    """So that a job's text cannot pass for a line of ours."""
    return shorten(harmless(" ".join(text.split())), _MOST_LINE_CHARACTERS)
