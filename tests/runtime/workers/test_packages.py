"""Real uv and pip, an image of tiny packages, and an index on loopback."""

import asyncio
import http.server
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from batchgang_runtime.agent.packages import install as installing
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.uv_run import plan_packages
from batchgang_runtime.protocol.files import TransferError
from support.gang import BIN
from support.wheels import write_wheel

PROJECT = "[project]\nname = 'a'\nversion = '1'\nrequires-python = '>=3.10'\ndependencies = {}\n"


class Index(http.server.SimpleHTTPRequestHandler):
    is_down = False

    def send_head(self):
        return self.send_error(503) if self.is_down else super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def image(monkeypatch, tmp_path):
    """Its variables. It has torch 2+cpu with an NCCL, and old 1."""

    async def capture(children, argv, environ, timeout_s):  # the real one owns all children
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(argv, env=environ, text=True, timeout=timeout_s, **streams)
        return done.returncode, done.stdout

    monkeypatch.setattr(installing, "capture", capture)
    monkeypatch.chdir(tmp_path)
    Path("index").mkdir()
    for name, version, *needs in [
        *[("torch", "2"), ("torch", "3"), ("nvidia-nccl-cu12", "1"), ("old", "1"), ("old", "2")],
        *[("tiny", "1", "torch", "old"), ("tiny", "2", "torch", "old")],
        *[("greedy", "1", "torch>=3"), ("other-nccl", "1", "nvidia-nccl-cu12")],
    ]:
        write_wheel(Path("index", name), name, version, needs)
    own = [("torch", "2+cpu"), ("nvidia-nccl-cu13", "1"), ("old", "1")]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "image"], check=True)
    handler = partial(Index, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environ = {
            "PATH": f"{tmp_path}/image/bin{os.pathsep}{os.defpath}",
            "HOME": str(tmp_path),
            "BATCHGANG_SCRATCH_DIR": str(tmp_path / "scratch"),
            "UV_DEFAULT_INDEX": f"http://127.0.0.1:{server.server_port}",
            "UV_NO_SYSTEM_CONFIG": "1",
            "UV_HTTP_RETRIES": "0",
        }
        wheels = [f"./{write_wheel(Path(), *each)}" for each in own]
        uv(environ, "pip", "install", "--no-cache", "--python", "image", *wheels)
        yield environ
        server.shutdown()


def bring_the_index_back(_):
    Index.is_down = False


def uv(environ, *words):
    subprocess.run([BIN / "uv", "--quiet", *words], env=environ, check=True)


def install(environ, file=None, line="python", say=print, into="env"):
    packages, _ = plan_packages(line.split(), file, Surroundings(environ))
    python, deadline = str(Path("image/bin/python").absolute()), time.monotonic() + 600
    work = installing.install_packages(None, python, packages, Path(into), environ, deadline, say)
    return {**environ, **asyncio.run(work)}


def versions(environ, *modules, before=()):
    code = f"print(*(__import__(each).VERSION for each in {modules}))"
    argv = [*before, "python", "-c", code]
    return subprocess.check_output(argv, env=environ, text=True).split()


def refusal(*arguments, **keywords):
    with pytest.raises(TransferError) as failed:
        install(*arguments, **keywords)
    return failed.value.problem


@pytest.mark.parametrize(("wish", "old"), [("", "1"), ("old>=2", "2")])
def test_what_the_image_has_is_used_and_never_harmed(image, wish, old):
    Path("needs.txt").write_text(f"tiny\ntorch==2\n{wish}")
    assert versions(install(image, "needs.txt"), "tiny", "torch", "old") == ["2", "2+cpu", old]
    assert versions(image, "torch", "old") == ["2+cpu", "1"]
    assert not list(Path("env").rglob("torch*"))
    assert list(Path("scratch").rglob("tiny.py"))  # the cache


@pytest.mark.parametrize(
    "wish", ["torch==3", "greedy", "other-nccl", "./index/torch/torch-2-py3-none-any.whl"]
)
def test_nothing_replaces_torch_or_nccl(image, wish):
    Path("needs.txt").write_text(wish)
    problem = refusal(image, "needs.txt")
    assert "would replace the image's" in problem.summary and not problem.may_pass
    assert "build that torch into the image" in problem.advice


@pytest.mark.parametrize("how", [{"file": "pyproject.toml"}, {"line": "uv run t.py"}])
def test_a_project_gets_the_newest_or_what_its_lock_says(image, how):
    Path("pyproject.toml").write_text(PROJECT.format(["tiny"]))
    assert versions(install(image, **how), "tiny", "torch") == ["2", "2+cpu"]
    uv(image, "lock", "--upgrade-package", "tiny==1", "--upgrade-package", "torch==2")
    found = versions(install(image, into="locked", **how), "tiny", "torch", "old")
    assert found == ["1", "2+cpu", "2"]


def test_a_lock_with_another_torch_is_refused_with_advice_that_works(image):
    Path("pyproject.toml").write_text(PROJECT.format(["tiny"]))
    uv(image, "lock")
    advised = refusal(image, "uv.lock").advice.split("`")[1].split()
    uv(image, *advised[1:])
    assert versions(install(image, "uv.lock", into="again"), "torch") == ["2+cpu"]


def test_extras_and_groups_come_only_when_they_are_asked_for(image):
    more = "[project.optional-dependencies]\nx = ['tiny']\ny = ['greedy']\n"
    more += "[dependency-groups]\ndev = ['old>=2']\n"
    Path("pyproject.toml").write_text(PROJECT.format([]) + more)
    assert versions(install(image, line="uv run --extra x t.py"), "tiny", "old") == ["2", "2"]
    assert versions(install(image, "pyproject.toml", into="plain"), "old") == ["1"]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--all-groups --no-group y", ""),
        ("", "[tool.uv]\ndefault-groups = ['x']"),
        ("--all-extras --no-extra y", ""),
    ],
)
def test_other_ways_to_choose_extras_and_groups(image, flags, settings):
    lists = "x = ['tiny']\ny = [\n  'greedy',\n]\n"
    more = f"[project.optional-dependencies]\n{lists}[dependency-groups]\n{lists}{settings}"
    Path("pyproject.toml").write_text(PROJECT.format([]) + more)
    assert versions(install(image, line=f"uv run {flags} t.py"), "tiny") == ["2"]


@pytest.mark.parametrize("flags", [[], ["--with", "tiny"], ["--directory", "sub"]])
def test_a_uv_run_in_a_script_finds_the_same_packages_and_the_images_torch(image, flags):
    Path("sub").mkdir()
    Path("sub/pyproject.toml").write_text(PROJECT.format(["tiny"]))
    Path("run.sh").write_text("cd sub\nuv run a.py\nuv run --with 'old>=2' b.py")
    environ = install(image, line="sh run.sh")
    found = versions(environ, "tiny", "torch", "old", before=["uv", "run", *flags])
    assert found == ["2", "2+cpu", "2"] and not list(Path().rglob(".venv"))


def test_an_index_that_is_down_is_tried_again(image, monkeypatch):
    monkeypatch.setattr(installing, "RETRY_PAUSES_S", (0, 0))
    monkeypatch.setattr(Index, "is_down", True)
    Path("needs.txt").write_text("tiny")
    said = []
    assert refusal(image, "needs.txt", say=said.append).may_pass
    assert len(said) == 2 and "a server could not be reached; trying again" in said[0]

    environ = install(image, "needs.txt", say=bring_the_index_back, into="again")
    assert versions(environ, "tiny") == ["2"]
    Path("needs.txt").write_text("no-such-package")
    assert not refusal(image, "needs.txt", into="last").may_pass


@pytest.fixture
def with_pip(image, monkeypatch):
    """The variables of an image that has pip too, while the index is down."""
    monkeypatch.setattr(installing, "RETRY_PAUSES_S", (0, 0))
    monkeypatch.setattr(Index, "is_down", True)
    subprocess.run(["image/bin/python", "-m", "ensurepip"], env=image, check=True)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0"}
    return {**image, **settings, "PIP_INDEX_URL": image["UV_DEFAULT_INDEX"]}


def test_a_retry_after_uv_and_pip_have_both_failed_keeps_the_images_torch(with_pip):
    Path("needs.txt").write_text("tiny")
    environ = install(with_pip, "needs.txt", say=bring_the_index_back)
    assert versions(environ, "tiny", "torch", "old") == ["2", "2+cpu", "1"]


def test_a_missing_package_is_not_blamed_on_an_outage_that_has_passed(with_pip):
    Path("needs.txt").write_text("no-such-package")
    assert not refusal(with_pip, "needs.txt", say=bring_the_index_back).may_pass
