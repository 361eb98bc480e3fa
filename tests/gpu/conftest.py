"""One suite in two modes: NCCL under `make test-gpu`, and gloo under `make test`."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import gang as gang_module
from support.shared_gpu import GLOO, NCCL, SharedGpu

HERE = Path(__file__).parent
_DESCRIBE_NCCL = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU")
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(f"torch {torch.__version__}, NCCL {nccl}, {torch.cuda.get_device_name()}")
"""
_DESCRIBE_GLOO = "import torch; print(f'torch {torch.__version__}, gloo; no GPU is tested')"
_BACKEND, _LOGS, _TESTED = pytest.StashKey(), pytest.StashKey(), pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: only NCCL can show it")
    config.addinivalue_line("markers", "variation: left out of make test, to save time")


def pytest_sessionstart(session):
    config = session.config
    if config.rootpath != HERE:
        return
    backend = config.stash[_BACKEND] = os.environ.get("TEST_BACKEND") or NCCL
    if backend not in (NCCL, GLOO):
        raise pytest.UsageError(f"BACKEND is {backend!r}, and must be {NCCL} or {GLOO}")
    argv = [sys.executable, "-c", _DESCRIBE_NCCL if backend == NCCL else _DESCRIBE_GLOO]
    found = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    if found.returncode:
        why = found.stderr.strip().rpartition("\n")[2] or f"exit code {found.returncode}"
        raise pytest.UsageError(
            f"nothing was tested with {sys.executable}: {why}\n"
            "It needs an NVIDIA GPU, and a PYTHON with a CUDA build of torch. "
            "`make test-gpu BACKEND=gloo` runs the suite on the CPU."
        )
    config.stash[_TESTED] = found.stdout.strip()
    logs = Path(os.environ.get("TEST_LOGS") or "gpu-logs").absolute()
    logs = config.stash[_LOGS] = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{backend}"
    try:
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "versions.txt").write_text(found.stdout)
    except OSError as error:
        raise pytest.UsageError(f"cannot keep the logs: {error}. Set LOGS to a folder.") from None
    gang_module.PATIENCE_S = 300  # ranks that take turns on a GPU are slow


def pytest_collection_modifyitems(config, items):
    left_out = {NCCL: (), GLOO: ("gpu",), None: ("gpu", "variation")}
    marks = left_out[config.stash.get(_BACKEND, None)]
    unfit = [each for each in items if any(map(each.get_closest_marker, marks))]
    config.hook.pytest_deselected(items=unfit)
    items[:] = [each for each in items if each not in unfit]


def pytest_terminal_summary(terminalreporter, config):
    if _LOGS in config.stash:
        terminalreporter.write_line(f"Tested with {config.stash[_TESTED]}.")
        terminalreporter.write_line(f"The logs are in {config.stash[_LOGS]}")


@pytest.fixture
def gang(request, tmp_path):
    """Starts real nodes that share one GPU or the CPU, and keeps what they write."""
    stash = request.config.stash
    try:
        with SharedGpu(tmp_path, stash.get(_BACKEND, GLOO)) as gang:
            yield gang
    finally:
        for file in tmp_path.rglob("*") if _LOGS in stash else ():
            if file.is_file():
                kept = stash[_LOGS] / request.node.name / file.relative_to(tmp_path)
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, kept)
