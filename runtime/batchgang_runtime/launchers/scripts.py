"""What a command starts by way of shell scripts, as far as reading them tells."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from batchgang_runtime.launchers.command_words import after_wrappers, find_program
from batchgang_runtime.launchers.front_ends import front_end_in
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import names_a_launcher, recognise
from batchgang_runtime.launchers.shell_text import ShellCommand, commands_in
from batchgang_runtime.launchers.slurm_flags import SBATCH, SRUN, split_flags

_SHELL = re.compile(r"(ba|da|z|k|a)?sh")
_SHEBANG = re.compile(rf"#!.*\b({_SHELL.pattern})\b")
SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_RUNS_TEXT = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_TAKES_A_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_OWN_FOLDER = re.compile(r"^\$(\w+|\{[^}]*\}|\(.*\))/")  # as in $(dirname $0)/train.sh
_SET_BY_US = (
    *("RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_GPUS_ON_NODE"),
)
_DEEPEST, _MOST_FILES = 3, 16

_Reader = Callable[[str], str | None]  # gives the text of a file, or None


@dataclass(frozen=True)
class Source:
    name: str  # of its file; empty for `sh -c TEXT`
    text: str
    arguments: Sequence[str] = ()
    needs_a_shell: bool = False  # the command names the file alone


@dataclass(frozen=True)
class Script:
    """A command, with the scripts that it calls in turn."""

    sources: tuple[Source, ...]  # none if the command is no script
    commands: tuple[ShellCommand, ...]

    def mentions(self, pattern: str) -> bool:
        """Outside lines of comment."""
        lines = (line for each in self.sources for line in each.text.splitlines())
        return any(re.search(pattern, line) for line in lines if not line.lstrip().startswith("#"))

    @cached_property
    def launches(self) -> list[ShellCommand]:
        """Those that start a launcher, without any `srun` before it."""
        inner = (replace(each, words=tuple(behind_srun(each.words))) for each in self.commands)
        return [each for each in inner if _launches(each.words)]

    @cached_property
    def steps(self) -> list[ShellCommand]:
        return [each for each in self.commands if _srun_at(each.words) is not None]


def read_script(command: Sequence[str], surroundings: Surroundings) -> Script:
    sources: list[Source] = []
    known = {**surroundings.environ, **dict.fromkeys(_SET_BY_US)}
    commands = tuple(_unfold(ShellCommand(tuple(command)), surroundings, known, sources, 0))
    return Script(tuple(sources), commands)


def behind_srun(words: Sequence[str]) -> Sequence[str]:
    at = _srun_at(words)
    return words if at is None else split_flags(words[at + 1 :])[1]


def _source_of(words: Sequence[str], read: _Reader) -> Source | None:
    """The shell text that the command runs, if it is to be had."""
    words = words[after_wrappers(words) :]
    program = posixpath.basename(words[0]) if words else ""
    if program == "eval":
        return Source("", " ".join(words[1:]))
    if program == SBATCH:
        return _read(split_flags(words[1:])[1], read)
    if program in ("source", "."):
        return _read(words[1:], read)
    if _SHELL.fullmatch(program):
        at, runs_text = 1, False
        while at < len(words) and words[at].startswith(("-", "+")):
            runs_text |= bool(_RUNS_TEXT.fullmatch(words[at]))
            at += 2 if _TAKES_A_VALUE.fullmatch(words[at]) else 1
        if runs_text and at < len(words):
            return Source("", words[at], words[at + 2 :])
        return _read(words[at:], read)
    is_a_file = words and ("/" in words[0] or program.endswith(SUFFIXES))
    source = _read(words, read) if is_a_file else None
    if source and (program.endswith(SUFFIXES) or _SHEBANG.match(source.text)):
        return replace(source, needs_a_shell=True)
    return None


def _unfold(
    command: ShellCommand,
    surroundings: Surroundings,
    known: Mapping[str, str | None],
    sources: list[Source],
    depth: int,
) -> Iterator[ShellCommand]:
    yield command
    if depth >= _DEEPEST or len(sources) >= _MOST_FILES:
        return
    read = partial(_read_from, command.folder, surroundings)
    if source := _source_of(behind_srun(command.words), read):
        sources.append(source)
        arguments = {str(n): each for n, each in enumerate(source.arguments, start=1)}
        folder = command.folder
        for each in commands_in(source.text, {**known, **arguments}, _matters):
            if each.words[0] == "cd" and len(each.words) == 2 and not each.is_captured:
                folder = _after_cd(
                    folder, each.words[1], posixpath.join(command.folder, source.name)
                )
            inner = ShellCommand(
                ("python", *each.words[1:]) if _is_some_python(each.words) else each.words,
                command.is_certain and each.is_certain,
                command.is_tested or each.is_tested,
                command.in_background or each.in_background,
                command.is_captured or each.is_captured,
                folder,
            )
            yield from _unfold(inner, surroundings, known, sources, depth + 1)


def _read_from(folder: str, surroundings: Surroundings, name: str) -> str | None:
    """A `cd` may not have run, or only in a subshell, so the top folder is tried too."""
    there = posixpath.normpath(posixpath.join(folder, name))
    return surroundings.read(there) or surroundings.read(name)


def _after_cd(folder: str, target: str, script: str) -> str:
    if own := re.fullmatch(r"\$\(dirname [^()]*\)(.*)", target):
        folder, target = posixpath.dirname(script), f".{own[1]}"
    return folder if "$" in target else posixpath.normpath(posixpath.join(folder, target))


def _read(words: Sequence[str], read: _Reader) -> Source | None:
    if not words:
        return None
    name = _OWN_FOLDER.sub("", words[0])
    text = read(name)
    return None if text is None else Source(name, text, words[1:])


def _srun_at(words: Sequence[str]) -> int | None:
    at = after_wrappers(words)
    return at if at < len(words) and posixpath.basename(words[at]) == SRUN else None


def _launches(words: Sequence[str]) -> bool:
    return bool(recognise(words, Surroundings({})) or front_end_in(words))


def _matters(words: Sequence[str]) -> bool:
    return names_a_launcher(words) or _srun_at(words) is not None or bool(front_end_in(words))


def _is_some_python(words: Sequence[str]) -> bool:
    return words[0].startswith("$") and "-m" in words[1:3] and not find_program(words).under_python
