"""What deploying the config would do to the jobs that a fleet has now. No I/O."""

from collections.abc import Iterator, Sequence

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.doctor.finding import Finding, problem, unknown, warning
from batchgang_infra.config.load import Project
from batchgang_infra.host.fingerprint import hosts_fingerprint
from batchgang_infra.host.user_data import setup_version
from batchgang_infra.model.fleet_plan import FleetPlan, plan_fleets
from batchgang_infra.model.schema import ClusterConfig
from batchgang_runtime.model.phrases import count, shorten


def judge_edits(
    project: Project, cluster: Cluster, fleet: FleetInfo, job_ids: Sequence[str]
) -> Finding | None:
    if not job_ids:
        return None
    config = project.config
    plan = next((each for each in plan_fleets(config) if each.name == fleet.name), None)
    jobs = f"{count(len(job_ids), 'unfinished job')} ({shorten(', '.join(job_ids), 80)})"
    fix = f"Deploy once `batchgang ls --fleet {fleet.name}` shows none unfinished."
    if cuts := [*_of_the_cluster(config, cluster), *_of_the_fleet(project, plan, fleet)]:
        return problem(f"a deploy would cut off {jobs}: it {'; it '.join(cuts)}", fix)
    if not fleet.hosts:  # the first release's description says too little
        detail = f"version 0.1.0 deployed this fleet, so an edit may cut off {jobs} unseen"
        if plan and _gets_new_hosts(project, plan, fleet):
            detail += "; a deploy would at least bring new hosts, which leaves a job 5 days to end"
        return unknown(detail, f"{fix}\nOr check that `cdk diff` replaces and removes nothing.")
    if cluster.nat_zone not in (None, config.zone):
        return warning(f"a deploy would move the NAT, and drop the connections of {jobs}", fix)
    if plan and _gets_new_hosts(project, plan, fleet):
        return warning(f"a deploy would bring new hosts, and leave {jobs} 5 days to end", fix)
    return None


def _of_the_cluster(config: ClusterConfig, cluster: Cluster) -> Iterator[str]:
    def changes(key: str, wanted: str | None, deployed: str | None) -> bool:
        return wanted != deployed if wanted else key in cluster.given

    if changes("bucket", config.storage.bucket, cluster.bucket):
        yield "takes the bucket away"
    if cluster.shared != "none" and (
        config.shared.type != cluster.shared
        or changes("file_system", config.shared.id, cluster.file_system)
    ):
        yield "takes /shared away"
    if changes("vpc", config.network.vpc_id, cluster.vpc):
        yield "changes the VPC"


def _of_the_fleet(project: Project, plan: FleetPlan | None, fleet: FleetInfo) -> Iterator[str]:
    if plan is None:
        yield "removes the fleet"
        return
    subnet = project.config.network.subnets.get(plan.zone, fleet.subnet)
    if (plan.zone, subnet) != (fleet.zone, fleet.subnet):
        yield "moves the fleet"
    if fleet.environment_kind:
        is_another_kind = plan.environment_kind != fleet.environment_kind
    else:  # the first release's description tells only this much
        reserved = plan.config.capacity_block or plan.config.capacity_reservation
        was, will_be = (fleet.efas, fleet.reservation), (plan.efas, reserved)
        is_another_kind = list(map(bool, was)) != list(map(bool, will_be))
    if is_another_kind or (plan.config.capacity_block and _gets_new_hosts(project, plan, fleet)):
        yield "replaces the compute environment"


def _gets_new_hosts(project: Project, plan: FleetPlan, fleet: FleetInfo) -> bool:
    config, extra = project.config, project.user_data.get(plan.name)
    if fleet.hosts:
        return hosts_fingerprint(plan, config, extra) != fleet.hosts
    reserved = plan.config.capacity_block or plan.config.capacity_reservation
    is_the_same = (plan.config.instance_type, reserved) == (fleet.instance_type, fleet.reservation)
    return not is_the_same or setup_version(plan, config, extra) > 1
