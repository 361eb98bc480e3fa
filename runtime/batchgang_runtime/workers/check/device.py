"""Everything in the check that differs between a GPU and the CPU."""

import os
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from batchgang_runtime.system.network.interfaces import is_loopback


class BadGpuError(Exception):
    pass


@dataclass(frozen=True)
class Device:
    name: str
    backend: str

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    def synchronize(self) -> None:
        """NCCL calls return before the work is done."""
        if self.is_gpu:
            torch.cuda.synchronize()

    def free_bytes(self) -> int:
        if self.is_gpu:
            return torch.cuda.mem_get_info()[0]
        all_here = is_loopback(os.environ["MASTER_ADDR"])
        sharers = int(os.environ["WORLD_SIZE" if all_here else "LOCAL_WORLD_SIZE"])
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * sharers)

    def under_load(self, after_s: float, look: Callable[[], None]) -> None:
        """Multiplies for `after_s`, and goes on until `look`, in another thread, has returned."""
        multiply, _ = self._matmuls()
        multiply()  # the first call also loads cuBLAS
        looking = threading.Timer(after_s, look)
        looking.start()
        while looking.is_alive():
            multiply()

    def matmul_gflop_s(self) -> float:
        """The best of three. On the CPU, time spent waiting for a core does not count."""
        clock = time.perf_counter if self.is_gpu else time.process_time
        multiply, operations = self._matmuls()
        seconds = []
        for _ in range(3):
            started = clock()
            multiply()
            seconds.append(clock() - started)
        return operations / max(min(seconds), 1e-9) / 1e9

    def _matmuls(self) -> tuple[Callable[[], None], int]:
        """Some milliseconds of work, and its number of operations."""
        side, repeats, kind = (4096, 40, torch.float16) if self.is_gpu else (384, 3, torch.float32)
        left = torch.rand(side, side, dtype=kind, device=self.name)
        product = torch.empty_like(left)
        self.synchronize()

        def multiply() -> None:
            for _ in range(repeats):
                torch.matmul(left, left, out=product)
            self.synchronize()

        return multiply, 2 * side**3 * repeats


def why_no_nccl() -> str | None:
    if torch.version.cuda is None:
        return f"there are GPUs, but torch {torch.__version__} is a CPU-only build"
    if not torch.distributed.is_nccl_available():
        return f"there are GPUs, but torch {torch.__version__} was built without NCCL"
    return None


def nccl_version() -> str:
    return ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]


def open_device(backend: str, index: int) -> Device:
    if backend == "gloo":
        return Device("cpu", backend)
    with warnings.catch_warnings(record=True) as caught:  # torch often puts the reason in one
        warnings.simplefilter("always")
        try:
            torch.cuda.set_device(index)
            torch.ones(8, device="cuda").sum().item()  # a kernel, as the GPU may be too old or new
        except Exception as error:
            reasons = " ".join([str(error), *(str(each.message) for each in caught)])
            build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
            raise BadGpuError(f"{build} cannot use GPU {index}: {reasons}") from None
    return Device(f"cuda:{index}", backend)
