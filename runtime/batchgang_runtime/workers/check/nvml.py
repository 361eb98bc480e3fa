"""The health of this node's GPUs, from NVML. Whatever a GPU or driver lacks is skipped."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from batchgang_runtime.model.variables import VISIBLE_DEVICES
from batchgang_runtime.protocol.check import GpuHealth

_SLOWDOWNS = {0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
_MOST_NVLINKS = 36


def read_health(environ: Mapping[str, str]) -> GpuHealth:
    try:
        nvml: Any = importlib.import_module("pynvml")
        nvml.nvmlInit()
        driver = nvml.nvmlSystemGetDriverVersion()
        gpus = dict(_visible_gpus(nvml, environ.get(VISIBLE_DEVICES)))
    except Exception:
        return GpuHealth()

    def ask(function: str, *arguments: object) -> Any:
        with contextlib.suppress(nvml.NVMLError, AttributeError):
            return getattr(nvml, function)(*arguments)

    faults, doubts, links = [], [], {}
    for index, gpu in gpus.items():
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        if errors := ask("nvmlDeviceGetTotalEccErrors", gpu, *uncorrected):
            faults.append(f"GPU {index} has uncorrected ECC errors ({errors})")
        _, _, pending, failed = ask("nvmlDeviceGetRemappedRows", gpu) or (0, 0, 0, 0)
        if failed or pending:
            state = "could not be remapped" if failed else "await remapping, which needs a reset"
            faults.append(f"GPU {index} has bad memory rows that {state}")
        reasons = ask("nvmlDeviceGetCurrentClocksEventReasons", gpu)
        if reasons is None:
            reasons = ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu) or 0
        if causes := sorted({name for bit, name in _SLOWDOWNS.items() if reasons & bit}):
            doubts.append(f"GPU {index} is throttled ({', '.join(causes)})")
        states = (ask("nvmlDeviceGetNvLinkState", gpu, link) for link in range(_MOST_NVLINKS))
        links[index] = sum(map(bool, states))
    most = max(links.values(), default=0)
    doubts += [f"GPU {i} has {up} of {most} NVLinks up" for i, up in links.items() if up < most]
    return GpuHealth(tuple(faults), tuple(doubts), str(driver))


def _visible_gpus(nvml: Any, mask: str | None) -> Iterator[tuple[int, Any]]:
    """NVML ignores the mask, but a GPU that the job does not use is not its concern."""
    entries = [each.strip() for each in (mask or "").split(",") if each.strip()]
    for index in range(nvml.nvmlDeviceGetCount()):
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = str(nvml.nvmlDeviceGetUUID(gpu))
        if not entries or any(each == str(index) or uuid.startswith(each) for each in entries):
            yield index, gpu
