"""A report as one self-contained page. Whatever a job said stays text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files

from batchgang.reports import comparison
from batchgang.reports.charts import Curve, bandwidth_chart, heat_map, nodes_to_map
from batchgang.reports.svg import COLOURS
from batchgang.reports.timeline import clock, startup_bar, timeline_chart
from batchgang.watch.explain.startup import own_startup
from batchgang_runtime.model import bench
from batchgang_runtime.model.bench import COLLECTIVES, GANG, NODE
from batchgang_runtime.model.check_summary import CheckSummary
from batchgang_runtime.model.phrases import duration, gb_s
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Outcome

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_page(
    report: Report, earlier: Report | None = None, startup: Mapping[str, float] | None = None
) -> str:
    """`startup` has the phases before training, with those that only Batch knows."""
    verdict, check = report.verdict, report.check
    outcome = verdict.outcome.value.replace("_", " ").capitalize()
    tone = "good" if verdict.outcome is Outcome.SUCCEEDED else ""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        _tag("title", f"batchgang: {report.job_id or outcome}"),
        f"<style>{files(__package__).joinpath('page.css').read_text()}</style>",
        _tag("h1", "Bandwidth test" if report.bench else "Job report"),
        _tag("p", comparison.describe(report), "faint"),
        _box(tone, outcome, verdict.summary, verdict.evidence, verdict.advice),
    ]
    if not report.bench:
        parts += _timeline(report, startup or own_startup(report))
    if check:
        parts += _check(check, verdict.summary)
        parts += _charts(report, check, earlier)
        parts += _pairs(check)
    else:
        parts.append(_tag("p", "No check ran, so the network was not measured."))
    if earlier:
        parts += [_tag("h2", f"Against {comparison.describe(earlier)}")]
        rows = (each.cells for each in comparison.changes(earlier, report))
        parts.append(_table(comparison.HEADINGS, rows))
    if report.bench and report.bench.rows:
        figures = _tag("pre", "\n".join(bench.render_table(report.bench)))
        parts.append(f"<details><summary>Every figure</summary>{figures}</details>")
    return "\n".join([*parts, "</html>\n"])


def _timeline(report: Report, startup: Mapping[str, float]) -> Iterator[str]:
    if (timeline := report.timeline) and timeline.trained_node_s:
        yield _tag("h2", "Timeline")
        yield _tag("p", report.time_use)
        yield timeline_chart(timeline)
        if len(timeline.tracks) < timeline.nodes and timeline.tracks:
            which = f"{len(timeline.tracks)} of the {timeline.nodes} nodes are shown"
            yield _tag("p", f"{which}: those that trained and stood out most.", "faint")
    if timeline and timeline.marks:
        marks = (
            f"<li>{_tag('span', clock(m.at_s), 'faint')} {escape(m.text)}</li>"
            for m in timeline.marks
        )
        yield f"<ol>{''.join(marks)}</ol>"
    if startup:
        yield _tag("h2", f"Before training: {duration(sum(startup.values()))}")
        yield startup_bar(startup)


def _check(check: CheckSummary, verdict_summary: str) -> Iterator[str]:
    yield _tag("h2", "Findings")
    for each in check.findings:
        if each.summary != verdict_summary:
            tone, title = ("", "Fault") if each.stops else ("warning", "Warning")
            yield _box(tone, title, each.summary, each.evidence, each.advice)
    if not check.findings:
        yield _tag("p", "None.")
    expected = check.expected_gb_s and f"{gb_s(check.expected_gb_s)}: {check.expected_source}"
    facts = {
        "Check": f"{check.status}, in {check.seconds:.1f} s",
        "Network, per node": check.network_gb_s and gb_s(check.network_gb_s),
        "Bus bandwidth": check.busbw_gb_s and gb_s(check.busbw_gb_s),
        "Line rate": gb_s(check.line_rate_gb_s) if check.line_rate_gb_s else "not known",
        "Expected at least": expected,
    }
    yield _table((), ((name, str(value)) for name, value in facts.items() if value))


def _charts(report: Report, check: CheckSummary, earlier: Report | None) -> Iterator[str]:
    marks = {"line rate": check.line_rate_gb_s} if check.line_rate_gb_s else {}
    if not (bench := report.bench):
        if check.message_bytes and check.network_gb_s:
            point = Curve("all_reduce", COLOURS[0], [(check.message_bytes, check.network_gb_s)])
            yield _tag("h2", "The network, as the check measured it")
            yield bandwidth_chart([point], marks)
        return
    for scope in dict.fromkeys(row.scope for row in bench.rows if row.collective in COLLECTIVES):
        title = bench.describe(scope)
        curves = [*_curves(earlier, scope, True), *_curves(report, scope, False)]
        yield _tag("h2", title[0].upper() + title[1:])
        yield bandwidth_chart(curves, marks if scope != NODE and bench.nodes > 1 else {})
        if scope == GANG and bench.nodes > 1 and bench.procs > 1:
            why = "Part of this traffic stays inside the nodes, so it can exceed the line rate."
            yield _tag("p", why, "faint")
        if any(each.is_earlier for each in curves):
            yield _tag("p", "Dotted lines are the earlier result.", "faint")
    for note in bench.notes:
        yield _tag("p", note, "faint")


def _curves(report: Report | None, scope: str, is_earlier: bool) -> Iterator[Curve]:
    rows = (
        [row for row in report.bench.rows if row.scope == scope] if report and report.bench else []
    )
    for collective, colour in zip(COLLECTIVES, COLOURS, strict=True):
        if points := [
            (row.size_bytes, row.busbw_gb_s) for row in rows if row.collective == collective
        ]:
            yield Curve(collective, colour, points, is_earlier)


def _pairs(check: CheckSummary) -> Iterator[str]:
    if not check.pairs:
        return
    nodes = nodes_to_map(check.pairs)
    yield _tag("h2", "Pairs of nodes")
    yield heat_map(check.pairs, nodes)
    key = "Each pair's best all_reduce, in GB/s. Darker is slower; grey was not measured."
    if len(nodes) < len(check.nodes):
        key += f" These are the {len(nodes)} nodes of the slowest pairs."
    yield _tag("p", key, "faint")
    rows = ((str(each.node), each.address, each.instance_id or "") for each in check.nodes)
    listing = _table(("node", "address", "instance"), rows)
    yield f"<details><summary>Nodes</summary>{listing}</details>"


def _box(tone: str, title: str, summary: str, evidence: str, advice: str) -> str:
    lines = [f"<p>{_tag('strong', f'{title}:')} {escape(summary)}</p>"]
    lines += [_tag("pre", evidence)] if evidence else []
    lines += [_tag("p", line) for line in advice.splitlines()]
    return f'<div class="box {tone}">{"".join(lines)}</div>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(_tag("th", each) for each in headings)] if headings else []
    lines += ["".join(_tag("td", each) for each in row) for row in rows]
    return f'<div class="rows"><table>{"".join(f"<tr>{each}</tr>" for each in lines)}</table></div>'


def _tag(name: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{escape(text)}</{name}>"
