"""Which packages a job asks for, by --requirements or by `uv run`.

Left to itself, `uv run` would build an environment with a torch of its own, once for each rank. So
its project is installed beside the image's packages, and its command runs there.
"""

import posixpath
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from batchgang_runtime.launchers.command_words import after_wrappers, uv_run_at, uv_takes_a_value
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.line import Flag
from batchgang_runtime.launchers.scripts import Script, behind_srun, read_script

PYPROJECT, LOCK = "pyproject.toml", "uv.lock"
_LONG_NAMES = {
    "-w": "--with",
    "-m": "--module",
    "-s": "--script",
    "-i": "--index-url",
    "-f": "--find-links",
}
_SELECTS = re.compile(r"--(no-|all-|only-)?(extras?|groups?|dev|default-groups|packages?)")
_OF_INDEXES = re.compile(
    r"--(index|default-index|index-url|extra-index-url|find-links|no-index|index-strategy|offline"
    r"|prerelease|exclude-newer|no-build-isolation(-package)?|config-setting|allow-insecure-host)"
)
_ADDS = {
    "--with": (),
    "--with-editable": ("--editable",),
    "--with-requirements": ("--requirements",),
}
_NEED_UV = ("--directory", "--env-file")
_NO_PROJECT = {"--no-project", "--no-sync", "--active"}
_INLINE_NEEDS = re.compile(r"^# /// script\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Packages:
    file: str | None = None  # for pip, or a script that lists its own needs
    project: str | None = None  # the folder of a pyproject.toml
    selection: Sequence[str] = ()  # uv's flags for the project's extras and groups
    added: Sequence[str] = ()  # arguments for `uv pip install`
    index_flags: Sequence[str] = ()
    for_later_uv_runs: bool = False  # in a script, which we cannot rewrite

    def __str__(self) -> str:
        project = self.project and posixpath.normpath(posixpath.join(self.project, PYPROJECT))
        return " and ".join(filter(None, [project, self.file])) or " ".join(self.added)

    @property
    def needs_uv(self) -> bool:
        return bool(
            self.project or self.added or self.index_flags or (self.file or "").endswith(".py")
        )


def plan_packages(
    command: Sequence[str], requirements: str | None, surroundings: Surroundings
) -> tuple[Packages | None, Sequence[str]]:
    """Returns them, and the command to run among them."""
    packages, at = Packages(requirements), after_wrappers(command, through_uv=False)
    if requirements and posixpath.basename(requirements) in (PYPROJECT, LOCK):
        packages = Packages(project=posixpath.dirname(requirements) or ".", selection=["--no-dev"])
    if uv_run_at(command, at):
        flags, own = _split(command[at:])
        if own and not _has_an_environment(flags, surroundings):
            packages = _with_uv_run(packages, flags, own, surroundings)
            command = [*command[:at], *without_uv_run(command[at:])]
    else:
        for flags, own in _uv_runs_in(read_script(command, surroundings)):
            if own and not _has_an_environment(flags, surroundings):
                packages = _with_uv_run(packages, flags, own, surroundings)
                packages = replace(packages, for_later_uv_runs=True)
    return packages if packages.file or packages.project or packages.added else None, command


def without_uv_run(command: Sequence[str]) -> list[str]:
    """What is left to run once the packages are there."""
    flags, own = _split(command) if uv_run_at(command, 0) else ([], [])
    if not own:
        return list(command)
    names = {each.name for each in flags}
    if "--module" in names:
        own = ["python", "-m", *own]
    elif "--script" in names or own[0].endswith(".py"):
        own = ["python", *own]
    kept = [word for each in flags if each.name in _NEED_UV for word in each.words]
    return ["uv", "run", "--no-project", *kept, *own] if kept else list(own)


def uses_uv_itself(command: Sequence[str], surroundings: Surroundings) -> bool:
    """Whether a script makes its own environment."""
    return _makes_an_environment(read_script(command, surroundings))


def _makes_an_environment(script: Script) -> bool:
    words = (each.words[after_wrappers(each.words, through_uv=False) :] for each in script.commands)
    return any(each[:2] in (("uv", "sync"), ("uv", "venv")) for each in words)


def _uv_runs_in(script: Script) -> Iterator[tuple[list[Flag], Sequence[str]]]:
    if _makes_an_environment(script):
        return
    for each in script.commands:
        words = behind_srun(each.words)
        if uv_run_at(words, at := after_wrappers(words, through_uv=False)):
            flags, own = _split(words[at:])
            folder = posixpath.join(each.folder, _value(flags, "--directory"))
            yield [*flags, Flag("--directory", folder, ())], own


def _split(uv_run: Sequence[str]) -> tuple[list[Flag], Sequence[str]]:
    """uv's flags, before `run` and after it, and then its command."""
    run_at = (uv_run_at(uv_run, 0) or 1) - 1
    words, flags, at = [*uv_run[1:run_at], *uv_run[run_at + 1 :]], [], 0
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        typed = tuple(words[at : at + 1 + uv_takes_a_value(words[at])])
        name, _, value = typed[0].partition("=")
        if not name.startswith("--") and name[:2] in _LONG_NAMES:
            name, value = _LONG_NAMES[name[:2]], value or name[2:]
        flags.append(Flag(name, "".join(typed[1:]) or value, typed))
        at += len(typed)
    return flags, words[at + (words[at : at + 1] == ["--"]) :]


def _value(flags: Sequence[Flag], name: str) -> str:
    return next((each.value for each in reversed(flags) if each.name == name), "")


def _project_folder(flags: Sequence[Flag], surroundings: Surroundings) -> str:
    """uv looks upwards for it. We stop at the top of the job's folder."""
    start = PurePosixPath(_value(flags, "--directory"), _value(flags, "--project"))
    places = (posixpath.normpath(each) for each in (start, *start.parents))
    return next((each for each in places if surroundings.read(f"{each}/{PYPROJECT}")), ".")


def _has_an_environment(flags: Sequence[Flag], surroundings: Surroundings) -> bool:
    """One that its user has made, on this machine or in an image, is left to uv."""
    name = surroundings.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    settings = surroundings.read(
        posixpath.join(_project_folder(flags, surroundings), name, "pyvenv.cfg")
    )
    return settings is not None and bool(shutil.which("uv", path=surroundings.environ.get("PATH")))


def _with_uv_run(
    packages: Packages, flags: Sequence[Flag], own: Sequence[str], surroundings: Surroundings
) -> Packages:
    names, folder = {each.name for each in flags}, _project_folder(flags, surroundings)
    added = [word for f in flags if f.name in _ADDS for word in (*_ADDS[f.name], f.value)]
    script = posixpath.join(_value(flags, "--directory"), own[0])
    if script.endswith(".py") and _INLINE_NEEDS.search(surroundings.read(script) or ""):
        added += ["--requirements", script]
    elif names.isdisjoint(_NO_PROJECT) and "[project" in (
        surroundings.read(f"{folder}/{PYPROJECT}") or ""
    ):
        selection = [
            word for f in flags if _SELECTS.fullmatch(f.name) for word in (f.name, f.value) if word
        ]
        earlier = packages.selection if packages.for_later_uv_runs else []
        packages = replace(packages, project=folder, selection=[*earlier, *selection])
    index_flags = [
        word for each in flags if _OF_INDEXES.fullmatch(each.name) for word in each.words
    ]
    return replace(packages, added=[*packages.added, *added], index_flags=index_flags)
