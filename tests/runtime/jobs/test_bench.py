import json
import subprocess

import pytest

from batchgang_runtime.model.bench import COLLECTIVES
from support.gang import BIN, exit_codes
from support.in_process import command_in

CORRUPT_AN_ALLTOALL = """
import torch.distributed as dist
def corrupt(out, *args, real=dist.all_to_all_single, **kwargs):
    real(out, *args, **kwargs)
    out[-1] += 1
dist.all_to_all_single = corrupt
"""


QUEUE_LIKE_A_GPU = """
import torch.distributed as dist
from batchgang_runtime.workers.check import device, measure
queued, measure._QUEUED_S = [], 0
def broadcast(*args, real=dist.broadcast, queued=queued, **kwargs):
    queued.append(real(*args, **kwargs))
    assert len(queued) < 3, "a long queue looks like a hang"
dist.broadcast, device.Device.synchronize = broadcast, queued.clear
"""


def bench(gang, *words, **more):
    return gang.start([BIN / "batchgang", "bench", *words], **more)


def test_it_gives_a_table_json_and_a_page_for_three_scopes(gang):
    words = ["--local", "--procs", "2", "-b", "1K", "-e", "16k", "-f", "16", "-n", "2"]
    run = bench(gang, *words, "--json", "--html", "page.html", stdout=subprocess.PIPE)
    report = json.loads(run.process.communicate()[0])
    assert run.wait() == 0, run.output
    rows = report["bench"]["rows"]
    assert [(row["scope"], row["collective"], row["size_bytes"]) for row in rows] == [
        (scope, collective, size)
        for scope in ("node", "network", "gang")
        for collective in COLLECTIVES
        for size in (1024, 16384)
    ]
    assert {row["wrong"] for row in rows} == {0}
    factors = dict(zip(COLLECTIVES, (1.5, 0.75, 0.75, 0.75, 1, 1), strict=True))
    for row in (row for row in rows if row["scope"] == "gang"):
        assert row["algbw_gb_s"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1000)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * factors[row["collective"]])
    assert run.output.count("algbw") == 18
    assert "[verdict] SUCCEEDED: 36 measurements" in run.output
    assert (gang.folder / "page.html").read_text().count("<svg") == 4


def test_groups_that_share_a_link_add_up_to_its_rate(gang, network):
    hosts = [network.add_host(host, mbit=100) for host in range(2)]
    words = ("--bench", "--procs", "2", "--collectives", "all_reduce", "-b", "2M", "-e", "2M")
    where = {"address": network.address(0)}
    runs = [gang.node(n, 2, [], *words, "-n", "3", prefix=hosts[n], **where) for n in range(2)]
    assert exit_codes(runs) == [0, 0]
    rates = {row["scope"]: row["busbw_gb_s"] for row in gang.report["bench"]["rows"]}
    # Wide enough for a busy machine, narrow enough to catch a factor of two.
    assert 0.0070 < rates["network"] < 0.0135


def test_wrong_results_are_counted_large_sizes_left_out_and_slow_runs_do_not_pile_up(gang):
    env = gang.sabotage_check(QUEUE_LIKE_A_GPU + CORRUPT_AN_ALLTOALL)
    words = ("--bench", "--procs", "2", "--collectives", "alltoall,broadcast", "--check", "warn")
    run = gang.single([], *words, "-b", "1M", "-e", "1024G", "-f", str(2**20), env=env)
    assert run.wait() == 75
    assert "4 elements were wrong in alltoall" in run.verdict
    rows = {
        (row["collective"], row["size_bytes"], row["wrong"]) for row in gang.report["bench"]["rows"]
    }
    assert rows == {("alltoall", 2**20, 4), ("broadcast", 2**20, 0)}
    assert "do not fit in memory" in run.output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "--fleet NAME or --local"),
        (["--local", "-b", "1G", "-e", "1M"], "more than -e"),
        (["--local", "-e", "lots"], "such as 512, 64K"),
        (["--local", "--collectives", "gather"], "all_reduce,all_gather"),
        (["--local", "--html", "no/such/page.html"], "cannot write --html"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, words, said):
    done = command_in(tmp_path, monkeypatch, capsys)("bench", *words)
    assert done.returncode == 78
    assert said in done.stderr
    assert "starting" not in done.stdout + done.stderr
