"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "benchmark"
_KEY, _SECRET = "benchmark", "not-a-secret"
_START_S = 90.0


@contextlib.contextmanager
def serving(weed: str, folder: Path) -> Iterator[Any]:
    """Points this process and its children at the server, and yields a boto3 client of it."""
    folder.mkdir()
    credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
    user = {"name": _KEY, "credentials": credentials, "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    argv = [
        *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/users.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
        *(f"-{name}={port}" for name, port in ports.items()),
        "-volume.max=100",
    ]
    _point_at(f"http://127.0.0.1:{ports['s3.port']}")
    with (folder / "log").open("wb") as log:
        environ = {**os.environ, "TMPDIR": str(folder)}  # where it keeps more logs
        server = subprocess.Popen(argv, cwd=folder, env=environ, stdout=log, stderr=log)
    try:
        yield _client_once_ready(server, folder / "log")
    finally:
        server.kill()
        server.wait()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        taken = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def _point_at(endpoint: str) -> None:
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        S3_ENDPOINT_URL=endpoint,  # s5cmd's name for it
        AWS_ACCESS_KEY_ID=_KEY,
        AWS_SECRET_ACCESS_KEY=_SECRET,
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


def _client_once_ready(server: "subprocess.Popen[bytes]", log: Path) -> Any:
    s3 = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
    deadline = time.monotonic() + _START_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            if not s3.list_buckets()["Buckets"]:
                s3.create_bucket(Bucket=BUCKET)
            s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**20))
            return s3
        time.sleep(0.5)
    raise SystemExit(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
