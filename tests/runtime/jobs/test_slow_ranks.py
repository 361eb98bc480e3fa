"""Real ranks that slow down in mid-run, or whose link is slow."""

import pytest

from batchgang_runtime.diagnosis.use.evidence import evidence_by_node
from batchgang_runtime.model.live import Snapshot
from support.gang import NO_CHECK, exit_codes, python, script, wait_until

pytestmark = pytest.mark.slow
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
EXCHANGE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
go_on = torch.ones(250_000)
while go_on[0]:
    go_on[0] = not os.path.exists("stop")
    dist.all_reduce(go_on, dist.ReduceOp.MIN)
dist.destroy_process_group()
"""


def test_a_rank_whose_loader_slows_down_is_named_with_its_line(gang):
    command = script("uneven_steps.py", "slow_loader", 600, 1, 2, 3)
    runs = gang.nodes(3, command, *NO_CHECK, env=ONE_THREAD)
    runs[0].wait_for("warning: rank 1 (node 1) is a straggler")
    (gang.folder / "stop").touch()
    assert exit_codes(runs) == [0] * 3
    [named] = gang.report["stragglers"]
    assert named["place"] == "uneven_steps.py:30" and "data loader" in named["evidence"][0]


def test_a_slow_link_is_evidence_about_the_nodes_at_its_ends(gang, network):
    hosts = [network.add_host(host, mbit=1000) for host in range(4)]
    network.shape(2, sends=20, receives=20)
    live = gang.folder / "live.json"
    where = {"address": network.address(0), "env": {**ONE_THREAD, "BATCHGANG_LIVE_FILE": str(live)}}
    runs = [
        gang.node(index, 4, python(EXCHANGE), *NO_CHECK, prefix=prefix, **where)
        for index, prefix in enumerate(hosts)
    ]

    def suspects():
        nodes = Snapshot.from_json(live.read_text()).nodes if live.exists() else ()
        return set(evidence_by_node({each.node: each.use for each in nodes if each.use}))

    wait_until(lambda: suspects() == {2, 3}, lambda: f"nodes 2 and 3, but {suspects()}")
    (gang.folder / "stop").touch()
    assert exit_codes(runs) == [0] * 4
