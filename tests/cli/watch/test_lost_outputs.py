"""What the user is told of outputs that did not make it, or that go while they are fetched."""

import pytest

from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.jobs.record import NodeRun
from batchgang.watch.logs.lines import LogLine
from batchgang.watch.logs.printer import LogPrinter, Style
from batchgang.watch.terminal import Terminal
from batchgang_runtime.diagnosis.verdicts import with_save_failure
from batchgang_runtime.model.verdict import Outcome, Verdict, render
from support.in_process import command_in
from support.watched_jobs import a_job, submit_with_place

STOP = Verdict(Outcome.STOPPED, 143, "SIGTERM")
FLAW = "the outputs of node 1 were not all uploaded"
TIMEOUT = "Job attempt duration exceeded timeout"


def said(reported, code, reason="", **changes):
    job = a_job("FAILED", attempts=(NodeRun(0, 1, 2000, 3000, code, reason),), **changes)
    return render(attempt_verdict(job, 1, reported))


@pytest.mark.parametrize("how", [{"cancelled": True}, {"reason": TIMEOUT}, {}])
def test_a_stop_by_batch_hides_no_lost_output(how):
    assert said(with_save_failure(STOP, FLAW), 143, **how).count(FLAW) == 1
    assert "may be incomplete" in said(STOP, 137, **how)
    assert "outputs" not in said(STOP, 143, **how)


def test_a_failure_whose_main_node_was_lost_while_uploading_says_so():
    text = said(Verdict(Outcome.FAILED, 7, "rank 5"), None, "Host EC2 (instance i-1) terminated.")
    assert "rank 5" in text and "may be incomplete" in text


def test_a_checkpoint_that_goes_during_the_download_holds_back_no_other(aws, monkeypatch, capsys):
    aws.plan(simulated=True)
    job, place = submit_with_place(aws)
    prefix = place.node_outputs_prefix(1, 0)
    aws.client("s3").put_object(Bucket=place.bucket, Key=f"{prefix}step2", Body=b"2")
    listed = [{"Key": prefix + name, "Size": 1, "ETag": name} for name in ("step1", "step2")]
    aws.reply("s3:ListObjectsV2", {"Contents": listed})
    done = command_in(aws.folder, monkeypatch, capsys)("download", job, "--to", "here")
    assert done.returncode == 1 and "step1: the job changed or removed it" in done.stderr
    assert (aws.folder / "here/step2").read_bytes() == b"2"


def test_an_exit_0_that_leaves_no_report_is_no_success(aws):
    job, _ = submit_with_place(aws, command=["echo", "the image's own entry point"])
    done = aws.run("logs", "-f", job)
    assert done.returncode == 78
    assert "ENTRYPOINT" in done.stderr


def test_advice_in_capitals_is_not_taken_for_a_new_verdict():
    printer = LogPrinter(Terminal(), Style.LIKE_LOCAL, a_job())
    said = ["SUCCEEDED: at first", "BAD NODE: then", "WARNING: advice"]
    for text in said:
        printer.add(LogLine(0, 1, 0, f"[verdict] {text}"))
    assert printer.verdicts == {0: said[1:]}
