"""`python -m fake_aws` cleans up after itself."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fake_aws import launch
from support.gang import PATIENCE_S


@pytest.mark.slow
def test_a_folder_has_one_stand_in_which_ends_with_its_owner(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        launch.launch(tmp_path, "--empty", owner=owner.pid)
        server = psutil.Process(int((tmp_path / "pid").read_text()))
        second = subprocess.run(
            [sys.executable, "-m", "fake_aws", "--empty", "--folder", tmp_path],
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert second.returncode == 1
        assert "choose another --folder" in second.stderr
        assert (tmp_path / "env.json").exists()
    assert server.wait(PATIENCE_S) == 0
    assert not list(tmp_path.glob("env.*"))
