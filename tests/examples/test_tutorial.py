"""Runs the commands of docs/tutorial.md, and looks for each line that it shows as their output."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/tutorial"
STEPS = (ROOT / "docs/tutorial.md").read_text().partition("\n## ")[2]  # after the stand-in's start
BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", STEPS)
VARYING = re.compile(r"(\.\.\.|\b[0-9a-f]{8}\b|\d{4}-\d\d-\d\dT\S+|(?<=in )\d+\.\d s|\d\.\d{4}| +)")


def assert_shows(output, shown):
    """In that order. Ids, times, losses, spacing and whatever ... stands for may differ."""
    rest = output
    for line in filter(None, shown.splitlines()):
        parts = VARYING.split(line)
        parts[::2] = map(re.escape, parts[::2])
        parts[1::2] = [" +" if each.isspace() else ".*?" for each in parts[1::2]]
        found = re.search(f"(?m)^{''.join(parts)} *$", rest)
        assert found, f"no line like {line!r} in:\n{output}"
        rest = rest[found.end() :]


@pytest.mark.timeout(900)
def test_the_day_goes_as_the_tutorial_says(aws):
    aws.plan(events=True)
    shutil.copytree(EXAMPLE, aws.folder, dirs_exist_ok=True)
    output = ""
    for kind, text in BLOCKS:
        if kind == "sh":
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(["bash", "-ec", text], cwd=aws.folder, env=aws.env, **streams)
            output = done.stdout
            assert done.returncode == 0, output
        elif kind == "text":
            assert_shows(output, text)
        elif kind == "mail":
            [mail] = [m for m in aws.mail(after=aws.jobs()[0]) if ": train " in m["subject"]]
            assert_shows(f"Subject: {mail['subject']}\n{mail['text']}", text)
        else:
            assert (kind, text) == ("toml", (EXAMPLE / "job.toml").read_text())
    assert len(aws.jobs()) == 3
