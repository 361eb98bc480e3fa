"""The check as a stage of the job: it is run, told of, and allowed to stop the job or not."""

import time

from batchgang_runtime.coordinator.check.bench import run_sweeps
from batchgang_runtime.coordinator.check.runner import CheckRunner
from batchgang_runtime.coordinator.check.session import CheckEndedError, Session
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.check.findings import verdict_of
from batchgang_runtime.model import check_summary
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.check_summary import CheckSummary, Finding
from batchgang_runtime.model.fleet import Fleet, read_fleet
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.verdict import render_evidence
from batchgang_runtime.protocol.control import RELEASE_WAIT_S


async def run_check(gang: Gang, job: NodeJob) -> tuple[CheckSummary | None, BenchResult | None]:
    session, fleet, bench = Session(gang), read_fleet(job.environ), job.bench
    strict = gang.options.check == "strict"
    inquiry = CheckRunner(
        gang,
        session,
        fleet,
        thorough=bool(bench) or not strict,
        all_pairs=bool(bench and bench.all_pairs),
    )
    gang.console.say(f"checking with a timed all_reduce ({session.backend})")
    started_at, result, failure, whole = time.monotonic(), None, None, False
    with gang.listening(session.on_message):
        try:
            await inquiry.run()
            whole = True
        except CheckEndedError as ended:
            inquiry.findings += filter(None, [ended.finding])
        seconds = time.monotonic() - started_at
        if gang.troubled:
            return None, None
        check = _summarize(inquiry, session, fleet, seconds)
        if check.status != check_summary.FAILED:
            gang.console.say(check_summary.describe_figures(check, inquiry.over_loopback))
        if bench and whole:
            result, failure = await run_sweeps(gang, session, bench)
            inquiry.findings += filter(None, [failure])
            check = _summarize(inquiry, session, fleet, seconds)

    # A bench that did not verify all its measurements has failed, whatever --check says.
    binding = strict or bool(bench and not whole)
    decisive = next((each for each in check.findings if each.stops and binding), failure)
    for finding in check.findings:
        if finding is not decisive:
            gang.console.warn(_as_warning(finding, excused=finding.stops and not binding))
    if decisive:
        gang.fail(verdict_of(decisive, session.names))
    elif not gang.troubled:
        await gang.stop_nodes(RELEASE_WAIT_S, job_failed=False)
    return check, result


def _as_warning(finding: Finding, excused: bool) -> str:
    excuse = "; going on because of --check warn" if excused else ""
    lines = [finding.summary + excuse, *render_evidence(finding.evidence)]
    return "\n".join([*lines, *([f"  {finding.advice}"] if finding.advice else [])])


def _summarize(
    inquiry: CheckRunner, session: Session, fleet: Fleet, seconds: float
) -> CheckSummary:
    trial, nodes, expected = inquiry.trial, len(session.everyone), inquiry.expected
    figures = trial.figures if trial and trial.passed and trial.ranks > 1 else None
    status = check_summary.PASSED
    if any(each.stops for each in inquiry.findings):
        status = check_summary.FAILED
    elif inquiry.efas and inquiry.transport != "efa":
        status = check_summary.UNPROVED
    return CheckSummary(
        passed=status == check_summary.PASSED,
        status=status,
        backend=session.backend,
        transport=inquiry.transport,
        ranks=nodes * inquiry.procs,
        seconds=round(seconds, 3),
        message_bytes=figures.message_bytes if figures else None,
        busbw_gb_s=figures.busbw_gb_s if figures else None,
        network_gb_s=figures.network_gb_s if figures and nodes > 1 else None,
        line_rate_gb_s=fleet.line_rate_gb_s,
        expected_gb_s=expected.gb_s if expected else None,
        expected_source=expected.source if expected else None,
        findings=tuple(inquiry.findings),
        nodes=tuple(session.names.nodes),
        pairs=tuple(inquiry.rates),
    )
