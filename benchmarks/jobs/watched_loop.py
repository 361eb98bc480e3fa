"""Small DDP steps, and the CPU time of what watches them. Usage: watched_loop.py SECONDS PERCENT

A thread that uses PERCENT of a core stands in for a dearer probe.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn

SECONDS, PLANTED_PERCENT = map(float, sys.argv[1:])
HOOK_CALLS = 100_000
WARM_UP_S = 30  # for that long, a node also looks for hidden launchers several times a second


def burn() -> None:
    began = time.monotonic()
    while True:
        time.sleep(0.5)
        while time.thread_time() < (time.monotonic() - began) * PLANTED_PERCENT / 100:
            pass


def threads_cpu_s() -> float:
    """Of the Python threads beside this one. The probe's is unknown to `threading`."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    assert others, "there is no probe"
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in others)


def node_cpu_s() -> float:
    tasks = Path(f"/proc/{os.getppid()}/task").iterdir()
    return sum(int((each / "schedstat").read_text().split()[0]) for each in tasks) / 1e9


def hook_cpu_s() -> float:
    """Of one call of each hook. That is all that batchgang runs inside a step."""
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks.values()
    began = time.thread_time()
    for _ in range(HOOK_CALLS):
        for hook in hooks:
            hook(None, (), {})
    return (time.thread_time() - began) / HOOK_CALLS


def train(model: torch.nn.Module, seconds: float) -> int:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    end, steps, go_on = time.monotonic() + seconds, 0, torch.ones(1)
    while go_on.item():
        for _ in range(100):
            model(torch.ones(32, 256)).sum().backward()
            optimizer.step()
        steps, go_on[0] = steps + 100, time.monotonic() < end
        dist.broadcast(go_on, 0)
    return steps


def main() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    if PLANTED_PERCENT:
        threading.Thread(target=burn, daemon=True).start()
    train(model, WARM_UP_S)
    began, threads_s, node_s = time.monotonic(), threads_cpu_s(), node_cpu_s()
    steps = train(model, SECONDS)
    took_s = time.monotonic() - began
    cpu_s = {"threads": threads_cpu_s() - threads_s, "node": node_cpu_s() - node_s}
    cpu_s["hook"] = steps * hook_cpu_s()
    print("percent", json.dumps({part: 100 * each / took_s for part, each in cpu_s.items()}))


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
