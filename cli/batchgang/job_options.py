"""Gives a Typer command the runtime's options, which are declared only there."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import typer

from batchgang_runtime.model.options import OPTIONS, Option

Command = TypeVar("Command", bound=Callable[..., Any])


def with_options(options: Iterable[Option]) -> Callable[[Command], Command]:
    """The command receives them, as typed, in its `**flags`; `read_options` reads those."""
    added = [_parameter(option) for option in options]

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
    annotation = str | None if option.metavar else bool
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=default, annotation=annotation)
