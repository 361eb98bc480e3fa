"""Which packages a command asks for, and what is left to run among them."""

import pytest

from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.launchers.uv_run import Packages, plan_packages


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project]\nname = 'a'\n")
    (tmp_path / "alone.py").write_text("# /// script\n# dependencies = ['a']\n# ///\n")
    return Surroundings({}, tmp_path)


@pytest.mark.parametrize(
    ("line", "packages", "left"),
    [
        ("uv run t.py -m x", Packages(project="."), "python t.py -m x"),
        ("uv -q run --frozen -m t", Packages(project="."), "python -m t"),
        (
            "uv run --extra gpu --no-dev -- torchrun t.py",
            Packages(project=".", selection=["--extra", "gpu", "--no-dev"]),
            "torchrun t.py",
        ),
        ("uv run --no-project -w deepspeed t.py", Packages(added=["deepspeed"]), "python t.py"),
        ("uv run alone.py", Packages(added=["--requirements", "alone.py"]), "python alone.py"),
        ("uv run --no-sync python t.py", None, "python t.py"),
        ("python t.py", None, "python t.py"),
    ],
)
def test_uv_run_becomes_an_installation_and_a_command(project, line, packages, left):
    planned, command = plan_packages(line.split(), None, project)
    assert (command, bool(planned)) == (left.split(), bool(packages))
    for name in ("project", "selection", "added") if packages else ():
        assert list(getattr(planned, name) or "") == list(getattr(packages, name) or "")


@pytest.mark.parametrize(
    "flags", ["", "--python 3.11", "--with a --with=b", "--no-sync --env-file .env", "-q --"]
)
def test_a_launcher_is_seen_behind_any_flags(project, flags):
    assert recognise(f"A=b uv run {flags} torchrun t.py".split(), project).script_name == "t.py"


def test_a_script_that_makes_its_own_environment_is_left_to_it(project):
    assert plan_packages(["sh", "-c", "uv run t.py"], None, project)[0].for_later_uv_runs
    assert plan_packages(["sh", "-c", "uv sync; uv run t.py"], None, project)[0] is None
