"""All of a cluster that holds no data: the network, the roles, the fleets and their description."""

import json
from collections.abc import Mapping, Sequence

from aws_cdk import Annotations, Stack, Token
from aws_cdk import aws_ssm as ssm
from constructs import Construct, DependencyGroup

from batchgang_infra.config.load import Project
from batchgang_infra.constructs.access import Access, shell_policy
from batchgang_infra.constructs.fleet import Commons, Fleet
from batchgang_infra.constructs.governance import govern
from batchgang_infra.constructs.network import NewVpc, NodeSecurityGroup, Subnets
from batchgang_infra.constructs.notifier import Notifier
from batchgang_infra.constructs.shared_mount import SharedMount
from batchgang_infra.constructs.storage import Stores
from batchgang_infra.image_context import own_torch
from batchgang_infra.model.fleet_plan import plan_fleets
from batchgang_infra.model.schema import ClusterConfig
from batchgang_infra.model.subnet_plan import DEFAULT_CIDR
from batchgang_infra.names import DESCRIPTION_VERSION, UNKNOWN_FEATURES, Names
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import FEATURES

_PAGE_CHARACTERS = 3500


class Cluster(Construct):
    """`subnets` takes the place of the config's `[network]`, for a VPC of the same app."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        project: Project,
        stores: Stores,
        images: Mapping[str, str],
        subnets: Subnets | None = None,
    ) -> None:
        super().__init__(scope, id)
        config, plans = project.config, plan_fleets(project.config)
        region = Stack.of(self).region
        if not Token.is_unresolved(region) and region != config.region:
            raise ConfigError(
                f"the config's region is {config.region}, but the stack's is {region}"
            )
        govern(self, config)
        self._names = Names(config.name)
        zones = sorted({plan.zone for plan in plans})
        # Hosts need their way out, and jobs /shared, from when they start until they are gone.
        connectivity = DependencyGroup()
        subnets = subnets or _own_subnets(config)
        in_new_vpc = subnets is None
        if subnets is None:
            vpc = NewVpc(
                self,
                "Network",
                name=f"batchgang-{config.name}",
                cidr=config.network.cidr or DEFAULT_CIDR,
                zones=[config.zone, *zones],
            )
            connectivity.add(vpc)
            subnets = vpc.subnets
        else:
            self._check_given(subnets, zones, any(plan.efas for plan in plans))
        self.subnets = subnets
        self.security_group = NodeSecurityGroup(self, "Nodes", vpc_id=subnets.vpc_id)
        connectivity.add(self.security_group)
        self.access = Access(self, "Access", config=config, stores=stores)

        volume = None
        if stores.file_system:
            mount = SharedMount(
                self,
                "Shared",
                shared=config.shared,
                file_system=stores.file_system,
                subnets=subnets,
                zones=zones,
                in_new_vpc=in_new_vpc,
                nodes_group=self.security_group.group_id,
            )
            connectivity.add(mount)
            volume = mount.volume

        commons = Commons(
            project, subnets, self.security_group.group_id, stores, self.access, volume
        )
        fleets = Construct(self, "Fleets")
        self.fleets = {
            plan.name: Fleet(
                fleets,
                f"fleet-{plan.name}",
                plan=plan,
                image=images[plan.image_kind],
                commons=commons,
            )
            for plan in plans
        }
        for fleet in self.fleets.values():
            fleet.compute_environment.node.add_dependency(connectivity)
        environments = [fleet.compute_environment.ref for fleet in self.fleets.values()]
        self.shell_policy = shell_policy(self, environments) if config.access.shell else None
        self.notifier = None
        if config.notices.emails or config.notices.topic:
            queues = [fleet.queue.job_queue_arn for fleet in self.fleets.values()]
            self.notifier = Notifier(self, "Notifier", config=config, stores=stores, queues=queues)
        self._describe(commons)

    def _check_given(self, subnets: Subnets, zones: list[str], uses_efa: bool) -> None:
        if missing := [zone for zone in zones if zone not in subnets.by_zone]:
            raise ConfigError(f"a fleet is in {missing[0]}, but `subnets` has none there")
        if uses_efa and not subnets.default_security_group:
            raise ConfigError("a fleet has EFA, so `subnets` needs its default_security_group")
        if uses_efa:
            Annotations.of(self).add_warning_v2(
                "batchgang:default-security-group",
                "Batch puts the containers of EFA fleets in the VPC's default security group, "
                "which batchgang does not change. It must admit all traffic from itself and let "
                "all traffic out, as it does unless it has been restricted.",
            )

    def _describe(self, commons: Commons) -> None:
        """A free parameter holds only 4 KB, so each fleet and page of [access] has its own."""
        config, stores = commons.project.config, commons.stores
        lists = {"readable": config.access.readable, "secrets": config.access.secrets}
        pages = [{key: page} for key, entries in lists.items() for page in _pages(entries)]
        given = {
            "bucket": config.storage.bucket,
            "file_system": config.shared.id,
            "vpc": config.network.vpc_id,
        }
        cluster = {
            "name": config.name,
            "region": config.region,
            "fleets": list(self.fleets),
            "bucket": stores.bucket,
            "log_group": stores.log_group,
            "shared": config.shared.type,
            "file_system": stores.file_system,
            "vpc": self.subnets.vpc_id,
            "security_group": commons.security_group,
            "default_security_group": self.subnets.default_security_group,
            "job_role": self.access.job_role.role_arn,
            "submitter_policy": self.access.submitter_policy.managed_policy_arn,
            "shell_policy": self.shell_policy and self.shell_policy.managed_policy_arn,
            "notifies": self.notifier and True,
            "access_pages": len(pages),
            "lists_secrets": True,
            "given": [key for key, value in given.items() if value],
            "nat_zone": None if config.network.vpc_id else config.zone,
        }
        last = self._publish(self, "cluster", cluster)
        for number, page in enumerate(pages):
            scope = Construct(self, f"AccessPage{number}")
            last.node.add_dependency(self._publish(scope, f"access/{number}", page))
        for name, fleet in self.fleets.items():
            plan = fleet.plan
            facts = {
                "queue": fleet.name,
                "job_definition": fleet.name,
                "compute_environment": fleet.compute_environment.ref,
                "image": fleet.image,
                "instance_type": plan.config.instance_type,
                "max_nodes": plan.config.max_nodes,
                "vcpus": plan.machine.vcpus,
                "gpus": plan.machine.gpus,
                "efas": plan.efas,
                "network_gbit_s": plan.machine.network_gbit_s,
                "zone": plan.zone,
                "subnet": self.subnets.by_zone[plan.zone],
                "reservation": plan.config.capacity_block or plan.config.capacity_reservation,
                "disk_bytes": plan.disk_bytes,
                "has_nvme": bool(plan.machine.nvme_gb),
                "environment_kind": plan.environment_kind,
                "hosts": fleet.hosts_fingerprint,
                "bad_hosts": plan.config.bad_hosts,
                "timeout_s": plan.timeout_s,
                "max_timeout_s": plan.config.max_timeout and round(plan.config.max_timeout),
                "features": self._features(config, fleet),
                "torch": self._torch(config, fleet),
            }
            self._publish(fleet, f"fleets/{name}", facts)
            last.node.add_dependency(fleet)  # it lists only fleets that are ready

    def _features(self, config: ClusterConfig, fleet: Fleet) -> list[str] | str:
        """An app of the user's own may pass any image, whatever the config says."""
        kind = fleet.plan.image_kind
        is_in_ours = f"/{self._names.repository}:{kind}-" in fleet.image
        is_built = is_in_ours and not getattr(config.images, kind).uri
        return list(FEATURES) if is_built else UNKNOWN_FEATURES

    def _torch(self, config: ClusterConfig, fleet: Fleet) -> str | None:
        is_ours = self._features(config, fleet) != UNKNOWN_FEATURES
        return (
            own_torch()
            if is_ours and not getattr(config.images, fleet.plan.image_kind).base
            else None
        )

    def _publish(self, scope: Construct, path: str, facts: Mapping[str, object]) -> Construct:
        known = {key: value for key, value in facts.items() if value is not None}
        return ssm.StringParameter(
            scope,
            "Description",
            parameter_name=self._names.parameter(path),
            string_value=Stack.of(self).to_json_string({"version": DESCRIPTION_VERSION, **known}),
        )


def _pages(entries: Sequence[str]) -> list[list[str]]:
    pages: list[list[str]] = []
    for entry in entries:
        if not pages or len(json.dumps([*pages[-1], entry])) > _PAGE_CHARACTERS:
            pages.append([])
        pages[-1].append(entry)
    return pages


def _own_subnets(config: ClusterConfig) -> Subnets | None:
    network = config.network
    if not network.vpc_id:
        return None
    return Subnets(network.vpc_id, network.subnets, network.default_security_group)
