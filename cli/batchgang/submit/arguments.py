"""Reads the flags of `batchgang submit` that hold more than a word."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import seconds_in


def parse_duration_s(text: str) -> int:
    """`5400`, `90m`, `1.5h` and `1h30m` are the same."""
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"[\d. dhms]+", text, re.ASCII | re.IGNORECASE):
            return round(min(seconds_in(text), 1e12))
    raise ConfigError(f"--timeout is {text[:80]!r}, but must be like 3600, 90m, 12h or 1d12h")


def parse_env(given: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """A bare NAME takes its value from this shell. Of two with one name, the later wins."""
    variables = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not equals and name not in environ:
            raise ConfigError(f"--env {name[:80]!r} is not NAME=VALUE, nor a variable that is set")
        variables[name] = value if equals else environ[name]
    return variables


def parse_pairs(flag: str, form: str, given: Sequence[str]) -> dict[str, str]:
    if not all("=" in each for each in given):
        raise ConfigError(f"{flag} must be {form}")
    return dict(each.split("=", 1) for each in given)
