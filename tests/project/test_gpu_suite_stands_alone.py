"""`make test-gpu` is run with a GPU machine's own Python, in which batchgang is not installed."""

import subprocess

import pytest

from support.packaging import ROOT, borrowing_python


@pytest.mark.slow
def test_the_gpu_suite_runs_where_batchgang_is_not_installed(tmp_path):
    python = borrowing_python(tmp_path)
    assert subprocess.run([python, "-c", "import batchgang_runtime"], timeout=60).returncode

    settings = ["BACKEND=gloo", f"PYTHON={python}", f"LOGS={tmp_path}/logs"]
    one_test = f"ARGS=-k 'check_runs_before and 2' --basetemp={tmp_path}/work"
    argv = ["make", "test-gpu", *settings, one_test]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 1 passed" in done.stdout
    assert list(tmp_path.glob("logs/*-gloo/test_the_check_runs*/*"))
