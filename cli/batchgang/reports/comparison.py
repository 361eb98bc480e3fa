"""Two results side by side."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count, size
from batchgang_runtime.model.report import Report

HEADINGS = ("scope", "collective", "size", "before (GB/s)", "after (GB/s)", "change")


@dataclass(frozen=True)
class Change:
    scope: str
    collective: str
    size_bytes: int | None  # None for the check, which picks its own
    before_gb_s: float
    after_gb_s: float

    @property
    def cells(self) -> tuple[str, ...]:
        rates = f"{self.before_gb_s:.4g}", f"{self.after_gb_s:.4g}"
        change = f"{self.after_gb_s / self.before_gb_s - 1:+.0%}" if self.before_gb_s else ""
        amount = size(self.size_bytes) if self.size_bytes else ""
        return self.scope, self.collective, amount, *rates, change


def changes(before: Report, after: Report) -> list[Change]:
    """Bus bandwidth, for whatever both measured."""
    old, new = dict(_figures(before)), dict(_figures(after))
    return [Change(*key, old[key], new[key]) for key in new if key in old]


def describe(report: Report) -> str:
    text = report.job_id or "a job"
    if check := report.check:
        text += f": {count(check.ranks, 'process')} on {count(len(check.nodes), 'node')}"
        text += f", {check.backend}" + (f" over {check.transport}" if len(check.nodes) > 1 else "")
    return text


def show_comparison(before: Report, after: Report, as_json: bool) -> None:
    if not (found := changes(before, after)):
        advice = "Compare jobs that ran the check or the bandwidth test."
        raise ConfigError("the two results have no measurement in common", advice)
    if as_json:
        rows = [asdict(each) for each in found]
        print(json.dumps({"before": before.job_id, "after": after.job_id, "rows": rows}, indent=2))
        return
    terminal = Terminal()
    terminal.out(f"before: {describe(before)}\nafter:  {describe(after)}\n")
    for cells in [HEADINGS, *(each.cells for each in found)]:
        terminal.out("{:<15}{:<16}{:>10}{:>15}{:>14}{:>8}".format(*cells))


def _figures(report: Report) -> Iterator[tuple[tuple[str, str, int | None], float]]:
    if check := report.check:
        for scope, rate in (
            ("check: gang", check.busbw_gb_s),
            ("check: network", check.network_gb_s),
        ):
            if rate is not None:
                yield (scope, "all_reduce", None), rate
    for row in report.bench.rows if report.bench else ():
        yield (row.scope, row.collective, row.size_bytes), row.busbw_gb_s
