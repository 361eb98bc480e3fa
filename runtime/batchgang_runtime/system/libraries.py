"""Which shared libraries the loader would find by name, without loading any."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from batchgang_runtime.model.variables import SHARED_DIR

_CACHE = Path("/etc/ld.so.cache")
_SYSTEM_FOLDERS = ("/usr/lib", "/usr/lib64")


def find_libraries(
    names: Iterable[str], environ: Mapping[str, str], cache: Path = _CACHE
) -> set[str]:
    """The shared file system is left out: it may be stuck, and heartbeats would wait for it."""
    shared = environ.get(SHARED_DIR)
    folders = [
        Path(each)
        for each in (*environ.get("LD_LIBRARY_PATH", "").split(":"), *_SYSTEM_FOLDERS)
        if each and not (shared and Path(each).is_relative_to(shared))
    ]
    cached = cache.read_bytes() if os.access(cache, os.R_OK) else b""
    return {
        name
        for name in names
        if f"/{name}\0".encode() in cached or any(os.access(f / name, os.R_OK) for f in folders)
    }
