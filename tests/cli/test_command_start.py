"""What `batchgang` does before any command runs: help and completion."""

import os
import re
import subprocess
import sys

import pytest
import typer.main
from typer.testing import CliRunner

from batchgang.main import app
from support.gang import BIN


def test_help_imports_no_heavy_library():
    argv = [sys.executable, "-X", "importtime", "-m", "batchgang", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "submit" in done.stdout and "typer" in imported
    assert not imported & {"asyncio", "aws_cdk", "botocore", "pydantic", "rich", "torch"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sub", "submit"),
        ("submit --dry", "--dry-run"),
        ("submit --fleet a --join", "--join-timeout"),
    ],
)
def test_bash_completes_commands_and_options(typed, offered):
    script = (
        'eval "$(_BATCHGANG_COMPLETE=source_bash batchgang)"; COMP_WORDS=(batchgang "$@"); '
        'COMP_CWORD=$#; _batchgang_completion batchgang; echo "${COMPREPLY[@]}"'
    )
    environ = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    argv = ["bash", "--norc", "-c", script, "bash", *typed.split()]
    assert (
        subprocess.run(argv, env=environ, capture_output=True, text=True).stdout == f"{offered}\n"
    )


def test_help_lists_every_command_once_under_a_task():
    text = CliRunner().invoke(app, ["--help"]).output
    listed = re.findall(r"(?m)^  ([a-z]+)  ", text)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert "Run jobs on AWS:\n  submit " in text
