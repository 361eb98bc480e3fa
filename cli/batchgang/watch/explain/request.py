"""What a job was asked to do, for `status`, with no secret's value in it. No I/O."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.diagnosis.secret_values import TELLING_NAME
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.options import OPTIONS

HIDDEN = "HIDDEN"
_SWITCHES = {each.name for each in OPTIONS if not each.metavar}
_NUMBER = re.compile(r"[\d.e_-]{0,9}|true|false", re.IGNORECASE)  # as in MAX_TOKENS=2048
_IN_A_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_WELL_KNOWN = re.compile(r"\b(hf_|ghp_|github_pat_|sk-|xox[bp]-)[\w-]{20,}")
_NAMED = re.compile(r"""(--[\w-]+[= ]|\b\w+=)("[^"]*"|'[^']*'|[^\s;&|-][^\s;&|]*)""")


@dataclass(frozen=True)
class Request:
    """All of it may be printed."""

    command: list[str]
    variables: dict[str, str]
    secrets: dict[str, str]  # their ids
    options: dict[str, Any]
    code: str | None  # its archive's key in the bucket
    folder: str | None
    git: Mapping[str, Any] | None
    image: str | None


def is_secret(name: str, value: str) -> bool:
    """A guess from the look of a variable that was given in plain, with --env."""
    return _without_secret(name, value) != value


def request_of(file: JobFile, submission: Submission | None) -> Request:
    known = submission or Submission({}, list(file.env))
    options = dict(known.options)
    if setup := options.get("setup"):
        options["setup"] = _without_secret("", setup)
    return Request(
        _command_without_secrets(file.command),
        {name: _without_secret(name, file.env.get(name, "")) for name in known.variables},
        file.secrets,
        options,
        file.code_key,
        known.folder,
        known.git,
        known.image,
    )


def describe_request(request: Request) -> Iterator[str]:
    if request.command:
        yield f"command: {shlex.join(request.command)}"
    if request.options:
        yield f"options: {shlex.join(as_flags(request.options))}"
    if request.variables:
        yield f"variables: {shlex.join(f'{k}={v}' for k, v in request.variables.items())}"
    if request.secrets:
        yield f"secrets: {', '.join(f'{k} from {v}' for k, v in request.secrets.items())}"
    if request.folder:
        yield f"code: {request.folder}{describe_commit(request.git)}"
    if request.image:
        yield f"image: {request.image}"


def describe_commit(git: Mapping[str, Any] | None) -> str:
    if not git:
        return ""
    branch = f" on {git['branch']}" if git["branch"] else ""
    changes = " with uncommitted changes" if git["has_changes"] else ""
    return f", at commit {git['commit'][:12]}{branch}{changes}"


def as_flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name in _SWITCHES or isinstance(value, bool):
            yield from [flag] if value in (True, "1") else []
        elif isinstance(value, dict):
            yield from (word for pair in value.items() for word in (flag, "=".join(pair)))
        elif isinstance(value, list):
            yield from (word for each in value for word in (flag, each))
        else:
            yield from (
                flag,
                str(value).removesuffix(".0") if isinstance(value, float) else str(value),
            )


def _command_without_secrets(words: Sequence[str]) -> list[str]:
    return [
        _without_secret(before if re.fullmatch(r"--[\w-]+", before) else "", word)
        if not word.startswith("-")
        else _without_secret("", word)
        for before, word in pairwise(["", *words])
    ]


def _without_secret(name: str, value: str) -> str:
    if _has_secret_name(name, value):
        return HIDDEN
    value = _NAMED.sub(lambda f: f[1] + HIDDEN if _has_secret_name(f[1], f[2]) else f[0], value)
    return _WELL_KNOWN.sub(HIDDEN, _IN_A_URL.sub(HIDDEN, value))


def _has_secret_name(name: str, value: str) -> bool:
    name = name.rstrip("= ").replace("-", "_")
    return bool(TELLING_NAME.search(name)) and not _NUMBER.fullmatch(value)
