"""batchgang-runs/JOB/, which holds a local job's checkpoints and its nodes' folders."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from batchgang.local.flags import Rehearsal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.variables import CHECKPOINT_DIR, RUNS

CHECKPOINTS = "checkpoints"


def earlier_checkpoints(
    rehearsal: Rehearsal, own: str | None, environ: Mapping[str, str], folder: Path
) -> Path | None:
    """The folder of the job that --resume or --from names. `own` is --checkpoints."""
    resumes = rehearsal.resume is not None
    flag, wanted = ("--resume", rehearsal.resume) if resumes else ("--from", rehearsal.copy_from)
    if wanted is None:
        return None
    if resumes and environ.get(CHECKPOINT_DIR):
        raise ConfigError(f"--resume and {CHECKPOINT_DIR} both choose the checkpoint folder")
    if not rehearsal.isolate and not resumes:
        raise ConfigError("under `local`, --from needs --isolate", "Add it, or use --resume.")
    if not rehearsal.isolate and own:
        raise ConfigError(
            f"without --isolate, {own} itself is the checkpoint folder, so --resume has no use",
            "Leave --resume out, or add --isolate.",
        )
    jobs = sorted(
        each.parent.name for each in folder.glob(f"{RUNS}/*/{CHECKPOINTS}") if each.is_dir()
    )
    if wanted not in jobs:
        known = f"The latest that did: {', '.join(jobs[-3:])}." if jobs else "None has."
        raise ConfigError(
            f"{flag} is {wanted[:80]!r}, but no local job of that id left checkpoints in {RUNS}/",
            f"{known} A job on Batch can be named only to `batchgang submit`.",
        )
    return (folder / RUNS / wanted / CHECKPOINTS).resolve()


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[bool | None]:
    """Holds the folder until this process leaves the block or dies.

    Yields False if another process holds it, and None if its file system has no such locks.
    """
    fd = os.open(folder, os.O_RDONLY)
    try:
        is_ours: bool | None = True
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            is_ours = False if isinstance(error, BlockingIOError) else None
        yield is_ours
    finally:
        os.close(fd)


@contextlib.contextmanager
def sole_use_of(checkpoints: Path) -> Iterator[None]:
    with locked(checkpoints) as is_ours:
        if is_ours is False:
            raise ConfigError(
                f"a job that is still running uses {checkpoints}, and two must not share it",
                "Wait for that job to end, or start from a copy with --isolate --from.",
            )
        yield
