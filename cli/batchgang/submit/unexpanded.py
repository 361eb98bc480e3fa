"""Finds a `$BATCHGANG_...` that would reach the script as those very characters. No I/O."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence

from batchgang_runtime.model.variables import (
    CHECKPOINT_DIR,
    OUTPUT_DIR,
    SCRATCH_DIR,
    SCRATCH_PATH,
    SHARED_DIR,
    SHARED_PATH,
)

_VARIABLE = re.compile(r"\$\{?(BATCHGANG_\w+)", re.ASCII)
_SHELL = re.compile(r"(ba|da|z|k|a|fi|c|tc)?sh")
_RUNS_TEXT = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_TAKES_A_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_FIXES = {
    OUTPUT_DIR: "Give the script a plain folder, such as out, and add --output out",
    CHECKPOINT_DIR: "Give the script a plain folder, such as ckpt, and add --checkpoints ckpt",
    SHARED_DIR: f"On a cluster it is {SHARED_PATH}: write that",
    SCRATCH_DIR: f"On a cluster it is {SCRATCH_PATH}: write that",
}
_USUAL_FIX = "Have the script read the variable, or run the command with sh -c '...'"


def unexpanded_warnings(command: Sequence[str], env: Mapping[str, str] | None = None) -> list[str]:
    """One for each such variable in the command, or in the values of --env."""
    expanded = set(_shell_texts(command))
    texts = [("the command", word) for at, word in enumerate(command) if at not in expanded]
    texts += [(f"--env {name}", value) for name, value in (env or {}).items()]
    found: dict[str, str] = {}
    for where, text in texts:
        for variable in _VARIABLE.findall(text):
            found.setdefault(variable, where)
    return [
        f"no shell expands ${variable} in {where}, so the script gets it as written. "
        + _FIXES.get(variable, _USUAL_FIX)
        for variable, where in found.items()
    ]


def _shell_texts(command: Sequence[str]) -> Iterator[int]:
    """The position of each TEXT in `sh -c TEXT`, also behind `env` or a launcher."""
    for start, word in enumerate(command):
        if not _SHELL.fullmatch(posixpath.basename(word)):
            continue
        at, runs_text = start + 1, False
        while at < len(command) and command[at].startswith(("-", "+")):
            runs_text = runs_text or bool(_RUNS_TEXT.fullmatch(command[at]))
            at += 2 if _TAKES_A_VALUE.fullmatch(command[at]) else 1
        if runs_text:
            yield at
