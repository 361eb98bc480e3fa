"""Whether EC2 will start a fleet's instances: the quota, the zone and the reservation."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.doctor.account import Quota
from batchgang.doctor.finding import Finding, ok, problem, unknown, warning
from batchgang.doctor.needs import Needs
from batchgang_runtime.model.phrases import count

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import CapacityReservationTypeDef

# "Running On-Demand ... instances", by the letters that a type's name starts with.
_QUOTAS = {
    "[acdhimrtz]|i[ms]": ("Standard", "L-1216C47A"),
    "gr?|vt": ("G and VT", "L-DB2E81BA"),
    "p": ("P", "L-417A185B"),
    "dl": ("DL", "L-6E869C2A"),
    "f": ("F", "L-74FC7D96"),
    "hpc": ("HPC", "L-F7808C92"),
    "inf": ("Inf", "L-1945791B"),
    "trn": ("Trn", "L-2C3B7624"),
    "x": ("X", "L-7295265B"),
}
_NOT_YET = ("assessing", "delayed", "payment-pending", "pending", "scheduled")
_SOON = timedelta(hours=24)


def check_quota(aws: Aws, needs: Needs) -> Finding | None:
    if needs.reservation:  # its instances were counted when it was made
        return None
    if (quota := quota_of(needs.instance_type)) is None:
        detail = f"batchgang knows no quota for {needs.instance_type}"
        return unknown(detail, "Look it up under Amazon EC2 in the Service Quotas console.")
    family, code = quota
    vcpus = Quota("ec2", code)
    limit, needed = vcpus.read(aws)[0], needs.max_nodes * needs.vcpus
    detail = f"{limit} on-demand vCPUs of {family} instances"
    if limit >= needed:
        return ok(f"{detail}, of which a full fleet takes {needed}")
    return problem(
        f"{detail} are enough for {limit // needs.vcpus} of {count(needs.max_nodes, 'node')}",
        vcpus.request(aws, needed),
    )


def quota_of(instance_type: str) -> tuple[str, str] | None:
    """The quota's family and code."""
    letters = re.split("[^a-z]", instance_type)[0]
    return next((quota for key, quota in _QUOTAS.items() if re.fullmatch(key, letters)), None)


def check_zone(aws: Aws, needs: Needs) -> Finding:
    pages = aws.ec2.get_paginator("describe_instance_type_offerings").paginate(
        LocationType="availability-zone",
        Filters=[{"Name": "instance-type", "Values": [needs.instance_type]}],
    )
    zones = sorted({each["Location"] for page in pages for each in page["InstanceTypeOfferings"]})
    if needs.zone in zones:
        return ok(f"{needs.zone} offers {needs.instance_type}")
    if not zones:
        detail = f"no zone of {aws.region} offers {needs.instance_type}"
        return problem(detail, "Choose another region or instance_type.")
    return problem(
        f"{needs.zone} does not offer {needs.instance_type}",
        f"Set the fleet's zone to one that does: {', '.join(zones)}.",
    )


def check_reservation(aws: Aws, needs: Needs) -> Finding | None:
    if not needs.reservation:
        return None
    if needs.reservation.startswith("arn:"):
        return unknown(
            "the reservations in a resource group are not looked into",
            f"See that they are active, for {needs.instance_type} and in {needs.zone}.",
        )
    try:
        answer = aws.ec2.describe_capacity_reservations(CapacityReservationIds=[needs.reservation])
        found = answer["CapacityReservations"]
    except ClientError as error:
        if not error_code(error).startswith("InvalidCapacityReservationId"):
            raise
        found = []
    if not found:
        detail = f"this account has no {needs.reservation} in {aws.region}"
        return problem(detail, "Correct the id, or have its owner share it with this account.")
    return _mismatch(found[0], needs) or judge_dates(found[0], datetime.now(timezone.utc))


def _mismatch(reservation: CapacityReservationTypeDef, needs: Needs) -> Finding | None:
    name = needs.reservation
    if (zone := reservation["AvailabilityZone"]) != needs.zone:
        return problem(
            f"{name} is in {zone}, not {needs.zone}", f'Set the fleet\'s zone = "{zone}".'
        )
    if (kind := reservation["InstanceType"]) != needs.instance_type:
        fix = f'Set the fleet\'s instance_type = "{kind}".'
        return problem(f"{name} is for {kind}, not {needs.instance_type}", fix)
    if needs.plan:
        is_block = reservation.get("ReservationType") == "capacity-block"
        if is_block != bool(needs.plan.config.capacity_block):
            key = "capacity_block" if is_block else "capacity_reservation"
            return problem(f"{name} is a {key.replace('_', ' ')}", f"Name it as the fleet's {key}.")
        group = reservation.get("PlacementGroupArn", "").partition("/")[2]
        if group and group != needs.plan.config.placement_group:
            fix = f'Set the fleet\'s placement_group = "{group}".'
            return problem(f"{name} was made in the placement group {group}", fix)
    # One that has not begun, or has ended, counts no instances.
    if reservation["State"] == "active" and reservation["TotalInstanceCount"] < needs.max_nodes:
        total = reservation["TotalInstanceCount"]
        detail = f"{name} holds {count(total, 'instance')}, and max_nodes is {needs.max_nodes}"
        return problem(detail, f"Set the fleet's max_nodes = {total}.")
    return None


def judge_dates(reservation: CapacityReservationTypeDef, now: datetime) -> Finding:
    name, state = reservation["CapacityReservationId"], reservation["State"]
    start, end = reservation.get("StartDate"), reservation.get("EndDate")
    if state in _NOT_YET:
        starts = f" and starts {_when(start)}" if start else ""
        fix = "Submit once it is active; until then jobs wait, and are cancelled in time."
        return warning(f"{name} is {state}{starts}", fix)
    if state != "active" or (end and end <= now):
        detail = f"{name} ended {_when(end)}" if end and end <= now else f"{name} is {state}"
        return problem(detail, "Name another reservation, or remove it to run on demand.")
    if end and end - now < _SOON:
        fix = "Extend it, or see that jobs end or save in time: a Capacity Block's instances are "
        return warning(f"{name} ends {_when(end)}", fix + "terminated 30 minutes before.")
    return ok(f"{name} is active" + (f" until {_when(end)}" if end else ", with no end date"))


def _when(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
