"""What `top` draws of a snapshot."""

from dataclasses import replace

import pytest

from batchgang.inside.screen import draw
from batchgang.watch.jobs.live import Reading
from batchgang_runtime.diagnosis.use.overview import concerns, gang_use
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.live import NodeView, Snapshot
from batchgang_runtime.model.timeline import Mark, Straggler
from batchgang_runtime.protocol.samples import STEP, GpuUse, NodeSample, RankUse
from support.sampled_gang import full_sample

RANKS = [RankUse(rank, STEP, 1200, 0.4, 0.25, 0.0) for rank in range(8)]
LATE = Straggler(700, 3, 0.23, "train.py:41", ("GPU 3 throttled (thermal)",))


def snapshot(nodes=2, uses=None, parts=None, late=(), **changes):
    samples = {node: full_sample(RANKS) for node in range(nodes)} | (uses or {})
    views = []
    for node, use in samples.items():
        own = [each for each in late if each.node == node]
        part = (parts or {}).get(node, "gang")
        views.append(NodeView(node, part, bool(own), concerns(use, own) if use else (), use))
    gang = gang_use({node: each for node, each in samples.items() if each})
    made = Snapshot("job", 1, "training", 4000, 5, gang, tuple(views), tuple(late))
    return Snapshot.from_json(replace(made, samples_are_due=True, **changes).to_json())


def lines(shown, width=140, height=24, node=None, age_s=1):
    return [text for text, _ in draw("train", Reading(shown, age_s), node, width, height)]


def troubled():
    uses = {5: None, 30: None, 31: None, 900: full_sample(RANKS, throttled=("thermal",))}
    marks = (Mark("warning", 3880, "rank 3 (node 700) is a straggler: " + "and so on " * 30),)
    return snapshot(1000, uses, {5: "spare", 31: "lost"}, [LATE], marks=marks)


def test_two_nodes():
    assert lines(snapshot()) == [
        "train: training, 2 nodes, up 1 h 6 min",
        "Pace: 2.5 s a step, 1,200 so far. GPU use: 97%. Waiting for peers: 25%.",
        "",
        "node          pace  waits  GPU  GPU mem   power  temp  CPU  RAM  shm  scratch       sent   received",  # noqa: E501
        "   0  2.5 s a step    25%  97%      76%  4896 W  64 C  31%  20%   1%       7%  41.0 GB/s  41.0 GB/s",  # noqa: E501
        "   1  2.5 s a step    25%  97%      76%  4896 W  64 C  31%  20%   1%       7%  41.0 GB/s  41.0 GB/s",  # noqa: E501
    ]


def test_of_a_thousand_nodes_the_worst_come_first_and_the_rest_are_counted():
    shown = lines(troubled())
    assert "The gang loses 23% of its time to rank 3 (node 700), at train.py:41." in shown
    rows = [line for line in shown if line[:4].strip().isdigit() and "ago" not in line]
    assert [int(row[:4]) for row in rows[:6]] == [31, 700, 30, 900, 0, 1]
    notes = ["lost", "rank 3 late at train.py:41", "sends no figures", "throttled (thermal)"]
    assert all(row.endswith(note) for row, note in zip(rows, notes, strict=False))
    assert f"and {1000 - len(rows)} more, none with a concern" in shown
    assert any(line.startswith("2 min ago: rank 3 (node 700) is a straggler") for line in shown)


@pytest.mark.parametrize("width", [20, 40, 60, 80, 200])
@pytest.mark.parametrize("height", [24, 50])
def test_it_fits_any_terminal_and_keeps_what_matters_most(width, height):
    shown = lines(troubled(), width, height)
    assert len(shown) <= height and max(map(len, shown)) <= width
    assert any(line.startswith(" 700") and "97%" in line and "rank" in line for line in shown)


def test_what_could_not_be_read_is_unknown_and_never_0():
    blank = NodeSample((RankUse(0),), (GpuUse(0),))
    _, summary, _, _, row, _ = lines(snapshot(2, {0: blank, 1: blank}))
    assert summary == "Pace: unknown. GPU use: unknown."
    assert row.split() == ["0", *"?" * 12]


def test_one_node_is_shown_with_its_ranks_and_gpus():
    shown = "\n".join(lines(troubled(), height=50, node=700))
    assert "0%  late at train.py:41; GPU 3 throttled (thermal)" in shown
    assert shown.count("97%  61 GiB  612 W  64 C") == 8
    with pytest.raises(ConfigError, match="the job has nodes 0 to 1"):
        lines(snapshot(), node=2)


def test_old_figures_and_a_hold_are_said():
    assert "No news from the main node for 2 min. Until then:" in lines(snapshot(), age_s=125)
    held = lines(snapshot(phase="holding", failure="rank 1 failed", hold_s=601))
    assert held[1:3] == ["It has failed: rank 1 failed", "Its nodes are held for 10 min more."]


def test_a_jobs_text_stays_text():
    nasty = "\x1b]0;title\x07[bold]x\ny"
    late = Straggler(1, 3, 0.2, nasty, (nasty,))
    shown = snapshot(late=[late], marks=(Mark("warning", 1, nasty),), phase=nasty)
    assert all(line.isprintable() for node in (None, 1) for line in lines(shown, node=node))
