"""--spares and --min-nodes, from `submit` to `status` and `download`."""

import json
import re
import shutil
import sys

import pytest

from support.gang import NO_CHECK, SCRIPTS, wait_until
from support.in_process import command_in

STEPS = ("--steps=40", "--save-every=10")


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


@pytest.mark.timeout(600)
def test_a_job_loses_a_host_and_then_a_gpu_in_its_first_attempt(aws, batchgang, gang):
    example = SCRIPTS.parents[1] / "examples/resume/train.py"
    whole = gang.local(4, [sys.executable, example, *STEPS], *NO_CHECK)
    assert whole.wait() == 0, whole.output
    shutil.copy(SCRIPTS / "recovery_two_mishaps.py", aws.folder / "mishaps.py")
    shutil.copy(example, aws.folder)
    (aws.folder / "results").mkdir()
    for name in ("best.txt", "notes.txt"):
        (aws.folder / "results" / name).write_text("from the laptop")
    options = "--fleet=large", "--nodes=4", "--spares=2", "--node-timeout=10", "--detach", *NO_CHECK
    done = batchgang(
        "submit", *options, "--output=results", "--", "python", "mishaps.py", "train.py", *STEPS
    )
    job = done.stdout.strip()

    def lineup():
        return json.loads(batchgang("status", job, "--json").stdout)["lineup"] or {}

    wait_until(lambda: lineup().get("spares"), "a lineup")
    first = lineup()["gang"]
    wait_until(lambda: "[rank 2] ready to be lost" in aws.lines(job, first[2]), "the second save")
    status = batchgang("status", job).stdout
    assert "4 nodes and 2 spares of fleet large" in status and "with rank 0 on node 0" in status
    aws.lose_host(job, first[2])
    record = aws.wait(job)
    assert (record["status"], len(record["attempts"])) == ("SUCCEEDED", 1), aws.lines(job, 0)

    [expected] = re.findall(r"weights \w+", whole.output)
    assert f"[rank 0] {expected}" in batchgang("logs", job, "--rank", 0).stdout
    assert "exited 0, after 2 swaps" in batchgang("status", job).stdout
    assert batchgang("download", job, "--to", "back").returncode == 0
    found = {each.name: each.read_text() for each in (aws.folder / "back/results").iterdir()}
    found.pop(f"rank-2.node-{first[2]}.txt", None)  # if it was uploaded before the loss
    assert found == {f"rank-{rank}.txt": "start 2" for rank in range(4)} | {
        "rank-0.node-0.txt": "start 1",
        "best.txt": "start 1",
        "notes.txt": "from the laptop",
    }


def test_batch_is_asked_for_the_spares_too_and_their_cost_is_shown(aws, batchgang):
    done = batchgang("submit", "--fleet=cpu", "--nodes=3", "--spares=1", "--dry-run", "--", "true")
    plan = json.loads(done.stdout)
    assert '"numNodes": 4' in json.dumps(plan) and plan["job_file"]["needs"] == ["spares"]
    assert "3 nodes of c6i.xlarge, no GPUs, TCP, $0.51 per hour" in done.stderr
    assert "1 spare will stand by, for $0.17 per hour (33% more): $0.68 in all" in done.stderr
    assert "name its checkpoint folder with --checkpoints" in done.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--nodes=3", "--spares=2"], "--spares 2 need 5 hosts, but fleet cpu allows 4"),
        (["--nodes=2", "--spares=1", "--min-nodes=3"], "the job trains on 2 nodes"),
        (["--spares=-1"], "--spares is '-1', but must be a whole number"),
    ],
)
def test_sizes_that_cannot_be_are_refused(aws, batchgang, options, said):
    done = batchgang("submit", "--fleet=cpu", *options, "--", "true")
    assert done.returncode == 78 and said in done.stderr and not aws.jobs()
