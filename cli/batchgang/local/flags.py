"""The flags that `local` has beside the job options, so that a `submit` line runs unchanged."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import typer

from batchgang.cli_options import Command
from batchgang_runtime.model.errors import ConfigError

DEFAULT_NODES = 2
HOST_ID = "NCCL_HOSTID"  # NCCL takes processes that differ in it for different machines'

_SHOWN = {
    "isolate": (None, "Give each node its own copy of what submit would upload."),
    "share_gpu": (None, "Let the nodes take turns on a GPU, with real NCCL between them."),
    "env": ("NAME=VALUE", "A variable for the ranks; NAME alone copies this shell's."),
    "requirements": (
        "FILE",
        "A requirements file or pyproject.toml to install beside your own packages.",
    ),
    "resume": ("JOB", "Use the checkpoint folder of an earlier local job."),
    "copy_from": ("JOB", "With --isolate, start from a copy of that local job's checkpoints."),
}
_IGNORED = (
    *("fleet", "name", "image", "timeout", "max_cost", "after", "retries", "tag"),
    *("cluster", "region", "no_upload", "new_code", "without"),
)
_REFUSED = {
    "detach": "Leave it out: a local job lasts as long as this command.",
    "dry_run": "Leave it out to run the job here, or use `batchgang submit --dry-run`.",
    "like": "`batchgang status JOB` shows that job's command and options.",
}
_SWITCHES = ("isolate", "share_gpu", "no_upload", "new_code", "detach", "dry_run")
_REPEATED = ("env", "secret", "tag", "after", "without")


@dataclass(frozen=True)
class Rehearsal:
    """What the flags of `local` ask for. The default is a plain run."""

    env: Mapping[str, str] = field(default_factory=dict)
    requirements: str | None = None
    isolate: bool = False
    resume: str | None = None  # the id of an earlier local job
    copy_from: str | None = None  # likewise
    notices: tuple[str, ...] = ()
    share_gpu: bool = False


def with_local_flags(command: Command) -> Command:
    """Their values arrive in `**flags`. Those that mean nothing here are hidden from --help."""
    added = [_parameter(name, *shown) for name, shown in _SHOWN.items()]
    added += [_parameter(name) for name in (*_IGNORED, *_REFUSED, "secret")]
    signature = inspect.signature(command)
    *own, rest = signature.parameters.values()
    command.__signature__ = signature.replace(parameters=[*own, *added, rest])  # type: ignore[attr-defined]
    command.__annotations__ |= {each.name: each.annotation for each in added}
    return command


def _parameter(name: str, metavar: str | None = None, about: str = "") -> inspect.Parameter:
    is_switch = name in _SWITCHES
    default = typer.Option(
        False if is_switch else None,
        _flag(name),
        metavar=metavar,
        help=about,
        hidden=not about,
        show_default=False,
    )
    annotation: Any = bool if is_switch else list[str] | None if name in _REPEATED else str | None
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def read_rehearsal(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Rehearsal:
    """Raises ConfigError."""
    for name, advice in _REFUSED.items():
        if flags.get(name):
            raise ConfigError(f"{_flag(name)} is only for `batchgang submit`", advice)
    if flags.get("isolate") and flags.get("no_upload"):
        raise ConfigError("--isolate copies the upload, so --no-upload rules it out")
    if flags.get("resume") is not None and flags.get("copy_from") is not None:
        raise ConfigError("--resume and --from both choose the checkpoints", "Leave one out.")
    notices = []
    if ignored := [_flag(name) for name in _IGNORED if flags.get(name)]:
        notices.append(f"ignoring what only `batchgang submit` acts on: {', '.join(ignored)}")
    if flags.get("secret"):
        notices.append("--secret takes its values from this shell, not from Secrets Manager")
    env = _read_variables(flags.get("env") or [], flags.get("secret") or [], environ)
    if flags.get("share_gpu") and HOST_ID in env:
        raise ConfigError(
            f"--share-gpu gives each node its own {HOST_ID}", f"Leave out --env {HOST_ID}."
        )
    return Rehearsal(
        env,
        flags.get("requirements"),
        bool(flags.get("isolate")),
        flags.get("resume"),
        flags.get("copy_from"),
        tuple(notices),
        bool(flags.get("share_gpu")),
    )


def _read_variables(
    given: list[str], given_secrets: list[str], environ: Mapping[str, str]
) -> dict[str, str]:
    if not given and not given_secrets:
        return {}  # a plain run imports nothing of submit's
    from batchgang.submit.arguments import parse_env, parse_pairs
    from batchgang.submit.spec import JobSpec

    secrets = parse_pairs("--secret", "NAME=ID", given_secrets)
    spec = JobSpec([], env=parse_env(given, environ), secrets=secrets)
    if unset := [name for name in secrets if name not in environ]:
        raise ConfigError(
            f"--secret {unset[0]}: only a submitted job reads Secrets Manager",
            f"Set {unset[0]} in this shell, and the same line works here.",
        )
    return {**spec.env, **{name: environ[name] for name in secrets}}


def _flag(name: str) -> str:
    return "--" + name.removeprefix("copy_").replace("_", "-")
