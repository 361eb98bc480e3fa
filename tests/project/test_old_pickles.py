"""Metaflow keeps what `launch()` returns or raises as a pickle, which names classes by module."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from batchgang.client import ConfigError, JobOptions, Report
from batchgang_runtime import JobFailedError

RELEASED = Path(__file__).with_name("released")
PICKLE = RELEASED / "objects.pickle"


def test_what_the_first_release_pickled_loads_whole():
    old = pickle.loads(PICKLE.read_bytes())
    assert len(old["reports"]) == 5
    for name, report in old["reports"].items():
        assert type(report) is Report
        assert report == Report.from_json((RELEASED / name).read_text())
        assert pickle.loads(pickle.dumps(report)) == Report.from_json(report.to_json()) == report
    assert type(old["error"]) is JobFailedError
    assert str(old["error"]).startswith("BAD NODE: ")
    assert (type(old["config_error"]), old["config_error"].advice) == (ConfigError, "Name one.")
    assert old["options"] == JobOptions(procs=2)


def test_it_loads_in_a_python_that_has_imported_nothing_of_ours():
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)['reports']))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], input=PICKLE.read_bytes()) == b"5\n"
    )


@pytest.mark.parametrize("name", ["join", "verdict.blame", "no_such_module"])
def test_other_old_modules_are_gone(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"batchgang_runtime.{name}")
