import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from batchgang.reports.comparison import changes
from batchgang.reports.files import read_report, write_page
from batchgang.reports.page import render_page
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.check_summary import CheckSummary, Finding, NodeName, PairRate
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.timeline import Mark, NodeTrack, Phase, Timeline
from batchgang_runtime.model.verdict import Outcome, Verdict
from batchgang_runtime.protocol.check import Row

MARKUP = '"><script src=x></script>'


def report(nodes=4, gb_s=40.0, text="fine"):
    check = CheckSummary(
        *(True, "passed", text, text, nodes, 3.0, 2**30, gb_s, gb_s, 50.0, 25.0, text),
        findings=(Finding("shm", "warning", text, (1,), text, text),),
        nodes=tuple(NodeName(node, text, text) for node in range(nodes)),
        pairs=tuple(PairRate(node, node + 1, 0, gb_s) for node in range(0, nodes, 2)),
    )
    rows = tuple(Row("gang", "all_reduce", 4**n, 1.0, gb_s, gb_s, 0) for n in range(5, 9))
    verdict = Verdict(Outcome.SUCCEEDED, 0, f"{text}!", (), text, text)
    return Report(verdict, check, text, 1, nodes, nodes, BenchResult(nodes, 1, 5, 1, rows, (text,)))


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, *dict(attributes)))
    parser.feed(page)
    return found


def test_text_from_a_job_stays_text_and_the_page_needs_nothing_else():
    plain, marked_up = (tags(render_page(report(text=t), report(text=t))) for t in ("x", MARKUP))
    assert plain == marked_up
    assert not {"script", "link", "src", "href"} & {word for tag in plain for word in tag}


def trained(text="fine", **changes):
    tracks = tuple(NodeTrack(node, (None, 70, 99), (None, 90, 5)) for node in range(2))
    phases = Phase(text, 0), Phase("training", 4), Phase("stopping", 14)
    marks = Mark("warning", 9, text), Mark("recovery", 12, "Node 4 took over")
    series = "step", (None, 2.0, 1.5), (None, 90, 5)
    timeline = replace(Timeline(15, 3, 30, phases, marks, 5, *series, tracks), **changes)
    return replace(report(), bench=None, startup={text: 3.5}, timeline=timeline)


def test_a_jobs_timeline_is_drawn_with_its_warnings_and_recoveries():
    page = render_page(trained())
    assert "Training had 67% of the paid time" in page and "2 of the 3 nodes are shown" in page
    assert "node 1 at 0:10: at work 99%" in page and "node 1 at 0:10: GPU use 5%" in page
    assert "at 0:00" not in page  # nothing was measured then
    assert page.count('<polyline class="curve" stroke') == 3  # pace, GPU use, and the check's
    assert "0:12</span> Node 4 took over" in page and "Before training: 4 s" in page
    assert [t for t in tags(render_page(trained(MARKUP))) if t[0] == "script"] == []


@pytest.mark.parametrize(
    "changes",
    [{"seconds": 0}, {"seconds": 90 * 86400}, {"pace": (0.0,)}, {"phases": (), "tracks": ()}],
)
def test_any_timeline_can_be_drawn(changes):
    assert "The job over time" in render_page(trained(**changes))


def test_the_line_rate_is_marked():
    assert "line rate: 50 GB/s" in render_page(report())


def test_every_kind_of_report_has_a_page():
    whole = report()
    assert render_page(replace(whole, bench=None)).count("<svg") == 2
    assert "No check ran" in render_page(Report(whole.verdict))
    assert "hung or failed" in render_page(report(gb_s=0.0))
    assert len(render_page(report(nodes=1000))) < 600_000


def test_a_collective_from_a_later_version_is_listed_but_not_drawn():
    later = BenchResult(4, 1, 5, 1, (Row("gang", "scatter", 1024, 1.0, 1.0, 1.0, 0),))
    assert "# scatter: " in render_page(replace(report(), bench=later))


def test_a_page_does_not_replace_its_report(tmp_path):
    (path := tmp_path / "report.json").write_text(report().to_json())
    with pytest.raises(ConfigError, match="overwrite a report"):
        write_page(path, report())
    assert read_report(path) == report()


def test_a_job_id_that_is_no_text_is_refused(tmp_path):
    (path := tmp_path / "report.json").write_text(replace(report(), job_id=5).to_json())
    with pytest.raises(ConfigError, match="not a batchgang report"):
        read_report(path)


def test_two_results_are_compared_where_they_overlap():
    before, after = report(), report(gb_s=30.0)
    after = replace(after, bench=replace(after.bench, rows=after.bench.rows[:1]))
    assert [each.cells[2::3] for each in changes(before, after)] == [
        ("", "-25%"),
        ("", "-25%"),
        ("1 KiB", "-25%"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_reads_back_however_a_shell_saved_it(tmp_path, encoding):
    (tmp_path / "r").write_text(report().to_json(), encoding)
    assert read_report(tmp_path / "r") == report()


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"check": {"passed": 1}}, {"summary": 5}, {"culprits": None}]
)
def test_a_file_that_is_no_report_is_refused(tmp_path, change):
    (tmp_path / "r").write_text(json.dumps(json.loads(report().to_json()) | change))
    with pytest.raises(ConfigError):
        read_report(tmp_path / "r")


def run_command(folder, *words, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    argv = [sys.executable, "-m", "batchgang", *words]
    return subprocess.run(argv, cwd=folder, text=True, timeout=60, **streams)


def test_no_escape_code_in_a_report_reaches_the_terminal(tmp_path):
    code = "\x1b]0;title\x07"
    (tmp_path / "a.json").write_text(report(text=code).to_json())
    (tmp_path / "b.json").write_text(json.dumps({"version": code}))
    compared, refused = (
        run_command(tmp_path, "compare", "a.json", n) for n in ("a.json", "b.json")
    )
    assert (compared.returncode, refused.returncode) == (0, 78)
    for said in (compared.stdout, refused.stderr):
        assert "\\x1b]0;title" in said and "\x1b" not in said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_output_to_a_full_disk_is_an_error_and_no_traceback(tmp_path):
    (tmp_path / "a.json").write_text(report().to_json())
    with Path("/dev/full").open("w") as full:
        done = run_command(tmp_path, "report", "a.json", stdout=full)
    assert done.returncode == 1
    assert done.stderr.splitlines()[0] == "cannot write the output: No space left on device"
    assert len(done.stderr.splitlines()) == 2


def test_bench_offers_the_checks_options_but_none_for_training():
    argv = [Path(sys.executable).with_name("batchgang"), "bench", "--help"]
    words = subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split()
    assert {"--check", "--check-timeout", "--check-python"} <= set(words)
    assert "--checkpoints" not in words
