"""EFA's byte counters: the one proof that does not depend on a log's wording."""

from pathlib import Path

from batchgang_runtime.protocol.check import Traffic
from batchgang_runtime.system.efa_devices import driver_of

_PAYLOADS = ("send_bytes", "rdma_write_bytes", "rdma_read_resp_bytes")
_FAULTS = ("retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events")

Counters = dict[str, dict[str, int]]  # by device, then by name


def read_counters(sys_folder: Path) -> Counters:
    """A device whose counters cannot be read is left out: that is unknown, not zero."""
    found = {}
    for device in sorted(sys_folder.glob("class/infiniband/*")):
        folder = device / "ports/1/hw_counters"
        texts = {name: read_text(folder / name) for name in ("tx_bytes", *_PAYLOADS, *_FAULTS)}
        if driver_of(device) == "efa" and texts["tx_bytes"].isdigit():
            found[device.name] = {name: int(text) for name, text in texts.items() if text.isdigit()}
    return found


def traffic_between(before: Counters, after: Counters) -> dict[str, Traffic]:
    def rise(device: str, *names: str) -> int:
        known = (name for name in names if name in before[device] and name in after[device])
        return sum(max(after[device][name] - before[device][name], 0) for name in known)

    return {
        device: Traffic(
            max(rise(device, "tx_bytes"), rise(device, *_PAYLOADS)), rise(device, *_FAULTS)
        )
        for device in after
        if device in before
    }


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
