"""What the samples show of real ranks."""

import json
import re

import pytest

from support.gang import NO_CHECK, SCRIPTS, exit_codes, script, wait_until

STEPS = "uneven_steps.py"


def line_of(comment):
    lines = (SCRIPTS / STEPS).read_text().splitlines()
    return f"{STEPS}:{next(n for n, text in enumerate(lines, 1) if text.endswith(comment))}"


def finish(gang, runs):
    (gang.folder / "stop").touch()
    assert exit_codes(runs) == [0] * len(runs), runs[0].output


def test_a_slow_loader_is_named_and_every_node_is_seen_at_work(gang):
    live = gang.folder / "live.json"
    env = {"BATCHGANG_LIVE_FILE": str(live)}
    runs = gang.nodes(3, script(STEPS, "slow_loader", 110, 2, 0, 1), *NO_CHECK, env=env)
    runs[0].wait_for("is a straggler")
    wait_until(lambda: json.loads(live.read_text())["stragglers"], "the snapshot's straggler")
    nodes = json.loads(live.read_text())["nodes"]
    finish(gang, runs)
    [late] = gang.report["stragglers"]
    assert (late["node"], late["rank"], late["place"]) == (2, 2, line_of("the loader's line"))
    assert late["evidence"][0].startswith("its data loader takes")
    assert re.search(r"Training had \d+% of the paid time: 3 nodes", runs[0].verdict)
    assert [each["is_late"] for each in nodes] == [False, False, True]
    for use in (each["use"] for each in nodes):
        assert use["cpu"] and use["ranks"][0]["unit"] == "step" and use["ranks"][0]["per_s"]
        assert not gang.on_gpu or all(value is not None for value in use["gpus"][0].values())


@pytest.mark.gpu
def test_a_slow_gpu_is_not_seen_in_the_waits_but_drops_the_gangs_pace(gang):
    """Every rank's CPU runs ahead of its GPU, and then waits with a collective unfinished."""
    runs = gang.nodes(2, script(STEPS, "slow_on_a_gpu", 110, 1, 20, 2), *NO_CHECK)
    runs[0].wait_for("the gang's pace has dropped")
    finish(gang, runs)
    assert not [each for each in gang.report["stragglers"] if each["rank"] == 0]


@pytest.mark.variation
@pytest.mark.parametrize("story", ["saves", "pipeline"])
def test_work_that_is_uneven_by_design_raises_no_alarm(gang, story):
    runs = gang.nodes(2, script(STEPS, story, 45), *NO_CHECK)
    assert exit_codes(runs) == [0, 0], runs[0].output
    assert gang.report["stragglers"] == []
