"""Which pairs of nodes to measure next, and which nodes that shows to be slow. No I/O.

A ring runs at its slowest link's pace on every node alike, so only pairs can point at one. A node
is good once it has been in a fast pair. The others are paired with good ones until the
measurements agree, in at most eight rounds however many nodes there are.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from batchgang_runtime.model.check_summary import PairRate

_FAST_SHARE = 0.6  # of the best pairs' rate
_SECOND_LOOKS = 4
_AGREEING = 3  # slow measurements beside good nodes, which name a node

Pair = tuple[int, int]


def all_rounds(nodes: Sequence[int]) -> Iterator[list[Pair]]:
    """A round robin: every pair once, and no node twice in a round. `nodes` is in order."""
    last = len(nodes) + len(nodes) % 2 - 1
    for turn in range(last):
        facing = (((turn + step) % last, (turn - step) % last) for step in range(1, last // 2 + 1))
        places = (sorted(pair) for pair in [(turn, last), *facing] if max(pair) < len(nodes))
        yield [(nodes[a], nodes[b]) for a, b in places]


def first_rounds(nodes: int) -> int:
    """Enough to bring two good nodes together, and every node into a pair, when two are slow."""
    return 3 if nodes <= 5 else 2


class Standings:
    def __init__(self, nodes: Sequence[int], rates: Sequence[PairRate], first_rounds: int) -> None:
        self._rates = rates
        self._first_rounds = first_rounds
        self.rounds = 1 + max((each.round for each in rates), default=-1)
        first = sorted((each.gb_s for each in rates if each.round < first_rounds), reverse=True)
        # Among many pairs the very best may be a fluke.
        self._fast_gb_s = _FAST_SHARE * first[len(first) // 20] if first else 0.0
        fast = [each for each in rates if self._is_fast(each)]
        self.good = {node for each in fast for node in (each.a, each.b)}
        self.suspects = [node for node in nodes if node not in self.good]
        self.usual_gb_s = statistics.median(each.gb_s for each in fast) if fast else 0.0
        self._beside_good: dict[int, list[PairRate]] = defaultdict(list)
        for each in rates:
            for node, partner in ((each.a, each.b), (each.b, each.a)):
                if partner in self.good:
                    self._beside_good[node].append(each)

    def next_round(self) -> list[Pair]:
        """Empty when there is no more to learn."""
        if not self.good or not self.suspects:
            return []
        looks = self.rounds - self._first_rounds
        open_cases = [node for node in self.suspects if not self._is_proved_slow(node)]
        if not open_cases or looks >= _SECOND_LOOKS:
            done = self._last_control() is not None or looks > _SECOND_LOOKS
            return [] if done else [self._best_pair()]
        free, pairs = sorted(self.good), []
        for suspect in open_cases[: len(free)]:
            met = [each.a + each.b - suspect for each in self._beside_good[suspect]]
            free.remove(partner := min(free, key=met.count))
            pairs.append((min(suspect, partner), max(suspect, partner)))
        return pairs + ([(free[0], free[1])] if len(free) > 1 else [])

    def slow_nodes(self) -> list[int]:
        """Names slow nodes only if good ones were still fast, as the whole network can slow."""
        control = self._last_control()
        if control is None or not control.gb_s:
            return []
        proved = [node for node in self.suspects if self._is_proved_slow(node)]
        if self._is_fast(control):
            return proved
        # A slower network does not explain a node with which nothing ever worked.
        return [node for node in proved if not any(each.gb_s for each in self.rates_of(node))]

    def rates_of(self, node: int) -> list[PairRate]:
        return self._beside_good[node]

    def _is_fast(self, rate: PairRate) -> bool:
        return rate.gb_s > 0 and rate.gb_s >= self._fast_gb_s

    def _is_proved_slow(self, node: int) -> bool:
        rates = self._beside_good[node]
        partners = {each.a + each.b - node for each in rates}
        looked_again = any(each.round >= self._first_rounds for each in rates)
        return len(rates) >= _AGREEING and len(partners) > 1 and looked_again

    def _last_control(self) -> PairRate | None:
        if self.rounds <= self._first_rounds:
            return None
        last = (each for each in self._rates if each.round == self.rounds - 1)
        controls = (each for each in last if {each.a, each.b} <= self.good)
        return max(controls, key=lambda each: each.gb_s, default=None)

    def _best_pair(self) -> Pair:
        best = max(self._rates, key=lambda each: each.gb_s)
        return best.a, best.b
