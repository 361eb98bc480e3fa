"""Asks git which commit a folder is at."""

import subprocess
from pathlib import Path
from typing import Any

_TIMEOUT_S = 10


def git_commit(folder: Path) -> dict[str, Any] | None:
    """None outside a repository, before its first commit, and where there is no git."""
    argv = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", "."]
    try:
        done = subprocess.run(
            argv, cwd=folder, capture_output=True, errors="replace", timeout=_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.splitlines()
    facts = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# branch."))
    if facts["branch.oid"] == "(initial)":
        return None
    return {
        "commit": facts["branch.oid"],
        "branch": None if facts["branch.head"] == "(detached)" else facts["branch.head"],
        "has_changes": any(not line.startswith("#") for line in lines),
    }
