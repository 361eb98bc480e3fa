"""One stand-in for AWS, with one real deploy, for all the workers of a run."""

import fcntl
import json
import os
import shutil
import tempfile
from pathlib import Path

import boto3
import pytest

from fake_aws import launch
from fake_aws.handle import Aws
from fake_aws.iam.handle import Iam

_RUN_ID = os.environ.get("PYTEST_XDIST_TESTRUNUID")
_FOLDER = Path(tempfile.gettempdir(), f"fake-aws-run-{_RUN_ID or os.getpid()}")
_IN_USE = pytest.StashKey()


def pytest_collection_finish(session):
    # Every worker gets here before any test runs, so none can be left without the server.
    _FOLDER.mkdir(exist_ok=True)
    session.stash[_IN_USE] = (_FOLDER / "in-use").open("w")
    fcntl.flock(session.stash[_IN_USE], fcntl.LOCK_SH)


def pytest_sessionfinish(session):
    """The last worker to finish stops the server."""
    if _IN_USE not in session.stash:
        return
    with session.stash[_IN_USE] as lock:
        fcntl.flock(lock, fcntl.LOCK_UN)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        launch.stop(_FOLDER)
        shutil.rmtree(_FOLDER, ignore_errors=True)


@pytest.fixture(scope="session")
def stand_in():
    """The variables that lead to it."""
    if running := os.environ.get("FAKE_AWS_ENV"):
        return json.loads(Path(running).read_text())
    with (_FOLDER / "starting").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if launch.was_launched(_FOLDER):
            return launch.attach(_FOLDER)
        return launch.launch(_FOLDER, owner=os.getppid() if _RUN_ID else os.getpid())


@pytest.fixture
def aws(stand_in, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "BATCHGANG_"))]:
        monkeypatch.delenv(name)
    handle = Aws(stand_in, tmp_path)
    for name, value in handle.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)  # it remembers an earlier test's key
    yield handle
    try:
        # The product passes over some denials in silence, so the test itself may not notice one.
        denials = Iam(handle.env).denials()
    finally:
        handle.close()
    assert not denials, f"IAM denied calls, and the test did not ask `iam.denials()`: {denials}"


@pytest.fixture
def iam(aws):
    return Iam(aws.env)
