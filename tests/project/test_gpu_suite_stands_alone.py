"""`make test-gpu` is run with a GPU machine's own Python, in which batchgang is not installed."""

import subprocess
import sysconfig
import venv

import pytest

from support.packaging import ROOT


@pytest.mark.slow
def test_the_gpu_suite_runs_where_batchgang_is_not_installed(tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # It borrows torch. The .pth files of a borrowed folder, which install batchgang, are not read.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert subprocess.run([python, "-c", "import batchgang_runtime"], timeout=60).returncode

    settings = ["BACKEND=gloo", f"PYTHON={python}", f"LOGS={tmp_path}/logs"]
    one_test = f"ARGS=-k 'check_runs_before and 2' --basetemp={tmp_path}/work"
    argv = ["make", "test-gpu", *settings, one_test]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 1 passed" in done.stdout
    assert list(tmp_path.glob("logs/*-gloo/test_the_check_runs*/*"))
