"""What holds of the verdict whatever happened, and in whatever order it was heard."""

import signal
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.diagnosis.blame import decide
from batchgang_runtime.diagnosis.events import Fault, NodeLost, NodeSignalled, RankExit
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Culprit, Outcome, Verdict, render
from batchgang_runtime.protocol.control import Exited

LAYOUT = Layout.main_first(node_count=3, main_node=1, procs=2)
RANKS, NODES = range(LAYOUT.world_size), st.integers(0, 2)
HUNG = Verdict(Outcome.HUNG, 124, "they wait")


def exit_of(rank, at, code=0, asked=False, echo=False, uncaught=False):
    report = Exited(0, code, asked, echo, "", "", uncaught, uncaught, 0)
    return RankExit(at, LAYOUT.node_of(rank), rank, report)


@st.composite
def histories(draw):
    """Mostly clean exits, so that near-successes are common. No two events are simultaneous."""
    times = iter(draw(st.lists(st.integers(0, 999), min_size=8, max_size=8, unique=True)))
    events = [exit_of(rank, next(times) / 100) for rank in RANKS]
    for rank in draw(st.sets(st.sampled_from(RANKS))):
        code, asked = draw(st.sampled_from([0, 1, 7, 75, 124, -6, -9, -15])), draw(st.booleans())
        echo = code != 0 and draw(st.booleans())
        uncaught = code != 0 and not echo and draw(st.booleans())
        events[rank] = exit_of(rank, events[rank].at, code, asked, echo, uncaught)
    events = events[draw(st.sampled_from([0, 0, 0, 1, 3])) :]
    for kind in draw(st.lists(st.sampled_from(["lost", "signal", "hang"]), max_size=2)):
        at, node = next(times) / 100, draw(NODES)
        number = draw(st.sampled_from([signal.SIGTERM, signal.SIGINT]))
        events.append(
            {
                "lost": NodeLost(at, node, "", "gone", draw(st.booleans())),
                "signal": NodeSignalled(at, node, "", number),
                "hang": Fault(at, HUNG),
            }[kind]
        )
    return events


@given(histories(), st.randoms(use_true_random=False))
def test_the_order_of_arrival_changes_nothing(events, random):
    assert decide(random.sample(events, len(events)), LAYOUT) == decide(events, LAYOUT)


@given(histories())
def test_success_needs_every_rank_to_exit_0_unasked_and_nothing_else(events):
    clean = [
        each
        for each in events
        if isinstance(each, RankExit) and each.report.code == 0 and not each.report.asked
    ]
    verdict = decide(events, LAYOUT)
    deserved = len(clean) == len(events) == LAYOUT.world_size
    assert (verdict.outcome is Outcome.SUCCEEDED) == (verdict.exit_code == 0) == deserved


@given(histories())
def test_batch_retries_only_a_bad_node_and_the_report_keeps_the_verdict(events):
    verdict = decide(events, LAYOUT)
    assert (verdict.exit_code == 75) == (verdict.outcome is Outcome.BAD_NODE)
    assert 0 <= verdict.exit_code < 256
    for each in verdict.culprits:
        assert each.rank is None or each.rank in LAYOUT.ranks(each.node)
    assert Report.from_json(Report(verdict).to_json()).verdict == verdict
    assert len(render(verdict).splitlines()) < 20


@given(st.sampled_from(RANKS), st.lists(st.floats(0, 9), min_size=6, max_size=6), st.data())
def test_echoes_never_outrank_a_cause_however_early_they_come(culprit, times, data):
    events = [
        exit_of(rank, times[rank], 1, asked=data.draw(st.booleans()), echo=True) for rank in RANKS
    ]
    events[culprit] = exit_of(culprit, times[culprit], 7)
    verdict = decide(events, LAYOUT)
    assert (verdict.exit_code, verdict.culprits) == (
        7,
        (Culprit(LAYOUT.node_of(culprit), culprit),),
    )


@given(histories())
def test_what_follows_a_hang_does_not_replace_it(events):
    later = [replace(each, at=each.at + 1) for each in events]
    assert decide([*later, Fault(0, HUNG)], LAYOUT) == HUNG
