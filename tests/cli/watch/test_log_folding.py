import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang.watch.logs.folding import RepeatedLines
from batchgang.watch.logs.lines import LogLine
from batchgang.watch.terminal import harmless


def fold(*texts, step_ms=1):
    folder, out = RepeatedLines(), []
    for n, text in enumerate(texts):
        out += folder.add(LogLine(n * step_ms, 1, n, text))
    return [each.text(name_nodes=True) for each in out + folder.release()]


def test_a_warning_from_many_ranks_is_one_line_in_its_first_place():
    warning = "train.py:3: UserWarning: slow"
    lines = [f"[rank {rank}] {text}" for rank in range(16) for text in (warning, "  load()")]
    assert fold("[rank 0] before", *lines[:4], "[rank 0] between", *lines[4:]) == [
        "[rank 0] before",
        f"[ranks 0-15] {warning} (x16)",
        "[ranks 0-15]   load() (x16)",
        "[rank 0] between",
    ]


@pytest.mark.parametrize(
    "form",
    [
        "[rank{n}]:[W1225 08:00:0{n}.12345{n} ProcessGroupNCCL.cpp:12] not destroyed",
        "W1225 08:00:00.12{n} 413{n} torch/run.py:7] setting threads",
        "[2026-01-01 08:00:0{n}] ip-10-0-0-{n}:5{n}:9{n} [{n}] net.cc:1 NCCL WARN no plugin",
        "/scratch/batchgang-runs/job-x{n}/code/train.py:2: UserWarning: slow",
        "2026-01-01 08:00:00,00{n} WARNING no tokenizer",
    ],
)
def test_times_processes_and_workspaces_do_not_keep_warnings_apart(form):
    folded = fold(*(f"[rank {n}] {form.format(n=n)}" for n in range(3)))
    assert folded == [f"[ranks 0-2] {form.format(n=0)} (x3)"]


@pytest.mark.parametrize(
    "lines",
    [
        ["[rank 0] step 1", "[rank 1] step 1"],
        ["[rank 0] Traceback (most recent call last):", "[rank 1] Traceback (most recent call):"],
        ["[rank 0] warning: loss is 1.5", "[rank 1] warning: loss is 9.5"],
        ["[rank 0] warning: again", "[rank 0] warning: again"],
    ],
)
def test_other_lines_stay_as_they_are(lines):
    assert fold(*lines) == lines


def test_a_warning_that_comes_much_later_is_shown_again():
    lines = ["[rank 0] warning: hot", "[rank 1] warning: hot"]
    assert fold(*lines, step_ms=60_000) == lines


def test_nodes_notices_and_verdicts_fold_and_untagged_lines_name_their_node():
    notices = [f"[batchgang node {node}] joined" for node in (1, 2, 3)]
    assert fold("plain", *notices, "[verdict] FAILED: x", "[verdict] FAILED: x") == [
        "[node 0] plain",
        "[batchgang nodes 1-3] joined (x3)",
        "[verdict] FAILED: x (nodes 4, 5)",
    ]


def test_the_main_nodes_verdict_stays_whole():
    assert fold("[verdict] FAILED: x", "[verdict] FAILED: x") == [
        "[verdict] FAILED: x",
        "[verdict] FAILED: x (node 1)",
    ]


def test_only_a_bounded_number_of_lines_wait_behind_a_warning():
    folder = RepeatedLines()
    assert folder.add(LogLine(0, 1, 0, "[rank 0] warning: first")) == []
    released = sum(len(folder.add(LogLine(0, 1, 0, "x" * 100_000))) for _ in range(200))
    assert released == 201


@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.sampled_from(["a.py:1: UserWarning: a", "  source", "WARN b", "step"]),
        )
    ),
    st.sampled_from([0, 700, 5000]),
)
def test_the_counts_add_up_to_what_was_printed(printed, step_ms):
    counted = Counter()
    for line in fold(*(f"[rank {rank}] {text}" for rank, text in printed), step_ms=step_ms):
        text, times = re.fullmatch(r"\[.*?\] (.*?)(?: \(x(\d+)\))?", line).groups()
        counted[text] += int(times or 1)
    assert counted == Counter(text for _, text in printed)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m\x1b[2J", "red"),
        ("\x1b]0;title\x07", r"\x1b]0;title\x07"),
        ("failed\rpassed\x9b2K\u202e", r"failed\rpassed\x9b2K\u202e"),
        ("[bold]é\t損失[/bold]", "[bold]é\t損失[/bold]"),
    ],
)
def test_control_codes_have_no_effect(written, shown):
    assert harmless(written) == shown


@given(st.text(st.sampled_from("\x1b[0;m]\x07\r\x9ba")))
def test_removing_one_code_never_makes_another(text):
    assert harmless(text).isprintable()
