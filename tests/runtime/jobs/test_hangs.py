"""Real runs of the hangs that are the same on any backend. tests/gpu has the others.

test_hang_diagnosis.py has the variations.
"""

import signal
import time

import pytest

from support.gang import NO_CHECK, SCRIPTS, exit_codes, python, script
from support.hang_stories import STORIES, summary_of

QUICK = (*NO_CHECK, "--hang-timeout", "3")


@pytest.mark.parametrize(
    "story", ["data loader", "exited", "gil", "suspended", "irecv", "clean-up"]
)
def test_the_rank_that_is_waited_for_is_named(gang, story):
    ranks, _ = STORIES[story]
    run = gang.single(script("hangs.py", story), "--procs", str(ranks), *QUICK)
    assert run.wait() == 124, run.output
    assert gang.blame == ("hung", 124, [(0, ranks - 1)])
    assert gang.report["summary"] == summary_of(story, node=0)


def test_a_launchers_worker_is_named_by_its_true_rank(gang):
    command = ["torchrun", "--nproc-per-node=2", SCRIPTS / "hangs.py", "subgroup"]
    run = gang.single(command, *QUICK)
    assert run.wait() == 124, run.output
    assert gang.blame == ("hung", 124, [(0, 1)])
    assert f"HUNG: rank 1 (node 0) {STORIES['subgroup'][1]}\n" in run.verdict


def test_ranks_that_wait_for_no_one_are_warned_of_and_left_alone(gang):
    code = "while not os.path.exists('go'): time.sleep(0.5)"
    run = gang.single(python(code), "--procs", "2", *NO_CHECK, "--hang-timeout", "1")
    run.wait_for("no rank does anything; ranks 0, 1 (node 0): idle at <string>:2")
    time.sleep(1.5)
    (gang.folder / "go").touch()
    assert run.wait() == 0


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
