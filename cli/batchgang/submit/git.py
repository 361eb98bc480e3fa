"""Asks git about the working folder. A job can do without git's answers."""

import os
import subprocess
from pathlib import Path
from typing import Any

_TIMEOUT_S = 20


def ask_git(folder: Path, *words: str) -> list[str]:
    """Returns the entries that a command with -z prints, or none if git is missing or refuses."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def git_commit(folder: Path) -> dict[str, Any] | None:
    """None outside a repository, and before its first commit."""
    entries = ask_git(
        folder, "status", "-z", "--porcelain=v2", "--branch", "--no-renames", "--", "."
    )
    facts = dict(each.split(" ", 2)[1:] for each in entries if each.startswith("# branch."))
    if facts.get("branch.oid", "(initial)") == "(initial)":
        return None
    return {
        "commit": facts["branch.oid"],
        "branch": None if facts["branch.head"] == "(detached)" else facts["branch.head"],
        "has_changes": any(not each.startswith("#") for each in entries),
    }
