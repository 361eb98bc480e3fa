"""Takes steps for ever, each an all_reduce and a pause. Every rank notes them in a file."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_S = 0.1
SAVE_EVERY = 20
CHECKPOINT = Path("checkpoint")

dist.init_process_group("gloo")
done = torch.tensor([int(CHECKPOINT.read_text()) if CHECKPOINT.exists() else 0])
dist.broadcast(done, 0)
step = int(done)
with Path("steps").open("a", buffering=1) as steps:
    while True:
        dist.all_reduce(torch.ones(1))
        step += 1
        steps.write(f"{time.time()} {os.environ['HOST']} {os.getpid()} {dist.get_rank()} {step}\n")
        if dist.get_rank() == 0 and step % SAVE_EVERY == 0:
            Path("draft").write_text(str(step))
            Path("draft").replace(CHECKPOINT)
        time.sleep(STEP_S)
