"""What `batchgang submit` sends, and what it refuses to. The jobs here never start."""

import json
import uuid

import pytest
from botocore.exceptions import EndpointConnectionError
from botocore.httpsession import URLLib3Session

from batchgang.submit import send
from support.in_process import command_in

WRITES = ("s3:PutObject", "batch:RegisterJobDefinition", "batch:SubmitJob")


@pytest.fixture
def submit(aws, monkeypatch, capsys):
    aws.plan(simulated=True, hold="SUBMITTED")
    (aws.folder / "train.py").write_text(f"# {uuid.uuid4()}\n")
    monkeypatch.setattr(send, "_RESEND_PAUSES_S", (0, 0))
    monkeypatch.setattr(send, "_SEARCH_PAUSES_S", (0, 0))
    run = command_in(aws.folder, monkeypatch, capsys)
    return lambda *flags: run("submit", "--fleet", "cpu", *flags, "--", "python", "train.py")


def last_request(aws):
    return json.loads(aws.requests("batch:SubmitJob")[-1]["body"])


def variables(request):
    (override,) = request["nodeOverrides"]["nodePropertyOverrides"]
    return {each["name"]: each["value"] for each in override["containerOverrides"]["environment"]}


def definition(aws, name):
    found = aws.client("batch").describe_job_definitions(jobDefinitionName=name, status="ACTIVE")
    (only,) = found["jobDefinitions"]
    return only


def nothing_was_sent(aws):
    return not any(aws.calls(action) for action in WRITES)


def test_the_flags_reach_batch(aws, submit):
    done = submit(
        *("--detach", "--fleet", "gpu", "--nodes", 3, "--name", "run-1", "--timeout", "2h"),
        *("--retries", 3, "--tag", "team=a b", "--grace", 5, "--env", "CUDA_VISIBLE_DEVICES=0,1"),
    )
    assert (done.returncode, done.stdout.split()) == (0, aws.jobs())
    assert "3 nodes of p4d.24xlarge, 24 GPUs, EFA, $60.00 per hour" in done.stderr
    job, given = aws.describe(aws.jobs()[0]), variables(last_request(aws))
    assert (job["jobName"], job["nodeProperties"]["numNodes"]) == ("run-1", 3)
    assert job["timeout"] == {"attemptDurationSeconds": 7200}
    fleets = definition(aws, "batchgang_fake_gpu")["retryStrategy"]["evaluateOnExit"]
    assert fleets and job["retryStrategy"] == {"attempts": 4, "evaluateOnExit": fleets}
    assert job["tags"].pop("batchgang:user")
    assert job["tags"] == {
        "team": "a b",
        "batchgang:cluster": "fake",
        "batchgang:fleet": "gpu",
        "batchgang:url": given.pop("BATCHGANG_JOB_URL"),
    }
    assert len(given.pop("BATCHGANG_TOKEN")) == 32
    assert given.pop("BATCHGANG_NODE_PRICE") == "20.0"
    assert given == {"BATCHGANG_GRACE": "5", "CUDA_VISIBLE_DEVICES": "0,1"}


def test_an_unchanged_folder_is_not_uploaded_again_and_the_price_is_asked_once(aws, submit):
    def uploads():
        return sum("/code/" in each["path"] for each in aws.requests("s3:PutObject"))

    assert "uploaded the folder (1 file" in submit("--detach").stderr
    first = variables(last_request(aws))
    assert "unchanged" in submit("--detach").stderr
    assert set(first.values()) & set(variables(last_request(aws)).values()) == {"0.17"}
    assert uploads() == 1
    (aws.folder / "model.py").touch()
    assert "$0.17 per hour" in submit("--detach").stderr
    assert (uploads(), aws.calls("pricing:*").total()) == (2, 1)


def test_a_price_that_is_denied_is_left_out(aws, submit):
    aws.fail("pricing:*", "deny")
    done = submit("--detach")
    assert done.returncode == 0
    assert "1 node of c6i.xlarge, no GPUs, TCP\n" in done.stderr


def test_a_dry_run_shows_what_would_be_sent_and_sends_nothing(aws, submit):
    (aws.folder / ".env").touch()
    done = submit("--dry-run", "--image", "example.test/own:1", "--requirements", "./train.py")
    shown = json.loads(done.stdout)
    assert done.returncode == 0 and nothing_was_sent(aws)
    assert "may hold credentials): .env" in done.stderr
    assert shown["upload"]["entries"] == ["train.py"]
    assert shown["job_file"]["requirements"] == "train.py"
    submit("--detach", "--image", "example.test/own:1")
    assert shown["submit_job"]["jobDefinition"] == last_request(aws)["jobDefinition"]
    aws.client("s3").head_object(Bucket=aws.cluster["bucket"], Key=shown["job_file"]["code_key"])


def test_an_image_gets_a_definition_of_its_own_once(aws, submit):
    before, names = definition(aws, "batchgang_fake_gpu"), []
    for tag in (1, 1, 2):
        submit("--detach", "--no-upload", "--fleet", "gpu", "--image", f"example.test/own:{tag}")
        names.append(last_request(aws)["jobDefinition"])
    assert names[0] == names[1] != names[2] and names[0].startswith("batchgang-image_fake_")
    assert aws.calls("batch:RegisterJobDefinition").total() == 2
    assert definition(aws, "batchgang_fake_gpu") == before
    before["nodeProperties"]["nodeRangeProperties"][0]["container"]["image"] = "example.test/own:1"
    assert definition(aws, names[0])["nodeProperties"] == before["nodeProperties"]


def test_a_mistyped_cluster_is_named_whatever_the_caller_may_read(aws, iam, submit):
    done = submit("--cluster", "other")
    assert done.returncode == 78 and "this is other in us-east-1" in done.stderr
    assert "correct --cluster" in done.stderr and iam.denials()
    iam.act_as("administrator")
    assert "no cluster other is deployed in us-east-1" in submit("--cluster", "other").stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--nodes", 5), "--nodes is 5, but fleet cpu allows 4"),
        (("--fleet", "gpus"), "no fleet 'gpus': its fleets are cpu (c6i.xlarge), large"),
        (("--check", "maybe"), "--check is 'maybe'"),
        (("--check-python", "p" * 8000), "BATCHGANG_CHECK_PYTHON is too long"),
        (("--requirements", "none.txt"), "which is not a file"),
        (("--requirements", __file__), "which is not in the upload"),
        ([f"--tag={n}=" for n in range(50)], "more than 50 tags"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(aws, submit, flags, message):
    done = submit("--report", "report.json", *flags)
    assert done.returncode == 78 and message in done.stderr
    assert nothing_was_sent(aws)
    assert json.loads((aws.folder / "report.json").read_text())["outcome"] == "misconfigured"


@pytest.mark.parametrize(
    ("what", "fields", "message"),
    [
        ("queue", {"state": "DISABLED"}, "the queue of fleet cpu is disabled"),
        ("queue", {"status": "INVALID", "statusReason": "no role"}, "is INVALID: no role"),
        ("environment", {"state": "DISABLED"}, "environment of fleet cpu is disabled"),
        ("environment", {"status": "INVALID", "statusReason": "no AMI"}, "is INVALID: no AMI"),
        ("environment", {"computeResources": {"type": "SPOT"}}, "is SPOT"),
        ("environment", {"computeResources": {"type": "EC2", "maxvCpus": 4}}, "short of the 8"),
    ],
)
def test_a_queue_that_cannot_run_the_job_is_refused(aws, submit, what, fields, message):
    getattr(aws, f"change_{what}")("cpu", **fields)
    done = submit("--detach", "--nodes", 2)
    assert done.returncode == 78 and message in done.stderr
    assert nothing_was_sent(aws)


@pytest.mark.parametrize(
    ("action", "how", "line"),
    [
        ("*", "expire", "error: your AWS credentials have expired: sign in"),
        ("ssm:*", "deny", "error: AWS denied ssm:GetParameters"),
        ("s3:*", "deny", "error: AWS denied "),
        ("batch:SubmitJob", "deny", "error: AWS denied batch:SubmitJob"),
        ("batch:SubmitJob", "throttle", "error: the job was not submitted: AWS is throttling"),
    ],
)
def test_a_refusal_by_aws_is_one_line(aws, submit, action, how, line):
    aws.fail(action, how)
    done = submit()
    assert done.returncode == 78 and done.stderr.splitlines()[-1].startswith(line)
    assert not aws.jobs()


def test_a_job_whose_answer_was_lost_is_found_and_not_sent_again(aws, submit):
    submit("--detach")  # a namesake
    aws.fail("batch:SubmitJob", "drop_after")
    done = submit("--detach")
    assert (done.returncode, done.stdout.split()) == (0, aws.jobs()[1:])
    assert aws.calls("batch:SubmitJob").total() == 2


@pytest.mark.parametrize("how", ["drop_before", "error"])
def test_a_job_in_doubt_is_not_sent_again_nor_taken_for_a_namesake(aws, submit, how):
    submit("--detach")
    aws.fail("batch:SubmitJob", how)
    done = submit("--detach")
    assert (done.returncode, done.stdout) == (78, "")
    assert "Look at `batchgang ls`" in done.stderr
    assert aws.calls("batch:SubmitJob").total() == 2


def test_a_job_that_surely_did_not_arrive_is_sent_again(aws, submit, monkeypatch):
    really_send, faults = URLLib3Session.send, [EndpointConnectionError(endpoint_url="")]

    def unreachable_once(self, request):
        if faults and request.url.endswith("/submitjob"):
            raise faults.pop()
        return really_send(self, request)

    monkeypatch.setattr(URLLib3Session, "send", unreachable_once)
    aws.fail("batch:SubmitJob", "throttle", times=1)
    done = submit("--detach")
    assert (done.returncode, len(aws.jobs()), faults) == (0, 1, [])


@pytest.mark.parametrize(
    ("path", "notice"), [("/job.json", "no job was submitted"), ("/submitjob", "may already have")]
)
def test_ctrl_c_says_whether_there_can_be_a_job(submit, monkeypatch, path, notice):
    really_send = URLLib3Session.send

    def interrupted(self, request):
        answer = really_send(self, request)
        if request.url.endswith(path):
            raise KeyboardInterrupt
        return answer

    monkeypatch.setattr(URLLib3Session, "send", interrupted)
    done = submit()
    assert done.returncode == 130 and notice in done.stderr
