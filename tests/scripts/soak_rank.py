"""Ranks that wait for each other in every step. Usage: soak_rank.py STEPS FAULTS [torch]

FAULTS is JSON: a kind and a step, by rank, for the first start. Without `torch`, plain sockets
stand in for gloo.
"""

import atexit
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
kind, fault_step = json.loads(sys.argv[2]).get(str(rank), (None, None))
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    kind = fault_step = None
SLOW_S = 7  # longer than the soak's timeouts


def join_by_sockets():
    store = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
    if rank == 0:
        server = socket.create_server(store)
        peers = [server.accept()[0] for _ in range(world_size - 1)]
    while rank > 0:
        try:
            peers = [socket.create_connection(store)]
            break
        except OSError:
            time.sleep(0.1)

    def step():
        print(".")  # these few bytes on the store's port would not count as work
        try:
            for peer in peers:
                peer.send(b".")
            if all(peer.recv(1) for peer in peers):
                return
        except OSError:
            pass
        raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")

    return step


def join_by_gloo():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)  # or a gloo thread can abort Python's shutdown
    return lambda: dist.all_reduce(torch.ones(4))


class Stuck:
    def __del__(self, sleep=time.sleep):
        sleep(600)


def work_slowly():
    end = time.monotonic() + SLOW_S
    while time.monotonic() < end:
        sum(range(300_000))
        time.sleep(0.05)


def fail_if(step):
    if step != fault_step:
        return
    if kind in ("raise and stay", "thread"):
        threading.Thread(target=time.sleep, args=[600]).start()
    if kind in ("raise", "raise and stay"):
        raise ValueError("bad batch")
    if kind in ("SIGKILL", "SIGSEGV"):
        os.kill(os.getpid(), getattr(signal, kind))
    {
        "leave": lambda: sys.exit(0),
        "exit": lambda: sys.exit(7),
        "sleep": lambda: time.sleep(600),
        "slow": work_slowly,
        "slow exit": lambda: atexit.register(work_slowly),
        "exit handler": lambda: atexit.register(time.sleep, 600),
        "destructor": lambda: globals().update(stuck=Stuck()),
        "GIL": lambda: ctypes.PyDLL(None).sleep(600),
        "thread": int,
    }[kind]()


fail_if("start")
all_reduce = join_by_gloo() if "torch" in sys.argv else join_by_sockets()
print("up")
for step in range(int(sys.argv[1])):
    fail_if(step)
    all_reduce()
    time.sleep(0.01)
time.sleep(0.5 if fault_step == "end" else 0)
fail_if("end")
Path(f"finished-{rank}").touch()
