"""What a node can see of itself without privileges."""

import contextlib
import os
import re
import resource
import shutil
from pathlib import Path

from batchgang_runtime.model.fleet import HOST_SYS_DIR
from batchgang_runtime.model.nccl_settings import efas_to_use
from batchgang_runtime.protocol.check import NodeFacts
from batchgang_runtime.system import efa_devices
from batchgang_runtime.workers.check import nvml
from batchgang_runtime.workers.check.forks import Tell

ROOT = Path("/")


def sys_folder() -> Path:
    """The kernel shows an EFA's counters only in a /sys that the host mounted."""
    return Path(os.environ.get(HOST_SYS_DIR) or ROOT / "sys")


def report_facts(backend: str, nodes: int, store_port: int, probe_port: int, tell: Tell) -> None:
    import torch

    from batchgang_runtime.workers.check import device

    on_gpus = backend == "nccl"
    devices = efa_devices.find_devices(ROOT)
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    shm = ROOT / "dev/shm"
    facts = NodeFacts(
        store_port=store_port,
        probe_port=probe_port,
        torch=str(torch.__version__),
        nccl=device.nccl_version() if on_gpus else None,
        instance_id=instance_id(ROOT),
        expected_efas=efas_to_use(os.environ, nodes, on_gpus, devices.efas),
        efas=devices.efas,
        unopenable_devices=devices.unopenable,
        memlock_bytes=memlock if 0 <= memlock < 2**53 else None,
        shm_bytes=min(shutil.disk_usage(shm).total, 2**52) if shm.is_dir() else None,
        kernel_arguments=tuple(
            re.findall(r"\S*iommu\S*", efa_devices.read_text(ROOT / "proc/cmdline"))
        ),
        has_iommu=has_iommu(ROOT),
        health=nvml.read_health(os.environ) if on_gpus else None,
    )
    tell(facts)


def instance_id(root: Path) -> str | None:
    """Nitro puts it in the firmware's tables, which spares a call to the metadata service."""
    tag = efa_devices.read_text(root / "sys/devices/virtual/dmi/id/board_asset_tag")
    return tag if re.fullmatch("i-[0-9a-f]{8,17}", tag) else None


def has_iommu(root: Path) -> bool:
    with contextlib.suppress(OSError):
        return any((root / "sys/kernel/iommu_groups").iterdir())
    return False
