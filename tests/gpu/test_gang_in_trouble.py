"""Hangs and deaths, each in the last node."""

import pickle
import re
import signal

import pytest

from support.gang import NO_CHECK, exit_codes, script
from support.hang_stories import line_of, summary_of

variation = pytest.mark.variation
GPU_TIMEOUT_S = 15  # ranks that take turns on a GPU are slow to connect


def start(gang, nodes, command, *options, **more):
    timeout_s = GPU_TIMEOUT_S if gang.on_gpu else 3
    return gang.nodes(nodes, command, *NO_CHECK, "--hang-timeout", str(timeout_s), *options, **more)


def comparable(gang, text):
    """NCCL's calls return at once, and its numbers depend on the version of torch."""
    return re.sub(r"#\d+", "#N", text).replace(" and is now", "") if gang.on_gpu else text


def assert_hung(gang, runs, story):
    last = len(runs) - 1
    assert exit_codes(runs) == [124] * len(runs), runs[0].output
    assert gang.blame == ("hung", 124, [(last, last)])
    said = summary_of(story)
    assert comparable(gang, gang.report["summary"]) == comparable(gang, said)


@pytest.mark.parametrize("story", ["async", pytest.param("asleep", marks=variation)])
def test_the_rank_that_is_waited_for_is_named(gang, story):
    assert_hung(gang, start(gang, 2, script("hangs.py", story)), story)


@pytest.mark.parametrize("story", ["recv", pytest.param("after a send", marks=variation)])
def test_a_hang_in_a_pipeline_is_named(gang, story):
    assert_hung(gang, start(gang, 2, script("hangs.py", story)), story)


def test_an_extra_collective_is_named_with_its_line_and_its_evidence_is_kept(gang):
    nodes, procs = (4, 1) if gang.on_gpu else (2, 2)
    command = ["sh", "-c", '"$@"; exit $?', "wrapper", *script("hangs.py", "extra collective")]
    runs = start(gang, nodes, command, "--procs", str(procs), env={"BATCHGANG_OUTPUT_DIR": "out"})
    assert exit_codes(runs) == [124] * nodes, runs[0].output
    assert gang.blame == ("hung", 124, [(nodes - 1, 3)])
    summary = (
        f"rank 3 (node {nodes - 1}) called broadcast at {line_of('extra collective')}, "
        f"while 3 ranks wait in all_reduce #4 at {line_of('step')}"
    )
    assert comparable(gang, gang.report["summary"]) == comparable(gang, summary)
    assert f"[verdict] HUNG: {gang.report['summary']}" in runs[0].verdict
    waiting = "ranks 0-2: in all_reduce #4"
    assert comparable(gang, waiting) in comparable(gang, gang.report["stacks"])
    for rank, op in enumerate(["all_reduce"] * 3 + ["broadcast"]):
        stacks = (gang.folder / f"out/hang/stacks_{rank}.txt").read_text()
        assert f" in {'synchronize' if gang.on_gpu else op}\n" in stacks
        recorded = pickle.loads((gang.folder / f"out/hang/flight_recorder_{rank}").read_bytes())
        name = recorded["entries"][-1]["profiling_name"].replace("nccl2", "nccl")
        assert name == f"{gang.backend}:{op}"
        assert recorded["pg_config"]["0"]["ranks"] == "[0, 1, 2, 3]"  # for torchfrtrace


def test_the_rank_with_fewer_batches_is_named(gang):
    runs = start(gang, 2, script("hangs.py", "unequal batches"))
    if gang.on_gpu:  # NCCL's barrier is an all_reduce, so the odd call may hang, fail or go through
        assert 0 not in exit_codes(runs), runs[0].output
        assert gang.blame[2] == [(1, 1)], runs[0].output
    else:
        assert_hung(gang, runs, "unequal batches")


def test_the_odd_tensor_is_blamed_and_not_the_rank_that_it_crashed(gang):
    command = script("hangs.py", "shape")
    runs = start(gang, 3, command) if gang.on_gpu else gang.nodes(3, command, *NO_CHECK)
    assert 0 not in exit_codes(runs), runs[0].output
    verdict = comparable(gang, runs[0].verdict)
    # The crash can catch rank 0 in the step before, which leaves one rank's word against another's.
    is_a_tie = "either it or rank 2" in verdict
    assert gang.blame[2] == ([(1, 1), (2, 2)] if is_a_tie else [(2, 2)]), runs[0].output
    assert f"called all_reduce on Float[4000] at {line_of('shape')}" in verdict


def test_when_torchs_timeout_fires_first_the_verdict_still_names_the_sleeper(gang):
    command = script("hangs.py", "asleep", GPU_TIMEOUT_S if gang.on_gpu else 3)
    # NCCL's watchdog would wait a minute for the ranks' dumps before it aborts.
    options = ("--hang-timeout", "40") * gang.on_gpu
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    runs = gang.nodes(2, command, *NO_CHECK, *options, env=env)
    code = 128 + signal.SIGABRT if gang.on_gpu else 1
    assert exit_codes(runs) == [code] * 2, runs[0].output
    assert gang.blame == ("failed", code, [(1, 1)])
    verdict = comparable(gang, runs[0].verdict)
    assert "torch's timeout fired: rank 1 (node 1) is " in verdict
    waiting = f"at {line_of('asleep')}, while 1 rank waits in all_reduce #5"
    assert comparable(gang, waiting) in verdict
    assert gang.on_gpu or "Timed out waiting" in verdict
    assert " in go_wrong" in gang.report["stacks"]


def test_a_hang_timeout_as_long_as_torchs_ends_the_job_as_hung(gang):
    timeout_s = GPU_TIMEOUT_S if gang.on_gpu else 8
    command = script("hangs.py", "asleep", timeout_s)
    runs = gang.nodes(2, command, *NO_CHECK, "--hang-timeout", str(timeout_s))
    assert exit_codes(runs) == [124, 124], runs[0].output
    assert gang.blame == ("hung", 124, [(1, 1)])


@pytest.mark.gpu
def test_a_job_whose_recorder_is_off_is_told_so_once(gang):
    env = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}
    runs = start(gang, 2, script("hang_slow_work.py", 1), env=env)
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert sum(run.output.count("warning: no flight recorder") for run in runs) == 1


@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [("raise", 1, 'raise ValueError("bad batch")'), ("kill", 137, "was killed by SIGKILL")],
)
def test_a_rank_that_dies_is_named_and_never_those_that_echo_it(gang, fault, code, said):
    runs = gang.nodes(3, script("all_reduce.py", fault, 2), *NO_CHECK)
    assert exit_codes(runs) == [code] * 3, runs[0].output
    assert gang.blame == ("failed", code, [(2, 2)])
    assert "rank 2 (node 2)" in runs[0].verdict
    assert said in runs[0].verdict
    assert len(runs[0].verdict.splitlines()) <= 15


@pytest.mark.variation
def test_what_a_dead_peer_makes_a_rank_say_is_known_as_an_echo(gang):
    """The culprit closes its connections and lingers, so its peers fail first."""
    runs = gang.nodes(3, script("all_reduce.py", "linger-after-victims", 2), *NO_CHECK)
    assert exit_codes(runs) == [7] * 3, runs[0].output
    assert gang.blame == ("failed", 7, [(2, 2)])
