"""Who is named, from made-up ranks that the real profiler measures."""

import random
from dataclasses import replace
from itertools import chain, islice

import pytest

from batchgang_runtime.diagnosis.use.slowdowns import SlowdownSearch
from batchgang_runtime.diagnosis.use.stragglers import StragglerSearch, straggler_warning
from batchgang_runtime.protocol.samples import GpuUse
from support.sampled_gang import LOADER, MODEL, healthy, sampled, with_extra

OWN_LINE = "train.py:40"


def first_named(gang, minutes=3):
    """When, whom, and in what words."""
    search = StragglerSearch()
    for at, samples in islice(gang, 12 * minutes):
        if late := search.late_ranks(samples):
            return at, late, straggler_warning(late, samples)
    return None


def first_slowdown(gang, minutes=4):
    search = SlowdownSearch()
    found = ((at, search.slowdown(samples)) for at, samples in islice(gang, 12 * minutes))
    return next((each for each in found if each[1]), None)


def with_node(gang, node, **changes):
    for at, samples in gang:
        yield at, {**samples, node: replace(samples[node], **changes)}


def stages(rank, step, at):
    return {MODEL: 0.04 + 0.03 * rank}


@pytest.mark.parametrize("nodes", [2, 3, 8])
@pytest.mark.parametrize("line", [LOADER, MODEL])
@pytest.mark.parametrize("from_s", [0, 20])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_30_percent_slower_is_named_with_its_line(nodes, line, from_s, rank):
    work = with_extra(line, 0.03, [rank], from_s=from_s)
    at, [late], warning = first_named(sampled(work, nodes, seed=nodes + from_s))
    assert 15 < at - from_s <= 35
    assert (late.node, late.rank, late.place) == (rank, rank, line)
    assert late.lost_share == pytest.approx(0.03 / 0.135, abs=0.06)
    assert ("its data loader takes" in warning) == (line == LOADER)


def test_the_warning_says_who_how_much_and_where():
    _, _, warning = first_named(sampled(with_extra(OWN_LINE, 4.9, [2], from_s=10)))
    assert warning.startswith("rank 2 (node 2) is a straggler: the gang loses 9")
    assert warning.endswith(f" s a step. Rank 2 spends it at {OWN_LINE}")


def test_half_the_ranks_can_be_late_and_are_named_together():
    _, late, warning = first_named(sampled(with_extra(MODEL, 0.1, range(4, 8)), 2, 4))
    assert {(each.node, each.rank) for each in late} == {(1, rank) for rank in range(4, 8)}
    assert warning.startswith("ranks 4-7 (node 1) are stragglers")


def test_a_loader_that_stalls_every_few_steps_is_named():
    _, [late], _ = first_named(sampled(with_extra(LOADER, 0.2, [1], every=4)))
    assert (late.rank, late.place) == (1, LOADER)


def test_steps_that_are_longer_than_a_window_are_compared_too():
    work = with_extra(MODEL, 4, [1], work=lambda *_: {MODEL: 12})
    assert first_named(sampled(work))[1][0].rank == 1


def jitter(rank, step, at):
    return {MODEL: random.Random(f"{rank} {step}").uniform(0.05, 0.15)}


def a_brief_stall(rank, step, at):
    return {MODEL: 0.2 if rank == 1 and 30 < at < 45 else 0.1}


HEALTHY = {
    "plain": healthy,
    "jitter": jitter,
    "a brief stall": a_brief_stall,
    "a little slower": with_extra(MODEL, 0.07 * 0.1, [1]),
    "logging at every step": with_extra(OWN_LINE, 0.04, [0]),
    "logging at every third, later on": with_extra(OWN_LINE, 0.06, [0], every=3, from_s=40),
    "saving": with_extra(OWN_LINE, 0.8, [0], every=10),
    "saving on another node": with_extra(OWN_LINE, 0.8, [2], every=10),
    "short evaluations": with_extra(
        LOADER, 1, [0], every=30, work=with_extra(MODEL, 2, [0], every=30)
    ),
    "long evaluations": with_extra(MODEL, 90, [0], every=300),
    "evaluations by all": with_extra(MODEL, 90, range(3), every=300),
}


@pytest.mark.parametrize("story", HEALTHY)
def test_a_healthy_gang_raises_no_alarm(story):
    assert first_named(sampled(HEALTHY[story]), minutes=8) is None
    assert first_slowdown(sampled(HEALTHY[story]), minutes=8) is None


def test_chance_names_nobody_among_many_ranks():
    assert first_named(sampled(jitter, 16, 8, exchange_s=0.05), minutes=2) is None


def uneven_batches(seconds, spread, seed=0):
    def work(rank, step, at):
        draw = random.Random(f"{seed} {rank} {step}").uniform(-spread, spread)
        return {MODEL: seconds * (1 + draw)}

    return work


@pytest.mark.parametrize(("nodes", "seconds", "spread"), [(8, 3, 0.3), (3, 1, 0.5), (3, 10, 0.5)])
def test_chance_names_nobody_when_long_steps_are_uneven(nodes, seconds, spread):
    assert first_named(sampled(uneven_batches(seconds, spread), nodes), minutes=30) is None


def test_a_slow_rank_is_still_named_among_uneven_steps():
    work = with_extra(MODEL, 0.9, [5], work=uneven_batches(3, 0.3))
    assert [each.rank for each in first_named(sampled(work, 8), minutes=5)[1]] == [5]


def test_each_nodes_first_rank_may_log():
    assert first_named(sampled(with_extra(OWN_LINE, 0.03, [0, 2, 4]), 3, 2)) is None
    assert first_named(sampled(with_extra(MODEL, 0.03, [2]), 3, 2))[1][0].rank == 2


@pytest.mark.parametrize(("line", "ranks"), [(LOADER, range(3)), (LOADER, [0]), (MODEL, [2])])
def test_stalls_in_only_some_steps_are_a_drop_in_the_pace(line, ranks):
    _, slowdown = first_slowdown(sampled(with_extra(line, 1, ranks, every=4, from_s=40)))
    assert "has dropped by 70%" in slowdown.warning


def test_rank_0s_own_work_counts_once_it_slows_the_gang():
    _, [late], _ = first_named(sampled(with_extra(OWN_LINE, 0.03, [0], from_s=15)))
    assert (late.rank, late.place) == (0, OWN_LINE)


def test_the_stages_of_a_pipeline_are_compared_with_their_own_past():
    assert first_named(sampled(stages, is_pipeline=True), minutes=8) is None
    everyone = with_extra(MODEL, 0.05, range(3), from_s=40, work=stages)
    assert first_named(sampled(everyone, is_pipeline=True)) is None
    work = with_extra(OWN_LINE, 0.07, [1], from_s=20, work=stages)
    _, [late], _ = first_named(sampled(work, is_pipeline=True))
    assert (late.rank, late.place) == (1, OWN_LINE)


def test_a_starved_rank_is_named_unless_the_whole_machine_is_loaded():
    work = with_extra(MODEL, 0.04, [1])
    _, _, warning = first_named(sampled(work, starved=[0.0, 0.3, 0.01]))
    assert warning.endswith("a starved CPU: it waits for a core 30% of the time")
    assert first_named(sampled(work, starved=[0.15, 0.42, 0.17])) is None


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"gpus": (GpuUse(3, throttled=("thermal",)),)}, "GPU 3 throttled (thermal)"),
        ({"efa_faults": 2}, "a bad link: its EFAs count 2 faults"),
        ({"sending": 0.8}, "a slow link, its own or its receiver's: its data waits 80%"),
    ],
)
def test_a_nodes_hardware_is_evidence_for_a_late_rank_and_for_a_slow_gang(changes, said):
    def gang(ranks):
        plain = sampled(with_extra(MODEL, 0.1, ranks, from_s=30))
        return with_node(with_node(plain, 0, sending=0.05), 2, **changes)

    assert said in first_named(gang([2]))[2]
    assert said not in first_named(gang([1]))[2]
    _, slowdown = first_slowdown(gang(range(3)))
    assert f"on node 2, {said}" in slowdown.warning
    assert [(each.node, each.rank) for each in slowdown.suspects] == [(2, None)]


def test_a_gang_that_slows_down_as_one_gets_a_warning_after_a_minute_and_names_nobody():
    work = with_extra(LOADER, 0.105, range(3), from_s=30)
    assert first_named(sampled(work)) is None
    at, slowdown = first_slowdown(sampled(work))
    assert 85 <= at <= 95 and not slowdown.suspects
    assert slowdown.warning.startswith(
        "the gang's pace has dropped by 50% and stays down: a step takes 210 ms, and took 105 ms; "
        "the data loader takes 5"
    )


def test_a_drop_that_passes_is_no_slowdown():
    assert first_slowdown(sampled(lambda _, __, at: {MODEL: 0.3 if 30 < at < 75 else 0.1})) is None


def test_a_second_script_is_not_held_to_the_pace_of_the_first():
    def gang():
        slower = with_extra(MODEL, 0.3, [1], work=stages)
        first = islice(sampled(stages, is_pipeline=True), 8)
        return chain(first, sampled(slower, is_pipeline=True))

    assert first_named(gang()) is first_slowdown(gang()) is None
