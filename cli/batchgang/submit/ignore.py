"""Which entries of the working folder stay at home, and why."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from fnmatch import translate
from pathlib import Path

from pathspec import GitIgnoreSpec

from batchgang_runtime.model.variables import RUNS

OWN_FILE = ".batchgangignore"
_GIT_FILE = ".gitignore"
_GIT_TIMEOUT_S = 20


class Reason(Enum):
    CREDENTIALS = "they may hold credentials"
    TOOLING = "version control and installed packages"
    RULE = "by ignore rules"
    OUTER_LINK = "links that lead out of the folder"
    SPECIAL = "neither files, folders nor links"
    CLUTTER = "caches"  # not worth a notice


def _named(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns.split())), re.IGNORECASE)


_CREDENTIALS = _named(
    ".env .env.* *.env .envrc *.pem *.key *.p12 *.pfx *.ppk id_rsa* id_dsa* id_ecdsa* id_ed25519* "
    ".aws .ssh .gnupg .kube .netrc .pypirc .npmrc .git-credentials"
)
_SAMPLES = _named("*.example *.sample *.template")
_TOOLING = _named(".git .hg .svn .venv .tox .nox .pixi node_modules")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")  # by name, `env/` may well be the user's package
_CLUTTER = _named(
    "__pycache__ .mypy_cache .pytest_cache .ruff_cache .ipynb_checkpoints .DS_Store cdk.out " + RUNS
)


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
        personal = _ask_git(root, "config", "-z", "--path", "core.excludesFile")
        files = [
            Path(personal[0]) if personal else config / "git/ignore",
            top / ".git/info/exclude",
        ]
        tracked = {
            (root / part).as_posix()
            for name in _ask_git(root, "ls-files", "-z", "-ci", "--exclude-standard")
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
        if _TOOLING.match(name) or (is_folder and _is_environment(entry)):
            return Reason.TOOLING
        if _CREDENTIALS.match(name) and not _SAMPLES.match(name):
            return Reason.CREDENTIALS
        if _CLUTTER.match(name):
            return Reason.CLUTTER
        if own:
            return Reason.RULE if own.ignores else None
        ignored = path not in self.tracked and self._git_ignores(path, is_folder)
        return Reason.RULE if ignored else None

    def _git_ignores(self, path: str, is_folder: bool) -> bool:
        rule = _last_match(self.git, path, is_folder)
        return self.only_tracked or bool(rule and rule.ignores)


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def _last_match(rules: Sequence[_Rule], path: str, is_folder: bool) -> _Rule | None:
    inner = (rule for rule in reversed(rules) if path.startswith(rule.base))
    return next((rule for rule in inner if rule.matches(path, is_folder)), None)


def _read(file: Path, folder: Path) -> list[_Rule]:
    if not file.is_file():
        return []
    base, rules = folder.as_posix().rstrip("/") + "/", []
    for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
        text = line if line.endswith("\\ ") else line.rstrip(" ")
        # To git, `data/**` is what the folder holds; to pathspec it is the folder too.
        pattern = re.sub(r"/\*\*$", "/**/*", text.removesuffix("/"))
        with suppress(ValueError, re.error):  # git too passes over a broken pattern
            for each in GitIgnoreSpec.from_lines([pattern]).patterns:
                if each.regex and each.include is not None:
                    wildcard = not pattern.rpartition("/")[2].strip("!*?.")
                    rules.append(
                        _Rule(base, each.regex, each.include, text.endswith("/"), wildcard)
                    )
    return rules


def _ask_git(folder: Path, *words: str) -> list[str]:
    """Nothing where git is missing or refuses: the ignore files alone then decide."""
    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=false", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [os.fsdecode(name) for name in done.stdout.split(b"\0") if name]
