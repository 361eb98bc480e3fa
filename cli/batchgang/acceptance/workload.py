"""What the ranks of the acceptance test run. Usage: workload.py FUNCTION [ARGUMENT]

It is uploaded alone, so it imports nothing of batchgang. Each rank leaves rank-N.json.
"""

import contextlib
import hashlib
import importlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

GREETING = "acceptance test: this rank is up"
_STEPS = 100
_WATCHED_S = 25
_LEARNING_RATE = 0.05


def train() -> None:
    import torch
    import torch.distributed.nn  # if torch imports it later, it keeps the process group alive

    device = _join()
    torch.manual_seed(int(os.environ["RANK"]))  # only DDP can make the weights agree
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    losses = []
    for _ in range(_STEPS):
        inputs = torch.randn(64, 8, device=device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        model.zero_grad()
        torch.autograd.backward(loss)
        for parameter in model.parameters():
            assert parameter.grad is not None
            parameter.data -= _LEARNING_RATE * parameter.grad
        losses.append(loss.item())
    weights = repr([parameter.tolist() for parameter in model.parameters()]).encode()
    digest = hashlib.sha256(weights).hexdigest()
    results = {"first_loss": losses[0], "last_loss": losses[-1], "weights": digest}
    _save(state="trained", xid_events=None if device == "cpu" else _xid_events(), **results)
    del model  # it holds the process group, whose threads must end before Python does
    torch.distributed.destroy_process_group()


def fail(code: str) -> None:
    """The last rank dies, and leaves the others in a collective."""
    import torch

    ones = torch.ones(1, device=_join())
    _save(state="started")
    torch.distributed.all_reduce(ones)
    if torch.distributed.get_rank() == ones.item() - 1:
        time.sleep(1)  # for its part of that sum to reach the others
        os._exit(int(code))
    torch.distributed.all_reduce(ones)
    ones.item()


def wait() -> None:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    _save(state="started")
    while not stops:  # the job's timeout is the deadline
        time.sleep(0.1)
    _save(state="saved")


def retry() -> None:
    """Until attempt 2, the last rank stops its own node, as a host that shuts down would."""
    if os.environ["AWS_BATCH_JOB_ATTEMPT"] == "2":
        return _save(state="retried")
    if _is_last():
        os.kill(os.getppid(), signal.SIGTERM)
    return wait()


def lose_node() -> None:
    """At the first start, the last rank kills its node, which gets no word out."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        return train()
    if _is_last():
        os.kill(os.getppid(), signal.SIGKILL)
    return signal.pause()


def watched(code: str) -> None:
    """Keeps busy until it has been sampled a few times, and then fails."""
    import torch

    device = _join()
    square, go_on = torch.ones(512, 512, device=device), torch.ones(1, device=device)
    until = time.monotonic() + _WATCHED_S
    while go_on.item():
        began = time.monotonic()
        while time.monotonic() - began < 0.05:
            (square @ square).sum().item()
        time.sleep(0.05)
        torch.distributed.broadcast(go_on.fill_(time.monotonic() < until), 0)
    os._exit(int(code))


def serve(port: str) -> None:
    """For `exec` to run, and `forward` to reach."""
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as peer:
                peer.recv(1)
                peer.sendall(f"{GREETING}\n".encode())


def bad_host() -> None:
    """Until attempt 2, the last rank fails as it would on a broken GPU."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    if os.environ["AWS_BATCH_JOB_ATTEMPT"] == "2":
        return _save(state="retried", boot=boot)
    if _is_last():
        raise RuntimeError(f"uncorrectable ECC error, made up by the acceptance test (boot {boot})")
    return signal.pause()


def _is_last() -> bool:
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _join() -> str:
    """Returns this rank's device."""
    import torch

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    return device


def _xid_events() -> bool:
    """Whether a container may listen for its GPU's Xids."""
    try:
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        gpu, events = nvml.nvmlDeviceGetHandleByIndex(0), nvml.nvmlEventSetCreate()
        nvml.nvmlDeviceRegisterEvents(gpu, nvml.nvmlEventTypeXidCriticalError, events)
    except Exception as error:
        print(f"NVML gives no Xid events: {error!r}")
        return False
    return True


def _save(**facts: object) -> None:
    file = Path(os.environ["BATCHGANG_OUTPUT_DIR"], f"rank-{os.environ['RANK']}.json")
    file.with_suffix(".new").write_text(json.dumps(facts))
    file.with_suffix(".new").replace(file)


if __name__ == "__main__":
    print(GREETING, flush=True)
    globals()[sys.argv[1]](*sys.argv[2:])
