"""Where in a command its program is named, and where that program's arguments begin. No I/O."""

import os.path
import re
from collections.abc import Sequence
from dataclasses import dataclass

from batchgang_runtime.launchers.pythons import PYTHON

# Only without flags of their own: in `uv run --with deepspeed train.py`, no launcher runs.
_WRAPPERS = (("env",), ("time",), ("nice",), ("uv", "run"), ("poetry", "run"), ("pixi", "run"))
_PYTHON_FLAG = re.compile(r"-[bBdEiIOPqRsSuvx]*(?:(?P<letter>[cmWX])(?P<value>.*))?", re.DOTALL)
_LOCAL_RANK_FLAGS = {"dash": "--local-rank", "underscore": "--local_rank"}


@dataclass(frozen=True)
class Executable:
    name: str  # of its file, without the folder, or of its module
    arguments_at: int
    under_python: bool


def find_program(command: Sequence[str]) -> Executable:
    """Looks through plain wrappers, and through Python to what it runs."""
    at = _after_wrappers(command)
    name = _base(command[at]) if at < len(command) else ""
    if not PYTHON.fullmatch(name.lower()):
        return Executable(name, at + 1, under_python=False)
    at += 1
    while at < len(command) and (flag := _PYTHON_FLAG.fullmatch(command[at])):
        value, at = flag["value"], at + 1
        if flag["letter"] and not value:
            value, at = "".join(command[at : at + 1]), at + 1
        if flag["letter"] in ("c", "m"):
            return Executable(value if flag["letter"] == "m" else "", at, under_python=True)
    return Executable(_base("".join(command[at : at + 1])), at + 1, under_python=True)


def local_rank_flag(style: str, local_rank: int | str) -> str:
    return f"{_LOCAL_RANK_FLAGS[style]}={local_rank}"


def with_local_rank(command: Sequence[str], style: str, local_rank: int) -> list[str]:
    """First among a Python script's arguments, where the old launcher put it; else last."""
    program = find_program(command)
    is_python = program.under_python or program.name.endswith(".py")
    at = program.arguments_at if is_python else len(command)
    return [*command[:at], local_rank_flag(style, local_rank), *command[at:]]


def _after_wrappers(command: Sequence[str]) -> int:
    at = 0
    while at < len(command):
        words = (_base(command[at]), *command[at + 1 : at + 2])
        wrapper = next((each for each in _WRAPPERS if words[: len(each)] == each), None)
        if wrapper:
            at += len(wrapper)
        elif at and re.match(r"\w+=", command[at]):
            at += 1
        else:
            break
    return at


def _base(word: str) -> str:
    return os.path.basename(word)  # noqa: PTH119 (the word may be no path at all)
