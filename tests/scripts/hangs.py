"""A training loop in which the last rank goes wrong at step 3. Usage: hangs.py STORY [TIMEOUT_S]

A comment that starts with `at:` marks a line that a verdict should name. TEST_BACKEND=nccl
puts it on the GPU.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

story, rank, size = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_culprit = rank == size - 1
if story == "exited" and is_culprit:
    sys.exit(0)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

backend = os.environ.get("TEST_BACKEND", "gloo")
device = "cuda" if backend == "nccl" else "cpu"
# NCCL's calls return at once. Waiting for the GPU in the same line keeps the line of the verdict.
finish = getattr(torch, device).synchronize


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(600)


def ones(count):
    return torch.ones(count, device=device)


def go_wrong():
    print("going wrong")
    if story == "data loader":
        next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=1)))  # at: data loader
    elif story == "suspended":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif story == "gil":
        ctypes.PyDLL(None).sleep(600)  # at: gil
    elif story == "extra collective":
        # NCCL would fill a small one with the data of the others' all_reduce, and go on.
        dist.broadcast(ones(2**22), src=0) or finish()  # at: extra collective
    elif story == "shape":
        dist.all_reduce(ones(4000)) or finish()  # at: shape
    elif story == "crossed":
        dist.all_reduce(ones(1), group=pair) or finish()  # at: crossed
    elif story == "clean-up":
        try:
            raise ValueError("bad label")  # at: raise
        finally:
            dist.broadcast(ones(2**22), src=0) or finish()  # at: clean-up
    else:
        time.sleep(600)  # at: asleep


def pass_on():
    """From the last rank to rank 0, as in a pipeline."""
    if is_culprit:
        dist.send(ones(4), 0) or finish()
    elif rank == 0 and story == "irecv":
        dist.irecv(ones(4), size - 1).wait(), finish()  # at: irecv
    elif rank == 0:
        dist.recv(ones(4), size - 1), finish()  # at: recv


def spin():
    """As NCCL's threads do while an operation is open."""
    while True:
        sum(range(100_000))
        time.sleep(0.01)


def step():
    if story == "unequal batches":
        model(ones(4)).sum().backward() or finish()  # at: backward
    elif story == "async":  # as under NCCL: the call returns, and a later line uses the CPU
        work = dist.all_reduce(ones(4), async_op=True)
        while not work.is_completed(): sum(range(100_000)), time.sleep(0.01)  # at: spin  # fmt: skip  # noqa: E501, E701
    elif story in ("recv", "irecv"):
        pass_on()
    else:
        if story == "subgroup" and rank >= size - 2:
            dist.all_reduce(ones(1), group=pair) or finish()  # at: subgroup
        dist.all_reduce(ones(4)) or finish()  # at: step


if story == "asleep before init" and is_culprit:
    go_wrong()
timeout = timedelta(seconds=600)
# With its device known, NCCL keeps sends on the group's own communicator and counters.
eager = {"device_id": torch.device("cuda", 0)} if backend == "nccl" else {}
dist.init_process_group(backend, timeout=timeout, **eager)  # at: init
if story in ("subgroup", "crossed"):
    pair = dist.new_group([size - 2, size - 1])
if story in ("recv", "irecv") and not is_culprit:
    threading.Thread(target=spin, daemon=True).start()
if story == "unequal batches":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
if sys.argv[2:]:  # only now, so that a slow start does not run into it
    dist.barrier()
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=float(sys.argv[2])))
for number in range(3 if story == "unequal batches" and is_culprit else 6):
    if story == "after a send":
        pass_on()
    if number == 3 and is_culprit:
        go_wrong()
    step()
dist.barrier()  # at: barrier
