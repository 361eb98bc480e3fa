import itertools
import random

import pytest

from batchgang_runtime.diagnosis.check.pairing import Standings, all_rounds, first_rounds
from batchgang_runtime.model.check_summary import PairRate


def search(nodes, rate):
    """`rate` takes a pair and the round."""
    rates, first = [], first_rounds(nodes)

    def measure(pairs, turn):
        members = [node for pair in pairs for node in pair]
        assert len(members) == len(set(members))
        rates.extend(PairRate(a, b, turn, rate({a, b}, turn)) for a, b in pairs)

    for turn, pairs in enumerate(itertools.islice(all_rounds(range(nodes)), first)):
        measure(pairs, turn)
    while pairs := (standings := Standings(range(nodes), rates, first)).next_round():
        measure(pairs, standings.rounds)
    assert standings.rounds <= 8
    return standings


@pytest.mark.parametrize("nodes", range(3, 14))
@pytest.mark.parametrize("slow_rate", [1 / 3, 0])
def test_any_one_or_two_slow_nodes_are_found(nodes, slow_rate):
    for many in (1, 2) if nodes > 3 else (1,):
        for slow in itertools.combinations(range(nodes), many):
            found = search(nodes, lambda pair, _, slow=slow: slow_rate if pair & {*slow} else 1)
            assert found.slow_nodes() == list(slow)


def test_a_thousand_nodes_take_no_more_rounds():
    slow = set(random.Random(0).sample(range(1000), 40))
    found = search(1000, lambda pair, _: 0.3 if pair & slow else 1)
    assert set(found.slow_nodes()) == slow
    assert found.rounds <= 5


@pytest.mark.parametrize("nodes", [3, 4, 7, 8])
def test_a_network_that_slows_as_a_whole_accuses_nobody(nodes):
    for since in range(6):
        assert search(nodes, lambda _, turn, t=since: 0.2 if turn >= t else 1).slow_nodes() == []


@pytest.mark.parametrize("nodes", [3, 4, 7, 8])
def test_a_node_that_was_slow_for_a_while_is_cleared(nodes):
    until = first_rounds(nodes)
    assert search(nodes, lambda pair, t: 0.1 if 1 in pair and t < until else 1).slow_nodes() == []


@pytest.mark.parametrize("nodes", [3, 8])
def test_a_node_that_always_hangs_is_named_though_the_others_slow_down(nodes):
    found = search(nodes, lambda pair, t: 0 if 0 in pair else 1 if t < first_rounds(nodes) else 0.3)
    assert found.slow_nodes() == [0]


def test_one_lucky_pair_or_one_bad_link_accuses_nobody():
    assert search(8, lambda pair, turn: 3 if 0 in pair and turn == 0 else 1).slow_nodes() == []
    assert search(8, lambda pair, _: 0.1 if pair == {0, 7} else 1).slow_nodes() == []


@pytest.mark.parametrize("nodes", range(2, 10))
def test_all_rounds_hold_every_pair_once(nodes):
    pairs = sorted(pair for pairs in all_rounds(range(nodes)) for pair in pairs)
    assert pairs == list(itertools.combinations(range(nodes), 2))
