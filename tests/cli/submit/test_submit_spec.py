import pytest

from batchgang.submit.arguments import parse_duration_s, parse_env, parse_pairs
from batchgang.submit.spec import JobSpec, option_variables
from batchgang_runtime.model.errors import ConfigError


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"command": "python train.py"}, "a list of words"),
        ({"command": ["python", 3]}, "word 2 of the command must be text"),
        ({"command": ["a\0"]}, "NUL"),
        ({"command": ["é" * 65536]}, "131,072 bytes"),
        ({"env": {"1A": ""}}, "--env needs a name"),
        ({"env": {"AWS_BATCH_JOB_ID": ""}}, "Batch's own"),
        ({"env": {"BATCHGANG_GRACE": "5"}}, "use --grace"),
        ({"env": {"A": ""}, "secrets": {"A": "id"}}, "both --env and --secret"),
        ({"secrets": {"A": ""}}, "name or ARN"),
        ({"secrets": {"A": "tokens:hf"}}, "name or ARN"),
        ({"secrets": {"A": "arn:aws:secretsmanager:us-east-1:1:secret:a:hf"}}, "name or ARN"),
        ({"tags": {"batchgang:user": "x"}}, "are taken"),
        ({"tags": {"a": "b,c"}}, "letters, digits"),
        ({"nodes": 0}, "--nodes is 0"),
        ({"retries": 10}, "0 to 9"),
        ({"timeout_s": 59}, "60 s"),
        ({"timeout_s": 2**31}, "68 years"),
        ({"name": "run.1"}, "--name"),
        ({"name": "_run"}, "--name"),
        ({"name": ""}, "--name"),
        ({"image": "a b"}, "--image"),
        ({"image": "https://example.com/a"}, "must not start with https"),
        ({"requirements": "requirements.txt"}, "--no-upload"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(ConfigError, match=message):
        JobSpec(**{"command": ["true"], **values})


def test_a_secrets_value_given_by_mistake_is_refused_and_not_echoed(monkeypatch):
    monkeypatch.setenv("TOKEN", "swordfish")
    for given in ("swordfish", "TOKEN=swordfish", "TOKEN=swordfish and more", "swordfish!=a"):
        with pytest.raises(ConfigError) as error:
            JobSpec(["true"], secrets=parse_pairs("--secret", "NAME=ID", [given]))
        assert "swordfish" not in error.value.full_text


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["python", "-u", "src/train.v2.py", "--data", "a.py"], "train-v2"),
        (["python", "-m", "pkg.train"], "pkg-train"),
        (["/usr/bin/nvidia-smi"], "nvidia-smi"),
        (["python", "训练.py"], "job"),
        (["python", "_a.py"], "a"),
        ([], "job"),
    ],
)
def test_a_job_is_named_after_its_script(command, name):
    assert JobSpec(command).job_name == name


def test_only_the_options_that_were_given_travel():
    flags = {"per_node": True, "check": "strict", "grace": None, "report": "r.json"}
    environ = {"BATCHGANG_CHECK": "off", "BATCHGANG_PROCS": "2", "BATCHGANG_PORT": ""}
    assert option_variables(flags, environ) == {
        "BATCHGANG_PER_NODE": "1",
        "BATCHGANG_CHECK": "strict",
        "BATCHGANG_PROCS": "2",
    }


def test_durations():
    assert {parse_duration_s(each) for each in ("5400", "90m", "1.5h", "1h 30M")} == {5400}
    for bad in ("", "h", "-5", "1h30", "inf", "1e9", "٣h"):
        with pytest.raises(ConfigError, match="--timeout"):
            parse_duration_s(bad)


def test_a_bare_name_copies_the_shells_variable():
    assert parse_env(["A=1", "A=b=c", "B", "C="], {"B": "2"}) == {"A": "b=c", "B": "2", "C": ""}
    with pytest.raises(ConfigError, match="nor a variable that is set"):
        parse_env(["B"], {})
