"""What ends a job that does not end itself: a time limit, a cost cap, a Capacity Block's end."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from batchgang.aws.cluster import FleetInfo
from batchgang.aws.errors import BOTO_ERRORS
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.features import Features, lacks
from batchgang.submit.spec import LONGEST_TIMEOUT_S, SHORTEST_TIMEOUT_S, JobSpec
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.limits import COST_CAP, NODE_PRICE, CostCap, block_margin_s
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.phrases import count, duration


def with_limits(
    spec: JobSpec, fleet: FleetInfo, options: JobOptions, node_price: float | None
) -> tuple[JobSpec, list[str]]:
    """Also returns what to tell the user. Raises ConfigError. No I/O."""
    timeout_s, notices = _time_limit_s(spec, fleet), []
    variables = {} if node_price is None else {NODE_PRICE: repr(node_price)}
    cap = None if spec.max_cost is None else _cap(spec.max_cost, spec, fleet, options, node_price)
    if timeout_s and not spec.timeout_s and not (cap and cap.seconds <= timeout_s):
        notices.append(f"the fleet's time limit is {duration(timeout_s)}; --timeout sets another")
    if cap:
        variables[COST_CAP] = repr(cap.usd)
        working_s = cap.working_s(options)
        end = f"so the job is stopped after {duration(working_s)}, in time to save and upload"
        if timeout_s and timeout_s < working_s:
            end = f"but the time limit ends the job first, after {duration(timeout_s)}"
        notices.append(f"--max-cost ${cap.usd:,.10g} pays for {duration(cap.seconds)}, {end}")
        # In case the main node is too broken to keep the cap.
        timeout_s = min(timeout_s or LONGEST_TIMEOUT_S, math.floor(cap.seconds))
    return replace(spec, timeout_s=timeout_s, variables={**spec.variables, **variables}), notices


def tell_of_the_block(
    aws: Aws, fleet: FleetInfo, options: JobOptions, features: Features, notices: Notices
) -> None:
    """Only a notice, as the block may be extended before the job gets there."""
    if not (fleet.reservation or "").startswith("cr-"):
        return
    with suppress(*BOTO_ERRORS, LookupError):
        found = aws.ec2.describe_capacity_reservations(
            CapacityReservationIds=[fleet.reservation or ""]
        )["CapacityReservations"][0]
        if found["ReservationType"] != "capacity-block":
            return
        left_s = found["EndDate"].timestamp() - time.time()
        ends = f"the fleet's Capacity Block ends at {found['EndDate']:%Y-%m-%d %H:%M} UTC"
        if lacks(features, "block_end"):
            notices.warn(f"{ends}, and cuts the job off. After `cdk deploy --all` it stops in time")
        elif (working_s := left_s - block_margin_s(options)) > 0:
            notices.say(f"{ends}, so the job is stopped in {duration(working_s)} at the latest")
        else:
            notices.warn(f"{ends}, so the job will be stopped as soon as it starts")


def _time_limit_s(spec: JobSpec, fleet: FleetInfo) -> int | None:
    most_s = fleet.max_timeout_s
    if not (spec.timeout_s and most_s and spec.timeout_s > most_s):
        return spec.timeout_s or fleet.timeout_s
    if not spec.submission:  # a job of batchgang's own, whose limit is only an upper bound
        return most_s
    raise ConfigError(
        f"the job's time limit is {duration(spec.timeout_s)}, but fleet {fleet.name} allows "
        f"{duration(most_s)}",
        "Give a shorter --timeout, or raise max_timeout in batchgang.toml and deploy.",
    )


def _cap(
    usd: float, spec: JobSpec, fleet: FleetInfo, options: JobOptions, node_price: float | None
) -> CostCap:
    if node_price is None:
        why = f"AWS's price list did not give one for {fleet.instance_type}"
        fix = "Check that you may call pricing:GetProducts, or limit the job with --timeout."
        if fleet.reservation:
            why = f"fleet {fleet.name} is reserved capacity, which is paid for jobs or no jobs"
            fix = "Limit the job with --timeout."
        raise ConfigError(f"--max-cost needs a price, but {why}", fix)
    cap = CostCap(usd, node_price * spec.size.total)
    if cap.working_s(options) <= 0 or cap.seconds < SHORTEST_TIMEOUT_S:
        raise ConfigError(
            f"--max-cost ${usd:,.10g} pays for only {duration(cap.seconds)} of "
            f"{count(spec.size.total, 'node')} at ${cap.usd_per_hour:,.2f} per hour, "
            "which stopping and uploading would take",
            "Raise it. In a shell, write the amount without a $.",
        )
    return cap
