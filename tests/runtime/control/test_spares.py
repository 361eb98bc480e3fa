"""Jobs that can outlive a node: how they start, swap and shrink."""

import signal

import pytest

from batchgang_runtime.model.lineup import Lineup
from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.files import OVER_THE_LIMIT, LeftBehind, Problem
from batchgang_runtime.protocol.groups import Refusal
from batchgang_runtime.system.gpus import Gpus
from support.in_memory.machine import FakeCheck

BAD_GPU = check.GpuHealth(("GPU 0 has uncorrected ECC errors",), (), "570")
PASSING = Problem("no route", may_pass=True)


def break_gpu(job, rank):
    job.exit(rank, 1, "uncorrectable ECC error", known_error="gpu-fault")


def changes(job):
    return [(each.kind, each.left, each.came) for each in job.report.recoveries]


def notes(job, kind):
    return [each.text for each in job.report.verdict.notes if each.kind == kind]


def test_spares_take_the_check_and_stage_but_run_no_ranks(in_memory):
    job = in_memory(5, spares=2, main=1, check="strict", submitted=True).start()
    assert job.until_gang_is(1, 0, 2).finish() == [0] * 5
    assert {each.node.index for each in job.started if isinstance(each, FakeCheck)} == {*range(5)}
    assert [[(e.node_rank, e.nodes) for e in node.stage_orders] for node in job.nodes] == [
        [(rank, 3)] for rank in (1, 0, 2, 3, 3)
    ]
    assert (job.report.nodes, job.report.world_size, job.report.gang) == (3, 3, (1, 0, 2))
    assert job.report.verdict.summary == "all 3 ranks on 3 nodes exited 0"


@pytest.mark.parametrize("blow", ["kill", "cut_off", "freeze", "SIGTERM", "GPU"])
def test_a_spare_takes_the_ranks_of_a_bad_node_and_the_others_keep_theirs(in_memory, blow):
    job = in_memory(5, spares=1, procs=2, check="strict").start().until_gang_is(0, 1, 2, 3)
    node = job.nodes[2]
    deeds = {"SIGTERM": lambda: node.signal(signal.SIGTERM), "GPU": lambda: break_gpu(job, 5)}
    (deeds.get(blow) or getattr(node, blow))()
    job.until_gang_is(0, 1, 4, 3)
    assert job.nodes[4].ranks.numbers == range(4, 6)
    assert (job.main.ranks.order.restart_count, job.main.ranks.order.max_restarts) == (1, 1)
    assert job.finish()[0] == 0
    assert changes(job) == [("swap", (2,), (4,))] and job.report.restarts == 0
    assert job.report.verdict.summary.endswith("exited 0, after 1 swap")
    [recovery], [told] = job.report.recoveries, notes(job, "recovered")
    assert 27 < recovery.seconds < 34 if blow in ("cut_off", "freeze") else 0 < recovery.seconds < 3
    assert told.startswith(f"Node 4 took over from node 2, at a cost of {recovery.seconds} s: ")


@pytest.mark.parametrize(("restarts", "code"), [(0, 7), (1, 0)])
def test_a_scripts_own_failure_uses_no_spare(in_memory, restarts, code):
    job = in_memory(3, spares=1, restarts=restarts).start().until_gang_is(0, 1)
    job.exit(1, 7, "KeyError")
    if restarts:
        job.until(lambda: job.main.ranks.generation == 1)
        job.until_gang_is(0, 1).finish()
    assert job.wait() == [code] * 3
    assert job.nodes[2].ranks is None and changes(job) == [("restart", (), ())] * restarts


@pytest.mark.parametrize(("restarts", "code"), [(0, 7), (1, 0)])
def test_a_loss_elsewhere_does_not_give_a_failed_script_a_free_restart(in_memory, restarts, code):
    job = in_memory(4, spares=1, restarts=restarts).start().until_gang_is(0, 1, 2)
    job.exit(1, 7, "KeyError")
    job.advance(0.3)
    job.nodes[2].kill()
    if restarts:
        job.until_gang_is(0, 1, 3).finish()
    assert job.wait()[0] == code and job.report.restarts == restarts


def test_with_a_bad_gpu_the_main_node_only_leads_and_the_store_moves(in_memory):
    job = in_memory(3, spares=1, submitted=True).start().until_gang_is(0, 1)
    break_gpu(job, 0)
    job.until_gang_is(2, 1)
    assert job.nodes[1].ranks.order.master_address == job.nodes[2].host.address
    assert "does not train, but its loss would end the attempt" in job.main.output
    assert job.finish() == [0, 0, 0]
    assert job.main.s3.uploaded_at >= job.nodes[2].ranks.exited_at


def test_a_main_node_without_gpus_leads_nodes_that_have_them(in_memory):
    job = in_memory(3, spares=1, gpus=4, check="strict")
    job.replace_node(0, gpus=Gpus(fault="nvidia-smi -L failed"))
    assert job.start().until_gang_is(1, 2).finish() == [0, 0, 0]
    assert (job.report.world_size, job.report.check.backend) == (8, "nccl")


def test_the_loss_of_the_main_host_ends_the_attempt(in_memory):
    job = in_memory(3, spares=1).start().until_gang_is(0, 1)
    job.main.kill()
    assert job.wait() == [-9, 75, 75]


@pytest.mark.parametrize(
    "flaw",
    [
        {"health": BAD_GPU},
        {"check_crashes": True},
        {"fetch_problem": PASSING},
        {"stage_problem": PASSING},
    ],
    ids=lambda flaw: next(iter(flaw)),
)
def test_a_node_that_is_bad_from_the_start_costs_no_attempt(in_memory, flaw):
    job = in_memory(4, spares=1, gpus=1, check="strict", submitted=True)
    vars(job.nodes[1].behaviour).update(flaw)
    gang = (0, 3, 2) if "stage_problem" in flaw else (0, 2, 3)
    assert job.start().until_gang_is(*gang).finish() == [0, 75, 0, 0]
    assert changes(job) == [] and job.main.ranks.order.restart_count == 0
    assert [text[:20] for text in notes(job, "left_out")] == ["Node 1 was left out:"]
    assert all(len(job.nodes[node].stage_orders) == 1 for node in gang)


def test_a_node_that_the_check_has_doubts_about_is_the_last_to_train(in_memory):
    job = in_memory(4, spares=2, gpus=1, check="strict")
    job.nodes[1].behaviour.health = check.GpuHealth((), ("GPU 0 is throttled",), "570")
    job.start().until_gang_is(0, 2).nodes[2].kill()
    job.until_gang_is(0, 3).nodes[3].kill()
    assert job.until_gang_is(0, 1).finish()[0] == 0


def test_training_does_not_wait_long_for_a_spare_which_is_admitted_late(in_memory):
    job = in_memory(3, spares=1, check="strict").start(0, 1).until_gang_is(0, 1)
    assert job.now < 10
    job.nodes[2].start(100)
    job.until(lambda: "node 2 came late, and now stands by" in job.main.output)
    [alone] = job.started[-1].trials
    assert alone.nodes == 1 and not job.main.ranks.is_stopping
    job.nodes[1].kill()
    assert job.until_gang_is(0, 2).finish()[0] == 0
    assert job.report.check.ranks == 2


def test_a_swap_waits_for_a_spare_that_is_still_staging(in_memory):
    job = in_memory(3, spares=1)
    job.nodes[2].behaviour.stage_s = 500
    job.start().until_gang_is(0, 1).nodes[1].kill()
    assert job.now < 10
    assert job.until_gang_is(0, 2).finish()[0] == 0
    assert "waiting for a spare to get ready: node 2" in job.main.output


def test_a_wait_for_a_spare_that_never_comes_has_a_deadline_and_obeys_a_signal(in_memory):
    job = in_memory(3, spares=1, join_timeout=300).start(0, 1).until_gang_is(0, 1)
    job.nodes[1].kill()
    assert job.wait()[0] == 75 and 300 <= job.main.ended_at < 305
    assert job.blame[2] == [(1, None)] and notes(job, "no_spare")

    job = in_memory(3, spares=1).start(0, 1).until_gang_is(0, 1)
    job.nodes[1].kill()
    job.main.signal(signal.SIGTERM, after_s=50)
    job.wait()
    assert job.main.ended_at < 60 and "A signal stopped the job before" in job.main.verdict


def test_a_spare_that_dies_disturbs_no_rank(in_memory):
    job = in_memory(3, spares=1).start().until_gang_is(0, 1)
    job.nodes[2].kill()
    job.advance(40)
    assert job.finish() == [0, 0, -9] and job.main.ranks.generation == 0
    assert "going on without node 2" in job.report.warnings[-1]


def test_two_nodes_that_vanish_at_once_are_both_replaced(in_memory):
    job = in_memory(5, spares=2).start().until_gang_is(0, 1, 2)
    job.nodes[1].cut_off()
    job.nodes[2].cut_off()
    assert job.until_gang_is(0, 3, 4).finish()[0] == 0
    assert changes(job) == [("swap", (1, 2), (3, 4))]


def test_a_main_node_that_is_cut_off_blames_itself_and_swaps_no_one(in_memory):
    job = in_memory(5, spares=2, min_nodes=1).start().until_gang_is(0, 1, 2)
    job.main.cut_off()
    assert job.wait() == [75] * 5
    assert job.blame[2] == [(0, None)] and changes(job) == []


@pytest.mark.parametrize("is_one_way", [False, True])
def test_a_node_that_is_cut_off_has_killed_its_ranks_before_new_ones_start(in_memory, is_one_way):
    job = in_memory(3, spares=1).start().until_gang_is(0, 1)
    lost = job.nodes[1]
    lost.behaviour.sigterm_s = 15  # in which it would save a checkpoint
    if is_one_way:  # it hears the main node's heartbeats to the last, but not its goodbye
        lost.host.ends[0].write = lambda _: None
        job.loop.call_later(29, lost.cut_off)
    else:
        lost.cut_off()
    job.until_gang_is(0, 2)
    assert lost.ranks.exits[1].code == -signal.SIGKILL and lost.ranks.is_gone


def test_a_node_that_wakes_obeys_no_old_order(in_memory):
    job = in_memory(4, spares=2)
    job.nodes[3].behaviour.stage_s = 1
    job.start().until_gang_is(0, 1).advance(5)
    job.nodes[2].freeze()
    job.nodes[1].kill()
    job.until_gang_is(0, 3)
    job.nodes[2].thaw()
    assert job.finish() == [0, -9, 75, 0]
    assert job.nodes[2].ranks is None and "was frozen" in job.nodes[2].summary


def test_with_no_spare_left_the_gang_shrinks_and_says_so_loudly(in_memory):
    job = in_memory(5, spares=1, min_nodes=3).start().until_gang_is(0, 1, 2, 3)
    job.nodes[2].kill()
    job.until_gang_is(0, 1, 4, 3).nodes[1].kill()
    job.until_gang_is(0, 3, 4)
    assert "on 3 of 4 nodes, the GLOBAL BATCH is 75%" in job.main.output
    assert job.finish()[0] == 0
    assert changes(job) == [("swap", (2,), (4,)), ("shrink", (1,), ())]
    assert (
        job.report.verdict.summary == "all 3 ranks on 3 nodes exited 0, after 1 swap and 1 shrink"
    )
    assert "GLOBAL BATCH is 75%" in notes(job, "shrunk")[0]


def test_below_min_nodes_the_attempt_ends_for_a_retry(in_memory):
    job = in_memory(3, min_nodes=2).start().until_gang_is(0, 1, 2)
    job.nodes[2].kill()
    job.until_gang_is(0, 1).nodes[1].kill()
    assert job.wait()[0] == 75 and job.blame[2] == [(1, None)]
    assert notes(job, "restarted") == ["This came after 1 shrink."] and notes(job, "no_spare")


def test_a_job_starts_with_fewer_nodes_only_after_the_join_timeout(in_memory):
    job = in_memory(3, min_nodes=2, join_timeout=200).start(0, 1).until_gang_is(0, 1)
    assert 200 < job.now < 210
    assert job.finish() == [0, 0]
    assert changes(job) == [("shrink", (), ())] and notes(job, "shrunk")


def test_a_replaced_node_uploads_before_it_exits_and_a_lost_one_fails_no_job(in_memory):
    job = in_memory(5, spares=2, submitted=True).start().until_gang_is(0, 1, 2)
    job.nodes[1].behaviour.upload_s = 200
    break_gpu(job, 1)
    job.until_gang_is(0, 3, 2).nodes[2].kill()
    assert job.until_gang_is(0, 3, 4).finish() == [0, 75, -9, 0, 0]
    assert job.main.ended_at > job.nodes[1].s3.uploaded_at + 200
    [note] = notes(job, "left_out")
    assert note.startswith("What node 2 had uploaded before leaving is kept, but not the rest")


def test_a_spare_uploads_no_stale_copy_of_an_output(in_memory):
    job = in_memory(3, spares=1, submitted=True, output=("model.pt",)).start().until_gang_is(0, 1)
    job.advance(100)
    job.finish()
    named = [{e.name for plan in node.s3.plans for e in plan.sources} for node in job.nodes]
    assert named == [{"", "model.pt"}, {"", "model.pt"}, {""}]


def test_s3_has_the_lineup_of_the_moment_and_no_report_while_the_job_goes_on(in_memory):
    job = in_memory(4, spares=2, submitted=True).start().until_gang_is(0, 1)
    job.nodes[1].kill()
    job.until_gang_is(0, 2).advance(10)
    lineup = Lineup.from_json(job.main.s3.lineups[-1])
    assert (lineup.gang, lineup.spares, lineup.left) == ((0, 2), (3,), (1,))
    assert lineup.recoveries[0].came == (2,) and not job.stored_reports


@pytest.mark.parametrize(("gb_s", "measures_pairs"), [(0.9, False), (0.7, True)])
def test_a_later_check_measures_pairs_only_if_the_gang_has_slowed(in_memory, gb_s, measures_pairs):
    job = in_memory(5, spares=1, check="strict").start().until_gang_is(0, 1, 2, 3)
    job.main.behaviour.gb_s = gb_s
    job.nodes[2].kill()
    job.until_gang_is(0, 1, 4, 3).finish()
    assert bool(job.report.check.pairs) == measures_pairs
    assert [each.node for each in job.report.check.nodes] == [0, 1, 3, 4]
    assert {node for pair in job.report.check.pairs for node in (pair.a, pair.b)} <= {0, 1, 3, 4}


def test_a_spare_that_has_gone_bad_is_found_by_the_swaps_check(in_memory):
    job = in_memory(4, spares=2, gpus=1, check="strict").start().until_gang_is(0, 1)
    job.nodes[2].behaviour.health = BAD_GPU
    job.nodes[1].kill()
    assert job.until_gang_is(0, 3).finish() == [0, -9, 75, 0]
    assert changes(job) == [("swap", (1,), (2,)), ("swap", (2,), (3,))]
    assert job.nodes[2].ranks is None


def test_nodes_must_agree_on_the_spares(in_memory):
    job = in_memory(3, spares=1)
    job.replace_node(1, options={"spares": 2})
    assert job.start().wait()[0] == 78 and "disagree on --spares" in job.main.verdict


def test_a_gang_of_one_that_fails_a_check_which_others_passed_is_replaced(in_memory):
    job = in_memory(3, spares=2, check="strict").start().until_gang_is(0)
    job.nodes[1].behaviour.check_crashes = True
    break_gpu(job, 0)
    assert job.until_gang_is(2).finish() == [0, 75, 0]
    assert len(notes(job, "recovered")) == 2 and not notes(job, "left_out")


def test_files_that_a_replaced_node_left_behind_are_named(in_memory):
    job = in_memory(3, spares=1, submitted=True).start().until_gang_is(0, 1)
    job.nodes[1].behaviour.left_behind = (LeftBehind(OVER_THE_LIMIT, 1, 10**9, ("shard.pt",)),)
    break_gpu(job, 1)
    assert job.until_gang_is(0, 2).finish()[0] == 0
    assert job.report.verdict.summary.endswith("but files were LEFT BEHIND")
    assert "On node 1" in notes(job, "left_behind")[0] and "shard.pt" in job.main.verdict


def test_a_launch_line_that_fits_only_the_first_gang_leaves_the_job_to_a_retry(in_memory):
    job = in_memory(3, min_nodes=2).start().until_gang_is(0, 1, 2)
    job.nodes[2].kill()
    job.until_gang_is(0, 1).tell(1, Refusal("the command starts torchrun with --nnodes=3", ""))
    assert job.wait()[0] == 75 and job.cause == "wrong_launch"
    assert "$GROUP_WORLD_SIZE" in job.main.verdict


def test_a_late_spare_that_dies_while_the_job_stops_changes_nothing(in_memory):
    job = in_memory(3, spares=1, check="strict", submitted=True).start(0, 1).until_gang_is(0, 1)
    job.nodes[1].behaviour.sigterm_s = job.nodes[2].behaviour.fetch_s = 15
    job.nodes[2].start()
    job.main.signal(signal.SIGTERM, after_s=1)
    job.advance(2)
    job.nodes[2].kill()
    assert job.wait() == [143, 143, -9]
