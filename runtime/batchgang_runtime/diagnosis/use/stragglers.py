"""Finds the ranks that the others keep waiting for.

Ranks move in step, so the late one is the one that waits least, by just the time that the gang
loses. Each rank measures that share by its own clock.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import fmean, median, median_high, median_low
from typing import NamedTuple

from batchgang_runtime.diagnosis.use.evidence import Samples, evidence_by_node, starvation
from batchgang_runtime.model.phrases import numbered, short_duration
from batchgang_runtime.model.timeline import Straggler
from batchgang_runtime.protocol.samples import STEP, WINDOWS, Profile, RankUse

_LEAST_LAG = 0.12  # a rank that is 30% slower lags by 0.23
_STANDARD_ERRORS = 6  # that chance does not reach among 8,000 ranks in a week
_LEAST_SLOWDOWN = 1.15
_LEAST_OWN_SLOWDOWN = 1.2  # beyond that of the other ranks
_BASELINE_WINDOWS = 2
_LOADED_MACHINE = 0.03  # of most ranks' time, spent waiting for a core
_ALSO_RUN_THERE = 0.02  # of their time, by the others
_MOST_PEERS = 64  # whose lines are compared
_WINDOW_S = 5.0  # at least
_MOST_SCATTER = 0.2  # of the share that a rank waits in one step
_MEMORY = 24  # windows, of a running mean


class _Rank(NamedTuple):
    node: int
    use: RankUse
    profile: Profile
    has_chores: bool  # scripts give them to rank 0, or to each node's first


@dataclass(frozen=True)
class _Usual:
    """A rank that is not late. The higher median is one even if half the ranks are."""

    waits: list[float]
    waiting: float
    usual_waiting: float
    loading: float
    starved: float
    lines: Mapping[str, float]

    @classmethod
    def among(cls, ranks: Sequence[_Rank]) -> "_Usual":
        profiles = [each.profile for each in ranks]
        waiting = median_high(each.waiting for each in profiles)
        on_time = [each for each in ranks if each.profile.waiting >= waiting][:_MOST_PEERS]
        lines: dict[str, float] = defaultdict(float)
        for each in on_time:
            for line, share in each.profile.lines.items():
                lines[line] += share / len(on_time)
        return cls(
            [median_high(each) for each in zip(*(p.waits for p in profiles), strict=True)],
            waiting,
            median_high(each.usual_waiting for each in profiles),
            median(each.profile.loading for each in on_time),
            median(each.use.starved or 0.0 for each in on_time),
            lines,
        )


class _Growth(NamedTuple):
    """Of the work in one of a rank's steps, since it began."""

    times: float
    seconds: float


class StragglerSearch:
    """One for each start of the ranks. It remembers how each rank began."""

    def __init__(self) -> None:
        self._baselines: dict[tuple[int, str], Profile] = {}  # by rank and unit
        self._numbers: dict[tuple[int, str], int] = {}
        self._lasting_lags: dict[int, tuple[int, float]] = {}  # by rank, with its latest window
        self._scatter = 0.0

    def late_ranks(self, samples: Samples) -> list[Straggler]:
        """Returns the stragglers, beginning with the one that costs the gang most."""
        uses = [(node, use) for node, sample in samples.items() for use in sample.ranks]
        firsts = {0, *(each.ranks[0].rank for each in samples.values() if len(each.ranks) > 1)}
        profiled = [_Rank(n, u, u.profile, u.rank in firsts) for n, u in uses if u.profile]
        for each in profiled:
            self._note_start(each)
        ranks = [each for each in profiled if _is_whole(each.profile)]
        if len(ranks) < max(2, len(uses) / 2):
            return []
        usual, of_nodes = _Usual.among(ranks), evidence_by_node(samples)
        is_pipeline = any(each.profile.is_pipeline for each in ranks)
        scatter = self._note_scatter(ranks)
        self._note_lags(ranks, usual)

        @cache  # it is dear, and only pipelines and ranks with chores need it
        def usual_growth() -> _Growth:
            return _Growth(*map(median_low, zip(*map(self._growth, ranks), strict=True)))

        found = []
        for each in ranks:
            late = None if is_pipeline else _against_peers(each, usual)
            if late and not self._is_beyond_chance(each, usual, scatter):
                continue
            if is_pipeline or (late and _does_chores(each, usual)):
                late = self._against_its_start(each, usual, usual_growth())
            if late:
                evidence = _evidence(each, usual) + of_nodes.get(each.node, [])
                found.append(Straggler(each.node, each.use.rank, *late, tuple(evidence)))
        return sorted(found, key=lambda each: -each.lost_share)

    def _note_start(self, rank: _Rank) -> None:
        """Its baseline is the best of its first profiles, as the very first steps are slow."""
        profile, key = rank.profile, (rank.use.rank, rank.use.unit)
        if profile.number < self._numbers.get(key, 0):  # the command has gone on to another script
            self._baselines.pop(key, None)
        self._numbers[key] = profile.number
        if len(profile.step_s) >= _BASELINE_WINDOWS:
            best = self._baselines.setdefault(key, profile)
            if profile.number <= WINDOWS and fmean(profile.step_s) <= fmean(best.step_s):
                self._baselines[key] = profile

    def _note_scatter(self, ranks: Sequence[_Rank]) -> float:
        """About the standard deviation of a window's waits. One change of level adds nothing."""
        some = ranks[:: len(ranks) // _MOST_PEERS + 1]
        latest = median(abs(b - a) for each in some for a, b in pairwise(each.profile.waits))
        self._scatter += (latest - self._scatter) / (_MEMORY if self._scatter else 1)
        return max(latest, self._scatter)

    def _note_lags(self, ranks: Sequence[_Rank], usual: _Usual) -> None:
        """Adds each rank's latest window, once, to the running mean of its lag."""
        for each in ranks:
            number, lasting = self._lasting_lags.get(each.use.rank, (0, 0.0))
            if each.profile.number != number:
                lasting += (usual.waits[-1] - each.profile.waits[-1] - lasting) / _MEMORY
                self._lasting_lags[each.use.rank] = each.profile.number, lasting

    def _is_beyond_chance(self, rank: _Rank, usual: _Usual, scatter: float) -> bool:
        """Long steps of uneven length give a profile few cases, and then a lag must last."""
        own, (_, lasting) = rank.profile, self._lasting_lags.get(rank.use.rank, (0, 0.0))
        steps = max(_WINDOW_S / max(_step_s(own), 1e-6), 1)  # in a window
        chance = _STANDARD_ERRORS * min(scatter, _MOST_SCATTER / math.sqrt(steps))
        is_plain = usual.waiting - own.waiting >= chance / math.sqrt(WINDOWS)
        return is_plain or lasting >= max(_LEAST_LAG, chance / math.sqrt(2 * _MEMORY))

    def _growth(self, rank: _Rank) -> _Growth:
        first, work_s = self._baselines[rank.use.rank, rank.use.unit], _work_s(rank.profile)
        least_s = max(0.05 * _step_s(first), 1e-6)  # below which its work is mostly noise
        return _Growth(max(work_s, least_s) / max(_work_s(first), least_s), work_s - _work_s(first))

    def _against_its_start(
        self, rank: _Rank, usual: _Usual, usual_growth: _Growth
    ) -> tuple[float, str] | None:
        """For ranks whose work is uneven by design: only one that has slowed the gang is late."""
        now, first = rank.profile, self._baselines[rank.use.rank, rank.use.unit]
        before_s, step_s = _step_s(first), _step_s(now)
        if not before_s or not _in_most(each >= _LEAST_SLOWDOWN * before_s for each in now.step_s):
            return None
        growth = self._growth(rank)
        more_work_s = growth.seconds - usual_growth.seconds - _lag_by_load(rank, usual) * step_s
        is_the_cause = more_work_s >= max((step_s - before_s) / 2, _LEAST_LAG * step_s)
        if not is_the_cause or growth.times < _LEAST_OWN_SLOWDOWN * usual_growth.times:
            return None
        earlier = {line: share * before_s / step_s for line, share in first.lines.items()}
        return round(1 - before_s / step_s, 3), _line_beyond(now, earlier)


def _against_peers(rank: _Rank, usual: _Usual) -> tuple[float, str] | None:
    """Returns the share of time that it costs the gang, and its line."""
    own, lag = rank.profile, usual.waiting - rank.profile.waiting
    if lag < _LEAST_LAG:  # nearly every rank, so this comes before any other work
        return None
    chance = math.sqrt(max(usual.waiting * (1 - usual.waiting), 0) / max(own.looks, 1))
    if lag - _lag_by_load(rank, usual) < max(_LEAST_LAG, _STANDARD_ERRORS * chance):
        return None
    lags = [theirs - its for theirs, its in zip(usual.waits, own.waits, strict=True)]
    if not _in_most(each >= _LEAST_LAG / 2 for each in lags):
        return None
    is_late_in_usual_steps = usual.usual_waiting - own.usual_waiting >= _LEAST_LAG
    # A loader's workers deliver in bursts, so a slow one holds up only every few steps. So does
    # an evaluation, which is rank 0's.
    has_bursts = rank.use.rank != 0 and own.loading - usual.loading >= _LEAST_LAG
    if is_late_in_usual_steps or has_bursts:
        return round(median(lags), 3), _line_beyond(own, usual.lines)  # the first may be healthy
    return None


def _is_whole(profile: Profile) -> bool:
    return len(profile.waits) == len(profile.step_s) == WINDOWS


def _in_most(windows: Iterable[bool]) -> bool:
    return sum(windows) >= WINDOWS - 1


def _step_s(profile: Profile) -> float:
    return median_low(profile.step_s)


def _work_s(profile: Profile) -> float:
    return (1 - profile.usual_waiting) * _step_s(profile)


def _lag_by_load(rank: _Rank, usual: _Usual) -> float:
    """Where every rank is short of cores, which of them is shortest is the scheduler's whim."""
    if usual.starved < _LOADED_MACHINE:
        return 0.0
    return max((rank.use.starved or 0.0) - usual.starved, 0.0)


def _does_chores(rank: _Rank, usual: _Usual) -> bool:
    """Such as logging at every step, in lines that the other ranks do not run."""
    if not rank.has_chores or rank.profile.loading - usual.loading >= _LEAST_LAG / 2:
        return False
    lines = rank.profile.lines.items()
    alone = sum(share for line, share in lines if usual.lines.get(line, 0) < _ALSO_RUN_THERE)
    return usual.waiting - rank.profile.waiting - alone < _LEAST_LAG


def _line_beyond(profile: Profile, expected: Mapping[str, float]) -> str:
    lines = profile.lines
    return max(lines, key=lambda line: lines[line] - expected.get(line, 0.0), default="")


def _evidence(rank: _Rank, usual: _Usual) -> list[str]:
    found = []
    if (loading := rank.profile.loading) - usual.loading >= _LEAST_LAG / 2:
        found.append(
            f"its data loader takes {loading:.0%} of its time, others' {usual.loading:.0%}"
        )
    is_alone = (rank.use.starved or 0.0) >= 2 * usual.starved
    return found + (starvation(rank.use.starved) if is_alone else [])


def straggler_warning(late: Sequence[Straggler], samples: Samples) -> str:
    worst, ranks = late[0], [each.rank for each in late if each.rank is not None]
    who = f"{numbered('rank', ranks)} ({numbered('node', (each.node for each in late))})"
    text = f"{who} {'is a straggler' if len(ranks) == 1 else 'are stragglers'}: "
    text += f"the gang loses {worst.lost_share:.0%} of its time"
    use = next(each for each in samples[worst.node].ranks if each.rank == worst.rank)
    if use.unit == STEP and use.per_s:
        text += f", {short_duration(worst.lost_share / use.per_s)} a step"
    if worst.place:
        text += f". Rank {worst.rank} spends it at {worst.place}"
    return "; ".join([text, *worst.evidence])
