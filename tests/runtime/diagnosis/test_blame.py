import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.diagnosis.blame import decide
from batchgang_runtime.diagnosis.events import NodeLost, NodeSignalled, RankExit
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import render
from batchgang_runtime.protocol.control import Exited


def ended(rank, at, code, *, echo=False, asked=False, raised_s_before=None, uncaught=False):
    raised = raised_s_before is not None
    report = Exited(0, code, asked, echo, "", "", raised, uncaught, raised_s_before or 0)
    return RankExit(at, rank, rank, report)


def lost(node, at, silent=False):
    return NodeLost(at, node, "127.0.0.1", "gone", silent)


def sigterm(node, at):
    return NodeSignalled(at, node, "127.0.0.1", signal.SIGTERM)


STORIES = {
    "all exit 0": (
        [ended(0, 1, 0), ended(1, 2, 0), ended(2, 3, 0)], ("succeeded", 0, [])),
    "a rank is unaccounted for": (
        [ended(0, 1, 0), ended(1, 2, 0)], ("failed", 1, [])),
    "echoes come first": (
        [ended(0, 1, 1, echo=True), ended(1, 2, -6, echo=True), ended(2, 3, 7)],
        ("failed", 7, [(2, 2)])),
    "the culprit raised first and exited last": (
        [ended(0, 2, 9), ended(1, 3, 1, raised_s_before=2)], ("failed", 1, [(1, 1)])),
    "ranks that we stopped are not to blame": (
        [ended(2, 5, 3), ended(0, 6, -15, asked=True, raised_s_before=4)], ("failed", 3, [(2, 2)])),
    "unless they were already on their way out": (
        [ended(2, 5, 3), ended(0, 6, -15, asked=True, raised_s_before=4, uncaught=True)],
        ("failed", 1, [(0, 0)])),
    "a loss explains earlier echoes": (
        [ended(0, 1, 1, echo=True), lost(2, 30, silent=True)], ("bad_node", 75, [(2, None)])),
    "a host takes its rank with it": (
        [ended(1, 1, -9), lost(1, 1.1)], ("bad_node", 75, [(1, None)])),
    "a later loss does not excuse a failure": (
        [ended(1, 1, 4), lost(2, 2)], ("failed", 4, [(1, 1)])),
    "a later SIGTERM does not either": (
        [ended(1, 1, 4), sigterm(0, 2)], ("failed", 4, [(1, 1)])),
    "SIGTERM to every process at once": (
        [ended(0, 1, -15), sigterm(0, 1.01)], ("stopped", 143, [])),
    "ranks exit 0 when asked to stop": (
        [sigterm(0, 1), *(ended(rank, 2, 0, asked=True) for rank in range(3))],
        ("stopped", 143, [])),
    "Batch signals a child first": ([sigterm(2, 1), sigterm(0, 1.5)], ("stopped", 143, [])),
    "all others timed out on one rank": (
        [ended(0, 1, 1, echo=True), ended(2, 1, 1, echo=True), ended(1, 7, -15, asked=True)],
        ("failed", 1, [(1, 1)])),
    "nothing but echoes": (
        [ended(rank, rank, 1, echo=True) for rank in range(3)], ("failed", 1, [])),
}  # fmt: skip


@pytest.mark.parametrize("story", STORIES)
@given(st.data())
def test_the_verdict_is_the_same_in_any_order_of_arrival(story, data):
    events, expected = STORIES[story]
    verdict = decide(data.draw(st.permutations(events)), Layout.main_first(3, 0, 1))
    culprits = [(each.node, each.rank) for each in verdict.culprits]
    assert (verdict.outcome.value, verdict.exit_code, culprits) == expected


def test_the_verdict_stays_short_when_every_rank_fails():
    events = [ended(rank, rank, 1) for rank in range(8000)]
    assert len(render(decide(events, Layout.main_first(8000, 0, 1)))) < 200
