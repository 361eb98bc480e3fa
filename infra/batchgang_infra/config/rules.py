"""Checks of one key against another, and of the config against what AWS offers."""

import functools
import re
import string

import botocore.session

from batchgang_infra.config.explain import did_you_mean, mistake, nearest
from batchgang_infra.model.catalog import catalog
from batchgang_infra.model.fleet_plan import FleetPlan, plan_fleets
from batchgang_infra.model.schema import ClusterConfig, FleetConfig, ImageConfig
from batchgang_infra.model.subnet_plan import USABLE_ADDRESSES, ZONE_LETTERS

_TOO_OLD = ("p2.", "p3.", "p3dn.", "g3.", "g3s.")


def check_rules(config: ClusterConfig) -> None:
    """Raises ConfigError at the first mistake."""
    if config.region not in _regions():
        fix = did_you_mean(nearest(config.region, _regions()))
        raise mistake("region", f"{config.region!r} is not a region with AWS Batch", fix)
    _check_zone("zone", config.zone, config)
    for name, fleet in config.fleets.items():
        _check_fleet(f"fleets.{name}", fleet, config)
    plans = plan_fleets(config)
    for plan in plans:
        _check_against_type(f"fleets.{plan.name}", plan)
    if config.network.vpc_id or config.network.subnets:
        _check_own_network(config, plans)
    else:
        _check_new_network(config, plans)
    _check_shared(config)
    _check_image("images.gpu", config.images.gpu)
    _check_image("images.cpu", config.images.cpu)
    if config.images.cpu.nvcc:
        raise mistake("images.cpu.nvcc", "the CPU image has no CUDA", "Move it to [images.gpu].")


@functools.cache
def _regions() -> list[str]:
    session = botocore.session.get_session()
    return [
        region
        for partition in session.get_available_partitions()
        for region in session.get_available_regions("batch", partition)
    ]


def _check_zone(key: str, zone: str, config: ClusterConfig) -> None:
    letters = string.ascii_lowercase if config.network.vpc_id else ZONE_LETTERS
    if zone not in [config.region + letter for letter in letters]:
        reason = f"{zone!r} is not a zone of {config.region}"
        if re.search(r"-az\d+$", zone):
            fix = "That is a zone's id; `aws ec2 describe-availability-zones` shows its name."
            raise mistake(key, reason, fix)
        letter = zone[-1] if zone.endswith(tuple(letters)) else "a"
        raise mistake(key, reason, did_you_mean(config.region + letter))


def _check_fleet(key: str, fleet: FleetConfig, config: ClusterConfig) -> None:
    if fleet.instance_type.startswith(_TOO_OLD) and not fleet.ami:
        reason = f"Batch's NVIDIA AMI does not support {fleet.instance_type}"
        raise mistake(f"{key}.instance_type", reason, "Use a g4dn, g5, p4d or later type.")
    if fleet.instance_type not in config.known_types:
        raise mistake(
            f"{key}.instance_type",
            f"{fleet.instance_type!r} is not a known instance type",
            f"{did_you_mean(nearest(fleet.instance_type, config.known_types))} "
            "`batchgang instances` lists them; describe another under "
            f'[instance_types."{fleet.instance_type}"].',
        )
    if fleet.zone is not None:
        _check_zone(f"{key}.zone", fleet.zone, config)
    if fleet.keep_warm_minutes and fleet.keep_warm_minutes < 20:
        reason = "Batch keeps instances for 20 minutes at least"
        raise mistake(f"{key}.keep_warm_minutes", reason, "Use 20, or 0 for none.")
    if fleet.timeout and fleet.max_timeout and fleet.timeout > fleet.max_timeout:
        raise mistake(f"{key}.timeout", "it is longer than max_timeout", "Change one of them.")
    if fleet.capacity_block and fleet.capacity_reservation:
        reason = "a fleet cannot have capacity_reservation too"
        raise mistake(f"{key}.capacity_block", reason, "Make a fleet for each.")
    if fleet.capacity_block and fleet.placement_group:
        reason = "a Capacity Block cannot be in a placement group"
        raise mistake(f"{key}.placement_group", reason, "Remove it: AWS places the block.")


def _check_against_type(key: str, plan: FleetPlan) -> None:
    fleet, name = plan.config, plan.config.instance_type
    if fleet.efa and not plan.machine.efas:
        family = name.partition(".")[0] + "."
        with_efa = [each for each, machine in catalog().items() if machine.efas]
        best = next((each for each in with_efa if each.startswith(family)), nearest(name, with_efa))
        raise mistake(f"{key}.efa", f"{name} has no EFA", f"Remove it to use TCP, or use {best}.")
    if fleet.capacity_block and name in catalog() and not name.startswith("p"):
        reason = f"Capacity Blocks are not sold for {name}"
        raise mistake(f"{key}.capacity_block", reason, did_you_mean("capacity_reservation"))
    line_gb_s = plan.machine.network_gbit_s / 8
    if fleet.min_bandwidth and fleet.min_bandwidth > line_gb_s:
        raise mistake(
            f"{key}.min_bandwidth",
            f"no job could pass it, as {name} sustains {line_gb_s:g} GB/s",
            f"It is in GB/s, not Gbit/s: use less than {line_gb_s:g}.",
        )


def _check_new_network(config: ClusterConfig, plans: list[FleetPlan]) -> None:
    if config.network.default_security_group:
        reason = "it is only for your own VPC"
        raise mistake("network.default_security_group", reason, "Remove it, or add vpc_id.")
    free: dict[str, int] = {}
    for plan in plans:
        left = free.get(plan.zone, USABLE_ADDRESSES - 1)  # one is the file system's
        free[plan.zone] = left - plan.config.max_nodes * plan.addresses_per_node
        if free[plan.zone] < 0:
            raise mistake(
                f"fleets.{plan.name}.max_nodes",
                f"a node takes {plan.addresses_per_node} addresses, and the subnet in "
                f"{plan.zone} has {left} left",
                f"Use at most {left // plan.addresses_per_node}, another zone or your own subnets.",
            )


def _check_own_network(config: ClusterConfig, plans: list[FleetPlan]) -> None:
    network = config.network
    if not network.vpc_id:
        raise mistake("network.vpc_id", "missing", "Add the VPC that holds network.subnets.")
    if network.cidr:
        raise mistake("network.cidr", "it is only for a new VPC", "Remove it, or vpc_id.")
    for zone in network.subnets:
        _check_zone(f"network.subnets.{zone}", zone, config)
    for plan in plans:
        if plan.zone not in network.subnets:
            reason = f"fleet {plan.name} is in {plan.zone}, which has no subnet here"
            raise mistake("network.subnets", reason, f'Add {plan.zone} = "subnet-...".')
        if plan.efas and not network.default_security_group:
            raise mistake(
                "network.default_security_group",
                f"missing; Batch puts the containers of EFA fleet {plan.name} in that group",
                f"Add the id of the group named default in {network.vpc_id}.",
            )


def _check_shared(config: ClusterConfig) -> None:
    shared = config.shared
    allowed = {
        "none": (),
        "efs": ("id", "security_group", "create_mount_targets") if shared.id else (),
        "lustre": ("id", "mount_name", "security_group"),
    }[shared.type]
    for key in sorted(shared.model_fields_set - {"type", *allowed}):
        what = f'type = "{shared.type}"' + (
            "" if shared.id or shared.type != "efs" else " with no id"
        )
        raise mistake(f"shared.{key}", f"it has no meaning for {what}", "Remove it.")
    if shared.type == "lustre":
        for key in ("id", "mount_name"):
            if not getattr(shared, key):
                fix = "`aws fsx describe-file-systems` shows it."
                raise mistake(f"shared.{key}", "missing", fix)


def _check_image(key: str, image: ImageConfig) -> None:
    if image.uri:
        for other in sorted(image.model_fields_set - {"uri"}):
            reason = "a prebuilt image (uri) is used as it is"
            raise mistake(f"{key}.{other}", reason, "To add to an image, name it as base instead.")
