"""The flags that several commands share. It imports no boto3, so that --help stays quick.

The job options are declared only in the runtime; `with_options` adds them to a Typer command.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from batchgang_runtime.model.options import OPTIONS, Option

Command = TypeVar("Command", bound=Callable[..., Any])

ClusterOption = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="NAME",
        help="The cluster. Default: BATCHGANG_CLUSTER, else the one in batchgang.toml.",
        show_default=False,
    ),
]
RegionOption = Annotated[
    str | None,
    typer.Option(
        "--region",
        metavar="REGION",
        help="Its region. Default: the one in batchgang.toml, else your AWS config's.",
        show_default=False,
    ),
]
JobFileOption = Annotated[
    str | None,
    typer.Option(
        "--file",
        "-f",
        metavar="JOB.toml",
        help="A file with the command and any of these options. Flags win over it.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LastAttempt = Annotated[
    int | None, typer.Option(min=1, metavar="A", help="This attempt, instead of the last.")
]
JOB_HELP = "A job's id, the start of its id, or its name. Default: your latest job."


def flag(name: str, metavar: str | None, about: str, **limits: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=about, show_default=False, **limits)


def with_options(options: Iterable[Option]) -> Callable[[Command], Command]:
    """Adds a flag per option. The command gets their text in `**flags`, for `read_options`."""
    added = list(map(_parameter, options))

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ |= {each.name: each.annotation for each in added}
        return command

    return decorate


def with_job_options(command: Command) -> Command:
    return with_options(OPTIONS)(command)


def _parameter(option: Option) -> inspect.Parameter:
    default = typer.Option(
        None if option.metavar else False,
        *option.flags,
        metavar=option.metavar,
        help=option.help,
        show_default=False,
    )
    annotation: Any = str | None if option.metavar else bool
    if option.is_repeatable:
        annotation = list[str] | None
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=default, annotation=annotation)


def was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def given_flags(context: typer.Context, renamed: Mapping[str, str]) -> dict[str, Any]:
    """Only what is on the command line, so that a job file or an earlier job can say the rest."""
    return {
        renamed.get(name, name): list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if was_given(context, name) and value not in (None, (), [])
    }
