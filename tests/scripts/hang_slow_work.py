"""Trains with DDP. Between steps, rank 1 keeps rank 0 waiting while it works, in one way each time.

Usage: hang_slow_work.py SECONDS. TEST_BACKEND=nccl puts it on the GPU.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

SECONDS = float(sys.argv[1])


def repeat(action, pause_s=0.2):
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        action()
        time.sleep(pause_s)


def compute():
    repeat(lambda: sum(range(300_000)), pause_s=0.05)


def write_in_a_thread():
    with Path(f"slow-{os.getpid()}").open("wb", buffering=0) as file:
        thread = threading.Thread(target=repeat, args=[lambda: file.write(b"x")])
        thread.start()
        thread.join()


def read_in_a_child():
    loop = f"for _ in range({int(SECONDS * 5)}): open('{__file__}').read(); time.sleep(0.2)"
    code = f"import time\n{loop}"
    subprocess.run([sys.executable, "-S", "-c", code], check=True)


def receive():
    """send and recv are not among the reads and writes that /proc counts."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        repeat(lambda: (far.send(bytes(4096)), near.recv(8192)))


def make_short_connections():
    """Each is over long before a node looks."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def ask():
            with socket.create_connection(server.getsockname()), server.accept()[0]:
                pass

        repeat(ask, pause_s=0.5)


def work_beside_an_open_collective():
    """Rank 0 joins it only when rank 1 has finished."""
    done = Path("slow-done")
    if dist.get_rank() == 0:
        while not done.exists():
            time.sleep(0.2)
    work = dist.all_reduce(torch.ones(1, device=device), async_op=True)
    if dist.get_rank() == 1:
        repeat(lambda: print(".")) if device == "cuda" else compute()
        done.touch()
    work.wait()


backend = os.environ.get("TEST_BACKEND", "gloo")
device = "cuda" if backend == "nccl" else "cpu"
dist.init_process_group(backend)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
for work in (
    compute,
    lambda: repeat(lambda: print(".")),
    write_in_a_thread,
    read_in_a_child,
    receive,
    make_short_connections,
):
    model(torch.full([4], dist.get_rank() + 1.0, device=device)).sum().backward()
    getattr(torch, device).synchronize()
    if dist.get_rank() == 1:
        work()
    dist.barrier()
assert model.module.weight.grad.tolist() == [[6 * 1.5] * 4]  # six steps of the ranks' mean
work_beside_an_open_collective()
print("trained on", dist.get_backend())
del model
time.sleep(SECONDS)  # both, so that nobody waits
dist.destroy_process_group()
