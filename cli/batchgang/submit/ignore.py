"""Which entries of the working folder stay at home, and why."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from pathspec import GitIgnoreSpec

from batchgang.submit.git import ask_git
from batchgang_infra.config.text_files import SAVE_AS_UTF_8, read_text
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.kinds_of_files import (
    CLUTTER,
    ENVIRONMENT_MARKS,
    TOOLING,
    may_hold_credentials,
)

OWN_FILE = ".batchgangignore"
_GIT_FILE = ".gitignore"


class Reason(Enum):
    CREDENTIALS = "they may hold credentials"
    TOOLING = "version control and installed packages"
    RULE = "by ignore rules"
    OUTER_LINK = "links that lead out of the folder"
    SPECIAL = "neither files, folders nor links"
    CLUTTER = "caches"  # not worth a notice


@dataclass(frozen=True)
class _Rule:
    base: str  # the folder that it speaks of, ending in a slash
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool
    wildcard: bool  # like `data/*`, it names nothing in particular

    def matches(self, path: str, is_folder: bool) -> bool:
        match = self.regex.search(path.removeprefix(self.base))
        # pathspec's group marks a match of a folder above. git judges each level on its own.
        exact = match is not None and not match.groupdict().get("ps_d")
        return exact and (is_folder or not self.only_folders)


@dataclass(frozen=True)
class IgnoreRules:
    """The rules in force in one folder. A later one wins, and ours win over git's."""

    tracked: frozenset[str]  # git ignores nothing that was committed, so neither do we
    git: tuple[_Rule, ...] = ()
    own: tuple[_Rule, ...] = ()
    only_tracked: bool = False  # this folder is ignored, and entered only for their sake

    @classmethod
    def above(cls, root: Path) -> "IgnoreRules":
        """What the repository around `root` says."""
        top = next((each for each in (root, *root.parents) if (each / ".git").exists()), None)
        if top is None:
            return cls(frozenset())
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        personal = ask_git(root, "config", "-z", "--path", "core.excludesFile")
        # In a worktree or submodule, .git is a file that says where the rest is.
        excludes = ask_git(top, "rev-parse", "--git-path", "info/exclude")
        files = [
            Path(personal[0]) if personal else config / "git/ignore",
            top / (excludes[0].removesuffix("\n") if excludes else ".git/info/exclude"),
        ]
        tracked = {
            (root / part).as_posix()
            for name in ask_git(root, "ls-files", "-z", "-ci", "--exclude-standard")
            for part in (Path(name), *Path(name).parents)
        }
        rules = cls(frozenset(tracked), tuple(r for file in files for r in _read(file, top)))
        for folder in reversed(root.parents[: len(root.parts) - len(top.parts)]):
            rules = rules.inside(folder)
        # Someone who submits from an ignored folder means its files.
        disowned = rules.only_tracked or rules._git_ignores(root.as_posix(), True)
        return cls(rules.tracked) if disowned else rules

    def inside(self, folder: Path) -> "IgnoreRules":
        return replace(
            self,
            git=(*self.git, *_read(folder / _GIT_FILE, folder)),
            own=(*self.own, *_read(folder / OWN_FILE, folder)),
            only_tracked=self._git_ignores(folder.as_posix(), True)
            and not _last_match(self.own, folder.as_posix(), True),
        )

    def reason_to_leave_out(self, entry: Path, is_folder: bool) -> Reason | None:
        path, name = entry.as_posix(), entry.name
        own = _last_match(self.own, path, is_folder)
        if own and not own.ignores and not own.wildcard:
            return None
        if TOOLING.match(name) or (is_folder and _is_environment(entry)):
            return Reason.TOOLING
        if may_hold_credentials(name):
            return Reason.CREDENTIALS
        if CLUTTER.match(name):
            return Reason.CLUTTER
        if own:
            return Reason.RULE if own.ignores else None
        ignored = path not in self.tracked and self._git_ignores(path, is_folder)
        return Reason.RULE if ignored else None

    def _git_ignores(self, path: str, is_folder: bool) -> bool:
        rule = _last_match(self.git, path, is_folder)
        return self.only_tracked or bool(rule and rule.ignores)


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in ENVIRONMENT_MARKS)


def _last_match(rules: Sequence[_Rule], path: str, is_folder: bool) -> _Rule | None:
    inner = (rule for rule in reversed(rules) if path.startswith(rule.base))
    return next((rule for rule in inner if rule.matches(path, is_folder)), None)


def _read(file: Path, folder: Path) -> list[_Rule]:
    """A rule that is passed over uploads what it was to keep at home, so that is an error."""
    try:
        file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    try:
        if file.is_fifo():
            raise ConfigError("is a pipe")
        # A comment may be in any encoding.
        lines = read_text(file, "surrogateescape").split("\n")
        return [
            rule
            for number, line in enumerate(lines, start=1)
            for rule in _parse(number, line.lstrip("\ufeff"), folder, file.name == OWN_FILE)
        ]
    except ConfigError as error:
        advice = error.advice or "Make it a readable file, or remove it."
        raise ConfigError(f"{file}: {error}", advice) from None


def _parse(number: int, line: str, folder: Path, is_own: bool) -> list[_Rule]:
    is_comment = line.startswith("#")
    # NULs are UTF-16 with no mark, as PowerShell's >> adds to a file in UTF-8.
    if "\0" in line or (not is_comment and re.search("[\udc80-\udcff]", line)):
        raise ConfigError(f"line {number} is not UTF-8", SAVE_AS_UTF_8)
    if is_comment:
        return []
    if is_own and re.search(r"\\(\w|$)", line.replace("\\\\", "")):
        raise ConfigError(f"line {number} is {line[:200]!r}", "Write paths with / instead of \\.")
    text = line if line.endswith("\\ ") else line.rstrip(" ")
    text = os.fsdecode(text.encode())  # as the files' names are, whatever the locale
    # To git, `data/**` is what the folder holds; to pathspec it is the folder too.
    pattern = re.sub(r"/\*\*$", "/**/*", text.removesuffix("/"))
    try:
        parsed = GitIgnoreSpec.from_lines([pattern]).patterns
    except (ValueError, re.error):
        if is_own:
            advice = "The file has the syntax of .gitignore."
            raise ConfigError(f"line {number} is not a pattern: {line[:200]!r}", advice) from None
        return []  # git too passes over a broken pattern
    base = folder.as_posix().rstrip("/") + "/"
    wildcard = not pattern.rpartition("/")[2].strip("!*?.")
    return [
        _Rule(base, each.regex, each.include, text.endswith("/"), wildcard)
        for each in parsed
        if each.regex and each.include is not None
    ]
