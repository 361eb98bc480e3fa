"""What ranks are given so that they form one group, and what happens when they do not."""

import pytest

from batchgang_runtime.diagnosis.group_joins import GroupJoins
from batchgang_runtime.in_rank.join_watch import flaw_in_group, group_asked_for
from batchgang_runtime.launchers.topology import Topology
from batchgang_runtime.protocol.groups import Joining
from support.gang import NO_CHECK, NOTHING, PRINT_ENVIRONMENT, TRAIN, exit_codes, python

ONE_MACHINE_SCRIPT = """
import multiprocessing, os

def work(rank):
    os.environ["MASTER_ADDR"] = "localhost"
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + int(os.environ["NODE_RANK"]))
    import torch; torch.distributed.init_process_group("gloo", rank=rank, world_size=1)

if __name__ == "__main__":
    multiprocessing.get_context("{}").Process(target=work, args=[0]).start()
"""


def test_each_library_is_told_the_topology_and_the_users_own_value_stays(gang):
    runs = gang.nodes(2, PRINT_ENVIRONMENT, *NO_CHECK, "--procs", "3", env={"LT_DEVICES": "1"})
    assert exit_codes(runs) == [0, 0]
    given = runs[1].environments[0]
    assert (given["PL_TRAINER_NUM_NODES"], given["PL_TRAINER_DEVICES"]) == ("2", "3")
    assert (given["LT_NUM_NODES"], given["LT_DEVICES"]) == ("2", "1")
    assert (given["CROSS_RANK"], given["CROSS_SIZE"], given["LOCAL_SIZE"]) == ("1", "2", "3")
    assert given["ACCELERATE_USE_CPU"] == "true"


def test_per_node_gives_every_peer_in_rank_order_and_guesses_nothing_else(gang, network):
    where = {"main": 1, "address": network.address(1)}
    runs = [
        gang.node(host, 3, PRINT_ENVIRONMENT, *NO_CHECK, "--per-node", prefix=prefix, **where)
        for host, prefix in enumerate(map(network.add_host, range(3)))
    ]
    assert exit_codes(runs) == [0, 0, 0]
    for run in runs:
        [given] = run.environments
        assert given["BATCHGANG_PEERS"].split(",") == [network.address(host) for host in (1, 0, 2)]
        assert (given["PL_TRAINER_NUM_NODES"], given.get("PL_TRAINER_DEVICES")) == ("3", None)
    assert "UNRELATED" not in runs[1].output


@pytest.mark.parametrize(
    ("nodes", "command", "warned"), [(2, TRAIN, True), (1, TRAIN, False), (2, NOTHING, False)]
)
def test_pythons_that_never_join_are_called_out(gang, nodes, command, warned):
    runs = gang.nodes(nodes, command, *NO_CHECK)
    assert exit_codes(runs) == [0] * nodes
    assert ("never joined one process group" in runs[0].verdict) == warned


def test_a_step_outside_any_group_is_called_out_at_once_and_later_use_of_one_clears_it(gang):
    code = """
import torch, torch.distributed as dist
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
optimizer.step()
while not os.path.exists("go"): time.sleep(0.05)
dist.init_process_group("gloo")
dist.barrier()
optimizer.step()
dist.destroy_process_group()
"""
    runs = gang.nodes(2, python(code), *NO_CHECK)
    runs[0].wait_for("is training outside any process group: the ranks are UNRELATED COPIES")
    (gang.folder / "go").touch()
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "UNRELATED" not in runs[0].verdict


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_script_that_spawns_its_own_one_machine_group_is_stopped(gang, start_method):
    (gang.folder / "old.py").write_text(ONE_MACHINE_SCRIPT.format(start_method))
    runs = gang.nodes(2, ["python", "old.py"], *NO_CHECK)
    assert exit_codes(runs) == [78, 78], runs[0].output
    assert "old.py:7 on node" in runs[0].verdict
    assert "old.py:5 sets MASTER_ADDR=localhost" in runs[0].verdict


def test_a_wrappers_overwrite_is_told_at_once_and_again_with_a_failure(gang):
    wait = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\nexit(3)"
    runs = gang.nodes(2, ["env", "WORLD_SIZE=16", *python(wait)], *NO_CHECK)
    said = "the command's wrapper sets WORLD_SIZE=16, but the job has 2 ranks"
    runs[0].wait_for(f"warning: {said}")
    (gang.folder / "go").touch()
    assert exit_codes(runs) == [3, 3]
    assert said in runs[0].verdict


def test_writes_that_change_nothing_of_weight_are_not_remarked(gang):
    code = """
os.environ["WORLD_SIZE"] = os.environ["WORLD_SIZE"]
os.environ["MASTER_PORT"] = "12355"
os.environ["MASTER_ADDR"] = os.environ.get("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS", "localhost")
"""  # noqa: E501
    runs = gang.nodes(2, python(code), *NO_CHECK)
    assert exit_codes(runs) == [0, 0]
    assert "warning" not in runs[0].output


@pytest.mark.parametrize(("style", "flag"), [("dash", "-rank"), ("underscore", "_rank")])
def test_an_old_script_gets_its_local_rank(gang, style, flag):
    command = python("print(sys.argv[1:])", "x")
    run = gang.single(command, *NO_CHECK, "--procs", "2", "--local-rank-arg", style)
    assert run.wait() == 0
    assert f"[rank 1] ['--local{flag}=1', 'x']" in run.output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, (3, 8, "10.0.0.5")),
        ({"rank": 0, "world_size": 2, "init_method": "tcp://localhost:1"}, (0, 2, "localhost")),
        ({"init_method": "file:///shared/x?rank=1&world_size=4"}, (1, 4, None)),
        ({"rank": 1, "world_size": 8, "store": object()}, (1, 8, None)),
    ],
)
def test_the_group_that_a_call_asks_for(arguments, expected):
    environ = {"RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "10.0.0.5"}
    assert group_asked_for(arguments, environ) == expected


@pytest.mark.parametrize(
    ("node_rank", "per_node", "size", "host", "flawed", "certain"),
    [
        (1, False, 8, "10.0.0.5", False, True),
        (1, False, 8, "main.internal", False, True),
        (0, False, 8, "localhost", False, True),
        (1, False, 8, "127.0.0.1", True, True),
        (0, False, 4, None, True, True),
        (1, True, 6, "10.0.0.5", False, False),
        (1, True, 4, "localhost", True, True),
        (1, True, 8, "10.0.0.6", True, False),  # Ray puts rank 0 where it likes
        (0, True, 3, None, True, False),
    ],
)
def test_which_groups_are_not_the_jobs(node_rank, per_node, size, host, flawed, certain):
    topology = Topology(2, node_rank, 4, 4, "10.0.0.5", 1, "", per_node=per_node)
    flaw, is_certain = flaw_in_group(size, host, topology)
    assert (bool(flaw), is_certain) == (flawed, certain)


def test_one_ranks_own_workers_are_not_the_gang():
    roll = GroupJoins(nodes=2)
    assert [roll.enter(0, Joining(rank, 2, 0, "t.py:1")) for rank in (0, 1)] == ["", ""]
    assert not roll.is_whole
    assert "both join a group as rank 0" in roll.enter(1, Joining(0, 2, 1, "t.py:1"))


def test_after_the_gang_has_formed_any_other_group_is_fine():
    roll = GroupJoins(nodes=2)
    assert [roll.enter(node, Joining(1 - node, 2, node, "t.py:1")) for node in (0, 1)] == ["", ""]
    assert roll.is_whole
    assert roll.enter(0, Joining(0, 1, 0, "convert.py:1", "forms a group of 1")) == ""
