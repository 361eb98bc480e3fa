import sys

import pytest

from batchgang_runtime.system.scripts import CHECK_WORKER
from support.fake_gpus import NO_TORCH
from support.gang import TRAIN

CORRUPT_ONE_SUM = """
import torch.distributed as dist
def corrupt(tensor, *args, real=dist.all_reduce, **kwargs):
    real(tensor, *args, **kwargs)
    if tensor.numel() > 1000: tensor.view(-1)[-7] += 1
dist.all_reduce = corrupt
"""
NEVER_OPEN_A_DEVICE = """
from batchgang_runtime.workers.check import device
device.open_device = lambda *_: time.sleep(600)
"""


def test_a_single_process_claims_no_bandwidth_and_a_shell_gets_a_python_with_torch(gang):
    gang.program("python", f'exec {sys.executable} -S "$@"')
    run = gang.single(["sh", "-c", "true"], "--min-bandwidth", "5")
    assert run.wait() == 0
    assert gang.report["check"]["passed"]
    assert "--min-bandwidth has no effect on a single node" in run.output
    assert gang.report["check"]["busbw_gb_s"] is gang.report["check"]["network_gb_s"] is None


@pytest.mark.parametrize(
    ("sabotage", "code", "said"),
    [
        (CORRUPT_ONE_SUM, 75, "1 of 262144 sums were wrong"),
        ("os.abort()", 78, "killed by SIGABRT"),
        ("os._exit(0)", 78, "exited with code 0"),
    ],
    ids=["wrong sum", "crash", "silent exit"],
)
def test_a_failed_check_says_why_and_nothing_trains(gang, sabotage, code, said):
    run = gang.single(TRAIN, "--procs", "2", env=gang.sabotage_check(sabotage))
    assert run.wait() == code
    assert gang.blame[2] == [(0, None)]
    assert said in run.verdict
    assert "] training" not in run.output


def test_warn_goes_on_after_a_hang_with_nothing_of_the_check_left(gang):
    look = ["sh", "-c", "echo training; while [ ! -e go ]; do sleep 0.05; done"]
    sabotage = gang.sabotage_check(NO_TORCH + NEVER_OPEN_A_DEVICE)
    run = gang.single(look, "--check", "warn", "--check-timeout", "0.1", env=sabotage)
    run.wait_for("] training")
    assert not [each for each in gang.processes() if CHECK_WORKER in each.info["cmdline"]]
    (gang.folder / "go").touch()
    assert run.wait() == 0
    assert "for 0.1 s: node 0 (127.0.0.1) got stuck opening a device" in run.output


def test_a_gpu_that_torch_cannot_use_is_an_error_that_says_why(gang):
    gang.pretend_gpus(1)
    # With a CUDA build and real GPUs, an id that none has keeps them from torch.
    run = gang.single(TRAIN, env={"CUDA_VISIBLE_DEVICES": "GPU-00000000"})
    assert run.wait() == 78
    assert "CPU-only build" in run.verdict or "cannot use GPU 0" in run.verdict
    assert gang.report["check"]["backend"] == "nccl"
    assert "] training" not in run.output


def test_the_check_uses_the_commands_own_python(gang):
    bare = gang.program("python3", f'exec {sys.executable} -S "$@"')
    run = gang.single([bare, "-c", "print('training')"])
    assert run.wait() == 78
    assert "torch is not installed" in run.verdict
    assert "pip install torch" in run.verdict
    assert gang.single([bare, "-c", "pass"], "--check-python", sys.executable).wait() == 0
