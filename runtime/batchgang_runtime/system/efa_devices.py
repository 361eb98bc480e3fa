"""The EFA devices that this container can open."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Devices:
    efas: int
    unopenable: tuple[str, ...]  # of any driver: one is enough for libfabric to drop every EFA


def find_devices(root: Path = Path("/")) -> Devices:
    efas, unopenable = 0, []
    for entry in sorted(root.glob("sys/class/infiniband_verbs/uverbs*")):
        try:
            os.close(os.open(root / "dev/infiniband" / entry.name, os.O_RDWR))
        except OSError:
            unopenable.append(entry.name)
        else:
            efas += driver_of(entry) == "efa"
    return Devices(efas, tuple(unopenable))


def driver_of(device: Path) -> str:
    """Names are no guide: an EFA may be called efa_0 or rdmap16s27."""
    return Path(os.path.realpath(device / "device/driver")).name
