"""What the main node makes of recorded states."""

import random
from dataclasses import replace

import pytest

from batchgang_runtime.diagnosis.events import RankExit
from batchgang_runtime.diagnosis.hangs.survey import SurveyResult, examine
from batchgang_runtime.diagnosis.last_collectives import after_odd_shapes, after_timeout
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import Culprit, Outcome, Verdict, render
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.control import Exited
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import Wait, pack

LONG = 700.0
LAYOUT = Layout.main_first(node_count=2, main_node=0, procs=2)


def wait(op="all_reduce", number=118, group="0", members=(0, 1, 2, 3), **more):
    return Wait(op, group, pack(members), number, **more)


def view(*waits, line=37, **more):
    facts = {"unchanged_s": LONG, "idle_s": LONG, "dry_s": LONG, "busy": False, "reached": {}}
    facts |= {"call": waits[0].op if waits else "", "state": hangs.RUNNING, **more}
    stack = facts.pop("stack", f"train.py:{line} in main")
    return RankView(0, 4, waits=waits, place=f"train.py:{line}", stack=stack, **facts)


WAITER = view(wait())
SLEEPER = view(line=9, reached={"0": 117})


def picture(*views, procs=2, silent=()):
    by_node = {}
    for rank, each in enumerate(views):
        if each:
            numbered = replace(each, rank=rank, world_size=len(views))
            by_node.setdefault(rank // procs, []).append(numbered)
    return SurveyResult(by_node, silent)


def pair(*members, **more):
    return wait(number=5, group=f"g{members}", members=members, **more)


def p2p(op, peer=None, **more):
    return view(wait(op, None, certain=False, peer=peer), **more)


RAISED = {"handling": "ValueError: bad label at train.py:8", "unwinding": True, "line": 11}
GONE = view(state=hangs.EXITED)

CASES = {
    "an extra collective": (
        [WAITER, WAITER, view(wait("broadcast"), line=41), WAITER], [2],
        "rank 2 (node 1) called broadcast at train.py:41, "
        "while 3 ranks wait in all_reduce #118 at train.py:37"),
    "under NCCL the call has returned": (
        [WAITER, WAITER, WAITER, view(wait("broadcast"), line=50, call="")], [3],
        "called broadcast and is now at train.py:50"),
    "rank 0 is no more trusted than the rest": (
        [view(wait("barrier")), WAITER, WAITER, WAITER], [0], "rank 0 (node 0) called barrier"),
    "half the ranks run out of batches": (
        [view(wait("barrier"))] * 2 + [view(wait(), call="")] * 2, [0, 1],
        "ranks 0, 1 (node 0) each called barrier"),
    "another shape": (
        [view(wait(shape="Float[4]"))] * 3 + [view(wait(shape="Half[4]"))], [3],
        "called all_reduce on Half[4] at train.py:37, while 3 ranks wait in all_reduce #118 on"),
    "a broadcast's root goes on": (
        [view(wait(number=119), reached={"0": 119}), WAITER, WAITER, WAITER], [0],
        "rank 0 (node 0) went past #118 and is in all_reduce #119"),
    "two are missing, for two reasons": (
        [WAITER, SLEEPER, WAITER, view(state=hangs.EXITED)], [1, 3],
        "rank 1 (node 0) is idle at train.py:9, while 2 ranks wait in all_reduce #118 at "
        "train.py:37; rank 3 did not join it either"),
    "it raised and cannot exit": (
        [WAITER] * 3 + [view(state=hangs.LEAVING, error="KeyError: 1")], [3],
        "raised KeyError: 1 but has not exited"),
    "a worker never started": (
        [WAITER] * 3 + [None], [3], "rank 3 (node 1) has not been seen to start"),
    "waiting spreads from a sub-group": (
        [WAITER, WAITER, view(pair(2, 3)), SLEEPER], [3], "rank 3 (node 1) is idle"),
    "a sub-group disagrees": (
        [WAITER, WAITER, view(pair(2, 3)), view(pair(2, 3, op="broadcast"))], [3],
        "while 1 rank waits in all_reduce #5 of ranks 2, 3"),
    "groups are used in another order": (
        [WAITER, WAITER, WAITER, view(pair(2, 3))], [3], "called all_reduce #5 of ranks 2, 3"),
    "a sub-group's network is at fault, not its ranks": (
        [WAITER, WAITER, view(pair(2, 3)), view(pair(2, 3))], [], "which no rank is missing from"),
    "a pipeline waits for its first stage": (
        [SLEEPER, view(wait("recv", None)), view(wait("recv", None)), view(wait("send", None))],
        [0], "rank 0 (node 0) is idle"),
    "everyone is there": (
        [WAITER] * 4, [], "4 ranks wait in all_reduce #118 at train.py:37, which no rank is"),
    "one never got its data": (
        [WAITER] + [view(wait(number=119), reached={"0": 119})] * 3, [], "no rank is missing"),
    "a tie that nothing breaks": (
        [view(wait("broadcast"), call="")] * 2 + [view(wait("barrier"))] * 2, [0, 1, 2, 3],
        "while ranks 0, 1 (node 0) wait in broadcast #118 at train.py:37; nothing shows which"),
    "two wait in each other's group": (
        [view(pair(0, 1)), view(wait(group="other", members=(0, 1))), GONE, GONE], [0, 1],
        "nothing shows which is out of step"),
    "two send first, and the rest are no part of it": (
        [p2p("send", 1), p2p("send", 0, line=10), view(wait("barrier")), SLEEPER], [0, 1],
        "rank 0 (node 0) in send to rank 1 at train.py:37, rank 1 (node 0) in send to rank 0 at"),
    "a third waits for two that both receive": (
        [p2p("recv", 2), GONE, p2p("recv", 3), p2p("recv", 2)], [2, 3], "2 ranks wait for each"),
    "a recv waits for its peer alone": (
        [p2p("recv", 3), GONE, GONE, SLEEPER], [3], "1 rank waits in recv from rank 3"),
    "its peer is in a collective": (
        [p2p("recv", 1), *[view(wait("barrier"))] * 3], [0, 1], "rank 1 (node 0) in barrier #118"),
    "a send and a recv that match": (
        [p2p("send", 1), p2p("recv", 0), GONE, GONE], [], "2 ranks wait for each other"),
    "all wait for a handle": ([p2p("Work.wait")] * 4, [0, 1, 2, 3], "in Work.wait at train.py:37"),
    "a clean-up waits": (
        [WAITER, view(wait("barrier"), **RAISED), WAITER, WAITER], [1],
        "rank 1 (node 0) raised ValueError: bad label at train.py:8, and the clean-up is stuck"),
    "most ranks raised": (
        [WAITER, *[view(wait("barrier"), **RAISED)] * 3], [1, 2, 3], "(nodes 0, 1) raised"),
    "its barrier passes for the others' all_reduce": (
        [WAITER, WAITER, view(wait(), **RAISED), WAITER], [2], "rank 2 (node 1) raised ValueError"),
    "one works beside its own collective": (
        [p2p("recv", 1), view(wait(certain=False), busy=True), GONE, GONE], [1], "is busy at"),
    "a victim is handling an error": (
        [view(wait(), **RAISED), WAITER, WAITER, SLEEPER], [3], "; rank 0 is handling ValueError"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_culprit_and_the_words(case):
    views, culprits, said = CASES[case]
    found = examine(picture(*views), LAYOUT)
    assert found.verdict.culprits == tuple(Culprit(rank // 2, rank) for rank in culprits)
    assert said in found.verdict.summary
    assert found.stalled_s == LONG


@pytest.mark.parametrize(
    ("views", "stalled_s"),
    [
        ([WAITER] * 3 + [replace(SLEEPER, idle_s=2)], 2),
        ([replace(WAITER, idle_s=0, dry_s=0)] * 3 + [SLEEPER], LONG),  # they spin and print
        ([replace(WAITER, still_s=1)] * 3 + [SLEEPER], 1),  # they work beside their collective
        ([p2p("recv", still_s=LONG)] * 3 + [SLEEPER], LONG),
        ([p2p("recv", still_s=2)] * 3 + [SLEEPER], 2),
        ([replace(WAITER, dry_s=3)] * 4, 3),  # a large collective on a slow link
        ([view(wait("recv", None, certain=False), idle_s=4)] * 3 + [SLEEPER], 4),
        ([view(pair(0, 1)), SLEEPER, *[view(pair(2, 3), unchanged_s=5)] * 2], 5),
        ([WAITER] * 3 + [view(state=hangs.EXITED, unchanged_s=6)], 6),
    ],
)
def test_progress_anywhere_is_progress(views, stalled_s):
    assert examine(picture(*views), LAYOUT).stalled_s == stalled_s


def test_nothing_is_concluded_from_half_a_picture_or_from_separate_groups():
    assert examine(picture(*[SLEEPER] * 4), LAYOUT) is None
    assert examine(picture(WAITER, WAITER, None, None, silent=[1]), LAYOUT).stalled_s == 0
    one_node = picture(WAITER, SLEEPER).by_node[0]
    assert examine(SurveyResult({0: one_node, 1: one_node}, ()), LAYOUT) is None


def test_work_outside_a_launchers_workers_counts():
    seen = picture(WAITER, WAITER, None, None)
    seen.by_node[1] = [replace(SLEEPER, rank=1, world_size=2, idle_s=1)]  # it prepares data
    found = examine(seen, Layout.main_first(2, 0, 1))
    assert (found.stalled_s, found.verdict.culprits) == (1, (Culprit(1, 2), Culprit(1, 3)))


@pytest.mark.parametrize("odd", [SLEEPER, view(wait("broadcast"))])
def test_lightning_gets_its_own_advice(odd):
    odd = replace(odd, stack="lightning/pytorch/trainer/trainer.py:9 in save_checkpoint")
    assert "sync_dist=True" in examine(picture(*[WAITER] * 3, odd), LAYOUT).verdict.advice


@pytest.mark.parametrize(
    ("views", "advice"),
    [
        ([p2p("send", 1), p2p("send", 0)], "Each sends before it receives"),
        ([p2p("recv", 1), p2p("recv", 0)], "Each receives before it sends"),
        ([p2p("send", 1), p2p("recv", 0)], "tags and sizes"),
        (
            [view(wait("broadcast"), stack="a.py:1 in _sync_buffers"), view(wait("barrier"))],
            "model.module",
        ),
    ],
)
def test_the_advice_fits_the_calls(views, advice):
    assert advice in examine(picture(*views, GONE, GONE), LAYOUT).verdict.advice


def test_a_deep_stack_is_shown_with_the_users_own_line():
    stack = "\n".join(["train.py:9 in main", *(f"torch/a.py:{n} in f" for n in range(20))])
    found = examine(picture(*[WAITER] * 3, replace(SLEEPER, stack=stack)), LAYOUT)
    assert "  train.py:9 in main\n  torch/a.py:18 in f\n" in found.verdict.evidence


def test_8000_ranks_with_stacks_of_their_own_give_a_short_verdict():
    everyone = wait(members=range(8000))
    views = [view(everyone, line=random.Random(rank).randrange(500)) for rank in range(8000)]
    views[4321] = SLEEPER
    found = examine(picture(*views, procs=8), Layout.main_first(1000, 0, 8))
    assert found.verdict.culprits == (Culprit(540, 4321),)
    assert found.brief_stacks.startswith("rank 4321: idle")
    assert len(render(found.verdict)) < 1000 and len(found.stacks) < 20_000


FAILED = Verdict(Outcome.FAILED, 134, "rank 0 (node 0) was killed by SIGABRT", (Culprit(0, 0),))


def test_a_rank_that_came_just_after_the_timeout_is_named_from_the_earlier_notice():
    earlier, last = (examine(picture(*[WAITER] * 3, each), LAYOUT) for each in (SLEEPER, WAITER))
    verdict = after_timeout(FAILED, [last, earlier])
    assert (verdict.exit_code, verdict.culprits) == (134, (Culprit(1, 3),))
    assert after_timeout(FAILED, [last, None]) == FAILED


def sized(size, number=118):
    return view(wait(number=number, shape=f"Float[{size}]", size=size))


@pytest.mark.parametrize(
    ("others", "culprits", "said"),
    [
        ([sized(4), sized(4), sized(9)], [3], "rank 3 (node 1) called all_reduce on Float[9]"),
        ([sized(9), sized(9), sized(9)], [0], ""),
        ([sized(4, number=117), sized(4), sized(9)], [3], "while 2 ranks wait in all_reduce #118"),
        ([SLEEPER, sized(4), sized(9)], [3], "while 2 ranks wait in all_reduce #118"),
        ([sized(4), sized(9), sized(7, number=119)], [2], "called all_reduce on Float[9]"),
        ([sized(9)], [0, 1], "either it or rank 1 (node 0), which last called all_reduce on"),
        ([sized(4, number=117), sized(9)], [0, 2], "on Float[9] at train.py:37, has the odd"),
        ([SLEEPER, sized(9)], [0, 2], "either it or rank 2 (node 1)"),
    ],
)
def test_the_rank_that_aborted_is_blamed_only_if_its_tensor_may_be_the_odd_one(
    others, culprits, said
):
    seen = picture(view(wait("new_group", None), state=hangs.FAILED), *others)
    crash = RankExit(1, 0, 0, Exited(0, -6, False, False, "", "", False, False, 0))
    verdict = after_odd_shapes(FAILED, crash, seen, LAYOUT)
    assert [each.rank for each in verdict.culprits] == culprits
    assert FAILED.summary in verdict.summary and said in verdict.summary
