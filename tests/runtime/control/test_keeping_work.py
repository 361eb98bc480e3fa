"""Staging, the script's own checkpoint folder, and what each node uploads."""

import asyncio
import signal
from pathlib import Path

import pytest

from batchgang_runtime.agent import checkpoint_folder
from batchgang_runtime.agent.staging import Staging
from batchgang_runtime.protocol.files import LeftBehind, Problem
from batchgang_runtime.system.folder_links import copy_missing

TOO_MUCH = LeftBehind("over-the-limit", 2, 2**40, ("out/a", "out/b"))


@pytest.fixture
def staging(monkeypatch):
    """How long node 1 takes and what it finds, and the nodes that have begun and been cancelled."""
    story = {"takes_s": 100, "problem": None, "begun": [], "cancelled": []}

    async def run(self, job, order):
        node = job.hello.node
        story["begun"].append(node)
        try:
            await asyncio.sleep(story["takes_s"] if node == 1 else 200)
        except asyncio.CancelledError:
            story["cancelled"].append(node)
            raise
        return story["problem"] if node == 1 else None

    monkeypatch.setattr(Staging, "run", run)
    return story


def test_staging_comes_once_after_the_check_and_before_any_rank(in_memory, staging):
    job = in_memory(2, check="strict", restarts=1).start()
    job.until(lambda: staging["begun"])
    assert "check passed" in job.main.output and all(each.is_gone for each in job.started)
    job.until(lambda: any(node.ranks for node in job.nodes))
    assert job.now > 200
    job.until_training().exit(0, 7)
    assert job.until_training(1).finish() == [0, 0]
    assert sorted(staging["begun"]) == [0, 1]


@pytest.mark.parametrize(("may_pass", "code"), [(True, 75), (False, 78)])
def test_a_node_that_cannot_stage_ends_the_job_and_the_others_staging(
    in_memory, staging, may_pass, code
):
    staging["problem"] = Problem("--setup exited with code 3", "", "its output", may_pass)
    job = in_memory(2, submitted=True).start()
    assert job.wait() == [code, code]
    assert (job.cause, staging["cancelled"], job.started) == ("not_staged", [0], [])
    assert "its output" in job.main.verdict
    assert job.main.s3.plans[-1].working_folder is None  # what is there is the setup's


def test_staging_has_a_deadline_and_obeys_a_signal(in_memory, staging):
    staging["takes_s"] = 10**6
    stuck = in_memory(2, transfer_timeout=100, setup_timeout=100).start()
    assert stuck.wait() == [75, 75]
    assert (stuck.blame[2], stuck.cause) == ([(1, None)], "not_staged")
    stopped = in_memory(2).start()
    stopped.main.signal(signal.SIGTERM, after_s=10)
    assert stopped.wait() == [143, 143] and stopped.main.ended_at < 11


def test_a_node_that_is_slow_to_end_its_setup_is_not_taken_for_lost(in_memory, staging):
    job = in_memory(2, grace=0).start()
    job.nodes[1].behaviour.sigkill_s = 999
    job.main.signal(signal.SIGTERM, after_s=10)
    assert job.wait() == [143, 143]
    assert "did not answer" not in job.main.output
    assert "SIGKILL has not ended" in job.nodes[1].output


def names(plan):
    return [each.name for each in plan.sources]


@pytest.mark.parametrize("ending", ["success", "failure", "signal", "lost main node"])
def test_the_working_folder_is_uploaded_however_the_job_ends(in_memory, ending):
    job = in_memory(2, submitted=True).start().until_training()
    job.advance(40)
    child = job.nodes[1]
    assert [plan.working_folder for plan in child.s3.plans] == [None]
    if ending == "failure":
        job.exit(0, 7)
    elif ending == "signal":
        job.main.signal(signal.SIGTERM)
    elif ending == "lost main node":
        job.main.kill()
    job.finish() if ending == "success" else job.wait()
    assert child.s3.plans[-1].working_folder.limit_bytes == 256 * 2**30


def test_a_limit_of_0_turns_that_off(in_memory):
    job = in_memory(1, submitted=True, output_limit=0).start().until_training()
    assert job.finish() == [0]
    assert job.main.s3.plans[-1].working_folder is None


def test_what_stays_behind_is_warned_of_in_time_and_named_in_the_verdict(in_memory):
    job = in_memory(3, submitted=True).start().until_training()
    for node in job.nodes[1:]:
        node.behaviour.left_behind = (TOO_MUCH,)
    job.advance(100)
    assert job.nodes[1].output.count("warning: as things stand, 2 files (1024 GiB) stay") == 1
    assert job.finish() == [0, 0, 0]
    assert "exited 0, but files were LEFT BEHIND" in job.main.verdict
    [note] = job.stored_report.verdict.notes
    assert note.text.startswith("On nodes 1, 2, 4 files (2048 GiB) stay behind: out/a, out/b.")


def test_named_outputs_are_mirrored_and_replace_the_working_folder(in_memory):
    job = in_memory(2, submitted=True, output=("out", "/scratch/x/logs", "typo"))
    (job.folder / "out").mkdir()
    job.start().until_training().advance(40)
    assert names(job.main.s3.plans[0]) == ["", "out", "logs", "typo"]
    assert job.finish() == [0, 0]
    assert job.main.s3.plans[-1].working_folder is None
    assert "No node has typo, which --output names." in job.main.verdict
    assert "No node has out" not in job.main.verdict


def test_a_misspelled_output_loses_no_work(in_memory):
    job = in_memory(2, submitted=True, output=("otu",)).start().until_training()
    assert job.finish() == [0, 0]
    assert [bool(node.s3.plans[-1].working_folder) for node in job.nodes] == [True, True]


def with_shared(in_memory, tmp_path, nodes=1, **settings):
    places = {"BATCHGANG_SHARED_DIR": "efs", "BATCHGANG_SCRATCH_DIR": "disk"}
    env = {name: str(tmp_path / leaf) for name, leaf in places.items()}
    return in_memory(nodes, submitted=True, env=env, **settings)


def test_each_node_uploads_a_checkpoint_folder_that_the_script_replaced(in_memory, tmp_path):
    job = with_shared(in_memory, tmp_path, 2, checkpoints="out").start().until_training()
    Path("out").unlink()
    Path("out").mkdir()
    job.advance(40)
    assert "no retry or --resume will find it" in job.nodes[1].output
    assert job.finish() == [0, 0]
    assert [names(node.s3.plans[-1]) for node in job.nodes] == [["", "out"]] * 2
    assert job.nodes[1].output.count("the job replaced out") == 1


def test_shared_checkpoints_are_uploaded_by_the_main_node_alone_and_at_the_end(in_memory, tmp_path):
    job = with_shared(in_memory, tmp_path, 2, checkpoints="out").start().until_training()
    assert Path("out").resolve() == tmp_path / "efs/checkpoints/job-1"
    assert "checkpoints in out go to " in job.main.output
    job.advance(40)
    assert job.finish() == [0, 0]
    assert [list(map(names, node.s3.plans)) for node in job.nodes] == [
        [[""], ["", "out"]],
        [[""], [""]],
    ]


def test_without_shared_every_node_uploads_its_own_checkpoints(in_memory):
    job = in_memory(2, submitted=True, checkpoints="out").start().until_training()
    assert job.finish() == [0, 0]
    assert [names(node.s3.plans[-1]) for node in job.nodes] == [["", "out"]] * 2
    assert "will not outlive this attempt" in job.main.output


def test_nothing_says_where_checkpoints_go_unless_the_script_is_known_to_put_them_there(
    in_memory, tmp_path
):
    job = with_shared(in_memory, tmp_path).start().until_training()
    assert "$BATCHGANG_CHECKPOINT_DIR is " in job.main.output and " go to " not in job.main.output


def test_an_uploaded_folder_fills_the_checkpoints_once_and_replaces_none(in_memory, tmp_path):
    shared = tmp_path / "efs/checkpoints/job-1"

    def attempt():
        Path(tmp_path / "out").unlink(missing_ok=True)
        (tmp_path / "out/step-1").mkdir(parents=True)
        for name in ("step-1/w", "last"):
            (tmp_path / "out" / name).write_text("uploaded")
        job = with_shared(in_memory, tmp_path, checkpoints="out").start().until_training()
        assert job.finish() == [0]
        return job.main.output

    shared.mkdir(parents=True)
    (shared / "last").write_text("newer")
    assert "already has 1 file of the uploaded out, such as last" in attempt()
    assert [(shared / name).read_text() for name in ("step-1/w", "last")] == ["uploaded", "newer"]
    (shared / "step-1/w").unlink()  # the script has no more use for it
    attempt()
    assert not (shared / "step-1/w").exists()


@pytest.mark.parametrize("exists", [True, False])
def test_a_job_can_start_from_a_copy_of_anothers_checkpoints(in_memory, tmp_path, exists):
    earlier = tmp_path / "efs/checkpoints/old"
    if exists:
        earlier.mkdir(parents=True)
        (earlier / "w").write_text("old")
    job = with_shared(in_memory, tmp_path, checkpoints="out")
    job.main.behaviour.job_file = {"copy_checkpoints": "old"}
    if not exists:
        assert job.start().wait() == [78]
        assert "which --from would copy, is gone" in job.main.verdict
        return
    job.start().until_training()
    assert Path("out/w").read_text() == "old"
    Path("out/w").write_text("new")
    assert (earlier / "w").read_text() == "old"


def test_on_the_users_own_machine_their_folder_is_the_checkpoint_folder(in_memory, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/w").touch()
    job = in_memory(2, checkpoints="out").start().until_training()
    assert job.finish() == [0, 0]
    assert f"go to {tmp_path}/out, which all 2 nodes see; it holds earlier ones" in job.main.output
    other = in_memory(1, checkpoints="out", env={"BATCHGANG_CHECKPOINT_DIR": "elsewhere"})
    assert other.start().wait() == [78]
    assert not Path("out").is_symlink() and list(Path("out").iterdir()) == [Path("out/w")]


@pytest.mark.parametrize(
    ("own", "ours"),
    [("scratch/job/code/out", True), ("app/out", True), ("shared", False), ("shared/a", False),
     ("scratch", False), ("scratch/job/code/link/a", False)],
)  # fmt: skip
def test_nothing_on_a_lasting_file_system_is_ever_replaced_with_a_link(tmp_path, own, ours):
    (tmp_path / "scratch/job/code").mkdir(parents=True)
    (tmp_path / "scratch/job/code/link").symlink_to(tmp_path / "shared")
    lasting, workspace = [tmp_path / "shared", tmp_path / "scratch"], tmp_path / "scratch/job"
    assert checkpoint_folder.is_ours_to_replace(tmp_path / own, workspace, lasting) is ours


def test_a_copy_keeps_times_and_links(tmp_path):
    (tmp_path / "a/step-1").mkdir(parents=True)
    (tmp_path / "a/step-1/w").touch()
    (tmp_path / "a/latest").symlink_to("step-1")
    assert copy_missing(tmp_path / "a", tmp_path / "b") == []
    assert (tmp_path / "b/latest").readlink() == Path("step-1")
    for name in ("step-1", "step-1/w"):
        assert len({(tmp_path / side / name).stat().st_mtime_ns for side in "ab"}) == 1
