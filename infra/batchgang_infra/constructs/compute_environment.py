"""A fleet's compute environment. The L2 one always names security groups, which EFA forbids."""

from aws_cdk import aws_ec2 as ec2
from aws_cdk.aws_batch import CfnComputeEnvironment as Environment
from constructs import Construct

from batchgang_infra.model.fleet_plan import FleetPlan

_LONGEST_UPDATE_WAIT_MINUTES = 7200


def compute_environment(
    scope: Construct,
    plan: FleetPlan,
    *,
    template: ec2.CfnLaunchTemplate,
    subnet: str,
    security_group: str,
    host_profile: str,
    tags: dict[str, str],
) -> Environment:
    fleet = plan.config
    placement_group = fleet.placement_group
    if plan.makes_placement_group:
        # A group is bound to where its instances are, so a new zone or type gets a new group.
        group_id = f"Placement-{plan.zone}-{fleet.instance_type}"
        placement_group = ec2.CfnPlacementGroup(scope, group_id, strategy="cluster").ref
    # AWS's Capacity Block templates use BEST_FIT, which cannot be updated in place.
    in_place = not fleet.capacity_block
    keep_warm = Environment.ComputeScalingPolicyProperty(
        min_scale_down_delay_minutes=fleet.keep_warm_minutes
    )
    wait_for_jobs = Environment.UpdatePolicyProperty(
        terminate_jobs_on_update=False, job_execution_timeout_minutes=_LONGEST_UPDATE_WAIT_MINUTES
    )
    # No name, so that it can be replaced; no service role, so that Batch uses its own.
    return Environment(
        scope,
        f"{plan.environment_kind}Environment",
        type="MANAGED",
        state="ENABLED",
        replace_compute_environment=not in_place,
        update_policy=wait_for_jobs if in_place else None,
        compute_resources=Environment.ComputeResourcesProperty(
            type="EC2",
            allocation_strategy="BEST_FIT_PROGRESSIVE" if in_place else "BEST_FIT",
            instance_types=[fleet.instance_type],
            minv_cpus=0,
            maxv_cpus=fleet.max_nodes * plan.machine.vcpus,
            scaling_policy=None if fleet.keep_warm_minutes is None else keep_warm,
            subnets=[subnet],
            security_group_ids=None if plan.efas else [security_group],
            placement_group=placement_group,
            instance_role=host_profile,
            # A number, because Batch does not notice when $Latest moves.
            launch_template=Environment.LaunchTemplateSpecificationProperty(
                launch_template_id=template.ref, version=template.attr_latest_version_number
            ),
            ec2_configuration=[
                Environment.Ec2ConfigurationObjectProperty(
                    image_type="ECS_AL2023_NVIDIA" if plan.machine.gpus else "ECS_AL2023",
                    image_id_override=fleet.ami,
                )
            ],
            tags=tags,
        ),
    )
