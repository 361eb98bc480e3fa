"""Profiles made by `aws login`, read by the real botocore, with canned replies from AWS."""

import json
import os
from datetime import datetime, timedelta, timezone

import boto3
import botocore.endpoint
import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import LoginError
from botocore.utils import generate_login_cache_key
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from batchgang.aws.errors import AwsError, aws_errors, explain
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.folder import list_folder
from batchgang.submit.upload import upload_folder

SESSION = "arn:aws:iam::123456789012:user/a"
RENEWED = {
    "accessToken": {"accessKeyId": "RENEWED", "secretAccessKey": "a", "sessionToken": "a"},
    "tokenType": "a",
    "expiresIn": 900,
    "refreshToken": "b",
}


@pytest.fixture(autouse=True)
def profile(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text(f"[default]\nlogin_session = {SESSION}\nregion = us-east-1\n")


def log_in(folder, minutes_left):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(*form, serialization.NoEncryption())
    end = datetime.now(timezone.utc) + timedelta(minutes=minutes_left)
    access = {**RENEWED["accessToken"], "accessKeyId": "CACHED", "accountId": "123456789012"}
    token = {"accessToken": {**access, "expiresAt": end.isoformat()}, "dpopKey": key.decode()}
    file = folder / f"{generate_login_cache_key(SESSION)}.json"
    file.write_text(json.dumps({**token, "refreshToken": "a", "clientId": "a"}))
    return file


def answer(monkeypatch, refusal=None):
    """Returns the list that gets each signed request's Authorization header."""
    signatures = []

    def send(_, request):
        status, headers, body = 200, {}, {}
        if "Authorization" in request.headers:
            signatures.append(request.headers["Authorization"].decode())
            status = 404 if request.method == "HEAD" else 200
        elif refusal:
            status, headers = 403, {"x-amzn-errortype": "AccessDeniedException"}
            body = {"error": refusal, "message": "a"}
        else:
            body = RENEWED
        response = AWSResponse(request.url, status, headers, None)
        response._content = json.dumps(body).encode() if body else b""
        return response

    monkeypatch.setattr(botocore.endpoint.Endpoint, "_send", send)
    return signatures


@aws_errors()
def call():
    Aws("us-east-1").batch.describe_jobs(jobs=["a"])


@pytest.mark.parametrize(("minutes_left", "key"), [(60, "CACHED"), (-1, "RENEWED")])
def test_a_session_signs_calls_and_is_renewed(tmp_path, monkeypatch, minutes_left, key):
    log_in(tmp_path, minutes_left)
    signatures = answer(monkeypatch)
    call()
    assert len(signatures) == 1 and f"Credential={key}/" in signatures[0]


@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        ("TOKEN_EXPIRED", "session has expired: run `aws login`"),
        ("INSUFFICIENT_PERMISSIONS", "denied signin:CreateOAuth2Token.*: ask an administrator"),
    ],
)
def test_a_session_that_cannot_be_renewed_is_explained(tmp_path, monkeypatch, refusal, said):
    log_in(tmp_path, -1)
    answer(monkeypatch, refusal)
    with pytest.raises(AwsError, match=said):
        call()


def test_any_other_trouble_with_a_session_names_the_command():
    assert explain(LoginError()).startswith("AWS would not renew your `aws login` session: run")


def test_a_missing_or_damaged_session_is_explained(tmp_path):
    for _ in ("missing", "damaged"):
        with pytest.raises(AwsError, match="missing or damaged: run `aws login`"):
            call()
        log_in(tmp_path, 60).write_text("{")


def test_an_upload_keeps_to_our_client_where_boto3_prefers_awscrt(tmp_path, monkeypatch):
    log_in(tmp_path, 60)
    signatures = answer(monkeypatch)
    monkeypatch.setattr("awscrt.s3.is_optimized_for_system", lambda: True)
    monkeypatch.setattr("boto3.s3.transfer.create_crt_transfer_manager", pytest.fail)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/a").touch()
    aws = Aws("us-east-1", boto3.Session())
    upload_folder(aws, "bucket", list_folder(tmp_path / "code"), Notices())
    assert len(signatures) == 2  # HEAD and PUT
