"""The check's and the bandwidth test's place in a job's course."""

import signal

import pytest

from batchgang_runtime.model.bench_options import BenchOptions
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


def test_a_bandwidth_test_whose_check_breaks_off_fails_even_if_the_check_only_warns(in_memory):
    job = in_memory(2, bench=BenchOptions(), check="warn")
    job.nodes[1].behaviour.check_crashes = True
    assert job.start().wait() == [75, 75]
    assert job.report.bench is None
