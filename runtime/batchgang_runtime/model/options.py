"""The job options, declared once for `batchgang-node` and every command that starts it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from batchgang_runtime.model.errors import ConfigError

DEFAULT_PORT = 29400
MOST_NODES = 1000  # Batch's default quota
MOST_PROCS = 1024
_MAX_NUMBER = 10_000_000

# A parser raises ValueError with what it expected.
Parser = Callable[[str], Any]


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip()
        if re.fullmatch("[0-9]{1,18}", digits) and low <= int(digits) <= high:
            return int(digits)
        raise ValueError(f"a whole number from {low} to {high}")

    return parse


def number(unit: str, low: float) -> Parser:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= _MAX_NUMBER:
            raise ValueError(f"a number of {unit} from {low:g} to {_MAX_NUMBER}")
        return value

    return parse


def one_of(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return text.strip().lower()

    return parse


def switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0 (also true, false, yes, no, on, off)")
    return word in ("1", "true", "yes", "on")


def _path(text: str) -> str:
    if not text:
        raise ValueError("a path")
    return text


def option(default: Any, parse: Parser, metavar: str | None, about: str, short: str = "") -> Any:
    metadata = {"parse": parse, "metavar": metavar, "about": about, "short": short}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class JobOptions:
    procs: int | None = option(
        None,
        whole_number(1, MOST_PROCS),
        "N",
        "Processes per node. Default: the visible GPUs, else 1.",
    )
    per_node: bool = option(
        False, switch, None, "Run the command once per node, for one that starts its own workers."
    )
    check: str = option(
        "strict",
        one_of("strict", "warn", "off"),
        "MODE",
        "strict stops the job if the all_reduce check fails, warn goes on, off skips it.",
    )
    min_bandwidth: float | None = option(
        None,
        number("GB/s", 0),
        "GB_S",
        "Fail the check below this network bandwidth per node, in decimal GB/s.",
    )
    check_timeout: float | None = option(
        None,
        number("seconds", 0.1),
        "S",
        "Seconds without progress after which the check has hung. Default: 60, on GPUs 180.",
    )
    check_python: str | None = option(
        None, _path, "FILE", "The Python whose torch runs the check. Default: the command's."
    )
    join_timeout: float = option(
        1800.0, number("seconds", 0.1), "S", "Seconds to wait for every node to join."
    )
    node_timeout: float = option(
        30.0, number("seconds", 0.1), "S", "Seconds of silence after which a node is lost."
    )
    hang_timeout: float = option(
        600.0,
        number("seconds", 0),
        "S",
        "Seconds without progress after which a hung job is stopped; 0 never stops one.",
    )
    restarts: int = option(
        0, whole_number(0, 1000), "N", "Restart every rank on the same machines, up to N times."
    )
    grace: float = option(
        20.0, number("seconds", 0), "S", "Seconds from SIGTERM to SIGKILL when ranks are stopped."
    )
    no_framework_defaults: bool = option(
        False,
        switch,
        None,
        "Set no variables for Lightning and the like, and only warn of a wrong launcher or group.",
    )
    no_set_device: bool = option(
        False, switch, None, 'Do not make "cuda" mean each rank\'s own GPU.'
    )
    local_rank_arg: str | None = option(
        None,
        one_of("dash", "underscore"),
        "STYLE",
        "Pass an old script --local-rank=N (dash) or --local_rank=N (underscore).",
    )
    transfer_timeout: float = option(
        1800.0,
        number("seconds", 0.1),
        "S",
        "Seconds that a submitted job's node may take to get its code and packages, or to upload.",
    )
    upload_interval: float = option(
        30.0, number("seconds", 0.1), "S", "Seconds between uploads of a submitted job's outputs."
    )
    port: int | None = option(
        None,
        whole_number(1, 65535),
        "P",
        f"Where the main node listens. Default: {DEFAULT_PORT}; local picks a free port.",
    )
    report: str | None = option(None, _path, "FILE", "Write the verdict to this file as JSON.")


@dataclass(frozen=True)
class Option:
    """How one option is spelled and read. A switch has no `metavar`."""

    name: str
    default: Any
    parse: Parser
    metavar: str | None
    about: str
    short: str
    prefix: str  # of its variable

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def flags(self) -> list[str]:
        return [self.short, self.flag] if self.short else [self.flag]

    @property
    def variable(self) -> str:
        return self.prefix + self.name.upper()

    @property
    def help(self) -> str:
        if not self.default:
            return self.about
        shown = self.default if isinstance(self.default, str) else f"{self.default:g}"
        return f"{self.about} Default: {shown}."


def declared(kind: Any, prefix: str) -> tuple[Option, ...]:
    """The options that a dataclass's fields declare."""
    return tuple(Option(f.name, f.default, prefix=prefix, **f.metadata) for f in fields(kind))


OPTIONS = declared(JobOptions, "BATCHGANG_")
VARIABLES = {each.name: each.variable for each in OPTIONS}


def read_value(source: str, text: str, parse: Parser, advice: str = "") -> Any:
    """Parses a flag's or a variable's text, naming `source` if it is bad."""
    try:
        return parse(text)
    except ValueError as expected:
        raise ConfigError(f"{source} is {text[:80]!r}, but must be {expected}", advice) from None


def resolve_options(flags: Mapping[str, Any], environ: Mapping[str, str]) -> JobOptions:
    return JobOptions(**read_options(OPTIONS, flags, environ))


def read_options(
    options: Sequence[Option], flags: Mapping[str, Any], environ: Mapping[str, str]
) -> dict[str, Any]:
    """A flag wins over its variable. `flags` holds text, or True for a switch that was given."""
    values: dict[str, Any] = {}
    for each in options:
        given = flags.get(each.name)
        if given is True:
            values[each.name] = True
        elif isinstance(given, str):
            values[each.name] = read_value(each.flag, given, each.parse)
        elif text := environ.get(each.variable):
            values[each.name] = read_value(each.variable, text, each.parse)
    return values


def report_option(flags: Mapping[str, Any], environ: Mapping[str, str]) -> str | None:
    """Where the report goes, even if other options are bad."""
    return flags.get("report") or environ.get(VARIABLES["report"])


def option_flags(values: object, options: Sequence[Option] = OPTIONS) -> list[str]:
    """The flags that give `batchgang-node` these options where no variable is set."""
    flags = []
    for each in options:
        value = getattr(values, each.name)
        if value != each.default:
            flags.append(f"{each.flag}={value}" if each.metavar else each.flag)
    return flags
