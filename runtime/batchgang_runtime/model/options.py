"""The job options, declared once for `batchgang-node` and every command that starts it."""

import contextlib
import itertools
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from batchgang_runtime.model.data_sets import DataSet
from batchgang_runtime.model.errors import ConfigError

DEFAULT_PORT = 29400
MOST_NODES = 1000  # Batch's default quota
MOST_PROCS = 1024
_MAX_NUMBER = 10_000_000
_MAX_BYTES = 2**52
_DECIMAL = r"\d{1,12}(?:\.\d{1,6})?"
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}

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


def seconds_in(text: str) -> float:
    """`5400`, `90m`, `1.5h` and `1h 30m` are the same. Raises ValueError."""
    plain = text.strip().lower()
    if re.fullmatch(rf"({_DECIMAL} ?[dhms] ?){{1,4}}", plain, re.ASCII):
        parts = re.findall(rf"({_DECIMAL}) ?([dhms])", plain)
        if len({unit for _, unit in parts}) < len(parts):
            raise ValueError("a unit comes twice")
        return sum(float(amount) * _UNIT_S[unit] for amount, unit in parts)
    return float(plain)


def duration(low: float) -> Parser:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (seconds := seconds_in(text)) <= _MAX_NUMBER:
                return seconds
        raise ValueError(
            f"a number of seconds from {low:g} to {_MAX_NUMBER}, or a time like 90s, 10m or 2h"
        )

    return parse


def byte_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,6})?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    if not found:
        raise ValueError("a size like 0, 500M, 256G or 1.5T")
    return min(int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")), _MAX_BYTES)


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


def _job_path(text: str) -> str:
    """As the job sees it: `out/`, `./out` and `out` are the same."""
    if not text.strip() or not text.isprintable() or text.startswith("~") or "$" in text:
        raise ValueError("a path on the node, relative to the working folder, with no ~ or $")
    return posixpath.normpath(text)


def job_folder(text: str) -> str:
    """One that we put something in the place of."""
    path = _job_path(text)
    if path == "." or path.startswith("/") or path.split("/")[0] == "..":
        raise ValueError("a folder inside the working folder, such as out")
    return path


def _data(text: str) -> str:
    folder, _, place = text.partition("=s3://")
    if not re.fullmatch(r"[\w.-]{3,255}(/.*)?", place, re.ASCII):
        raise ValueError("like data=s3://bucket/prefix")
    return f"{job_folder(folder)}=s3://{place}"


def _command(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("a shell command")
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
        duration(0.1),
        "TIME",
        "Time without progress after which the check has hung. Default: 60, on GPUs 180.",
    )
    check_python: str | None = option(
        None, _path, "FILE", "The Python whose torch runs the check. Default: the command's."
    )
    join_timeout: float = option(
        1800.0, duration(0.1), "TIME", "Time to wait for every node to join."
    )
    node_timeout: float = option(30.0, duration(0.1), "TIME", "Silence after which a node is lost.")
    hang_timeout: float = option(
        600.0,
        duration(0),
        "TIME",
        "Time without progress after which a hung job is stopped; 0 never stops one.",
    )
    restarts: int = option(
        0, whole_number(0, 1000), "N", "Restart every rank on the same machines, up to N times."
    )
    grace: float = option(
        20.0, duration(0), "TIME", "Time from SIGTERM to SIGKILL when ranks are stopped."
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
        duration(0.1),
        "TIME",
        "Time that a node may take to get its code and packages, to get its data, or to upload.",
    )
    upload_interval: float = option(
        30.0, duration(0.1), "TIME", "Time between uploads of a submitted job's outputs."
    )
    port: int | None = option(
        None,
        whole_number(1, 65535),
        "P",
        f"Where the main node listens. Default: {DEFAULT_PORT}; local picks a free port.",
    )
    report: str | None = option(None, _path, "FILE", "Write the verdict to this file as JSON.")
    output: tuple[str, ...] = option(
        (),
        _job_path,
        "PATH",
        "A file or folder to keep, uploaded while the job runs. Repeatable. "
        "Default: what the job made in its working folder, at its end.",
    )
    output_limit: int | None = option(
        None,
        byte_size,
        "SIZE",
        "The most that a node uploads of its working folder when there is no --output; "
        "0 uploads none of it. Default: 256G.",
    )
    checkpoints: str | None = option(
        None,
        job_folder,
        "DIR",
        "The script's own checkpoint folder. It is the same on every node and in every attempt.",
    )
    data: tuple[str, ...] = option(
        (),
        _data,
        "DIR=S3_URL",
        "Put this S3 prefix at DIR on every node first; "
        "or DIR=job:JOB/PATH, an earlier job's outputs. Repeatable.",
    )
    setup: str | None = option(
        None, _command, "COMMAND", "A shell command for each node, after --data and before ranks."
    )
    setup_timeout: float = option(1800.0, duration(0.1), "TIME", "Time that --setup may take.")
    idle_timeout: float | None = option(
        None,
        duration(0),
        "TIME",
        "Stop a job in which no rank has done anything for this long. "
        "Default: the fleet's, else never; 0 never stops one.",
    )
    spares: int = option(
        0,
        whole_number(0, MOST_NODES),
        "K",
        "K more nodes stand by, and each can take the place of one that is lost or bad.",
    )
    min_nodes: int | None = option(
        None,
        whole_number(1, _MAX_NUMBER),
        "M",
        "With no spare left, go on with fewer nodes, down to M. The global batch then changes.",
    )
    hold_on_failure: float = option(
        0.0,
        duration(0),
        "TIME",
        "After a failure and the uploads, keep the nodes this long, for `batchgang shell`.",
    )
    starts_launcher: bool = option(
        False,
        switch,
        None,
        "The command starts torchrun, accelerate or deepspeed. Needed only if no script shows it.",
    )


@dataclass(frozen=True)
class Option:
    """How one option is spelled and read. A switch has no `metavar`.

    The variable of a repeatable option has one value on each line.
    """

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
    def is_repeatable(self) -> bool:
        return isinstance(self.default, tuple)

    @property
    def variable(self) -> str:
        return self.prefix + self.name.upper()

    @property
    def help(self) -> str:
        if not self.default:
            return self.about
        shown = self.default if isinstance(self.default, str) else f"{self.default:g}"
        return f"{self.about} Default: {shown}."

    def texts_of(self, value: Any) -> list[str]:
        """Spells a value as every version reads it, so a time is in seconds."""
        if self.is_repeatable and not isinstance(value, str | os.PathLike):
            return list(map(str, value))
        if isinstance(value, bool):
            return [str(int(value))]
        return [str(value).removesuffix(".0") if isinstance(value, float) else str(value)]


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
    options = JobOptions(**read_options(OPTIONS, flags, environ))
    folders = [(f"--data {each}", DataSet.parse(each).folder) for each in options.data]
    if options.checkpoints:
        folders.append((f"--checkpoints {options.checkpoints}", options.checkpoints))
    for (one, outer), (other, inner) in itertools.permutations(folders, 2):
        if f"{inner}/".startswith(f"{outer}/"):
            raise ConfigError(f"{one} and {other} overlap", "Give each a folder of its own.")
    return options


def read_options(
    options: Sequence[Option], flags: Mapping[str, Any], environ: Mapping[str, str]
) -> dict[str, Any]:
    """A flag wins over its variable.

    `flags` holds text, a list of texts if it is repeatable, or True for a switch that was given.
    """
    values: dict[str, Any] = {}
    for each in options:
        given = flags.get(each.name)
        if given is True:
            values[each.name] = True
        elif isinstance(given, str) or given:
            values[each.name] = _read(each, each.flag, [given] if isinstance(given, str) else given)
        elif text := environ.get(each.variable):
            lines = filter(None, text.splitlines()) if each.is_repeatable else [text]
            values[each.name] = _read(each, each.variable, lines)
    return values


def _read(option: Option, source: str, texts: Iterable[str]) -> Any:
    values = [read_value(source, text, option.parse) for text in texts]
    return tuple(dict.fromkeys(values)) if option.is_repeatable else values[0]


def report_option(flags: Mapping[str, Any], environ: Mapping[str, str]) -> str | None:
    """Where the report goes, even if other options are bad."""
    return flags.get("report") or environ.get(VARIABLES["report"])


def option_flags(values: object, options: Sequence[Option] = OPTIONS) -> list[str]:
    """The flags that give `batchgang-node` these options where no variable is set."""
    flags = []
    for each in options:
        value = getattr(values, each.name)
        if value != each.default:
            texts = each.texts_of(value)
            flags += [f"{each.flag}={text}" if each.metavar else each.flag for text in texts]
    return flags
