"""The health and use of this node's GPUs, from NVML. What a GPU or driver lacks is skipped."""

import contextlib
import ctypes
import importlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from batchgang_runtime.model.variables import VISIBLE_DEVICES
from batchgang_runtime.protocol.check import GpuHealth
from batchgang_runtime.protocol.samples import GpusInUse, GpuUse, Room
from batchgang_runtime.protocol.training import GpusRead, Xid
from batchgang_runtime.protocol.wire import Send

_SLOWDOWNS = {0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
_MOST_NVLINKS = 36
_DIE_SENSOR = 0  # NVML_TEMPERATURE_GPU
# Of nvmlReturn_t. Asking for a link that a GPU does not have is an invalid argument.
_LACKING = (2, 3, 4, 13)  # invalid argument, not supported, no permission, no such function
_BROKEN = {15: "is lost: it has fallen off the bus", 16: "needs a reset"}
_TIMED_OUT = 10
_EVENT_WAIT_MS = 5000


@dataclass(frozen=True)
class Inspection:
    health: GpuHealth
    missing_links: tuple[str, ...] = ()  # those of its doubts that are about NVLinks


def read_health(environ: Mapping[str, str]) -> GpuHealth:
    return inspect_gpus(environ).health


def inspect_gpus(environ: Mapping[str, str]) -> Inspection:
    try:
        nvml: Any = importlib.import_module("pynvml")
    except ImportError:
        return Inspection(GpuHealth())
    try:
        nvml.nvmlInit()
        return _Reading(nvml).of_gpus(environ.get(VISIBLE_DEVICES, ""))
    except Exception as error:
        if broken := _BROKEN.get(getattr(error, "value", 0)):
            return Inspection(GpuHealth((f"a GPU {broken}",), error=f"NVML said: {error}"))
        return Inspection(GpuHealth(error=f"NVML said: {error}"[:300]))


def health_since(before: Inspection, now: Inspection) -> GpusRead:
    """A link that was down from the start is a doubt, but one that went down is a fault."""
    lost_links = [each for each in now.missing_links if each not in before.missing_links]
    new = [each for each in now.health.faults if each not in before.health.faults] + lost_links
    old = [each for each in now.health.faults if each in before.health.faults]
    error = now.health.error or ("" if now.health.driver else "nvidia-ml-py is not installed")
    return GpusRead(tuple(new), tuple(old), error)


def watch_xids(environ: Mapping[str, str], tell: Send) -> None:
    """Tells each Xid once for each GPU. Returns only if NVML has no events to give."""
    with contextlib.suppress(Exception):
        nvml: Any = importlib.import_module("pynvml")
        nvml.nvmlInit()
        told = set()
        for xid in _Reading(nvml).xids(environ.get(VISIBLE_DEVICES, "")):
            if xid not in told:
                told.add(xid)
                tell(xid)


def watch_use(environ: Mapping[str, str], tell: Send) -> None:
    """Tells what the GPUs do every second, which is as long as NVML's own figures look back."""
    with contextlib.suppress(Exception):
        nvml: Any = importlib.import_module("pynvml")
        nvml.nvmlInit()
        while True:
            tell(GpusInUse(tuple(_Reading(nvml).uses(environ.get(VISIBLE_DEVICES, "")))))
            time.sleep(1)


class _Reading:
    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self._faults: list[str] = []
        self._doubts: list[str] = []
        self._error = ""

    def of_gpus(self, mask: str) -> Inspection:
        driver = str(self._nvml.nvmlSystemGetDriverVersion())
        links = {index: self._read(index, gpu) for index, gpu in self._gpus(mask)}
        most = max(links.values(), default=0)
        missing = [f"GPU {i} has {n} of {most} NVLinks up" for i, n in links.items() if n < most]
        faults, doubts = tuple(dict.fromkeys(self._faults)), (*self._doubts, *missing)
        return Inspection(GpuHealth(faults, doubts, driver, self._error), tuple(missing))

    def xids(self, mask: str) -> Iterator[Xid]:
        nvml, events = self._nvml, self._nvml.nvmlEventSetCreate()
        kind = nvml.nvmlEventTypeXidCriticalError
        indexes = {}
        for index, gpu in self._gpus(mask):
            self._ask(index, "nvmlDeviceRegisterEvents", gpu, kind, events)
            indexes[_address(gpu)] = index
        while True:
            try:
                event = nvml.nvmlEventSetWait(events, _EVENT_WAIT_MS)
            except nvml.NVMLError as error:
                time.sleep(0 if error.value == _TIMED_OUT else 1)
            else:
                if (index := indexes.get(_address(event.device), -1)) >= 0:
                    yield Xid(index, int(event.eventData))

    def uses(self, mask: str) -> Iterator[GpuUse]:
        for index, gpu in self._gpus(mask):
            rates = self._ask(index, "nvmlDeviceGetUtilizationRates", gpu)
            memory = self._ask(index, "nvmlDeviceGetMemoryInfo", gpu)
            milliwatts = self._ask(index, "nvmlDeviceGetPowerUsage", gpu)
            yield GpuUse(
                index,
                None if rates is None else rates.gpu / 100,
                None if memory is None else Room(int(memory.used), int(memory.total)),
                None if milliwatts is None else milliwatts / 1000,
                self._ask(index, "nvmlDeviceGetTemperature", gpu, _DIE_SENSOR),
                self._slowdowns(index, gpu),
            )

    def _slowdowns(self, index: int, gpu: object) -> tuple[str, ...] | None:
        reasons = self._ask(index, "nvmlDeviceGetCurrentClocksEventReasons", gpu)
        if reasons is None:
            reasons = self._ask(index, "nvmlDeviceGetCurrentClocksThrottleReasons", gpu)
        if reasons is None:
            return None
        return tuple(sorted({name for bit, name in _SLOWDOWNS.items() if reasons & bit}))

    def _gpus(self, mask: str) -> Iterator[tuple[int, object]]:
        """NVML ignores the mask, but a GPU that the job does not use is not its concern."""
        entries = tuple(filter(None, map(str.strip, mask.split(","))))
        for index in range(self._nvml.nvmlDeviceGetCount()):
            if not entries or str(index) in entries or self._uuid(index).startswith(entries):
                gpu = self._ask(index, "nvmlDeviceGetHandleByIndex", index)
                if gpu is not None:
                    yield index, gpu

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
        if causes := self._slowdowns(index, gpu):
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


def _address(handle: Any) -> int | None:
    """Handles of one GPU are different objects. A lost GPU no longer answers for its index."""
    return ctypes.cast(handle, ctypes.c_void_p).value
