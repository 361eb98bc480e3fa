"""Finds and reads the config, and the files that it names."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batchgang_infra.config.explain import explain, mistake
from batchgang_infra.config.rules import check_rules
from batchgang_infra.config.text_files import read_text
from batchgang_infra.host.user_data import MAX_BYTES, PART_TYPES, user_data
from batchgang_infra.model.fleet_plan import plan_fleets
from batchgang_infra.model.schema import ClusterConfig
from batchgang_runtime.model.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "batchgang.toml"
VARIABLE = "BATCHGANG_CONFIG"

# What in a requirements file points at another local file, which the image's build will not have.
_LOCAL_REQUIREMENT = re.compile(
    r"\s*((-[rcef]\s*|--(requirement|constraint|editable|find-links)[\s=]+)(?!\s*[\w+]+://)|[./]"
    r"|.*\bfile:)"
)


@dataclass(frozen=True)
class Project:
    """A checked config with the text of the files that it names."""

    config: ClusterConfig
    user_data: Mapping[str, str]  # by fleet
    requirements: Mapping[str, str]  # by image


def config_path(environ: Mapping[str, str] = os.environ) -> Path:
    return Path(environ.get(VARIABLE) or FILE_NAME)


def find_config(environ: Mapping[str, str] = os.environ) -> Path:
    """The nearest one in this folder or above it, as git finds its own. It may not exist."""
    path = config_path(environ)
    if environ.get(VARIABLE) or path.exists():
        return path
    try:
        above = [folder / FILE_NAME for folder in Path.cwd().parents]
    except FileNotFoundError:  # the working folder has been deleted
        return path
    return next(filter(os.path.isfile, above), path)


def load_config(path: Path | str | None = None) -> Project:
    """Raises ConfigError, with the file's name in front."""
    path = Path(path or config_path())
    if not path.exists():
        fix = f"Run `batchgang init` to make one, or point {VARIABLE} at yours."
        raise ConfigError(f"there is no {path}", fix)
    try:
        text = read_text(path)
        return parse_config(parse_toml(text), path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}", error.advice) from None


def parse_config(data: Mapping[str, Any], folder: Path | str = ".") -> Project:
    """`data` has the shape of the TOML file. Paths in it are relative to `folder`."""
    try:
        config = ClusterConfig.model_validate(dict(data))
    except ValidationError as invalid:
        raise explain(invalid) from None
    check_rules(config)
    scripts = {}
    for plan in plan_fleets(config):
        if plan.config.user_data is not None:
            key = f"fleets.{plan.name}.user_data"
            scripts[plan.name] = script = _read_named(key, Path(folder), plan.config.user_data)
            if not script.startswith(tuple(PART_TYPES)):
                reason = "the file must start with #! or #cloud-config"
                raise mistake(key, reason, "Make #!/bin/bash its first line.")
            if (excess := len(user_data(plan, config, script)) - MAX_BYTES) > 0:
                reason = f"the file is about {excess} bytes too long for EC2"
                raise mistake(key, reason, "Have a short script fetch the rest, or use an ami.")
    requirements = {}
    for kind, image in config.images:
        if image.requirements is not None:
            key = f"images.{kind}.requirements"
            requirements[kind] = _read_named(key, Path(folder), image.requirements)
            for line in filter(_LOCAL_REQUIREMENT.match, requirements[kind].splitlines()):
                if not line.lstrip().startswith("#"):
                    reason = f"{line.strip()!r} names a local path, and only this file is uploaded"
                    raise mistake(key, reason, "List the packages themselves.")
    return Project(config, scripts, requirements)


def parse_toml(text: str, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    """Raises ConfigError, with the line and the usual cause."""
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
        fix = f"The line is: {line[:200]}" if line else ""
        if re.search("[\u2018\u2019\u201c\u201d]", line):
            fix += '\nUse straight quotes (").'
        elif line.startswith("```"):
            fix += "\nRemove the ``` lines around the text."
        elif "\\" in line:
            fix += "\nWrite paths with / instead of \\."
        elif re.fullmatch(r"[\w-]+\s*=\s*[A-Za-z][^\"']*", line):
            fix += "\nText needs quotes; true and false are written in lower case."
        elif not line.isascii():
            fix += "\nIt holds a character that is not ASCII, perhaps a non-breaking space."
        raise ConfigError(f"not valid TOML: {error}", fix) from None


def _read_named(key: str, folder: Path, name: str) -> str:
    try:
        return read_text(folder / os.path.expanduser(name.replace("\\", "/")))  # noqa: PTH111
    except ConfigError as error:
        raise mistake(key, f"{name}: {error}", f"Paths are relative to {FILE_NAME}.") from None
