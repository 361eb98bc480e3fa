"""What a user asks of a job, in one shape whether flags, a file or an earlier job say it. No I/O.

The keys are those of a job file. `env`, `secret` and `tag` are dicts, `timeout` is in seconds, and
a job option is its text, or a list of texts if it is repeatable. What was not given has no key.
"""

from collections.abc import Mapping
from typing import Any

from batchgang.submit.arguments import parse_dollars, parse_duration_s, parse_env, parse_pairs
from batchgang_runtime.launchers.command_words import split_assignments
from batchgang_runtime.model.options import OPTIONS, read_options

Settings = dict[str, Any]

_BY_NAME = ("env", "secret", "tag")
_RIVALS = ({"resume", "from"}, {"no_upload", "new_code"})


def from_flags(given: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """With the job options' variables, where there is no flag. Raises ConfigError."""
    readers: dict[str, Any] = {
        "env": lambda texts: parse_env(texts, environ),
        "secret": lambda texts: parse_pairs("--secret", "NAME=ID", texts),
        "tag": lambda texts: parse_pairs("--tag", "KEY=VALUE", texts),
        "timeout": parse_duration_s,
        "max_cost": parse_dollars,
    }
    settings = {
        key: readers[key](value) if key in readers else value for key, value in given.items()
    }
    unset = [each for each in OPTIONS if each.name not in given]
    return {**settings, **from_options(read_options(unset, {}, environ))}


def from_options(values: Mapping[str, Any]) -> Settings:
    """`values` are those of some job options, as `JobOptions` holds them."""
    texts = {each: each.texts_of(values[each.name]) for each in OPTIONS if each.name in values}
    return {each.name: some if each.is_repeatable else some[0] for each, some in texts.items()}


def merged(base: Settings, changes: Settings) -> Settings:
    """Variables, tags and data change one by one, and an empty list or table clears them."""
    settings = dict(base)
    for rivals in _RIVALS:
        if rivals & changes.keys():
            settings = {key: value for key, value in settings.items() if key not in rivals}
    for key, rival in (("env", "secret"), ("secret", "env")):
        if rival in settings:
            replaced = changes.get(key, {})
            settings[rival] = {k: v for k, v in settings[rival].items() if k not in replaced}
    if "command" in settings:
        named = {*changes.get("env", {}), *changes.get("secret", {})}
        settings["command"] = _without_assignments(settings["command"], named)
    for key, value in changes.items():
        if value and key in _BY_NAME:
            value = {**settings.get(key, {}), **value}
        elif value and key == "data":
            folders = set(map(_folder, value))
            value = [*(e for e in settings.get(key, []) if _folder(e) not in folders), *value]
        settings[key] = value
    return settings


def as_flag_texts(settings: Settings) -> Settings:
    """The way back, for `local`, which reads its flags itself."""
    return {
        key: [f"{name}={text}" for name, text in value.items()] if key in _BY_NAME else value
        for key, value in settings.items()
    }


def _without_assignments(command: list[str], names: set[str]) -> list[str]:
    """The LR=3 of `LR=3 python train.py` would win over --env LR=5, as it does in a shell."""
    assigned, rest = split_assignments(command)
    if not names & assigned.keys():
        return command
    return [*(f"{name}={text}" for name, text in assigned.items() if name not in names), *rest]


def _folder(data: str) -> str:
    return data.partition("=")[0].removeprefix("./").rstrip("/")
