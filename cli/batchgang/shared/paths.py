"""Paths on /shared as users write them. No I/O; the node checks again, with the links in view."""

from pathlib import PurePosixPath

from batchgang.watch.outputs.summary import visible
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.variables import SHARED_PATH


def under_shared(text: str) -> str:
    """Returns the path relative to /shared, which is "." for /shared itself."""
    path = PurePosixPath(SHARED_PATH, text)
    if not text or "\0" in text:
        raise ConfigError(f"{text[:200]!r} is not a path", f"Name one under {SHARED_PATH}.")
    if ".." in path.parts or not path.is_relative_to(SHARED_PATH):
        raise ConfigError(
            f"{text[:200]!r} is not a path under {SHARED_PATH}",
            f"Make it relative to {SHARED_PATH} or start it with that, and leave out any `..`.",
        )
    return str(path.relative_to(SHARED_PATH))


def in_full(path: str) -> str:
    """Returns the absolute path in a form that is safe to print."""
    return visible(str(PurePosixPath(SHARED_PATH, path)))


def names_a_folder(destination: str) -> bool:
    """Whether a copy goes into it under its own name."""
    return destination.rpartition("/")[2] in ("", ".", "..")


def overlap(one: str, other: str) -> bool:
    first, second = PurePosixPath(one), PurePosixPath(other)
    return first.is_relative_to(second) or second.is_relative_to(first)
