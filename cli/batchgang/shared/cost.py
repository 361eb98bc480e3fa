"""Which fleet reaches /shared for the least money, and what that costs. No I/O."""

from collections.abc import Mapping

from batchgang.aws.cluster import FleetInfo
from batchgang.watch.explain.words import dollars
from batchgang_runtime.model.phrases import duration


def cheapest(prices: Mapping[FleetInfo, float | None]) -> FleetInfo:
    """A fleet whose price is unknown wins if it is smaller than the cheapest of the others."""
    priced = {fleet: price for fleet, price in prices.items() if price is not None}
    best = sorted(priced, key=lambda fleet: (priced[fleet], fleet.name))[:1]
    unpriced = [fleet for fleet in prices if fleet not in priced]
    return min([*best, *unpriced], key=lambda fleet: (fleet.gpus, fleet.vcpus))


def describe_cost(
    fleet: FleetInfo, usd_per_hour: float | None, timeout_s: int, keep_warm_minutes: int | None
) -> str:
    rate = "in your reservation" if fleet.reservation else "at a price that AWS did not tell"
    if usd_per_hour is not None:
        rate = f"at {dollars(usd_per_hour)} an hour"
    warm = "any time that the fleet keeps it warm afterwards"
    if keep_warm_minutes:
        warm = f"the {duration(keep_warm_minutes * 60)} that the fleet keeps it warm afterwards"
    return (
        f"this takes a job of at most {duration(timeout_s)} "
        f"on one {fleet.instance_type} of fleet {fleet.name}, {rate}\n"
        f"the minutes that a host takes to start are billed too, as is {warm}"
    )
