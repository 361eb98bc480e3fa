"""The Store's downloads, with either engine, and where and as whom it sends its requests."""

import json
import random
import re
import ssl
import sys
import threading
import uuid
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from botocore.awsrequest import AWSResponse
from werkzeug.serving import make_ssl_devcert

from batchgang_runtime.workers.s3.aws import client
from batchgang_runtime.workers.s3.boto_engine import BotoEngine
from batchgang_runtime.workers.s3.crt_engine import Address, CrtEngine, locate
from batchgang_runtime.workers.s3.store import Listed, Store
from fake_aws.iam.handle import Iam

MIB = 2**20


@pytest.fixture(params=["awscrt", "boto3"])
def engine(request, monkeypatch):
    other = "crt_engine" if request.param == "boto3" else "boto_engine"
    monkeypatch.setitem(sys.modules, f"batchgang_runtime.workers.s3.{other}", None)


def stored(aws, objects):
    Iam(aws.env).act_as("job")
    bucket, prefix, s3 = aws.cluster["bucket"], f"jobs/{uuid.uuid4()}/", aws.client("s3")
    for name, content in objects.items():
        s3.put_object(Bucket=bucket, Key=prefix + name, Body=content)
    store = Store(bucket)
    return store, {each.key.removeprefix(prefix): each for each in store.list(prefix)}


def test_any_key_and_any_size_arrive(aws, engine, tmp_path):
    objects = {name: name.encode() for name in ["a b+%41#?&=", "é数据", "a\ttab", "a//b", "a/../b"]}
    objects.update({"empty": b"", "large": random.Random(1).randbytes(9 * MIB)})
    store, listed = stored(aws, objects)
    paths = {name: f"{tmp_path}/\udcff{number}" for number, name in enumerate(objects)}
    counted = []
    done = dict(store.download(((listed[name], paths[name]) for name in objects), counted.append))
    assert done == dict.fromkeys(listed.values())
    assert {name: Path(path).read_bytes() for name, path in paths.items()} == objects
    assert sum(counted) == sum(map(len, objects.values()))


@pytest.mark.parametrize("size", [1, 2 * MIB])
def test_each_error_is_one_files_own(aws, engine, tmp_path, size, capfd):
    store, listed = stored(aws, dict.fromkeys(["changed", "full", "good", "lost"], b"1" * size))
    aws.client("s3").put_object(Bucket=aws.cluster["bucket"], Key=listed["changed"].key, Body=b"2")
    listed["gone"] = Listed("jobs/no/such/key", size, "0")
    paths = {"full": "/dev/full", "lost": f"{tmp_path}/no/folder"}
    files = [(each, paths.get(name, f"{tmp_path}/{name}")) for name, each in listed.items()]
    done = dict(store.download(files, bool))
    errors = {name: done[each] and done[each].problem for name, each in listed.items()}
    assert errors["good"] is None and (tmp_path / "good").read_bytes() == b"1" * size
    assert "changed while" in errors["changed"].advice
    assert "No space left" in errors["full"].summary and "Make room" in errors["full"].advice
    assert "No such file" in errors["lost"].summary
    assert "NoSuchKey" in errors["gone"].summary and not errors["gone"].may_pass
    assert capfd.readouterr().err == ""


class FarBucket(BaseHTTPRequestHandler):
    """A bucket in eu-west-1, and ECS's source of credentials, which are always about to expire."""

    def do_GET(self):
        if self.path == "/credentials":
            self.server.issued += 1
            soon = datetime.now(timezone.utc) + timedelta(minutes=5)
            keys = {"AccessKeyId": f"task{self.server.issued}", "SecretAccessKey": "s"}
            return self.answer(200, json.dumps({**keys, "Token": "t", "Expiration": str(soon)}))
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", self.headers["Authorization"])
        if signed[2] != "eu-west-1":
            return self.answer(301, "<Error><Code>PermanentRedirect</Code></Error>")
        return self.answer(200, f"{signed[1]} {self.headers['X-Amz-Security-Token']}")

    do_HEAD = do_GET

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("x-amz-bucket-region", "eu-west-1")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def far_bucket(monkeypatch, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), FarBucket) as server:
        server.issued, url = 0, f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
            url = f"https://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        if not tls:
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
            monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        for each in (BotoEngine, CrtEngine):
            monkeypatch.setattr(each, "at_once", 1)
        yield url
        server.shutdown()


def signers(folder):
    files = [(Listed(name, 1, "0"), f"{folder}/{name}") for name in "ab"]
    assert [error for _, error in Store("far").download(files, bool)] == [None, None]
    return [Path(path).read_text().split() for _, path in files]


def test_another_region_with_a_tasks_credentials_that_are_renewed(
    aws, engine, tmp_path, monkeypatch
):
    with far_bucket(monkeypatch) as url:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{url}/credentials")
        (first, token), (second, _) = signers(tmp_path)
    assert token == "t" and first.startswith("task") and first != second


def test_a_profile_is_honoured(aws, engine, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[profile lab]\naws_access_key_id = lab\naws_secret_access_key = s\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    with far_bucket(monkeypatch):
        assert signers(tmp_path) == [["lab", "None"]] * 2


def test_tls_trusts_what_boto3_trusts(aws, engine, tmp_path, monkeypatch):
    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "lab")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with far_bucket(monkeypatch, tls):
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
        assert signers(tmp_path) == [["lab", "None"]] * 2


@pytest.mark.parametrize(
    ("bucket", "url"),
    [
        ("plain", "https://plain.s3.eu-west-1.amazonaws.com/"),
        ("with.dots", "https://s3.eu-west-1.amazonaws.com/with.dots"),
    ],
)
def test_on_aws_the_address_is_botocores(aws, monkeypatch, bucket, url):
    refusal = AWSResponse(url, 403, {}, SimpleNamespace(stream=list))
    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", lambda *_: refusal)
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # nothing is sent
    s3 = client("s3", "eu-west-1")
    assert locate(s3, bucket) == Address(url, "eu-west-1")
