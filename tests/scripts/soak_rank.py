"""Ranks that wait for each other in every step. Usage: soak_rank.py STEPS FAULTS [torch]

FAULTS is JSON: a kind and a step, by rank. Without `torch`, plain sockets stand in for gloo.
"""

import atexit
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
kind, fault_step = json.loads(sys.argv[2]).get(str(rank), (None, None))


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
            time.sleep(0.02)

    def step():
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


def fail_if(step):
    if step == fault_step:
        if kind == "raise":
            raise ValueError("bad batch")
        if kind in ("SIGKILL", "SIGSEGV"):
            os.kill(os.getpid(), getattr(signal, kind))
        sys.exit(0 if kind == "leave" else 7)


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
