"""What the node's short-lived processes do in images that are not like ours."""

import asyncio
import errno
import os
import subprocess
import sys
import time
import uuid
import zipfile
from pathlib import Path

import pytest
from botocore.exceptions import ClientError, NoCredentialsError

from batchgang_runtime.agent.packages import install as installing
from batchgang_runtime.launchers.uv_run import Packages
from batchgang_runtime.model.output_plan import OutputPlan, Source
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system import s3
from batchgang_runtime.workers.s3.aws import explained
from batchgang_runtime.workers.s3.snapshot import FileFaultError, Snapshot


@pytest.fixture(autouse=True)
def plain_processes(monkeypatch, tmp_path):
    """The real `capture` needs a process whose children are all its own."""

    async def capture(children, argv, environ, timeout_s, on_errors=None, stdin=b""):
        errors = subprocess.PIPE if on_errors else subprocess.STDOUT
        done = subprocess.run(argv, env=environ, stdout=subprocess.PIPE, stderr=errors, text=True)
        return done.returncode, done.stdout

    monkeypatch.setattr(s3, "capture", capture)
    monkeypatch.setattr(installing, "capture", capture)
    monkeypatch.chdir(tmp_path)


def install(python, text, **variables):
    Path("needs.txt").write_text(f"--no-index\n{text}\n")
    environ, overlay = {**os.environ, **variables}, Path("env").absolute()
    work = installing.install_packages(
        None, python, Packages("needs.txt"), overlay, environ, time.monotonic() + 600, print
    )
    return {**environ, **asyncio.run(work)}


def test_requirements_keep_what_the_image_installed_for_its_user(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "image"],
        check=True,
    )
    packages = tmp_path / "user/lib/python{}.{}/site-packages".format(*sys.version_info)
    packages.mkdir(parents=True)
    (packages / "users_torch.py").touch()
    (packages / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
    Path("glob.py").write_text("raise SystemExit('the job has a module of this name')")
    with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    python = str(tmp_path / "image/bin/python")
    environ = install(python, "./tiny-1-py3-none-any.whl", PYTHONUSERBASE=str(tmp_path / "user"))
    subprocess.run(["python", "-c", "import tiny, users_torch"], env=environ, check=True)


def test_a_secret_in_pips_complaint_is_hidden():
    with pytest.raises(TransferError) as failed:
        install(sys.executable, "./${TOKEN}/tiny-1-py3-none-any.whl", TOKEN="hush-4f1c9a")
    evidence = failed.value.problem.evidence
    assert "${TOKEN}/tiny" in evidence and "hush" not in evidence


def test_the_s3_worker_outlasts_an_image_that_prints_and_a_job_that_shadows(tmp_path, monkeypatch):
    for name in ("site", "output"):
        Path(name).mkdir()
    Path("site/sitecustomize.py").write_text(
        "import atexit; print('Welcome', end=''); atexit.register(print, 'Bye')"
    )
    Path("tarfile.py").write_text("raise SystemExit('the job has a module of this name')")
    # What `ENV PYTHONPATH=$PYTHONPATH:/site` leaves: the empty entry is the working folder.
    monkeypatch.setenv("PYTHONPATH", f":{tmp_path}/site")
    plan = OutputPlan((Source(str(tmp_path / "output"), ""),)).to_json()
    work = s3.S3Worker(None, print).run(600, "mirror", plan, "bucket", "jobs/", "ledger", "0")
    assert asyncio.run(work) == {"files": 0, "problem": None, "left_behind": [], "absent": []}


def refusal(status, code):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(response, "GetObject")


@pytest.mark.parametrize(
    ("error", "may_pass", "advice"),
    [
        (refusal(403, "AccessDenied"), False, "the role"),
        (refusal(400, "ThrottlingException"), True, "throttling"),
        (refusal(400, "RequestTimeout"), True, "route"),
        (refusal(503, "SlowDown"), True, "throttling"),
        (refusal(500, "InternalError"), True, "AWS's side"),
        (refusal(412, "PreconditionFailed"), False, "changed"),
        (refusal(400, "ExpiredToken"), False, "Renew"),
        (OSError(errno.ENOSPC, "No space left on device"), True, "Make room"),
        (NoCredentialsError(), True, "job role"),
    ],
)
def test_only_a_fault_that_may_pass_earns_a_retry(error, may_pass, advice):
    with pytest.raises(TransferError) as failed, explained("reading", "Check the role."):
        raise error
    assert failed.value.problem.may_pass is may_pass and advice in failed.value.problem.advice


def test_a_log_that_grows_is_read_as_it_was():
    Path("log").write_bytes(b"one two")
    with Snapshot(Path("log")) as snapshot, Path("log").open("ab", buffering=0) as log:
        start = snapshot.read(4)
        log.write(b" three")
        assert (start, snapshot.read(), snapshot.read(4)) == (b"one ", b"two", b"")


@pytest.mark.parametrize("rewritten", [b"", b"ONE TWO"])
def test_a_file_that_is_rewritten_in_place_is_not_read_torn(rewritten):
    Path("model").write_bytes(b"one two")
    os.utime("model", (0, 0))
    with Snapshot(Path("model")) as snapshot:
        snapshot.read(4)
        Path("model").write_bytes(rewritten)
        with pytest.raises(FileFaultError, match="rewritten"):
            snapshot.read(4)


def test_a_long_report_reaches_s3_with_no_disk(aws, iam):
    iam.act_as("job")
    key, bucket = f"jobs/{uuid.uuid4()}", aws.cluster["bucket"]
    node = f"""
import asyncio, resource
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.s3 import S3Worker

async def main():
    await S3Worker(Children(), print).put("é" * 500_000, {bucket!r}, {key!r})

resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-B", "-c", node], check=True, capture_output=True, timeout=120)
    stored = aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
    assert stored.decode() == "é" * 500_000
