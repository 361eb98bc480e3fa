"""What a fleet's hosts look like. The L2 construct has no interface list or reservation target."""

from aws_cdk import CfnTag, Fn
from aws_cdk.aws_ec2 import CfnLaunchTemplate as Template
from constructs import Construct

from batchgang_infra.model.fleet_plan import FleetPlan
from batchgang_infra.model.schema import FleetConfig
from batchgang_runtime.model.fleet import TERMINATE


def launch_template(
    scope: Construct, plan: FleetPlan, *, security_group: str, user_data: str, tags: dict[str, str]
) -> Template:
    interfaces = [
        Template.NetworkInterfaceProperty(
            network_card_index=each.card,
            device_index=each.device,
            interface_type=each.kind,
            groups=[security_group],
            delete_on_termination=True,
        )
        for each in plan.interfaces
    ]
    # The AMI's own 30 GiB would not hold the image. Throughput sets how fast it unpacks.
    root_disk = Template.EbsProperty(
        volume_size=plan.config.root_disk_gib,
        volume_type="gp3",
        throughput=500,
        encrypted=True,
        delete_on_termination=True,
    )
    disk_tags = [CfnTag(key=key, value=value) for key, value in sorted(tags.items())]
    block = Template.InstanceMarketOptionsProperty(market_type="capacity-block")
    terminates = plan.config.bad_hosts == TERMINATE
    return Template(
        scope,
        "LaunchTemplate",
        launch_template_data=Template.LaunchTemplateDataProperty(
            network_interfaces=interfaces or None,
            block_device_mappings=[
                Template.BlockDeviceMappingProperty(device_name="/dev/xvda", ebs=root_disk)
            ],
            metadata_options=Template.MetadataOptionsProperty(
                http_endpoint="enabled", http_tokens="required", http_put_response_hop_limit=1
            ),
            capacity_reservation_specification=_reservation(plan.config),
            instance_market_options=block if plan.config.capacity_block else None,
            # A bad host powers itself off, which needs no right to end instances.
            instance_initiated_shutdown_behavior="terminate" if terminates else None,
            tag_specifications=[
                Template.TagSpecificationProperty(resource_type="volume", tags=disk_tags)
            ],
            user_data=Fn.base64(user_data),
        ),
    )


def _reservation(fleet: FleetConfig) -> Template.CapacityReservationSpecificationProperty | None:
    reserved = fleet.capacity_block or fleet.capacity_reservation
    if not reserved:
        return None
    is_group = reserved.startswith("arn:")
    return Template.CapacityReservationSpecificationProperty(
        capacity_reservation_target=Template.CapacityReservationTargetProperty(
            capacity_reservation_id=None if is_group else reserved,
            capacity_reservation_resource_group_arn=reserved if is_group else None,
        )
    )
