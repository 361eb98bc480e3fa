"""Reads the flags of `batchgang submit` that hold more than a word."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import read_value, seconds_in

JOB_OUTPUTS = "=job:"  # in a --data that names an earlier job


def dollars_in(text: str) -> float:
    """Raises ValueError with what it expected. A comma is refused: 1,500 may be either."""
    found = re.fullmatch(r"\$? ?(\d{1,7}(\.\d*)?|\.\d+)", text.strip(), re.ASCII)
    if not found or float(found[1]) < 1e-6:
        raise ValueError("a number of US dollars above 0, like 250 or 12.50")
    return float(found[1])


def parse_dollars(text: str) -> float:
    advice = "A shell takes $50 for a variable, so leave the $ out."
    return float(read_value("--max-cost", text, dollars_in, advice))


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
