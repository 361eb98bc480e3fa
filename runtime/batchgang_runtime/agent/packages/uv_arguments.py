"""What uv is told, so that it installs what pip would and leaves the image's torch. No I/O."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from batchgang_runtime.launchers.uv_run import PYPROJECT, Packages

_PIP_SETTING = re.compile(r"^(global|install|:env:)\.([\w-]+)='(.*)'$", re.MULTILINE)
# Each of pip's settings, with uv's flag and the variable by which a user may have set that.
_LIKE_PIP = {
    "index-url": ("--default-index", "UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("--index", "UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("--find-links", "UV_FIND_LINKS"),
    "trusted-host": ("--allow-insecure-host", "UV_INSECURE_HOST"),
    "constraint": ("--constraints", "UV_CONSTRAINT"),
    "cert": ("--cert", "SSL_CERT_FILE"),
}
_OWN_INDEX = re.compile(r"^\s*(-i|--index-url|--default-index|default\s*=\s*true)\b", re.MULTILINE)
_IS_A_PACKAGE = re.compile(r"^(\[build-system\]|package\s*=\s*true)", re.MULTILINE)
_IS_NO_PACKAGE = re.compile(r"^package\s*=\s*false", re.MULTILINE)
_DEFAULT_GROUPS = re.compile(r"^default-groups\s*=\s*(\[[^]]*\]|\S+)", re.MULTILINE)
_LOCKED_TORCH = re.compile(r"^torch==([^+\s;]+)\S*( ;[^\\\n]*)?", re.MULTILINE)


def like_pip(pip_config: str, wishes: str, environ: Mapping[str, str]) -> list[str]:
    """`pip_config` is the output of `pip config list`. An index that `wishes` name wins over it."""
    found = _PIP_SETTING.findall(pip_config)
    settings = {
        n: v for section in ("global", "install", ":env:") for s, n, v in found if s == section
    }
    if _OWN_INDEX.search(wishes):
        settings.pop("index-url", None)
    flags = ["--no-index"] * (settings.get("no-index", "").lower() in ("1", "true", "yes", "on"))
    for name, (flag, *variables) in _LIKE_PIP.items():
        if not any(map(environ.get, variables)):
            flags += (
                f"{flag}={each}" for each in settings.get(name, "").replace("\\n", " ").split()
            )
    return flags


def export_flags(packages: Packages) -> list[str]:
    return [
        "export",
        "--frozen",
        "--quiet",
        "--emit-index-url",
        "--emit-find-links",
        *packages.selection,
    ]


def locked_torch(exported: str) -> list[str]:
    """As requirements that any build of that version meets."""
    return [f"torch=={version}{marker}" for version, marker in _LOCKED_TORCH.findall(exported)]


def project_arguments(packages: Packages, pyproject: str) -> list[str]:
    """Relative to the project's folder."""
    selection = packages.selection

    def given(*flags: str) -> set[str]:
        return {value for flag, value in pairwise(selection) if flag in flags}

    groups = _keys_of("dependency-groups", pyproject)
    listed = _DEFAULT_GROUPS.search(pyproject)
    if "--all-groups" not in selection and (not listed or listed[1].startswith("[")):
        groups &= set(re.findall(r"[\w.-]+", listed[1])) if listed else {"dev"}
    if "--no-default-groups" in selection and "--all-groups" not in selection:
        groups = set()
    left_out = given("--no-group") | ({"dev"} if "--no-dev" in selection else set())
    extras = _keys_of("project.optional-dependencies", pyproject)
    extras = extras if "--all-extras" in selection else given("--extra")
    arguments = ["--requirements", PYPROJECT, "--no-sources-package", "torch"]
    arguments += (f"--extra={each}" for each in sorted(extras - given("--no-extra")))
    groups = (groups | given("--group", "--only-group")) - left_out
    arguments += (f"--group={each}" for each in sorted(groups))
    is_a_package = _IS_A_PACKAGE.search(pyproject) and not _IS_NO_PACKAGE.search(pyproject)
    return arguments + ["--editable", "."] * bool(is_a_package)


def _keys_of(table: str, toml: str) -> set[str]:
    """Those with a list. A node's Python may have no tomllib."""
    body = re.split(r"(?m)^\[", toml.partition(f"[{table}]")[2])[0]
    return set(re.findall(r"""(?m)^\s*["']?([\w.-]+)["']?\s*=\s*\[""", body))


def constraints_for(held: Mapping[str, str]) -> Sequence[str]:
    """nvidia-nccl-cu12 and -cu13 hold one library, so beside one the other is ruled out."""
    pins = [f"{name}=={version}" for name, version in held.items()]
    if any(name.startswith("nvidia-nccl") for name in held):
        others = {"nvidia-nccl", *(f"nvidia-nccl-cu{cuda}" for cuda in range(11, 16))} - held.keys()
        pins += (f"{name}<0.0.0a0" for name in sorted(others))
    return pins
