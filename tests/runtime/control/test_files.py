"""Getting ready, the checkpoint folder, the uploads and the report."""

import json
import signal

import pytest

from batchgang_runtime.agent.folders import JobFolders
from batchgang_runtime.protocol.files import Problem
from batchgang_runtime.system import checkpoint_files, report_store
from support.in_memory.loop import StuckError

SHARED = "BATCHGANG_SHARED_DIR"


def stuck(*_):
    raise StuckError


@pytest.fixture(autouse=True)
def no_pause_for_nfs(monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_PAUSE_S", 0)


def on_mounts(in_memory, variable, mounts):
    job = in_memory(len(mounts))
    for node, mount in zip(job.nodes, mounts, strict=True):
        node.job.environ[variable] = str(job.folder / mount)
    return job.start()


@pytest.mark.parametrize(
    ("mounts", "blame"),
    [("aab", ("bad_node", 75, [(2, None)])), ("ab", ("misconfigured", 78, [(1, None)]))],
)
def test_a_node_that_does_not_see_the_checkpoints_stops_the_job(in_memory, mounts, blame):
    job = on_mounts(in_memory, SHARED, mounts)
    assert set(job.wait()) == {blame[1]}
    assert (job.blame, job.cause) == (blame, "checkpoints_not_shared")
    assert not job.started
    assert list((job.folder / "a/checkpoints/job-1").iterdir()) == []


def test_a_folder_of_the_users_own_that_is_not_shared_gets_a_warning(in_memory):
    job = on_mounts(in_memory, "BATCHGANG_CHECKPOINT_DIR", "ab")
    assert job.until_training().finish() == [0, 0]
    assert "is not shared with node 1" in job.main.output


@pytest.mark.parametrize(
    ("owner", "call"),
    [
        (JobFolders, "create"),
        (checkpoint_files, "holds_something"),
        (checkpoint_files, "find_mark"),
    ],
)
def test_a_dead_shared_file_system_ends_the_job_in_a_minute(in_memory, monkeypatch, owner, call):
    monkeypatch.setattr(owner, call, stuck)
    job = on_mounts(in_memory, SHARED, "aaa")
    assert set(job.wait()) <= {75, 78}
    assert "the file system did not answer in 60 s" in job.main.verdict
    assert job.main.ended_at < 70 and not job.started


@pytest.mark.parametrize(("may_pass", "blame"), [(True, [(1, None)]), (False, [])])
def test_a_node_that_cannot_get_ready_ends_the_job(in_memory, may_pass, blame):
    job = in_memory(3, submitted=True)
    job.nodes[1].behaviour.fetch_problem = Problem("pip failed", may_pass=may_pass)
    job.nodes[2].behaviour.fetch_s = 600
    assert job.start().wait() == [75 if may_pass else 78] * 3
    assert (job.blame[2], job.cause) == (blame, "not_prepared")
    assert job.main.ended_at < 10 and not job.started


def test_a_success_is_stored_only_with_every_nodes_outputs(in_memory):
    job = in_memory(3, submitted=True).start().until_training()
    job.nodes[2].behaviour.upload_s = 500
    assert job.finish() == [0, 0, 0]
    assert all(node.s3.uploaded_at >= node.ranks.exited_at for node in job.nodes)
    assert job.main.ended_at > 500
    assert job.stored_report == job.report
    early, final = (json.loads(each) | {"timeline": None} for each in job.stored_reports)
    assert early == final  # but for the time that the upload took


@pytest.mark.parametrize("mishap", ["refused", "killed"])
def test_outputs_that_stay_behind_are_no_success(in_memory, mishap):
    job = in_memory(2, submitted=True).start().until_training()
    child = job.nodes[1]
    child.behaviour.upload_s, child.behaviour.upload_problem = 10, Problem("AccessDenied")
    if mishap == "killed":
        child.process.run(child.kill, after_s=5)
    assert job.finish()[0] == 1
    assert job.cause == "not_saved"
    assert "but the outputs of node 1 were not all uploaded" in job.main.verdict
    assert job.stored_report == job.report


def test_a_failure_keeps_its_cause_and_notes_the_outputs_that_stayed_behind(in_memory):
    job = in_memory(2, submitted=True).start().until_training()
    job.main.behaviour.upload_problem = Problem("AccessDenied")
    job.exit(1, 7)
    assert job.wait() == [7, 7]
    assert job.cause == "rank_failed"
    assert [each.kind for each in job.stored_report.verdict.notes] == ["not_saved"]


def test_the_report_is_stored_while_ranks_still_use_their_grace(in_memory):
    job = in_memory(2, submitted=True).start().until_training()
    job.nodes[1].behaviour.sigterm_s = 15
    job.main.signal(signal.SIGTERM)
    job.advance(2)
    assert job.stored_report.verdict.exit_code == 143
    assert not job.nodes[1].ranks.is_gone


def test_a_report_that_is_stuck_does_not_hold_back_the_outputs(in_memory):
    job = in_memory(2, submitted=True).start().until_training()
    job.main.behaviour.report_s = 50
    job.main.signal(signal.SIGTERM)
    job.advance(15)
    assert all(node.s3.uploaded_at for node in job.nodes) and not job.stored_reports
    assert job.wait() == [143, 143]
    assert job.stored_report == job.report


@pytest.mark.parametrize("code", [0, 7])
def test_a_report_file_on_a_dead_mount_stops_no_heartbeat(in_memory, monkeypatch, code):
    monkeypatch.setattr(report_store, "write_report", stuck)
    job = in_memory(2, submitted=True, report="report.json", node_timeout=5)
    job.start().until_training().exit(1, code)
    job.advance(2)
    assert job.finish() == [code or 1] * 2  # the child heard the verdict
    assert "report.json could not be written: the file system did not answer" in job.main.verdict
    assert job.stored_report == job.report


def test_a_report_file_that_is_dead_from_the_start_is_refused(in_memory, monkeypatch):
    monkeypatch.setattr(report_store, "prepare_report", stuck)
    job = in_memory(1, report="report.json")
    assert job.start().wait() == [78]
    assert "cannot write --report report.json: the file system did not answer" in job.main.verdict


@pytest.mark.parametrize(("submitted", "call"), [(False, "tidy"), (True, "remove_workspace")])
def test_a_node_exits_though_its_folders_cannot_be_tidied(in_memory, monkeypatch, submitted, call):
    monkeypatch.setattr(JobFolders, call, stuck)
    job = in_memory(1, submitted=submitted, report="report.json").start().until_training()
    assert job.finish() == [0]
    assert "folders were not tidied" in job.main.output
    assert json.loads((job.folder / "report.json").read_text())["cause"] == "completed"
