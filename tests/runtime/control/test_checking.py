"""The check's and the bandwidth test's place in a job's course."""

import signal
from dataclasses import replace
from unittest.mock import Mock

import pytest

from batchgang_runtime.agent import machine
from batchgang_runtime.model.bench_options import BenchOptions
from batchgang_runtime.protocol.check import GANG, LOST_A_PEER, WRONG_SUMS, Trial
from batchgang_runtime.workers.check.rank import variables
from support.in_memory.machine import FakeCheck


def test_ranks_start_only_once_every_nodes_check_is_quite_gone(in_memory):
    job = in_memory(3, check="strict")
    job.nodes[2].behaviour.sigkill_s = 15
    job.start().until(lambda: any(node.ranks for node in job.nodes))
    assert [each.is_gone for each in job.started if isinstance(each, FakeCheck)] == [True] * 3
    assert job.until_training().finish() == [0, 0, 0]
    assert job.report.check.passed


def test_no_rank_starts_beside_a_check_that_outlives_sigkill(in_memory):
    job = in_memory(2, check="strict")
    job.nodes[1].behaviour.sigkill_s = 999
    assert job.start().wait() == [75, 75]
    assert (job.blame, job.cause) == (("bad_node", 75, [(1, None)]), "process_survived")
    assert not any(node.ranks for node in job.nodes)


@pytest.mark.parametrize("sigkill_s", [2, 15, 999])
def test_a_node_that_is_slow_to_end_a_failed_check_is_not_taken_for_lost(in_memory, sigkill_s):
    job = in_memory(3, check="strict", grace=0, submitted=True)
    job.nodes[1].behaviour.check_crashes = True
    job.nodes[2].behaviour.sigkill_s = sigkill_s
    assert job.start().wait() == [75, 75, 75]
    assert (job.blame, job.cause) == (("bad_node", 75, [(1, None)]), "check_failed")
    assert "did not answer" not in job.main.output


@pytest.mark.parametrize(("mode", "code"), [("strict", 75), ("warn", 0)])
def test_too_little_bandwidth_stops_the_job_unless_it_only_warns(in_memory, mode, code):
    job = in_memory(2, check=mode, min_bandwidth=9000).start()
    assert (job.until_training().finish() if mode == "warn" else job.wait()) == [code, code]
    said = job.main.output + job.main.verdict
    assert "under --min-bandwidth 9000" in said
    assert "cannot single one out" in said
    assert [bool(node.ranks) for node in job.nodes] == [mode == "warn"] * 2
    assert job.report.check.passed is False


def test_when_all_are_slow_none_is_singled_out(in_memory):
    job = in_memory(3, check="strict", min_bandwidth=9000).start()
    assert job.wait() == [75] * 3
    assert job.blame == ("bad_node", 75, [])
    assert "single one out" in job.main.verdict


@pytest.mark.parametrize(
    "fault", [{"check_crashes": True}, {"trial_problem": lambda _: WRONG_SUMS}]
)
def test_a_failed_check_names_the_node_and_nothing_trains(in_memory, fault):
    job = in_memory(2, check="strict")
    vars(job.nodes[1].behaviour).update(fault)
    assert job.start().wait() == [75, 75]
    assert job.blame == ("bad_node", 75, [(1, None)])
    assert not any(node.ranks for node in job.nodes)


def test_the_node_that_breaks_the_gang_is_found_by_pairs(in_memory):
    """It fails the way a victim would, so only pairs can tell."""
    job = in_memory(3, check="strict")
    job.nodes[2].behaviour.trial_problem = lambda _: LOST_A_PEER
    assert job.start().wait() == [75] * 3
    assert job.blame == ("bad_node", 75, [(2, None)])
    assert "every pair with node 2 (10.0.0.3) hangs or fails" in job.main.verdict


def test_a_check_that_hangs_stops_the_job(in_memory):
    job = in_memory(2, check="strict")
    job.nodes[1].behaviour.check_needs_p2p_limit = "none helps"
    assert job.start().wait() == [75, 75]
    assert "the check hung, with no progress for 60 s" in job.main.verdict
    assert not any(node.ranks for node in job.nodes)


@pytest.mark.parametrize("after_s", [0.5, *(2 + step / 200 for step in range(8)), 2.2])
def test_trouble_at_any_moment_of_the_check_ends_it_at_once(in_memory, after_s):
    job = in_memory(2, check="strict", most_delay_s=0.001)
    job.nodes[1].behaviour.check_needs_p2p_limit = "none helps"
    job.start().main.signal(signal.SIGTERM, after_s)
    assert job.wait() == [143, 143]
    assert job.main.ended_at < after_s + 1
    assert not any(node.ranks for node in job.nodes)


def test_a_limit_on_peer_to_peer_and_its_warning_outlast_a_restart(in_memory):
    job = in_memory(2, gpus=2, check="strict", restarts=1)
    job.nodes[1].behaviour.check_needs_p2p_limit = "off"
    job.start().until_training()
    began = job.now
    job.exit(0, 7)
    job.until_training(1)
    assert job.now - began < 10  # it did not have to hang again
    assert [node.ranks.order.p2p_limit for node in job.nodes] == ["off", "off"]
    assert job.finish() == [0, 0]
    [finding] = [each for each in job.report.check.findings if each.kind == "p2p"]
    assert "NCCL HANGS INSIDE node 1" in finding.summary
    assert "NCCL_P2P_DISABLE=1" in finding.summary


def test_the_report_keeps_the_first_check_if_the_second_is_cut_short(in_memory):
    job = in_memory(2, check="strict", restarts=1).start().until_training()
    job.exit(0, 7)
    job.until(lambda: job.main.output.count("checking with") == 2)
    job.nodes[1].kill()
    assert job.wait() == [75, -9]
    assert job.report.check.passed


def test_the_bandwidth_test_starts_no_rank_and_has_a_row_for_each_scope(in_memory):
    job = in_memory(2, procs=2, bench=BenchOptions(), restarts=3).start()
    assert job.wait() == [0, 0]
    assert [row.scope for row in job.report.bench.rows] == ["node", "network", "gang"]
    assert "3 measurements on 2 nodes, all verified" in job.main.verdict
    assert not any(node.ranks for node in job.nodes)


def test_sizes_that_are_left_out_do_not_fail_the_bandwidth_test(in_memory):
    job = in_memory(2, bench=BenchOptions())
    job.main.behaviour.sweep_note = "larger sizes do not fit in memory"
    assert job.start().wait() == [0, 0]
    assert "warning: larger sizes do not fit in memory" in job.main.output


def test_a_bandwidth_test_whose_check_breaks_off_fails_even_if_the_check_only_warns(in_memory):
    job = in_memory(2, bench=BenchOptions(), check="warn")
    job.nodes[1].behaviour.check_crashes = True
    assert job.start().wait() == [75, 75]
    assert job.report.bench is None


@pytest.mark.parametrize(("timeout_s", "import_s"), [(1, 290), (900, 890)])
def test_a_cold_import_of_torch_is_not_taken_for_a_hang(in_memory, timeout_s, import_s):
    job = in_memory(2, check="strict", check_timeout=timeout_s)
    job.nodes[1].behaviour.import_s = import_s
    assert job.start().until_training().finish() == [0, 0]


def test_an_import_that_never_ends_names_its_node(in_memory):
    job = in_memory(2, check="strict")
    job.nodes[1].behaviour.import_s = 9999
    assert job.start().wait() == [75, 75]
    assert "for 300 s: node 1 (10.0.0.2) got stuck importing torch" in job.main.verdict


def test_a_crash_on_every_node_is_not_retried_though_one_imports_slowly(in_memory):
    job = in_memory(2, check="strict")
    for node, import_s in zip(job.nodes, (2, 40), strict=True):
        node.behaviour.check_crashes, node.behaviour.import_s = True, import_s
    assert job.start().wait() == [78, 78]
    assert "every node was killed by SIGABRT" in job.main.verdict


@pytest.mark.parametrize("limit", ["nvlink-only", "off"])
def test_a_hang_inside_a_node_is_cured_with_the_mildest_limit_that_works(in_memory, limit):
    job = in_memory(2, gpus=2, check="strict")
    job.nodes[1].behaviour.check_needs_p2p_limit = limit
    job.start().until_training()
    assert [node.ranks.order.p2p_limit for node in job.nodes] == [limit] * 2
    [*_, last] = (each for each in job.started if isinstance(each, FakeCheck))
    assert last.trials[-1].p2p_limit == limit
    assert "NCCL HANGS INSIDE node 1 " in job.main.output
    assert "ACS or the IOMMU" in job.main.output


def test_a_limit_on_peer_to_peer_reaches_the_ranks_of_the_check_and_of_the_command(
    in_memory, monkeypatch, tmp_path
):
    job = in_memory(1, gpus=2).start().until_training()
    monkeypatch.setattr(machine, "RankGroup", lambda job, *_: Mock(variables=job.environ))
    monkeypatch.setattr(machine, "EntryOffer", Mock())
    order = replace(job.main.ranks.order, p2p_limit="off")
    real = machine.Machine(job.main.job, job.main.program)
    trial = Trial(GANG, 1, 0, 2, "127.0.0.1", 1, "off")
    ranks = real.start_ranks(order, 0, "127.0.0.1", None)
    for seen in ranks.variables, variables(trial, 0, tmp_path):
        assert (seen["NCCL_P2P_DISABLE"], seen.get("NCCL_P2P_LEVEL")) == ("1", None)
