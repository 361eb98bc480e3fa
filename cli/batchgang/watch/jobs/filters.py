"""Picks jobs by tag, user and age, for `ls` and `cancel`. No I/O."""

import contextlib
from collections.abc import Sequence
from datetime import datetime

from batchgang.watch.jobs.record import Job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import duration


def has_tags(job: Job, wanted: Sequence[str]) -> bool:
    """Each is KEY=VALUE, or KEY for any value."""
    pairs = {f"{key}={value}" for key, value in job.tags.items()}
    return all(each in pairs or each in job.tags for each in wanted)


def is_of_user(job: Job, wanted: str) -> bool:
    """By the whole name, or by its last part, which `ls` shows."""
    return f"/{job.user or ''}".lower().endswith(f"/{wanted.lower()}")


def read_since_ms(text: str, now_ms: int) -> int:
    """An age such as `10m`, or a date or time, which is local unless it has a zone."""
    with contextlib.suppress(ValueError):
        return max(now_ms - int(duration(0)(text) * 1000), 0)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return int(datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp() * 1000)
    raise ConfigError(
        f"--since is {text[:80]!r}, but must be an age like 10m, 2h or 7d, "
        "or a time like 2026-03-01 or 2026-03-01T14:30"
    )
