"""Where in a command its program is named, and where that program's arguments begin. No I/O."""

import itertools
import os.path
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from batchgang_runtime.launchers.pythons import PYTHON

# Of `uv run`. Any other flag of its own takes a value, as in `uv run --with deepspeed train.py`.
_UV_SWITCHES = re.compile(
    r"-[qvnUms]+|--(all-\w+|no-(?!extra$|group$|.*-package$)[\w-]+|only-dev|dev|module|script|exact"
    r"|isolated|active|locked|frozen|upgrade|reinstall|refresh|compile-bytecode|managed-python"
    r"|quiet|verbose|offline|native-tls|system-certs|preview|require-build-hashes)"
)
# Each with those of its flags that take a value, and the words that come before its command.
_WRAPPERS: dict[tuple[str, ...], tuple[Collection[str], int]] = {
    ("env",): (("-u", "--unset", "-C", "--chdir"), 0),
    ("nice",): (("-n", "--adjustment"), 0),
    ("numactl",): (("-N", "-m", "-C", "-i", "-p", "--cpunodebind", "--membind", "--interleave"), 0),
    ("timeout",): (("-k", "--kill-after", "-s", "--signal"), 1),
    ("conda", "run"): (("-n", "--name", "-p", "--prefix", "--cwd"), 0),
    ("pixi", "run"): (("-e", "--environment", "--manifest-path"), 0),
    **dict.fromkeys([("time",), ("nohup",), ("exec",), ("stdbuf",), ("poetry", "run")], ((), 0)),
}
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_PYTHON_FLAG = re.compile(r"-[bBdEiIOPqRsSuvx]*(?:(?P<letter>[cmWX])(?P<value>.*))?", re.DOTALL)
_LOCAL_RANK_FLAGS = {"dash": "--local-rank", "underscore": "--local_rank"}


@dataclass(frozen=True)
class Executable:
    name: str  # of its file, without the folder, or of its module
    arguments_at: int
    under_python: bool


def find_program(command: Sequence[str]) -> Executable:
    """Looks through wrappers, and through Python to what it runs."""
    at = after_wrappers(command)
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


def split_assignments(command: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """`NAME=value program` means what it does in a shell."""
    pairs = [word.partition("=")[::2] for word in itertools.takewhile(_ASSIGNMENT.match, command)]
    return dict(pairs), list(command[len(pairs) :])


def uv_run_at(command: Sequence[str], at: int) -> int | None:
    """Where the words after `uv run` begin, if that is what stands `at` this word."""
    if at >= len(command) or _base(command[at]) != "uv":
        return None
    at = _after_flags(command, at + 1, uv_takes_a_value)
    return at + 1 if "run" in command[at : at + 1] else None


def after_wrappers(command: Sequence[str], *, through_uv: bool = True) -> int:
    at = 0
    while at < len(command):
        words = (_base(command[at]), *command[at + 1 : at + 2])
        if wrapper := next((each for each in _WRAPPERS if words[: len(each)] == each), None):
            with_values, more = _WRAPPERS[wrapper]
            at = _after_flags(command, at + len(wrapper), with_values.__contains__) + more
        elif through_uv and (own := uv_run_at(command, at)):
            at = _after_flags(command, own, uv_takes_a_value)
        elif _ASSIGNMENT.match(command[at]):
            at += 1
        else:
            break
    return min(at, len(command))


def uv_takes_a_value(flag: str) -> bool:
    has_its_value = "=" in flag or (len(flag) > 2 and not flag.startswith("--"))
    return not has_its_value and not _UV_SWITCHES.fullmatch(flag)


def _after_flags(command: Sequence[str], at: int, takes_a_value: Callable[[str], bool]) -> int:
    while at < len(command) and command[at].startswith("-"):
        if command[at] == "--":
            return at + 1
        at += 1 + takes_a_value(command[at])
    return at


def _base(word: str) -> str:
    return os.path.basename(word)  # noqa: PTH119 (the word may be no path at all)
