"""Real collectives, with a fault for one rank. Usage: all_reduce.py [FAULT RANK]"""

import atexit
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
fault = sys.argv[1] if sys.argv[2:] == [str(rank)] else None

if fault == "raise-before-init":
    raise FileNotFoundError("no such data set")
backend = os.environ.get("TEST_BACKEND", "gloo")
dist.init_process_group(backend)
# After a fault too: a gloo thread that is still running as Python shuts down can abort the process.
if backend == "gloo":
    atexit.register(dist.destroy_process_group)

for step in range(10):
    if step == 5:
        if fault == "raise":
            raise ValueError("bad batch")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "leave":
            sys.exit(0)
        if fault == "exit-after-victims":
            dist.destroy_process_group()
            time.sleep(2)
            os._exit(7)
        if fault == "linger-after-victims":  # as a crash closes them, with no word to the peers
            os.execvp("sh", ["sh", "-c", "sleep 3; exit 7"])
    total = torch.tensor([rank + 1], device="cuda" if backend == "nccl" else "cpu")
    dist.all_reduce(total)
    assert total.item() == world_size * (world_size + 1) // 2

print(f"sum {total.item()}")
