"""DDP steps of a tenth of a second. Usage: uneven_steps.py STORY SECONDS [RANK [FROM_S [MORE]]]

In the slow stories, RANK's steps take MORE (0.3) longer from then on. Sleep stands for a GPU's
work, but for the stories on a CPU or GPU.
"""

import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn

STORY, SECONDS = sys.argv[1], float(sys.argv[2])
CULPRIT, FROM_S, MORE = map(float, [*sys.argv[3:], *(-1, 0, 0.3)[len(sys.argv[3:]) :]])
BACKEND = os.environ.get("TEST_BACKEND", "gloo")
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# NCCL's watchdog notices the end of a collective only every 0.1 s, so its steps are longer.
LOAD_S, COMPUTE_S = (0.05, 0.45) if BACKEND == "nccl" else (0.01, 0.09)
extra_s = 0.0


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(LOAD_S + extra_s * (STORY == "slow_loader"))  # the loader's line
            yield torch.ones(16)


class Model(torch.nn.Linear):
    def forward(self, rows):
        seconds = COMPUTE_S + extra_s * (STORY != "slow_loader")
        if STORY == "jitter":
            seconds *= random.uniform(0.5, 1.5)
        if STORY.endswith("on_a_cpu"):
            multiply(seconds)
        elif STORY.endswith("on_a_gpu"):
            torch.cuda._sleep(int(seconds * 1.5e9))  # in cycles
        else:
            time.sleep(seconds)  # the model's line
        return super().forward(rows.to(DEVICE))


def multiply(seconds):
    square, until = torch.ones(256, 256), time.thread_time() + seconds
    while time.thread_time() < until:
        square @ square  # the CPU's line


def rank_0s_chores(step, model):
    if STORY == "logs":
        time.sleep(0.03)
    if STORY == "saves" and step % 10 == 0:
        torch.save(model.state_dict(), "checkpoint.pt")
        time.sleep(0.4)
    if STORY == "evaluates" and step % 60 == 0:
        with torch.no_grad():
            for _, rows in zip(range(40), torch.utils.data.DataLoader(Rows()), strict=False):
                model.module(rows)


def stage_step(model):
    """Each stage has two microbatches' work, and the later ones have more."""
    for _ in range(2):
        rows = torch.ones(16, device=DEVICE)
        if RANK:
            dist.recv(rows, RANK - 1)
        time.sleep(0.01 + 0.04 * RANK / (RANKS - 1) + extra_s)  # the stage's line
        model(rows).sum().backward()
        if RANK < RANKS - 1:
            dist.send(rows, RANK + 1)


def train():
    global extra_s
    is_pipeline = STORY.endswith("pipeline")
    model = torch.nn.Linear(16, 1, device=DEVICE)
    if not is_pipeline:
        model = torch.nn.parallel.DistributedDataParallel(Model(16, 1, device=DEVICE))
    optimizer, began = torch.optim.SGD(model.parameters(), lr=1e-6), time.monotonic()
    go_on, has_slowed = torch.ones(1, device=DEVICE), False
    for step, rows in enumerate(torch.utils.data.DataLoader(Rows()), start=1):
        stage_step(model) if is_pipeline else model(rows).sum().backward()
        optimizer.step()
        go_on.item()  # as a script reads its loss
        if RANK == 0:
            rank_0s_chores(step, model)
        is_due = STORY.startswith("slow") and time.monotonic() - began >= FROM_S
        if is_due and not has_slowed and RANK == CULPRIT:
            has_slowed, extra_s = True, MORE * (LOAD_S + COMPUTE_S)
            print("slowing down")
        if step % 10 == 0:
            go_on[0] = time.monotonic() - began < SECONDS and not Path("stop").exists()
            dist.broadcast(go_on, 0)
            if not go_on.item():
                return


dist.init_process_group(BACKEND)
train()
dist.destroy_process_group()
