"""Turns a mistake in the config into one message: the key, the reason, the nearest valid value."""

import difflib
import json
import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from batchgang_infra.model.schema import ClusterConfig
from batchgang_runtime.model.errors import ConfigError

_KINDS = {
    "int_type": "a whole number, without quotes",
    "float_type": "a number, without quotes",
    "finite_number": "a finite number",
    "bool_type": "true or false, without quotes",
    "string_type": "text in quotes",
    "list_type": 'a list, like ["one", "two"]',
    "dict_type": "a table",
    "model_type": "a table",
}
_EXAMPLES = {
    "name": 'a line like name = "research" above the first [table]',
    "region": 'a line like region = "us-east-1" above the first [table]',
    "zone": 'a line like zone = "us-east-1a" above the first [table]',
    "fleets": "a table like [fleets.gpu], with instance_type and max_nodes",
    "instance_type": 'a line like instance_type = "g5.12xlarge"',
    "max_nodes": "a line like max_nodes = 2",
}


def mistake(key: str | Sequence[str | int], reason: str, fix: str = "") -> ConfigError:
    return ConfigError(f"{key if isinstance(key, str) else _dotted(key)}: {reason}", fix)


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda each: difflib.SequenceMatcher(None, word.lower(), each).ratio())


def did_you_mean(value: object) -> str:
    return f"Did you mean {_shown(value)}?"


def explain(invalid: ValidationError, schema: type[BaseModel] = ClusterConfig) -> ConfigError:
    # A misspelt key also makes the right one missing, and is the more useful of the two.
    error = min(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden")
    kind, value, limits = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return _unknown_key(schema, list(error["loc"]), value)
    place = [part for part in error["loc"] if part != "[key]"]  # pydantic's mark for a bad name
    if kind == "missing" or (kind == "too_short" and place == ["fleets"]):
        return mistake(place, "missing", f"Add {_EXAMPLES.get(str(place[-1]), 'this key')}.")
    if kind == "literal_error":
        choices = [word or int(n) for word, n in re.findall(r"'(\w+)'|(\d+)", limits["expected"])]
        if isinstance(value, int | float) and isinstance(choices[0], int):
            best = min(choices, key=lambda each: abs(each - value))
        else:
            best = next(c for c in choices if str(c) == nearest(str(value), map(str, choices)))
        listed = ", ".join(map(_shown, choices))
        return mistake(place, f"{_shown(value)} is not one of {listed}", did_you_mean(best))
    if kind in ("greater_than_equal", "less_than_equal"):
        side, limit = ("least", limits["ge"]) if "ge" in limits else ("most", limits["le"])
        return mistake(
            place, f"must be at {side} {limit:g}", f"The nearest valid value is {limit:g}."
        )
    if kind in _KINDS:
        return mistake(place, f"is {_shown(value)}, but must be {_KINDS[kind]}")
    return mistake(place, str(limits.get("error") or error["msg"].lower()))


def _unknown_key(schema: type[BaseModel], place: list[str | int], value: Any) -> ConfigError:
    key, table = str(place[-1]), tuple(map(str, place[:-1]))
    if table[:1] == ("instance_types",) and isinstance(value, dict):  # TOML split it at the dot
        return mistake(
            place, "the name needs quotes", f'Write [instance_types."{table[1]}.{key}"].'
        )
    tables = dict(_tables(schema, ()))
    here = next(keys for path, keys in tables.items() if _matches(path, table))
    if not difflib.get_close_matches(key.lower(), here, cutoff=0.8):
        for path, keys in tables.items():
            if key in keys:
                where = f"under [{'.'.join(path)}]" if path else "above the first [table]"
                return mistake(place, "unknown key here", f"It belongs {where}.")
    fix = f"{did_you_mean(nearest(key, here))} The keys here are {', '.join(here)}."
    return mistake(place, "unknown key", fix)


def _tables(
    model: type[BaseModel], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Every table's path and keys. NAME stands for a name that the user chooses."""
    yield path, list(model.model_fields)
    for name, field in model.model_fields.items():
        inner, inner_path = field.annotation, (*path, name)
        if typing.get_origin(inner) is dict:
            inner, inner_path = typing.get_args(inner)[1], (*inner_path, "NAME")
        if (
            typing.get_origin(inner) is None
            and isinstance(inner, type)
            and issubclass(inner, BaseModel)
        ):
            yield from _tables(inner, inner_path)


def _matches(path: tuple[str, ...], table: tuple[str, ...]) -> bool:
    return len(path) == len(table) and all(
        ours in ("NAME", theirs) for ours, theirs in zip(path, table, strict=True)
    )


def _dotted(place: Sequence[str | int]) -> str:
    words = [part for part in place if isinstance(part, str)]
    return ".".join(word if re.fullmatch(r"[\w-]+", word) else _shown(word) for word in words)


def _shown(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:120]
