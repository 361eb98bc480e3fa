"""A gang whose nodes share one GPU, or the CPU. Nothing need be installed but torch.

NCCL refuses two ranks on one GPU only if their hosts are the same, and NCCL_HOSTID names the host.
"""

import contextlib
import os
import sys
from pathlib import Path

from support.gang import Gang

NCCL, GLOO = "nccl", "gloo"
_RUNTIME = Path(__file__).resolve().parents[2] / "runtime"  # pytest.ini imports this through ".."
_VISIBLE = "CUDA_VISIBLE_DEVICES"

# Each rank of the check passes for a host, and opens the one GPU whatever its local rank.
_ALL_ON_ONE_GPU = """
os.environ["CUDA_VISIBLE_DEVICES"] = {gpu!r}
from batchgang_runtime.workers.check import device
def open_device(backend, index, real=device.open_device):
    os.environ["NCCL_HOSTID"] = "rank-" + os.environ["RANK"]
    return real(backend, 0)
device.open_device = open_device
"""


class SharedGpu(Gang):
    node_program = (sys.executable, "-m", "batchgang_runtime")

    def __init__(self, folder, backend):
        super().__init__(folder)
        self.backend = backend
        self.on_gpu = backend == NCCL
        self.environ |= {"PYTHONPATH": str(_RUNTIME), "TEST_BACKEND": backend}
        self.environ["OMP_NUM_THREADS"] = "1"
        if self.on_gpu:
            prefixes = ("CUDA_", "NCCL_", "NVIDIA_", "TORCH_", "LD_")
            self.environ |= {k: v for k, v in os.environ.items() if k.startswith(prefixes)}
            self.environ[_VISIBLE] = os.environ.get(_VISIBLE, "0").split(",")[0]

    def node(self, index, count, command, *options, env=None, **more):
        as_a_host = {"NCCL_HOSTID": f"node-{index}", "BATCHGANG_EXPECTED_EFAS": "0"}
        return super().node(index, count, command, *options, env=as_a_host | (env or {}), **more)

    def two_gpus_a_node(self):
        """Variables under which the check and the bench take the one GPU for two."""
        env = self.sabotage_check(_ALL_ON_ONE_GPU.format(gpu=self.environ[_VISIBLE]))
        if self.on_gpu:
            self.pretend_gpus(2)
        return {"PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{_RUNTIME}"}

    def leftovers(self):
        """Without psutil."""
        found, mark = {}, f"TEST_GANG={self.environ['TEST_GANG']}".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes().split(b"\0"):
                    found[int(process.name)] = (process / "cmdline").read_bytes().split(b"\0")
        return found
