"""Refuses packages that ask for another torch than the image's, before any node is paid for."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.uv_run import LOCK, PYPROJECT, Packages
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.held_packages import other_torch_advice, public

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_ON_A_NODE = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
_MOST_LOCK_BYTES = 64 * 2**20


def refuse_another_torch(packages: Packages, upload: Surroundings, torch: str | None) -> None:
    """Also a project's file that is no TOML. `torch` is the image's version, if that is known."""
    wishes = [("uv run --with", each) for each in packages.added]
    if packages.file:
        lines = (upload.read(packages.file) or "").splitlines()
        wishes += ((packages.file, re.split(r"\s(#|--)|\\$", line)[0].strip()) for line in lines)
    if packages.project:
        # Of a file with a wrong shape, uv says more than we could.
        with contextlib.suppress(AttributeError, TypeError):
            wishes += _of_the_project(packages, upload, torch)
    for source, text in wishes:
        if torch and _rules_out(text, torch):
            raise ConfigError(
                f"{source} asks for {text}, but the image has torch {torch}, with its NCCL",
                other_torch_advice({"torch": torch}),
            )


def _of_the_project(
    packages: Packages, upload: Surroundings, torch: str | None
) -> Iterator[tuple[str, str]]:
    name = f"{packages.project}/{PYPROJECT}".removeprefix("./")
    yield from ((name, each) for each in _dependencies(_toml(upload, name), packages))
    name = f"{packages.project}/{LOCK}".removeprefix("./")
    entries = _toml(upload, name).get("package", [])
    locked = [public(str(each.get("version"))) for each in entries if each.get("name") == "torch"]
    if locked and torch not in locked:
        yield name, f"torch=={locked[-1]}"


def _rules_out(text: str, torch: str) -> bool:
    with contextlib.suppress(ValueError):  # the installer knows better
        wish = Requirement(re.sub(r"\+[\w.]+", "", text) if "@" not in text else text)
        # The image's version of Python is not known here.
        applies = not wish.marker or (
            "python" not in str(wish.marker) and wish.marker.evaluate(_ON_A_NODE)
        )
        if canonicalize_name(wish.name) == "torch" and applies:
            return bool(wish.url) or not wish.specifier.contains(torch)
    return False


def _dependencies(pyproject: dict[str, Any], packages: Packages) -> Iterator[str]:
    project = pyproject.get("project", {})
    lists: list[Iterable[object]] = [project.get("dependencies", [])]
    for extra, wishes in project.get("optional-dependencies", {}).items():
        if extra in packages.selection or "--all-extras" in packages.selection:
            lists.append(wishes)
    chosen = (name for flag, name in pairwise(packages.selection) if flag == "--group")
    lists += (pyproject.get("dependency-groups", {}).get(name, []) for name in chosen)
    return (each for wishes in lists for each in wishes if isinstance(each, str))


def _toml(upload: Surroundings, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(upload.read(name, _MOST_LOCK_BYTES) or "")
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{name} is not valid TOML: {error}", "Mend the file.") from None
