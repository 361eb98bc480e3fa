"""Evidence that the kernel killed a process of this container for want of memory."""

import contextlib
import re
from pathlib import Path

_OOM_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


def oom_kills(
    own_groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """The count so far in this process's control group; 0 where it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        for line in own_groups.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                return _count(root / "memory", group, "memory.oom_control")
            if not controllers:  # version 2, which is listed last
                return _count(root, group, "memory.events")
    return 0


def _count(mount: Path, group: str, name: str) -> int:
    # A container may be told the host's name for its group, and see that group as the root.
    own = mount / group.lstrip("/") / name
    found = _OOM_KILLS.search((own if own.exists() else mount / name).read_text())
    return int(found[1]) if found else 0
