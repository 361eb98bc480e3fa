"""What a fleet needs, worked out from its config and instance type without loading CDK."""

from dataclasses import dataclass

from batchgang_infra.model.catalog import InstanceType, exposes_iommu
from batchgang_infra.model.schema import ClusterConfig, FleetConfig
from batchgang_infra.names import HOST_SYS_PATH, RETIRE_PATH
from batchgang_runtime.model import fleet as facts
from batchgang_runtime.model.limits import CAPACITY_BLOCK
from batchgang_runtime.model.options import VARIABLES

_DEVICES = "/dev/infiniband"
_KERNEL_ARGUMENTS = {
    ("passthrough", "intel"): "intel_iommu=on iommu=pt",
    ("passthrough", "amd"): "iommu=pt",  # amd_iommu has no `on`
    ("off", "intel"): "intel_iommu=off",
    ("off", "amd"): "amd_iommu=off",
}


@dataclass(frozen=True)
class Interface:
    card: int
    device: int
    kind: str  # EC2's InterfaceType


@dataclass(frozen=True)
class FleetPlan:
    name: str
    config: FleetConfig
    machine: InstanceType
    zone: str

    @property
    def efas(self) -> int:
        return 0 if self.config.efa is False else self.machine.efas

    @property
    def image_kind(self) -> str:
        return "gpu" if self.machine.gpus else "cpu"

    @property
    def interfaces(self) -> list[Interface]:
        """One on every card that takes an EFA, which leaves card 0 a slot for the task's."""
        if not self.efas:
            return []
        if self.efas < self.machine.network_cards and self.efas > 1:
            # As on p6-b300, where card 0 is for IP alone.
            others = [Interface(card, 0, "efa-only") for card in range(1, self.efas + 1)]
            return [Interface(0, 0, "interface"), *others]
        # AWS's own Batch templates number p4d's devices by card, and later types' from 0.
        by_card = self.config.instance_type.startswith("p4d")
        return [Interface(card, card if by_card else 0, "efa") for card in range(self.efas)]

    @property
    def addresses_per_node(self) -> int:
        return max(sum(each.kind != "efa-only" for each in self.interfaces), 1) + 1  # the task's

    @property
    def devices(self) -> list[str]:
        """Every uverbs device: one that libfabric sees but cannot open turns all of EFA off."""
        name = self.config.instance_type
        if not self.efas:
            return []
        if name.startswith("p6-b200."):
            return [f"{_DEVICES}/uverbs{n}" for n in range(self.efas + 2)]  # two manage NVLink
        if name.startswith("p6"):
            return [_DEVICES]  # how many manage NVLink is not documented; Docker expands a folder
        return [f"{_DEVICES}/uverbs{n}" for n in range(self.efas)]

    @property
    def memory_mib(self) -> int:
        """A host registers less than its nominal memory, and a job that asks more never starts."""
        nominal = int(self.machine.memory_gib * 1024)
        return min(nominal * 9 // 10, nominal - 1024)

    @property
    def disk_bytes(self) -> int:
        """Of /scratch, before anything is on it."""
        return self.machine.nvme_gb * 10**9 or self.config.root_disk_gib * 2**30

    @property
    def shared_memory_mib(self) -> int:
        return self.memory_mib // 2

    @property
    def kernel_arguments(self) -> str:
        return _KERNEL_ARGUMENTS.get((self.config.iommu, self.machine.cpu_vendor), "")

    @property
    def makes_placement_group(self) -> bool:
        """Reserved capacity is already placed, and cannot be moved into a new group."""
        fleet = self.config
        return not (fleet.placement_group or fleet.capacity_block or fleet.capacity_reservation)

    @property
    def environment_kind(self) -> str:
        """An update is not known to remove a setting, so one of another kind is a new one."""
        is_placed = self.makes_placement_group or self.config.placement_group
        traits = ["Efa" if self.efas else "Tcp", "" if is_placed else "Unplaced"]
        return "".join([*traits, "Block" if self.config.capacity_block else ""])

    @property
    def timeout_s(self) -> int | None:
        """Of a job that names none."""
        seconds = self.config.timeout or self.config.max_timeout
        return round(seconds) if seconds else None

    @property
    def retires_hosts(self) -> bool:
        return self.config.bad_hosts != facts.KEEP

    @property
    def expectations(self) -> dict[str, str]:
        """What every node of a job should find, and the fleet's own job options, as variables."""
        variables = {
            "BATCHGANG_FLEET": self.name,
            facts.INSTANCE_TYPE: self.config.instance_type,
            facts.EXPECTED_GPUS: str(self.machine.gpus),
            facts.EXPECTED_EFAS: str(self.efas),
            facts.LINE_RATE: f"{self.machine.network_gbit_s:g}",
            facts.IOMMU: self.config.iommu,
        }
        if self.efas:
            variables[facts.HOST_SYS_DIR] = HOST_SYS_PATH
        if self.retires_hosts:
            variables |= {facts.BAD_HOSTS: self.config.bad_hosts, facts.RETIRE_DIR: RETIRE_PATH}
        if self.config.capacity_block:
            variables[CAPACITY_BLOCK] = self.config.capacity_block
        if self.config.min_bandwidth:
            variables[VARIABLES["min_bandwidth"]] = f"{self.config.min_bandwidth:g}"
        if self.config.idle_timeout:
            variables[VARIABLES["idle_timeout"]] = str(self.config.idle_timeout).removesuffix(".0")
        return variables

    @property
    def tcp_notice(self) -> str | None:
        if self.efas:
            return None
        why = "efa = false" if self.machine.efas else f"{self.config.instance_type} has no EFA"
        return f"Fleet {self.name} runs over TCP: {why}."

    @property
    def warnings(self) -> dict[str, str]:
        """The warnings for synth, keyed by the stable id that a user gives CDK to silence one."""
        found, fleet = {}, self.config
        if self.kernel_arguments and not exposes_iommu(fleet.instance_type):
            found["iommu"] = (
                f"{fleet.instance_type} exposes no IOMMU (only .metal types do), so "
                f'iommu = "{fleet.iommu}" should change nothing, and costs each host a reboot.'
            )
        if fleet.capacity_reservation and not fleet.placement_group:
            found["placement"] = (
                f"Fleet {self.name} has no placement group. If its reservation was made in one, "
                "name it as placement_group, or no instance will start."
            )
        return found


def plan_fleets(config: ClusterConfig) -> list[FleetPlan]:
    types = config.known_types
    return [
        FleetPlan(name, fleet, types[fleet.instance_type], fleet.zone or config.zone)
        for name, fleet in config.fleets.items()
    ]
