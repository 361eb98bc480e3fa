"""Connects the nodes to the file system behind /shared."""

from collections.abc import Mapping, Sequence

from aws_cdk import Annotations
from aws_cdk import aws_batch as batch
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_efs as efs
from constructs import Construct

from batchgang_infra.constructs.network import Subnets
from batchgang_infra.model.schema import SharedConfig
from batchgang_infra.names import SHARED_PATH

_Definition = batch.CfnJobDefinition
_NFS_PORTS = [(2049, 2049)]
_LUSTRE_PORTS = [(988, 988), (1018, 1023)]


class SharedMount(Construct):
    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        shared: SharedConfig,
        file_system: str,
        subnets: Subnets,
        zones: Sequence[str],
        in_new_vpc: bool,
        nodes_group: str,
    ) -> None:
        super().__init__(scope, id)
        if shared.type == "lustre":
            if in_new_vpc:
                Annotations.of(self).add_warning_v2(
                    "batchgang:lustre-vpc",
                    f"{shared.id} must be in this cluster's own VPC, or no host will start. If it "
                    "is in another, name that VPC and its subnets under [network].",
                )
            # The host mounts it, so the host's group is the client.
            host_path = _Definition.VolumesHostProperty(source_path=SHARED_PATH)
            self.volume = _Definition.VolumesProperty(name="shared", host=host_path)
            if shared.security_group:
                self._admit("Servers", shared.security_group, {"Nodes": nodes_group}, _LUSTRE_PORTS)
                self._admit("Nodes", nodes_group, {"Servers": shared.security_group}, _LUSTRE_PORTS)
            return

        # ECS mounts EFS from inside the task's network, so the task's group is the client.
        clients = {"Nodes": nodes_group}
        if subnets.default_security_group:
            clients["EfaTasks"] = subnets.default_security_group
        if shared.security_group:
            self._admit("Own", shared.security_group, clients, _NFS_PORTS)
        wanted = shared.create_mount_targets
        if wanted or (wanted is None and (in_new_vpc or not shared.id)):
            self._mount_targets(file_system, subnets, zones, clients)
        self.volume = _Definition.VolumesProperty(
            name="shared",
            efs_volume_configuration=_Definition.EfsVolumeConfigurationProperty(
                file_system_id=file_system,
                transit_encryption="ENABLED",
                authorization_config=_Definition.AuthorizationConfigProperty(iam="ENABLED"),
            ),
        )

    def _mount_targets(
        self, file_system: str, subnets: Subnets, zones: Sequence[str], clients: Mapping[str, str]
    ) -> None:
        group = ec2.CfnSecurityGroup(
            self, "Group", vpc_id=subnets.vpc_id, group_description="batchgang /shared"
        )
        self._admit("Targets", group.attr_group_id, clients, _NFS_PORTS)
        for zone in zones:
            efs.CfnMountTarget(
                self,
                zone,
                file_system_id=file_system,
                subnet_id=subnets.by_zone[zone],
                security_groups=[group.attr_group_id],
            )

    def _admit(
        self, name: str, group: str, clients: Mapping[str, str], ports: Sequence[tuple[int, int]]
    ) -> None:
        for client_name, client in clients.items():
            for first, last in ports:
                ec2.CfnSecurityGroupIngress(
                    self,
                    f"{name}From{client_name}{first}",
                    group_id=group,
                    source_security_group_id=client,
                    ip_protocol="tcp",
                    from_port=first,
                    to_port=last,
                    description="batchgang /shared",
                )
