"""The EFA devices that this container can open, and their counters."""

import os
from dataclasses import dataclass
from pathlib import Path

BYTES = ("tx_bytes", "rx_bytes")
PAYLOADS = ("send_bytes", "rdma_write_bytes", "rdma_read_resp_bytes")
FAULTS = ("retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events")

Counters = dict[str, dict[str, int]]  # by device, then by name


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


def read_counters(sys_folder: Path) -> Counters:
    """A device whose counters cannot be read is left out: that is unknown, not zero."""
    found = {}
    for device in sorted(sys_folder.glob("class/infiniband/*")):
        folder = device / "ports/1/hw_counters"
        texts = {name: read_text(folder / name) for name in (*BYTES, *PAYLOADS, *FAULTS)}
        if driver_of(device) == "efa" and texts["tx_bytes"].isdigit():
            found[device.name] = {name: int(text) for name, text in texts.items() if text.isdigit()}
    return found


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def driver_of(device: Path) -> str:
    """Names are no guide: an EFA may be called efa_0 or rdmap16s27."""
    return Path(os.path.realpath(device / "device/driver")).name
