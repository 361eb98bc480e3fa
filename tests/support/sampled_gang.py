"""Made-up ranks that move in step, measured by the real profiler. No time passes."""

import random
from bisect import bisect_right
from itertools import accumulate, count

from batchgang_runtime.in_rank.pace import Pace
from batchgang_runtime.in_rank.profiles import Glimpse, Profiler
from batchgang_runtime.protocol.samples import STEP, GpuUse, NodeSample, RankUse, Room

GIB = 2**30
LOADER, MODEL = "data.py:7", "model.py:21"
INTERVAL_S = 5.0
_LOOK_S = 0.05


def healthy(rank, step, at):
    """A rank's step, as seconds by line."""
    return {LOADER: 0.01, MODEL: 0.09}


def with_extra(line, seconds, ranks, *, from_s=0.0, every=1, work=healthy):
    def uneven(rank, step, at):
        usual = work(rank, step, at)
        if rank in ranks and at >= from_s and step % every == 0:
            return {**usual, line: usual.get(line, 0) + seconds}
        return usual

    return uneven


def sampled(work, nodes=3, procs=1, *, seed=0, exchange_s=0.005, is_pipeline=False, starved=None):
    """Yields, for ever, a time and each node's sample."""
    chance, ranks = random.Random(seed), range(nodes * procs)
    profilers, paces = [Profiler(STEP) for _ in ranks], [Pace() for _ in ranks]
    looks_at = [chance.uniform(0, _LOOK_S) for _ in ranks]
    began, due = 0.0, INTERVAL_S

    def measure(rank):
        ends, per_s = paces[rank].take(due)
        if per_s and len(ends) > 1:
            profilers[rank].end_window(ends, 1 / per_s)
        profile = profilers[rank].profile(is_pipeline=is_pipeline)
        waiting = profile and profile.waits[-1]
        return RankUse(
            rank, STEP, paces[rank].count, per_s, waiting, starved and starved[rank], profile
        )

    for step in count():
        parts = [work(rank, step, began) for rank in ranks]
        ended = began + max(sum(each.values()) for each in parts) + exchange_s
        while ended > due:
            uses = list(map(measure, ranks))
            yield due, {n: NodeSample(tuple(uses[n * procs :][:procs])) for n in range(nodes)}
            due += INTERVAL_S
        for rank, spent in enumerate(parts):
            lines, ends = [*spent, ""], list(accumulate(spent.values()))
            while (at := looks_at[rank]) < ended:
                line = lines[bisect_right(ends, at - began)]
                profilers[rank].add(Glimpse(at, _LOOK_S, not line, line == LOADER, line))
                looks_at[rank] += _LOOK_S * chance.uniform(0.7, 1.3)
            paces[rank].note(ended)
        began = ended


def full_sample(ranks, *, busy=0.97, throttled=()):
    """Of a node with a GPU for each rank, of which all could be read."""
    memory = Room(61 * GIB, 80 * GIB)
    gpus = tuple(GpuUse(n, busy, memory, 612.0, 64.0, throttled) for n in range(len(ranks)))
    rooms = Room(400 * GIB, 2000 * GIB), Room(9 * GIB, 900 * GIB), Room(2000 * GIB, 28000 * GIB)
    return NodeSample(tuple(ranks), gpus, 0.31, *rooms, 41e9, 41e9, 0, 0.01)
