"""What each fleet needs of the account, whether it is deployed or only configured. No I/O."""

from dataclasses import dataclass, replace

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang_infra.model.fleet_plan import FleetPlan, plan_fleets
from batchgang_infra.model.schema import ClusterConfig


@dataclass(frozen=True)
class Needs:
    fleet: str
    instance_type: str
    max_nodes: int
    vcpus: int
    efas: int
    zone: str
    reservation: str | None
    # These are None while the deploy has yet to make them.
    vpc: str | None
    subnet: str | None
    image: str | None
    nodes_group: str | None
    default_group: str | None
    deployed: FleetInfo | None = None
    plan: FleetPlan | None = None


def fleet_needs(config: ClusterConfig | None, cluster: Cluster | None) -> list[Needs]:
    """A fleet that was edited since its deploy comes twice: as it is, and as it will be."""
    found = {f.name: _deployed(cluster, f) for f in cluster.fleets.values()} if cluster else {}
    undeployed = []
    for wanted in [_configured(config, plan) for plan in plan_fleets(config)] if config else []:
        current = found.get(wanted.fleet)
        if current and _shape(current) == _shape(wanted):
            found[wanted.fleet] = replace(current, plan=wanted.plan)
        else:
            undeployed.append(wanted)
    return [*found.values(), *undeployed]


def _shape(needs: Needs) -> tuple[object, ...]:
    return needs.instance_type, needs.max_nodes, needs.efas, needs.zone, needs.reservation


def _deployed(cluster: Cluster, fleet: FleetInfo) -> Needs:
    return Needs(
        fleet=fleet.name,
        instance_type=fleet.instance_type,
        max_nodes=fleet.max_nodes,
        vcpus=fleet.vcpus,
        efas=fleet.efas,
        zone=fleet.zone,
        reservation=fleet.reservation,
        vpc=cluster.vpc,
        subnet=fleet.subnet,
        image=fleet.image,
        nodes_group=cluster.security_group,
        default_group=cluster.default_security_group,
        deployed=fleet,
    )


def _configured(config: ClusterConfig, plan: FleetPlan) -> Needs:
    return Needs(
        fleet=plan.name,
        instance_type=plan.config.instance_type,
        max_nodes=plan.config.max_nodes,
        vcpus=plan.machine.vcpus,
        efas=plan.efas,
        zone=plan.zone,
        reservation=plan.config.capacity_block or plan.config.capacity_reservation,
        vpc=config.network.vpc_id,
        subnet=config.network.subnets.get(plan.zone),
        image=dict(config.images)[plan.image_kind].uri,
        nodes_group=None,
        default_group=config.network.default_security_group,
        plan=plan,
    )
