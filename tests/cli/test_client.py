import json
from datetime import timedelta

import pytest

from batchgang.client import AwsError, Client, ConfigError, JobOptions, Outcome, StillRunningError
from support.gang import python


def test_a_job_is_submitted_awaited_and_read(aws, capsys):
    (aws.folder / "word.txt").write_text("hello")
    client = Client("fake", "us-east-1")
    job = client.submit(
        python("print(open('word.txt').read(), os.environ['WHO'], os.environ['WORLD_SIZE'])"),
        fleet="cpu",
        nodes=2,
        name="greeting",
        folder=aws.folder,
        env={"WHO": "world"},
        timeout=timedelta(hours=1),
        options=JobOptions(check="off", procs=2),
    )
    report = client.wait(job)
    assert (report.verdict.outcome, report.job_id, report.world_size) == (Outcome.SUCCEEDED, job, 4)
    assert client.report("greeting") == report
    lines = [(line.node, line.text) for line in client.logs(job[:8], rank=3) if line.rank == 3]
    assert lines == [(1, "[rank 3] hello world 4")]
    assert client.cancel(job) is False
    assert capsys.readouterr() == ("", "")


def test_a_wait_that_times_out_leaves_the_job_for_cancel(aws):
    aws.plan(simulated=True, hold="RUNNABLE")
    client = Client()
    job = client.submit(["true"], fleet="cpu", folder=None, options=JobOptions(per_node=True))
    (override,) = json.loads(aws.requests("batch:SubmitJob")[0]["body"])["nodeOverrides"][
        "nodePropertyOverrides"
    ]
    assert override["containerOverrides"]["environment"][0]["name"] == "BATCHGANG_PER_NODE"
    with pytest.raises(TimeoutError):
        client.wait(job, timedelta(0))
    with pytest.raises(StillRunningError):
        client.report(job)
    assert client.cancel(job) is True
    assert client.wait(job).verdict.outcome is Outcome.STOPPED


def test_mistakes_raise_config_errors(aws):
    client = Client()
    with pytest.raises(ConfigError, match="needs --fleet"):
        client.submit(["true"])
    with pytest.raises(ConfigError, match="no command"):
        client.submit([], fleet="cpu")
    with pytest.raises(ConfigError, match="--grace is '-1'"):
        client.submit(["true"], fleet="cpu", options=JobOptions(grace=-1))
    with pytest.raises(ConfigError, match="No such file"):
        client.submit(["true"], fleet="cpu", folder=aws.folder / "missing")
    aws.fail("batch:*", "deny")
    for call in (client.wait, client.logs, client.report, client.cancel):
        with pytest.raises(AwsError, match="denied"):
            call("train")
