"""The gang's use in a few figures, and what is amiss on each node."""

from collections.abc import Iterable, Sequence
from statistics import median_low

from batchgang_runtime.diagnosis.use.evidence import Samples, throttling
from batchgang_runtime.diagnosis.use.shortages import idle_in, is_low, rooms_of
from batchgang_runtime.model.live import GangUse
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.timeline import Straggler
from batchgang_runtime.protocol.samples import COLLECTIVE, STEP, NodeSample


def gang_use(samples: Samples) -> GangUse:
    uses = [use for each in samples.values() for use in each.ranks]
    busy = mean(gpu.busy for each in samples.values() for gpu in each.gpus)
    waiting = mean(use.waiting for use in uses)
    for unit in (STEP, COLLECTIVE):
        if paced := [(u.count, u.per_s) for u in uses if u.unit == unit and u.per_s is not None]:
            counts, paces = zip(*paced, strict=True)
            return GangUse(unit, median_low(counts), median_low(paces), busy, waiting)
    return GangUse(gpu_busy=busy, waiting=waiting)


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are known."""
    known = [each for each in values if each is not None]
    return round(sum(known) / len(known), 3) if known else None


def least_waiting(sample: NodeSample) -> float | None:
    return min((use.waiting for use in sample.ranks if use.waiting is not None), default=None)


def concerns(sample: NodeSample, late: Sequence[Straggler]) -> tuple[str, ...]:
    """`late` are those of its node."""
    found = []
    if ranks := [each.rank for each in late if each.rank is not None]:
        found.append(
            f"{numbered('rank', ranks)} late" + f" at {late[0].place}" * bool(late[0].place)
        )
    elif late:
        found.append("slows the gang")
    found += (f"{name} {r.share:.0%} full" for name, r in rooms_of(sample).items() if is_low(r))
    found += throttling(sample)
    if idle := idle_in(sample):
        found.append(f"{numbered('GPU', idle)} idle")
    if sample.efa_faults:
        found.append(count(sample.efa_faults, "EFA fault"))
    return tuple(found)
