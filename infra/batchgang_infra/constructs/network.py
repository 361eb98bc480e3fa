"""Where a cluster's nodes live: a new VPC or the user's subnets, and the nodes' security group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aws_cdk import Acknowledgment, Aws, CfnTag, Validations
from aws_cdk import aws_ec2 as ec2
from constructs import Construct

from batchgang_infra.model.subnet_plan import private_range, public_range

_ANYWHERE = "0.0.0.0/0"


@dataclass(frozen=True)
class Subnets:
    """The subnets need a NAT: a multi-node task never gets a public address."""

    vpc_id: str
    by_zone: Mapping[str, str]
    # With EFA, groups can be named only on the host's interfaces, and Batch then gives the task's
    # interface the VPC's default group.
    default_security_group: str | None


class NewVpc(Construct):
    """Made of L1 constructs: `ec2.Vpc` renumbers its subnets when a zone is added."""

    def __init__(
        self, scope: Construct, id: str, *, name: str, cidr: str, zones: Sequence[str]
    ) -> None:
        """The one NAT gateway is in the first zone."""
        super().__init__(scope, id)
        self._name = name
        why = "Capacity and reservations are in one zone, so the config names it."
        Validations.of(self).acknowledge(
            Acknowledgment(id="CloudFormation-Validate::W3010", reason=why)
        )
        self._vpc = ec2.CfnVPC(
            self,
            "Vpc",
            cidr_block=cidr,
            enable_dns_hostnames=True,
            enable_dns_support=True,
            tags=[CfnTag(key="Name", value=name)],
        )
        nat = self._nat(zones[0], public_range(cidr, zones[0]))
        routes = ec2.CfnRouteTable(self, "PrivateRoutes", vpc_id=self._vpc.ref)
        ec2.CfnRoute(
            self,
            "PrivateWayOut",
            route_table_id=routes.ref,
            destination_cidr_block=_ANYWHERE,
            nat_gateway_id=nat.ref,
        )
        # Image layers and data come from S3, and would otherwise be billed by the NAT.
        ec2.CfnVPCEndpoint(
            self,
            "S3Endpoint",
            vpc_id=self._vpc.ref,
            vpc_endpoint_type="Gateway",
            service_name=f"com.amazonaws.{Aws.REGION}.s3",
            route_table_ids=[routes.ref],
        )
        by_zone = {
            zone: self._subnet("private", zone, private_range(cidr, zone), routes).ref
            for zone in dict.fromkeys(zones)
        }
        self.subnets = Subnets(self._vpc.ref, by_zone, self._vpc.attr_default_security_group)

    def _nat(self, zone: str, cidr: str) -> ec2.CfnNatGateway:
        gateway = ec2.CfnInternetGateway(self, "InternetGateway")
        attachment = ec2.CfnVPCGatewayAttachment(
            self, "GatewayAttachment", vpc_id=self._vpc.ref, internet_gateway_id=gateway.ref
        )
        routes = ec2.CfnRouteTable(self, "PublicRoutes", vpc_id=self._vpc.ref)
        way_out = ec2.CfnRoute(
            self,
            "PublicWayOut",
            route_table_id=routes.ref,
            destination_cidr_block=_ANYWHERE,
            gateway_id=gateway.ref,
        )
        way_out.node.add_dependency(attachment)
        subnet = self._subnet("public", zone, cidr, routes)
        # Named by zone: a NAT that moves needs a new address while the old one holds its own.
        address = ec2.CfnEIP(self, f"Address-{zone}", domain="vpc")
        address.node.add_dependency(attachment)
        nat = ec2.CfnNatGateway(
            self, f"Nat-{zone}", subnet_id=subnet.ref, allocation_id=address.attr_allocation_id
        )
        nat.node.add_dependency(way_out)
        return nat

    def _subnet(self, kind: str, zone: str, cidr: str, routes: ec2.CfnRouteTable) -> ec2.CfnSubnet:
        subnet = ec2.CfnSubnet(
            self,
            f"{kind}-{zone}",
            vpc_id=self._vpc.ref,
            availability_zone=zone,
            cidr_block=cidr,
            map_public_ip_on_launch=False,
            tags=[CfnTag(key="Name", value=f"{self._name}-{kind}-{zone}")],
        )
        ec2.CfnSubnetRouteTableAssociation(
            self, f"{kind}-{zone}-routes", subnet_id=subnet.ref, route_table_id=routes.ref
        )
        return subnet


class NodeSecurityGroup(Construct):
    """For every host, and for the tasks of fleets without EFA."""

    def __init__(self, scope: Construct, id: str, *, vpc_id: str) -> None:
        super().__init__(scope, id)
        group = ec2.CfnSecurityGroup(
            self, "Group", vpc_id=vpc_id, group_description="batchgang nodes"
        )
        self.group_id = group.attr_group_id
        # EFA packets have no IP address, so only a rule that names the group lets them out. The
        # L2 group drops such a rule, and adding one displaces the implicit rule for everything.
        ec2.CfnSecurityGroupIngress(
            self,
            "FromSelf",
            group_id=self.group_id,
            ip_protocol="-1",
            source_security_group_id=self.group_id,
            description="Nodes to each other",
        )
        to_self = ec2.CfnSecurityGroupEgress(
            self,
            "ToSelf",
            group_id=self.group_id,
            ip_protocol="-1",
            destination_security_group_id=self.group_id,
            description="EFA to other nodes",
        )
        to_anywhere = ec2.CfnSecurityGroupEgress(
            self,
            "ToAnywhere",
            group_id=self.group_id,
            ip_protocol="-1",
            cidr_ip=_ANYWHERE,
            description="AWS services, registries and data",
        )
        # Each egress rule that CloudFormation creates revokes the rule for everything, even ours.
        to_anywhere.node.add_dependency(to_self)
