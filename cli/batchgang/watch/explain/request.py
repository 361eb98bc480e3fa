"""What a job was asked to do, for `status`, with no secret's value in it. No I/O."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from batchgang.watch.explain.secrets import hidden, secrets_in
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.options import OPTIONS

_SWITCHES = {each.name for each in OPTIONS if not each.metavar}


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


def secrets_of(file: JobFile, submission: Submission | None) -> set[str]:
    setup = submission.options.get("setup", "") if submission else ""
    return secrets_in([*file.command, setup], file.env)


def request_of(file: JobFile, submission: Submission | None) -> Request:
    known = submission or Submission({}, list(file.env))
    options, secrets = dict(known.options), secrets_of(file, submission)
    if "setup" in options:
        options["setup"] = hidden(options["setup"], secrets)
    return Request(
        command=[hidden(word, secrets) for word in file.command],
        variables={name: hidden(file.env.get(name, ""), secrets) for name in known.variables},
        secrets=file.secrets,
        options=options,
        code=file.code_key,
        folder=known.folder,
        git=known.git,
        image=known.image,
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
