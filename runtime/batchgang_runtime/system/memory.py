"""What this container's control group says of its memory."""

import contextlib
import re
from pathlib import Path

from batchgang_runtime.protocol.samples import Room

_OWN_GROUPS, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def oom_kills(own_groups: Path = _OWN_GROUPS, root: Path = _ROOT) -> int:
    """How many of its processes the kernel has killed for want of memory; 0 if that is unknown."""
    with contextlib.suppress(OSError, ValueError):
        return _figure(_read(own_groups, root, "memory.oom_control", "memory.events"), "oom_kill")
    return 0


def memory_limit(own_groups: Path = _OWN_GROUPS, root: Path = _ROOT) -> Room | None:
    """None if it has none. The cache of files is left out, as the kernel can take that back."""
    with contextlib.suppress(OSError, ValueError):
        limit = int(_read(own_groups, root, "memory.limit_in_bytes", "memory.max"))
        used = int(_read(own_groups, root, "memory.usage_in_bytes", "memory.current"))
        figures = _read(own_groups, root, "memory.stat", "memory.stat")
        cache = _figure(figures, "inactive_file") + _figure(figures, "active_file")
        return Room(max(used - cache, 0), limit) if limit < 2**53 else None
    return None


def _read(own_groups: Path, root: Path, in_version_1: str, in_version_2: str) -> str:
    for line in own_groups.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            return _read_in(root / "memory", group, in_version_1)
        if not controllers:  # version 2, which is listed last
            return _read_in(root, group, in_version_2)
    raise ValueError("no control group has the memory")


def _read_in(mount: Path, group: str, name: str) -> str:
    # A container may be told the host's name for its group, and see that group as the root.
    own = mount / group.lstrip("/") / name
    return (own if own.exists() else mount / name).read_text()


def _figure(text: str, name: str) -> int:
    found = re.search(rf"^{name} (\d+)$", text, re.MULTILINE)
    return int(found[1]) if found else 0
