"""One node, with every GPU of the machine."""

import os

import pytest

from support.gang import NO_CHECK, NOTHING, python

pytestmark = pytest.mark.gpu
ALL_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}


@pytest.fixture(scope="module")
def gpus():
    import torch

    return torch.cuda.device_count()


def test_the_check_uses_nccl_on_every_gpu_whatever_procs_says(gang, gpus):
    run = gang.single(NOTHING, "--procs", "1", env=ALL_GPUS)
    assert run.wait() == 0, run.output
    check = gang.report["check"]
    assert (check["passed"], check["backend"], check["ranks"]) == (True, "nccl", gpus)


def test_cuda_means_each_ranks_own_gpu_and_starts_no_sooner(gang, gpus):
    code = """
import torch, torch.distributed as dist
assert not torch.cuda.is_initialized()
ones = torch.ones(4).to("cuda")
assert ones.device.index == int(os.environ["LOCAL_RANK"])
dist.init_process_group("nccl")
dist.all_reduce(ones)
print("sum", int(ones[0]))
dist.destroy_process_group()
"""
    run = gang.single(python(code), *NO_CHECK, env=ALL_GPUS)
    assert run.wait() == 0, run.output
    assert run.output.count(f"] sum {gpus}\n") == gpus


def test_every_collective_is_verified_and_timed_to_its_end(gang, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    run = gang.single([], "--bench", "-b", "256M", "-e", "256M", env=ALL_GPUS)
    assert run.wait() == 0, run.output
    rows = gang.report["bench"]["rows"]
    assert [row["wrong"] for row in rows] == [0] * 6
    # Timing only the launches would show far more than any link between GPUs carries.
    assert all(0 < row["busbw_gb_s"] < 2000 for row in rows)
