"""One instance type with its launch template, compute environment, queue and job definition."""

from dataclasses import dataclass

from aws_cdk import Annotations, Duration
from aws_cdk import aws_batch as batch
from constructs import Construct

from batchgang_infra.config.load import Project
from batchgang_infra.constructs.access import Access
from batchgang_infra.constructs.compute_environment import compute_environment
from batchgang_infra.constructs.governance import cost_tags, tag
from batchgang_infra.constructs.job_definition import job_definition
from batchgang_infra.constructs.launch_template import launch_template
from batchgang_infra.constructs.network import Subnets
from batchgang_infra.constructs.storage import Stores
from batchgang_infra.host.fingerprint import hosts_fingerprint
from batchgang_infra.host.user_data import NEWEST_SETUP, setup_version, user_data
from batchgang_infra.model.fleet_plan import FleetPlan
from batchgang_infra.names import CLUSTER_VARIABLE, FLEET_TAG, SCRATCH_PATH, SHARED_PATH, Names
from batchgang_runtime.model.variables import SCRATCH_DIR, SHARED_DIR

_SHORTEST_WAIT_MINUTES = 10


@dataclass(frozen=True)
class Commons:
    """What a cluster's fleets share."""

    project: Project
    subnets: Subnets
    security_group: str
    stores: Stores
    access: Access
    shared_volume: batch.CfnJobDefinition.VolumesProperty | None


class Fleet(Construct):
    def __init__(
        self, scope: Construct, id: str, *, plan: FleetPlan, image: str, commons: Commons
    ) -> None:
        super().__init__(scope, id)
        config = commons.project.config
        self.plan = plan
        self.image = image
        self.name = Names(config.name).fleet(plan.name)  # of the queue and the job definition
        tag(self, {FLEET_TAG: plan.name})
        tags = {**cost_tags(config), FLEET_TAG: plan.name}
        extra = commons.project.user_data.get(plan.name)
        self.hosts_fingerprint = hosts_fingerprint(plan, config, extra)

        self.launch_template = launch_template(
            self,
            plan,
            security_group=commons.security_group,
            user_data=user_data(plan, config, extra),
            tags=tags,
        )
        self.compute_environment = compute_environment(
            self,
            plan,
            template=self.launch_template,
            subnet=commons.subnets.by_zone[plan.zone],
            security_group=commons.security_group,
            host_profile=commons.access.host_profile.instance_profile_arn,
            tags={"Name": self.name, **tags},
        )
        self.queue = self._queue()
        variables = {
            "AWS_REGION": config.region,
            "AWS_DEFAULT_REGION": config.region,
            CLUSTER_VARIABLE: config.name,
            "BATCHGANG_BUCKET": commons.stores.bucket,
            SCRATCH_DIR: SCRATCH_PATH,
            **({SHARED_DIR: SHARED_PATH} if commons.shared_volume else {}),
            **plan.expectations,
        }
        self.job_definition = job_definition(
            self,
            plan,
            name=self.name,
            image=image,
            job_role=commons.access.job_role.role_arn,
            log_group=commons.stores.log_group,
            variables=variables,
            shared_volume=commons.shared_volume,
            shell=config.access.shell,
        )
        if plan.tcp_notice:
            Annotations.of(self).add_info(plan.tcp_notice)
        if not plan.config.host_setup and setup_version(plan, config, extra) < NEWEST_SETUP:
            is_block = plan.config.capacity_block
            cost = "replaces its compute environment" if is_block else "needs a shorter user_data"
            Annotations.of(self).add_info(
                f"The hosts of fleet {plan.name} do not pull the image at boot. "
                f"Set host_setup = {NEWEST_SETUP} for that, which {cost}."
            )
        for key, warning in plan.warnings.items():
            Annotations.of(self).add_warning_v2(f"batchgang:{key}", warning)

    def _queue(self) -> batch.JobQueue:
        # A job that can never start would block the queue, with part of its gang billing.
        reason = batch.JobStateTimeLimitActionsReason
        waits = {
            reason.INSUFFICIENT_INSTANCE_CAPACITY: self.plan.config.capacity_wait_minutes,
            reason.COMPUTE_ENVIRONMENT_MAX_RESOURCE: _SHORTEST_WAIT_MINUTES,
            reason.JOB_RESOURCE_REQUIREMENT: _SHORTEST_WAIT_MINUTES,
        }
        environment = (
            batch.ManagedEc2EcsComputeEnvironment.from_managed_ec2_ecs_compute_environment_arn(
                self, "Environment", self.compute_environment.ref
            )
        )
        return batch.JobQueue(
            self,
            "Queue",
            job_queue_name=self.name,
            compute_environments=[
                batch.OrderedComputeEnvironment(compute_environment=environment, order=1)
            ],
            job_state_time_limit_actions=[
                batch.JobStateTimeLimitAction(reason=why, max_time=Duration.minutes(minutes))
                for why, minutes in waits.items()
            ],
        )
