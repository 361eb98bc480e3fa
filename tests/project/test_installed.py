"""The package as users get it, outside the checkout."""

import re

import pytest

from support.packaging import git_url, install, wheel


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_demo_trains_across_two_nodes(gang, package):
    command = install(gang.folder, package(gang.folder))
    demo = gang.start([command, "demo", "--steps", "40"], {"PATH": "/usr/bin:/bin"})
    assert demo.wait() == 0, demo.output
    assert "2 nodes x 1 process = 2 ranks" in demo.output
    assert re.search(r"bandwidth [\d.]+ GB/s", demo.output)
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", demo.output)]
    assert losses[-1] < 0.7 * losses[0]
    assert "every rank has the same weights" in demo.output
    assert "SUCCEEDED" in demo.verdict


def test_without_torch_the_demo_says_how_to_install_it(gang):
    command = install(gang.folder, wheel(gang.folder), without=["torch"])
    demo = gang.start([command, "demo"])
    assert demo.wait() == 78
    assert f"{command.parent}/python -m pip install torch" in demo.output
    assert "Traceback" not in demo.output
