"""The check, the bench and a training run, on several nodes that have nothing wrong."""

import signal

import pytest

from batchgang_runtime.model.bench import COLLECTIVES
from support.gang import NO_CHECK, TRAIN, exit_codes, python, script

variation = pytest.mark.variation


@pytest.mark.parametrize("nodes", [2, pytest.param(3, marks=variation)])  # three also try pairs
def test_the_check_runs_before_the_command_and_is_reported(gang, nodes):
    runs = gang.nodes(nodes, TRAIN, "--min-bandwidth", "0.0001", env={"NCCL_DEBUG": "INFO"})
    assert exit_codes(runs) == [0] * nodes, runs[0].output
    assert runs[0].output.index("check passed") < runs[0].output.index("] training")
    check = gang.report["check"]
    assert (check["passed"], check["backend"], check["transport"]) == (True, gang.backend, "tcp")
    assert check["busbw_gb_s"] == check["network_gb_s"] > 0
    assert ["via NET/Socket" in run.output for run in runs] == [gang.on_gpu] * nodes


@pytest.mark.parametrize("procs", [2, pytest.param(1, marks=variation)])
def test_the_bench_gets_right_sums_in_every_scope(gang, procs):
    size = "4M" if gang.on_gpu else "1K"
    words = ("--bench", "--procs", str(procs), "-b", size, "-e", size, "-n", "2")
    runs = gang.nodes(2, [], *words, env=gang.two_gpus_a_node() if procs == 2 else {})
    assert exit_codes(runs) == [0, 0], runs[0].output
    rows = gang.report["bench"]["rows"]
    scopes = ("node", "network", "gang") if procs == 2 else ("gang",)
    assert [(row["scope"], row["collective"], row["wrong"]) for row in rows] == [
        (scope, collective, 0) for scope in scopes for collective in COLLECTIVES
    ]
    assert all(row["busbw_gb_s"] > 0 for row in rows)
    assert gang.report["check"]["backend"] == gang.backend


def test_training_that_is_slow_is_not_hung(gang):
    work_s, timeout_s = (12, 8) if gang.on_gpu else (3, 2)
    command = script("hang_slow_work.py", work_s)
    runs = gang.nodes(2, command, *NO_CHECK, "--hang-timeout", str(timeout_s))
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert f"[rank 0] trained on {gang.backend}" in runs[0].output
    assert "while 1 rank waits in barrier" in runs[0].output
    assert "the wait is over" in runs[0].output
    assert "no flight recorder" not in runs[0].output


@pytest.mark.gpu
def test_nccl_does_not_fall_back_to_sockets_on_a_fleet_with_efa(gang):
    # No plugin, so that a machine that does have EFA fails in the same way.
    env = {"BATCHGANG_EXPECTED_EFAS": "1", "NCCL_NET_PLUGIN": "none"}
    runs = gang.nodes(2, script("all_reduce.py"), "--check", "warn", env=env)
    assert 0 not in exit_codes(runs), runs[0].output
    assert gang.blame[0] == "failed"
    assert "NCCL" in gang.report["evidence"]
    assert not any("] sum " in run.output for run in runs)


@pytest.mark.gpu
def test_reading_the_recorder_does_not_spoil_the_capture_of_a_cuda_graph(gang):
    code = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
ones, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
dist.all_reduce(ones)
torch.cuda.synchronize()
if dist.get_rank() == 0:  # it stays unfinished, so a dump asks CUDA about it
    work = dist.all_reduce(torch.ones(4, device="cuda"), async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # torch.cuda.graph() would wait for that collective
        ones.add_(1)
        print("capturing")
        while not os.path.exists("seen"): time.sleep(0.1)
        graph.capture_end()
    work.wait()
    graph.replay()
    print("replayed", ones[0].item())
else:
    while not os.path.exists("seen"): time.sleep(0.1)
    dist.all_reduce(ones)
torch.cuda.synchronize()
dist.destroy_process_group()
"""
    # Loading a kernel at its first use would wait for that collective too.
    runs = gang.nodes(2, python(code), *NO_CHECK, env={"CUDA_MODULE_LOADING": "EAGER"})
    runs[0].wait_for("] capturing")
    runs[0].signal(signal.SIGUSR1)
    runs[0].wait_for("rank 0: in all_reduce")
    (gang.folder / "seen").touch()
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "] replayed 3.0" in runs[0].output
