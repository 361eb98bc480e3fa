"""One real run for each kind of hang. test_hang_diagnosis.py has the variations."""

import pickle
import signal

import pytest

from support.gang import NO_CHECK, SCRIPTS, exit_codes, python, script
from support.hang_stories import STORIES, line_of

QUICK = (*NO_CHECK, "--hang-timeout", "3")


def test_an_extra_collective_is_named_with_its_line_and_its_evidence_is_kept(gang):
    command = ["sh", "-c", '"$@"; exit $?', "wrapper", *script("hangs.py", "extra collective")]
    run = gang.local(2, command, "--procs", "2", *QUICK, env={"BATCHGANG_OUTPUT_DIR": "out"})
    assert run.wait() == 124, run.output
    assert gang.blame == ("hung", 124, [(1, 3)])
    summary = (
        f"rank 3 (node 1) called broadcast at {line_of('extra collective')}, "
        f"while 3 ranks wait in all_reduce #4 at {line_of('step')}"
    )
    assert gang.report["summary"] == summary
    assert f"[verdict] HUNG: {summary}" in run.verdict
    assert "ranks 0-2: in all_reduce #4" in gang.report["stacks"]
    for rank, op in enumerate(["all_reduce"] * 3 + ["broadcast"]):
        assert f" in {op}\n" in (gang.folder / f"out/hang/stacks_{rank}.txt").read_text()
        recorded = pickle.loads((gang.folder / f"out/hang/flight_recorder_{rank}").read_bytes())
        assert recorded["entries"][-1]["profiling_name"] == f"gloo:{op}"
        assert recorded["pg_config"]["0"]["ranks"] == "[0, 1, 2, 3]"  # for torchfrtrace


@pytest.mark.parametrize(
    "story",
    sorted(STORIES.keys() - {"asleep", "asleep before init", "extra collective", "crossed"}),
)
def test_the_rank_that_is_waited_for_is_named(gang, story):
    ranks, said = STORIES[story]
    run = gang.single(script("hangs.py", story), "--procs", str(ranks), *QUICK)
    assert run.wait() == 124, run.output
    assert gang.blame == ("hung", 124, [(0, ranks - 1)])
    assert gang.report["summary"] == f"rank {ranks - 1} (node 0) {said}"


def test_a_launchers_worker_is_named_by_its_true_rank(gang):
    command = ["torchrun", "--nproc-per-node=2", SCRIPTS / "hangs.py", "asleep"]
    run = gang.single(command, *QUICK)
    assert run.wait() == 124, run.output
    assert gang.blame == ("hung", 124, [(0, 1)])
    assert f"is idle at {line_of('asleep')}, while 1 rank waits" in run.verdict


def test_when_torchs_timeout_fires_first_the_verdict_still_names_the_sleeper(gang):
    run = gang.single(script("hangs.py", "asleep", 3), "--procs", "2", *NO_CHECK)
    assert run.wait() == 1, run.output
    assert gang.blame == ("failed", 1, [(0, 1)])
    assert "torch's timeout fired: rank 1 (node 0) is " in run.verdict
    assert f"at {line_of('asleep')}, while 1 rank waits in all_reduce #5" in run.verdict
    assert "Timed out waiting" in run.verdict
    assert " in go_wrong" in gang.report["stacks"]


def test_the_odd_tensor_is_blamed_and_not_the_rank_that_it_crashed(gang):
    run = gang.single(script("hangs.py", "shape"), "--procs", "3", *NO_CHECK)
    assert run.wait() != 0
    # The crash can catch rank 0 in the step before, which leaves one rank's word against another's.
    is_a_tie = "either it or rank 2" in run.verdict
    assert gang.blame[2] == ([(0, 1), (0, 2)] if is_a_tie else [(0, 2)]), run.output
    assert f"called all_reduce on Float[4000] at {line_of('shape')}" in run.verdict


def test_slow_is_not_hung(gang):
    runs = gang.nodes(2, script("hang_slow_work.py", 3), *NO_CHECK, "--hang-timeout", "2")
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert "while 1 rank waits in barrier" in runs[0].output
    assert "the wait is over" in runs[0].output


def test_ranks_that_wait_for_no_one_are_left_alone(gang):
    run = gang.single(python("time.sleep(2)"), "--procs", "2", *NO_CHECK, "--hang-timeout", "0.2")
    assert run.wait() == 0
    assert "warning" not in run.output


def test_a_deadlock_gets_a_notice_and_ends_though_sigterm_is_handled(gang):
    handled = "import runpy; signal.signal(signal.SIGTERM, print); sys.argv.pop(0); "
    command = python(handled + "runpy.run_path(sys.argv[0])", SCRIPTS / "hangs.py", "crossed")
    run = gang.local(2, command, *NO_CHECK, "--hang-timeout", "5", "--grace", "600")
    assert run.wait() == 124, run.output
    assert "[batchgang] warning: ranks have waited" in run.output
    assert "[batchgang]   rank 1: in all_reduce #1 of ranks 0, 1" in run.output


@pytest.mark.parametrize("how", ["local", "a child"])
def test_a_signal_asks_for_the_stacks(gang, how):
    command = python("def odd(): print('up'); time.sleep(600)\nodd()")
    if how == "local":
        runs = [gang.local(2, command, *NO_CHECK)]
        runs[0].wait_for("] up", times=2)
    else:
        runs = gang.nodes(2, command, *NO_CHECK)
        for run in runs:
            run.wait_for("] up")
    runs[-1].signal(signal.SIGQUIT if how == "local" else signal.SIGUSR1)
    runs[0].wait_for("<string>:2 in odd")
    runs[0].signal(signal.SIGTERM)
    assert set(exit_codes(runs)) == {143}
