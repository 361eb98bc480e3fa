"""The health of this node's GPUs, from NVML. Whatever a GPU or driver lacks is skipped."""

import importlib
from collections.abc import Mapping
from typing import Any

from batchgang_runtime.model.variables import VISIBLE_DEVICES
from batchgang_runtime.protocol.check import GpuHealth

_SLOWDOWNS = {0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
_MOST_NVLINKS = 36
# Of nvmlReturn_t. Asking for a link that a GPU does not have is an invalid argument.
_LACKING = (2, 3, 4, 13)  # invalid argument, not supported, no permission, no such function
_BROKEN = {15: "is lost: it has fallen off the bus", 16: "needs a reset"}


def read_health(environ: Mapping[str, str]) -> GpuHealth:
    try:
        nvml: Any = importlib.import_module("pynvml")
    except ImportError:
        return GpuHealth()
    try:
        nvml.nvmlInit()
        return _Reading(nvml).of_gpus(environ.get(VISIBLE_DEVICES, ""))
    except Exception as error:
        if broken := _BROKEN.get(getattr(error, "value", 0)):
            return GpuHealth((f"a GPU {broken}",), error=f"NVML said: {error}")
        return GpuHealth(error=f"NVML said: {error}"[:300])


class _Reading:
    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self._faults: list[str] = []
        self._doubts: list[str] = []
        self._error = ""

    def of_gpus(self, mask: str) -> GpuHealth:
        """NVML ignores the mask, but a GPU that the job does not use is not its concern."""
        driver = str(self._nvml.nvmlSystemGetDriverVersion())
        entries = tuple(filter(None, map(str.strip, mask.split(","))))
        links = {}
        for index in range(self._nvml.nvmlDeviceGetCount()):
            if not entries or str(index) in entries or self._uuid(index).startswith(entries):
                gpu = self._ask(index, "nvmlDeviceGetHandleByIndex", index)
                if gpu is not None:
                    links[index] = self._read(index, gpu)
        most = max(links.values(), default=0)
        self._doubts += [
            f"GPU {i} has {n} of {most} NVLinks up" for i, n in links.items() if n < most
        ]
        return GpuHealth(
            tuple(dict.fromkeys(self._faults)), tuple(self._doubts), driver, self._error
        )

    def _read(self, index: int, gpu: object) -> int:
        """Returns the number of its NVLinks that are up."""

        def ask(function: str, *arguments: object) -> Any:
            return self._ask(index, function, gpu, *arguments)

        uncorrected = self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC
        if errors := ask("nvmlDeviceGetTotalEccErrors", *uncorrected):
            self._faults.append(f"GPU {index} has uncorrected ECC errors ({errors})")
        _, _, pending, failed = ask("nvmlDeviceGetRemappedRows") or (0, 0, 0, 0)
        if failed or pending:
            state = "could not be remapped" if failed else "await remapping, which needs a reset"
            self._faults.append(f"GPU {index} has bad memory rows that {state}")
        reasons = ask("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:
            reasons = ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        if causes := sorted({name for bit, name in _SLOWDOWNS.items() if reasons & bit}):
            self._doubts.append(f"GPU {index} is throttled ({', '.join(causes)})")
        return sum(bool(ask("nvmlDeviceGetNvLinkState", link)) for link in range(_MOST_NVLINKS))

    def _ask(self, index: int, function: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, function)(*arguments)
        except AttributeError:  # an older nvidia-ml-py
            return None
        except self._nvml.NVMLError as error:
            if error.value in _BROKEN:
                self._faults.append(f"GPU {index} {_BROKEN[error.value]}")
            elif error.value not in _LACKING:
                self._error = self._error or f"NVML said of GPU {index}: {error}"
            return None

    def _uuid(self, index: int) -> str:
        try:
            return str(self._nvml.nvmlDeviceGetUUID(self._nvml.nvmlDeviceGetHandleByIndex(index)))
        except self._nvml.NVMLError:  # if it is one of the job's, torch will fail to open it
            return ""
