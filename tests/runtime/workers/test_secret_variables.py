"""What a --secret becomes on a node."""

import json
from types import SimpleNamespace

import pytest

from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.workers.s3 import secret_variables
from batchgang_runtime.workers.s3.secret_variables import read_secret

ARN = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:a-AbCdEf"
KEYS = json.dumps({"TOKEN": "swordfish", "my port": 80, "nul": "\0"})


@pytest.fixture
def stored(monkeypatch):
    """Returns the list that gets each request."""

    def store(text):
        requests = []

        def client(_, region):
            def get_secret_value(**request):
                requests.append({**request, "region": region})
                return {"SecretString": text}

            return SimpleNamespace(get_secret_value=get_secret_value)

        monkeypatch.setattr(secret_variables, "client", client)
        return requests

    return store


@pytest.mark.parametrize(
    ("given", "value", "asked"),
    [
        ("a:TOKEN::", "swordfish", {}),
        ("a:my port::", "80", {}),
        ("a::AWSPREVIOUS:", KEYS, {"VersionStage": "AWSPREVIOUS"}),
        (ARN, KEYS, {"SecretId": ARN, "region": "eu-west-1"}),
        (
            f"{ARN}:TOKEN::7",
            "swordfish",
            {"SecretId": ARN, "region": "eu-west-1", "VersionId": "7"},
        ),
    ],
)
def test_ecs_form_picks_a_key_and_a_version(stored, given, value, asked):
    requests = stored(KEYS)
    assert read_secret("A", given) == value
    assert requests == [{"SecretId": "a", "region": None, **asked}]


@pytest.mark.parametrize(
    ("text", "advised"),
    [
        (KEYS, "TOKEN=a:TOKEN::"),
        ('{"swordfish": ""}', "TOKEN=a:KEY::"),
        ('{"type": "service_account", "key": "swordfish"}', None),
        ('["swordfish"]', None),
        ("swordfish", None),
    ],
)
def test_a_plain_id_always_gives_the_whole_text(stored, capsys, text, advised):
    stored(text)
    assert read_secret("TOKEN", "a") == text
    said = capsys.readouterr().err
    assert (advised in said if advised else not said) and "swordfish" not in said


@pytest.mark.parametrize(
    ("text", "key", "said"),
    [
        (KEYS, "token", "has no key 'token'"),
        ("swordfish", "k", "not a JSON"),
        (KEYS, "nul", "text"),
    ],
)
def test_a_key_that_cannot_be_had_stops_the_job(stored, text, key, said):
    stored(text)
    with pytest.raises(TransferError) as error:
        read_secret("A", f"a:{key}::")
    assert said in error.value.problem.summary and "swordfish" not in str(error.value.problem)
