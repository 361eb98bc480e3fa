"""Adds to a verdict what only Batch knows: why a child never started, or was lost."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from batchgang.watch.jobs.record import HOST_LOST, OUT_OF_MEMORY, Job, NodeRun
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import Cause, Verdict

FULL_DISK = "no space left"
FULL_DISK_ADVICE = "Raise the fleet's root_disk_gib, or use a smaller image."
_MOST_REASONS = 3
_ADVICE_BY_REASON = {
    FULL_DISK: FULL_DISK_ADVICE,
    "CannotPull": "Check that every host may reach and read the image's registry.",
    HOST_LOST: "Its host went away, so run the job again.",
}


def with_childrens_faults(verdict: Verdict, job: Job, attempt: int) -> Verdict:
    """The job's own record has only the main node's reason, and a report has none."""
    if not verdict.exit_code:
        return verdict
    blamed = {each.node for each in verdict.culprits} - {job.main_node}
    lost, runs = job.lost_runs(attempt), job.runs_of(attempt)
    # Batch may notice these only after the main node has.
    late = [
        run
        for run in runs
        if run.node in blamed and (HOST_LOST in run.reason or OUT_OF_MEMORY in run.reason)
    ]
    said = [f"Batch says of {nodes}: {why}" for why, nodes in by_reason([*lost, *late]).items()]
    evidence = "\n".join(filter(None, [verdict.evidence, *said[:_MOST_REASONS]]))
    verdict = replace(verdict, evidence=evidence)

    if verdict.cause is Cause.NODE_MISSING:
        unstarted = blamed - {run.node for run in runs if run.has_log}
        if unstarted and job.is_multi_node:
            advice = _advice(unstarted, [run for run in lost if run.node in unstarted])
            if unstarted != blamed:  # the report's advice holds for the others
                return replace(verdict, advice=f"{advice}\n{verdict.advice}")
            return replace(verdict, advice=advice, notes=()).with_notes(*verdict.notes)
    return verdict


def by_reason(runs: Iterable[NodeRun]) -> dict[str, str]:
    """Maps each of Batch's reasons to its nodes in words, such as `nodes 1-3`."""
    nodes = defaultdict(set)
    for run in runs:
        nodes[run.fault or "Batch gives no reason"].add(run.node)
    return {reason: numbered("node", each) for reason, each in nodes.items()}


def _advice(nodes: set[int], lost: list[NodeRun]) -> str:
    start = f"Batch never started {numbered('node', nodes)}, so there is no log to read."
    if not lost:
        return f"{start} If hosts are only slow to boot or to pull the image, raise --join-timeout."
    known = (text for words, text in _ADVICE_BY_REASON.items() if words in lost[0].reason)
    return f"{start} {next(known, 'Mend what Batch says, and run `batchgang doctor`.')}"
