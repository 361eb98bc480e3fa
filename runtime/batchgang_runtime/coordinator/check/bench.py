"""The bandwidth test: sweeps inside each node, over the network alone, and over the whole gang."""

from collections import Counter
from dataclasses import replace

from batchgang_runtime.coordinator.check.run import CheckResult, act_on_findings, settle_logs
from batchgang_runtime.coordinator.check.runner import CheckRunner
from batchgang_runtime.coordinator.check.session import CheckEndedError, Session
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.check import transport
from batchgang_runtime.diagnosis.check.findings import CORRUPTION_ADVICE
from batchgang_runtime.model import bench
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.bench_options import BenchOptions
from batchgang_runtime.model.check_summary import BAD_NODE, MISCONFIGURED, Finding
from batchgang_runtime.model.fleet import Fleet
from batchgang_runtime.model.phrases import size
from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.check import CheckNews, Row, Sweep, SweepNote
from batchgang_runtime.system.output.console import STDOUT, Console

_DEFAULT_ITERATIONS = {"gloo": 5, "nccl": 20}


async def run_bench(
    gang: Gang, session: Session, fleet: Fleet, options: BenchOptions
) -> CheckResult | None:
    """Runs the check and then the sweeps. Returns None if other trouble cut the check short."""
    runner = CheckRunner(gang, session, fleet, thorough=True, all_pairs=options.all_pairs)
    reached_its_end = await runner.run()
    if gang.troubled:
        return None
    # A test that did not make and verify all its measurements has failed, whatever --check says.
    if not reached_its_end:
        act_on_findings(gang, session, runner.findings, strict=True)
        return CheckResult(runner.summary())
    result, failure = await _run_sweeps(gang, session, options)
    act_on_findings(gang, session, runner.findings, strict=gang.options.check == "strict")
    if failure:
        runner.findings.append(failure)
        act_on_findings(gang, session, [failure], strict=True)
    summary = runner.summary()
    settle_logs(gang, session, summary)
    return CheckResult(summary, bench=result)


async def _run_sweeps(
    gang: Gang, session: Session, options: BenchOptions
) -> tuple[BenchResult, Finding | None]:
    """Returns what was measured, and why it ended early or cannot be trusted."""
    nodes, backend = len(gang.nodes), session.backend
    procs = gang.own.gpus or gang.own.procs
    iterations = options.iters or _DEFAULT_ITERATIONS[backend]
    plan = options.chosen_collectives, options.sizes(backend), iterations, options.warmup_iters
    table = _Table(BenchResult(nodes, procs, iterations, options.warmup_iters), gang.console)
    if nodes * procs == 1:
        summary, advice = (
            "one process has no bandwidth to measure",
            "Give it more nodes or --procs.",
        )
        return table.result, Finding("bench", MISCONFIGURED, summary, (), advice)
    parts = [(bench.GANG, check.SWEEP, [session.everyone])]
    if nodes > 1 and procs > 1:
        alone: list[tuple[int, ...]] = [(node,) for node in session.everyone]
        rails = (bench.NETWORK, check.RAIL_SWEEP, [session.everyone])
        parts = [(bench.NODE, check.SWEEP, alone), rails, *parts]
    session.on_sweep_news = table.add
    try:
        for scope, task, groups in parts:
            table.groups = len(groups)
            for trial in await session.run_trials(groups, task, procs, sweep=Sweep(scope, *plan)):
                if failure := trial.failure(session.names):
                    on_efa = any(each.expected_efas for each in session.facts.values())
                    error = transport.known_error(trial.endings, session.names) if on_efa else None
                    return table.result, transport.more_telling(failure, error)
    except CheckEndedError as ended:
        return table.result, ended.finding
    return table.result, _fault_in(table.result)


def _fault_in(result: BenchResult) -> Finding | None:
    if not result.rows:
        summary = "; ".join(["nothing was measured", *result.notes])
        return Finding("bench", MISCONFIGURED, summary, (), "Choose other sizes or collectives.")
    for row in result.rows:
        if row.wrong:
            summary = (
                f"{row.wrong} elements were wrong in {row.collective} of {size(row.size_bytes)}"
            )
            return Finding("wrong-sums", BAD_NODE, summary, (), CORRUPTION_ADVICE)
    return None


class _Table:
    """Prints each row once every group has measured it, with the slowest group's figures."""

    def __init__(self, result: BenchResult, console: Console) -> None:
        self.groups = 1  # that measure side by side at the moment
        self._result = result
        self._console = console
        self._rows: list[Row] = []
        self._notes: list[str] = []
        self._slowest: dict[tuple[str, str, int], Row] = {}
        self._heard: Counter[tuple[str, str, int]] = Counter()

    @property
    def result(self) -> BenchResult:
        return replace(self._result, rows=tuple(self._rows), notes=tuple(self._notes))

    def add(self, news: CheckNews) -> None:
        if isinstance(news, SweepNote) and news.text not in self._notes:
            self._notes.append(news.text)
            self._console.warn(news.text)
        if not isinstance(news, Row):
            return
        row = news
        key = (row.scope, row.collective, row.size_bytes)
        if earlier := self._slowest.get(key):
            slower = max(row, earlier, key=lambda each: each.time_us)
            row = replace(slower, wrong=row.wrong + earlier.wrong)
        self._slowest[key] = row
        self._heard[key] += 1
        if self._heard[key] == self.groups:
            self._show(row)

    def _show(self, row: Row) -> None:
        last = self._rows[-1] if self._rows else None
        lines = [bench.render_row(row)]
        if not last or (last.scope, last.collective) != (row.scope, row.collective):
            lines[:0] = bench.heading(self._result, row.scope, row.collective)
        self._rows.append(row)
        self._console.write(STDOUT, "".join(f"{line}\n" for line in lines).encode())
