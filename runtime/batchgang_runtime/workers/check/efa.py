"""EFA's byte counters: the one proof that does not depend on a log's wording."""

from batchgang_runtime.protocol.check import Traffic
from batchgang_runtime.system.efa_devices import FAULTS, PAYLOADS, Counters


def traffic_between(before: Counters, after: Counters) -> dict[str, Traffic]:
    def rise(device: str, *names: str) -> int:
        known = (name for name in names if name in before[device] and name in after[device])
        return sum(max(after[device][name] - before[device][name], 0) for name in known)

    return {
        device: Traffic(
            max(rise(device, "tx_bytes"), rise(device, *PAYLOADS)), rise(device, *FAULTS)
        )
        for device in after
        if device in before
    }
