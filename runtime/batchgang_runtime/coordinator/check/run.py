"""The check before training: it is run, told of, and allowed to stop the job or not."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchgang_runtime.coordinator.check.runner import CheckRunner
from batchgang_runtime.coordinator.check.session import Session
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.check.findings import verdict_of
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.check_summary import CheckSummary, Finding
from batchgang_runtime.model.fleet import Fleet
from batchgang_runtime.model.verdict import CHECK_LOGS, Note, render_evidence
from batchgang_runtime.protocol.check import LOGS_FOLDER, DropLogs


@dataclass(frozen=True)
class CheckResult:
    summary: CheckSummary
    p2p_limit: str | None = None  # which the ranks must run with
    bench: BenchResult | None = None
    proved_gb_s: float | None = None  # at which the next check need not measure pairs


async def run_check(
    gang: Gang, session: Session, fleet: Fleet, earlier: CheckResult | None
) -> CheckResult | None:
    """`earlier` is the result before a restart. Returns None if other trouble cut it short."""
    strict = gang.options.check == "strict"
    runner = CheckRunner(gang, session, fleet, thorough=not strict)
    if earlier and earlier.p2p_limit:
        runner.keep_p2p_limit(earlier.p2p_limit, earlier.summary)
    runner.proved_gb_s = earlier.proved_gb_s if earlier else None
    await runner.run()
    if gang.troubled:
        return None
    summary = runner.summary()
    act_on_findings(gang, session, runner.findings, strict=strict)
    settle_logs(gang, session, summary)
    return CheckResult(summary, runner.p2p_limit, proved_gb_s=runner.proved_gb_s)


def act_on_findings(
    gang: Gang, session: Session, findings: Sequence[Finding], *, strict: bool
) -> None:
    """If `strict`, the first finding that stops a job does so. The others become warnings."""
    decisive = next((each for each in findings if each.stops and strict), None)
    for finding in findings:
        if finding is not decisive:
            gang.console.warn(_as_warning(finding, excused=finding.stops and not strict))
    if decisive:
        verdict = verdict_of(decisive, session.names)
        if session.has_logs:
            where = f"The check's whole logs are in {LOGS_FOLDER}/ among the job's outputs."
            verdict = verdict.with_notes(Note(CHECK_LOGS, where))
        gang.fail(verdict)


def settle_logs(gang: Gang, session: Session, summary: CheckSummary) -> None:
    """Lets the nodes forget the logs of a check that passed, or says where they will be."""
    if summary.passed:
        gang.broadcast(DropLogs())
    elif session.has_logs and not gang.troubled:
        gang.console.say(
            f"when the job ends, the check's logs will be in {LOGS_FOLDER}/ among its outputs"
        )


def _as_warning(finding: Finding, excused: bool) -> str:
    excuse = "; going on because of --check warn" if excused else ""
    lines = [finding.summary + excuse, *render_evidence(finding.evidence)]
    return "\n".join([*lines, *([f"  {finding.advice}"] if finding.advice else [])])
