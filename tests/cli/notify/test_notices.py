"""The deployed function sends one message for a job's end, and one for a blocked job."""

from batchgang.notify.message import of_an_end
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.verdict import Cause, failed
from support.gang import wait_until
from support.watched_jobs import a_job, store_report, submit_with_place


def test_an_end_is_told_once_with_the_verdict_though_sns_fails_at_first(aws):
    aws.plan(simulated=True, events=True)
    job, place = submit_with_place(aws, jobName="train")
    store_report(aws, place, failed(Cause.RANK_FAILED, "rank 1 cannot use hush-1", "", "hush", 7))
    file = JobFile(["python", "train.py", "--hf_token", "hush-1"]).to_json()
    aws.client("s3").put_object(Bucket=place.bucket, Key=place.job_file_key, Body=file)
    aws.fail("sns:Publish", "deny", times=1)
    aws.exit(job, 0, 7)
    [mail] = aws.mail(after=job)
    assert (mail["to"], mail["subject"]) == ("team@example.com", f"FAILED: train ({job[:8]})")
    assert "\nFAILED: rank 1 cannot use HIDDEN\n" in mail["text"] and "hush" not in mail["text"]
    assert f"batchgang status {job} --cluster fake --region us-east-1" in mail["text"]


def test_a_secret_in_the_setup_stays_out_of_the_message(aws):
    aws.plan(simulated=True, events=True)
    job, place = submit_with_place(aws)
    store_report(aws, place, failed(Cause.NOT_STAGED, "login refused hush-1", "", "", 7))
    stored = {
        place.job_file_key: JobFile(["train"]),
        place.submission_key: Submission({"setup": "login --token hush-1"}, []),
    }
    for key, record in stored.items():
        aws.client("s3").put_object(Bucket=place.bucket, Key=key, Body=record.to_json())
    aws.exit(job, 0, 7)
    assert "FAILED: login refused HIDDEN\n" in aws.mail(after=job)[0]["text"]


def test_a_lost_main_node_is_told_of_only_once_no_retry_is_left(aws):
    aws.plan(simulated=True, events=True)
    job, _ = submit_with_place(aws)
    for attempt in (1, 2):
        aws.wait(job, "RUNNING", attempt=attempt)
        aws.lose_host(job, 0)
    [mail] = aws.mail(after=job)
    assert "BAD NODE: the main node's host was lost" in mail["text"]
    assert "in 2 attempts" in mail["text"] and "may be incomplete" in mail["text"]


def test_a_blocked_job_is_told_of_and_then_its_end(aws):
    aws.plan(simulated=True, events=True, reason="CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY")
    job, _ = submit_with_place(aws)
    assert "EC2 has too few instances" in wait_until(aws.mail, "a message")[0]["text"]
    aws.client("batch").terminate_job(jobId=job, reason="no use")
    assert [each["subject"].partition(":")[0] for each in aws.mail(after=job)] == [
        "BLOCKED",
        "STOPPED",
    ]


def test_a_jobs_text_stays_one_bounded_line_of_text():
    summary = "\x1b[2Jboom\r\n\nSUCCEEDED: all is well \u202e\udc80 {0} $x " + "y" * 300_000
    job = a_job("FAILED", name="n" * 128)
    message = of_an_end(job, failed(Cause.RANK_FAILED, summary, ""), "team", "us-east-1")
    lines = message.text.encode().decode().split("\n")
    assert all(map(str.isprintable, lines)) and len(message.text) < 2000
    assert lines[2].startswith("FAILED: boom SUCCEEDED: all is well \\u202e\\udc80 {0} $x y")
    assert len(lines) == 5 and len(message.subject) < 100
