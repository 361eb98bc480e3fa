"""Which Python a command runs in."""

import contextlib
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

PYTHON = re.compile(r"python[0-9.]*t?")


def pythons_for(command: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """The command's own Python where that is plain; otherwise the likely ones, best first."""

    def find(name: str) -> str | None:
        return shutil.which(name, path=environ.get("PATH"))

    if command and (program := find(command[0])):
        for word in [program, *_shebang(program)]:
            if PYTHON.fullmatch(Path(word).name) and (python := find(word)):
                return [python]
    likely = [find("python"), find("python3"), sys.executable]
    return list(dict.fromkeys(python for python in likely if python))


def _shebang(program: str) -> list[str]:
    with contextlib.suppress(OSError), Path(program).open("rb") as file:
        line = file.readline(512)
        if line.startswith(b"#!") and b"\0" not in line:
            return line[2:].decode(errors="replace").split()
    return []


def is_a_python_script(command: Sequence[str], environ: Mapping[str, str]) -> bool:
    program = shutil.which(command[0], path=environ.get("PATH")) if command else None
    return any(PYTHON.fullmatch(Path(word).name) for word in _shebang(program or ""))
