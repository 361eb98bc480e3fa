"""A new command with a cluster that was not redeployed, or an image that it knows nothing of."""

import json
from pathlib import Path

import pytest

from batchgang.submit.features import needed_features
from batchgang.submit.spec import JobSpec
from batchgang_runtime.model.job_file import FEATURES
from batchgang_runtime.model.options import OPTIONS, JobOptions
from support.in_process import command_in

RELEASED = json.loads((Path(__file__).parents[2] / "project/released/ssm.json").read_text())


@pytest.fixture
def plan(aws, monkeypatch, capsys):
    run = command_in(aws.folder, monkeypatch, capsys)
    (aws.folder / "data").symlink_to("/shared/sets/a")
    return lambda *flags: run("submit", "--fleet", "cpu", "--dry-run", *flags, "--", "ls", "data")


@pytest.fixture
def as_released(aws):
    """Each description keeps only the keys that the first release wrote."""
    parameters = []
    for path, facts in {"cluster": aws.cluster, "fleets/cpu": aws.fleet("cpu")}.items():
        name = f"/batchgang/fake/{path}"
        value = json.dumps({key: facts[key] for key in json.loads(RELEASED[name])})
        parameters.append({"Name": name, "Value": value})
    aws.reply("ssm:GetParameters", {"Parameters": parameters})


def job_file(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["job_file"]


def test_every_feature_that_is_an_option_is_needed_once_it_is_used():
    used = JobOptions(
        output=("a",),
        output_limit=1,
        checkpoints="c",
        data=("d",),
        setup="s",
        setup_timeout=1,
        idle_timeout=1,
        spares=1,
        min_nodes=1,
        hold_on_failure=1,
        starts_launcher=True,
    )
    names = [each.name for each in OPTIONS if each.name in FEATURES]
    assert needed_features(JobSpec(["ls"], copy_checkpoints="a"), used) == [*names, "from"]
    as_ever = JobOptions(output_limit=0, setup_timeout=1, idle_timeout=0)
    assert needed_features(JobSpec(["ls"]), as_ever) == []


def test_an_old_cluster_refuses_new_options_and_runs_the_rest_as_before(as_released, plan):
    refused = plan("--output", "out", "--data", "d=s3://bucket/a")
    assert refused.returncode == 78 and "would ignore --output, --data\n" in refused.stderr
    assert "deploy again" in refused.stderr
    assert "would ignore the key in --secret\n" in plan("--secret", "A=a:key::").stderr
    assert "would ignore --max-cost\n" in plan("--max-cost", 50).stderr
    plain = plan("--secret", "A=arn:aws:secretsmanager:us-east-1:123456789012:secret:a-AbCdEf")
    assert (job_file(plain)["version"], job_file(plain)["links"]) == (1, {})
    assert plain.stderr.count("will not come back") == 1
    assert "left out (links that lead out of the folder): data" in plain.stderr
    as_it_was = plan("--output-limit", 0)
    assert job_file(as_it_was)["version"] == 1 and "will not come back" not in as_it_was.stderr


def test_an_unknown_image_is_left_to_refuse_for_itself(as_released, plan):
    image = ("--image", "example.test/own:1")
    file = job_file(plan(*image, "--setup", "true"))
    assert (file["version"], file["needs"]) == (2, ["setup"])
    assert "if this image has an older batchgang" in plan(*image).stderr


def test_links_travel_in_the_jobs_file_and_need_nothing(plan):
    done = plan()
    file = job_file(done)
    assert (file["version"], file["links"]) == (1, {"data": "/shared/sets/a"})
    assert json.loads(done.stdout)["upload"]["entries"] == [] and "warning" not in done.stderr
    assert "data is a link to /shared/sets/a, but" in plan("--checkpoints", "data").stderr
