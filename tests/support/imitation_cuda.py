"""Two GPUs in exclusive mode, below torch's real Python layer and its real start-up queue.

Only the calls into the driver are imitated. Tensors stay on the CPU.
"""

import contextlib
import os
from pathlib import Path

import torch

calls = []
_current = 0
_real_to = torch.Tensor.to


def _set_device(index):
    global _current
    torch.cuda._lazy_init()  # as torch's binding does
    calls.append(f"set {index}")
    _current = index


def _to(tensor, *arguments, **keywords):
    """torch starts CUDA itself here, and only then finds that it has no kernels."""
    with contextlib.suppress(RuntimeError, NotImplementedError):
        return _real_to(tensor, *arguments, **keywords)
    if f"use {_current}" not in calls:
        calls.append(f"use {_current}")
        try:
            Path(f"gpu-{_current}").touch(exist_ok=False)
        except FileExistsError:
            busy = "CUDA error: all CUDA-capable devices are busy or unavailable"
            raise RuntimeError(busy) from None
    return tensor


torch._C._cuda_init = lambda: calls.append("init")
torch._C._cuda_getDeviceCount = torch.cuda.device_count = lambda: len(
    os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
)
torch._C._cuda_setDevice = _set_device
torch.cuda._cudart = object()
torch.Tensor.to = _to
