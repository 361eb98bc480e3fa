"""The stories of docs/troubleshooting.md, as far as a CPU can show them."""

import json
import re
from pathlib import Path

import pytest

from support.framework_runs import (
    assert_one_gang,
    example,
    imitate_launcher,
    library_variables,
    observed,
)
from support.gang import NO_CHECK, exit_codes, python

STALE = {"MASTER_ADDR": "localhost", "WORLD_SIZE": "1"}


def test_1_a_bare_trainer_finds_its_peers_despite_stale_variables(gang, network):
    hosts = [network.add_host(host, name_resolves_to="127.0.1.1") for host in range(2)]
    where = {"main": 1, "address": network.address(1), "env": {**observed(gang), **STALE}}
    runs = [
        gang.node(index, 2, example("lightning/train.py"), *NO_CHECK, prefix=prefix, **where)
        for index, prefix in enumerate(hosts)
    ]
    assert exit_codes(runs) == [0, 0], runs[1].output
    assert_one_gang(gang)
    assert "overwriting inherited WORLD_SIZE=1, MASTER_ADDR=localhost" in runs[1].output
    assert "UNRELATED" not in runs[1].output


def test_1_lightning_is_given_the_right_ranks_on_16_nodes_of_one_gpu(gang):
    gang.pretend_gpus(1)
    runs = gang.nodes(16, ["sh", "-c", "env > env-$RANK"], *NO_CHECK, main=5, env=STALE)
    assert exit_codes(runs) == [0] * 16
    for rank in range(16):
        lines = (gang.folder / f"env-{rank}").read_text().splitlines()
        given = dict(line.split("=", 1) for line in lines)
        assert (given["PL_TRAINER_NUM_NODES"], given["PL_TRAINER_DEVICES"]) == ("16", "1")
        assert (given["WORLD_SIZE"], given["GROUP_RANK"]) == ("16", str(rank))
        assert given["MASTER_ADDR"] == "127.0.0.1"
        assert given["NCCL_SOCKET_IFNAME"].startswith("=lo")
        assert not {"ACCELERATE_USE_CPU", "PL_TRAINER_ACCELERATOR"} & given.keys()


def test_1_a_script_that_overwrites_the_topology_is_told_at_once_and_then_stopped(gang):
    (gang.folder / "train.py").write_text(
        "import os, time\n"
        "os.environ['MASTER_ADDR'] = 'localhost'\n"
        "os.environ.update(WORLD_SIZE='16')\n"
        "while not os.path.exists('data-is-loaded'): time.sleep(0.05)\n"
        "import torch; torch.distributed.init_process_group('gloo')\n"
    )
    run = gang.local(2, ["python", "train.py"], *NO_CHECK)
    run.wait_for("warning: train.py:2 sets MASTER_ADDR=localhost, but the main node is 127.0.0.1")
    run.wait_for("warning: train.py:3 sets WORLD_SIZE=16, but the job has 2 ranks")
    (gang.folder / "data-is-loaded").touch()
    assert run.wait() == 78
    assert "MISCONFIGURED: train.py:5 on node" in run.verdict
    assert "train.py:3 sets WORLD_SIZE=16" in run.verdict


def test_1_an_operation_that_gloo_lacks_is_explained(gang):
    error = "no support for _allgather_base in Gloo process group"  # FSDP's, with an older torch
    run = gang.single(python(f"raise RuntimeError({error!r})"), *NO_CHECK)
    assert run.wait() == 1
    assert error in run.verdict
    assert 'backend="nccl"' in gang.report["advice"]


def on_two_gpus(gang, model, *options):
    gang.pretend_gpus(2)
    code = (
        f"import torch\n{model}\nfrom support.imitation_cuda import calls\n"
        "model.to('cuda')\nprint(calls)"
    )
    env = {**library_variables(gang), "PYTHONPATH": str(Path(__file__).parents[1])}
    return gang.single(python(code), *NO_CHECK, *options, env=env)


def test_2_a_transformers_model_lands_on_each_ranks_own_gpu(gang):
    run = on_two_gpus(
        gang,
        "from transformers import GPT2Config, GPT2Model\n"
        "model = GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8))",
    )
    assert run.wait() == 0, run.output
    assert "[rank 0] ['init', 'use 0']" in run.output
    assert "[rank 1] ['init', 'set 1', 'use 1']" in run.output


def test_2_with_that_switched_off_the_busy_gpu_is_explained(gang):
    run = on_two_gpus(gang, "model = torch.nn.Linear(1, 1)", "--no-set-device")
    assert run.wait() == 1
    assert "all CUDA-capable devices are busy or unavailable" in run.verdict
    assert "GPU" in gang.report["advice"]


def test_3_torchrun_starts_once_on_a_node_of_four_gpus(gang):
    gang.pretend_gpus(4)
    imitate_launcher(gang, "torchrun")
    runs = gang.nodes(2, ["torchrun", "--nproc_per_node=4", "train.py"], *NO_CHECK)
    assert exit_codes(runs) == [0, 0]
    for node, run in enumerate(runs):
        assert run.output.count("] started ") == 1
        assert f"started --nnodes=2 --nproc_per_node=4 --node_rank={node} " in run.output


def test_4_each_of_8_nodes_gets_its_own_rank(gang):
    gang.program("torchrun", 'echo started "$@"')
    run = gang.local(8, ["torchrun", "--nnodes=8", "--node_rank=0", "train.py"], *NO_CHECK)
    assert run.wait() == 0, run.output
    assert sorted(re.findall(r"started .*--node_rank=(\d)", run.output)) == list("01234567")


def test_4_the_job_starts_at_once_and_the_missing_data_is_the_verdict(gang):
    gang.pretend_gpus(1)
    (gang.folder / "train.py").write_text(
        "import atexit, sys, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "atexit.register(dist.destroy_process_group)\n"
        "for _ in range(300): print('UserWarning: this API is deprecated', file=sys.stderr)\n"
        "dist.barrier()\n"
        "if dist.get_rank() == 1: open('/data/imagenet/train')\n"
        "dist.barrier()\n"
    )
    command = ["torchrun", "--nnodes=2", "--node_rank=0", "--master_addr=localhost", "train.py"]
    pasted = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "BATCHGANG_EXPECTED_EFAS": "0"}
    runs = gang.nodes(2, command, *NO_CHECK, env=pasted)
    assert exit_codes(runs) == [1, 1]
    assert "correcting torchrun --node_rank=0: each node gets its own rank" in runs[0].output
    assert "FI_PROVIDER, FI_EFA_USE_DEVICE_RDMA do nothing here" in runs[0].output
    assert gang.blame == ("failed", 1, [(1, 1)])
    assert "No such file or directory: '/data/imagenet/train'" in gang.report["summary"]
    assert "/shared" in gang.report["advice"]
    assert "deprecated" not in runs[0].verdict


# The hang at the start, from broken peer-to-peer, is in tests/runtime/jobs/test_check_on_gpus.py.
@pytest.mark.parametrize("mistake", ["monitors a metric of its own", "synchronizes alone"])
def test_5_lightning_ranks_that_fall_out_of_step_over_a_metric_are_named(gang, mistake):
    command = ["python", str(Path(__file__).with_name("out_of_step.py")), mistake]
    run = gang.local(2, command, *NO_CHECK, "--hang-timeout", "4", env=library_variables(gang))
    assert run.wait() == 124, run.output
    assert "sync_dist=True" in gang.report["advice"], run.output
    assert "out_of_step.py:" in json.dumps(gang.report)
