"""Reads a job file, and explains its mistakes as the cluster's config does its own."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, create_model

from batchgang.submit.arguments import JOB_OUTPUTS, dollars_in, parse_env, parse_pairs
from batchgang.submit.settings import Settings
from batchgang.submit.spec import MAX_RETRIES, SHORTEST_TIMEOUT_S
from batchgang_infra.config.explain import explain, mistake
from batchgang_infra.config.load import parse_toml
from batchgang_infra.config.text_files import read_text
from batchgang_infra.model.fields import Section
from batchgang_infra.names import CLUSTER_VARIABLE
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import MOST_NODES, OPTIONS, Option, Parser, duration

_QUOTED = re.compile(r"""\\.|'[^']*'|"(\\.|[^"\\])*\"""", re.DOTALL)
_FOR_A_SHELL = re.compile(r"[|&;<>`$]|(?<!\S)[#~]|\n(?![ \t]*(-|\n|$))")


class _Float(float):
    """Keeps its spelling, so that 3e-4 and 3.10 reach a script as they were typed."""

    text: str


def read_job_toml(path: Path, environ: Mapping[str, str] = os.environ) -> Settings:
    """Raises ConfigError, with the file's name in front."""
    try:
        given = parse_toml(read_text(path), _float)
        if "fleets" in given:
            raise ConfigError("this is a cluster's config, not a job's file")
        _refuse_strayed_keys(given)
        try:
            checked = _Schema.model_validate(given)
        except ValidationError as invalid:
            raise explain(invalid, _Schema) from None
        settings = {key: getattr(checked, key) for key in given}
        if isinstance(settings.get("env"), list):
            settings["env"] = parse_env(settings["env"], environ)
        for key in ("secret", "tag"):
            if isinstance(settings.get(key), list):
                settings[key] = parse_pairs(f"each {key}", "like NAME=VALUE", settings[key])
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}", error.advice) from None
    return _under_the_shells_cluster(settings, environ)


def _under_the_shells_cluster(in_file: Settings, environ: Mapping[str, str]) -> Settings:
    """BATCHGANG_CLUSTER wins over a job file, whose region is then that of another cluster."""
    named = environ.get(CLUSTER_VARIABLE, "").strip().lower()
    if not named or in_file.get("cluster", named).lower() == named:
        return in_file
    return {key: value for key, value in in_file.items() if key not in ("cluster", "region")}


def _float(text: str) -> _Float:
    number = _Float(text)
    number.text = text
    return number


def _refuse_strayed_keys(given: Mapping[str, Any]) -> None:
    """TOML puts every line below [env] into that table, where it would be a variable."""
    for table in ("env", "secret", "tag"):
        for key in given[table] if isinstance(given.get(table), dict) else ():
            if key.replace("-", "_") in _Schema.model_fields:
                fix = (
                    "Move it above the first [table]. If it does belong here, write a list: "
                    f'{table} = ["{key}=..."]'
                )
                raise mistake([table, key], f"{key} is an option, but it is under [{table}]", fix)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict):
        raise ValueError("must be one value, not a list or table")
    return value.text if isinstance(value, _Float) else str(value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        raise ValueError('must be a list, like ["one", "two"]')
    return list(map(_text, value if isinstance(value, list) else [value]))


def _pairs(value: Any) -> dict[str, str] | list[str]:
    if not isinstance(value, dict):
        return _texts(value)
    for name, each in value.items():
        if isinstance(each, list | dict):
            raise ValueError(f"{name} must be one value; put a name that has a dot in quotes")
    return {name: _text(each) for name, each in value.items()}


def _parsed(parse: Parser, value: Any) -> Any:
    text = _text(value)
    try:
        return parse(text)
    except ValueError as expected:
        raise ValueError(f"{text[:80]!r} is not {expected}") from None


def _command(value: Any) -> list[str]:
    if not isinstance(value, str):
        return _texts(value)
    line = re.sub(r"\\\n", " ", value).strip()
    if re.search("[\u2018\u2019\u201c\u201d\xa0\u2013\u2014]", _QUOTED.sub("", line)):
        raise ValueError("it holds a curly quote, a long dash or a non-breaking space: retype it")
    if found := _FOR_A_SHELL.search(_QUOTED.sub("x", line)):
        what = "a second line" if found[0] == "\n" else found[0]
        raise ValueError(
            f"it holds {what}, which only a shell can read: "
            'put it in a script, or write ["bash", "-c", "..."]'
        )
    try:
        return shlex.split(line)
    except ValueError:
        raise ValueError("a quote in it is not closed, or it ends with a backslash") from None


def _option(option: Option, value: Any) -> str | list[str]:
    """Returns the text, once it is known to be good."""
    if not option.metavar and not isinstance(value, bool):
        raise ValueError("must be true or false, without quotes")
    if option.name == "data" and isinstance(value, dict):
        value = [f"{folder}={_text(place)}" for folder, place in value.items()]
    texts = _texts(value) if option.is_repeatable else [_text(value)]
    for text in texts:
        if not (option.name == "data" and JOB_OUTPUTS in text):
            _parsed(option.parse, text)
    return texts if option.is_repeatable else texts[0] if option.metavar else str(int(value))


def _read_by(read: Callable[[Any], Any]) -> Any:
    return Annotated[Any, BeforeValidator(read)], None


_KEYS: dict[str, Any] = {
    "command": _read_by(_command),
    "nodes": (int, Field(default=None, ge=1, le=MOST_NODES)),
    "retries": (int, Field(default=None, ge=0, le=MAX_RETRIES)),
    "timeout": _read_by(lambda value: round(_parsed(duration(SHORTEST_TIMEOUT_S), value))),
    "max_cost": _read_by(partial(_parsed, dollars_in)),
    **dict.fromkeys(("after", "without"), _read_by(_texts)),
    **dict.fromkeys(("env", "secret", "tag"), _read_by(_pairs)),
    **dict.fromkeys(("fleet", "name", "requirements", "image", "cluster", "region"), (str, None)),
    **dict.fromkeys(("like", "resume", "from"), (str, None)),
    **dict.fromkeys(("new_code", "no_upload", "detach", "dry_run"), (bool, None)),
    **{each.name: _read_by(partial(_option, each)) for each in OPTIONS},
}
_Schema = create_model("JobToml", __base__=Section, **_KEYS)
