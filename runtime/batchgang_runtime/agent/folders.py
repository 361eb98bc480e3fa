"""The folders that ranks are given for their outputs and checkpoints."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.variables import (
    CHECKPOINT_DIR,
    OUTPUT_DIR,
    RUNS,
    SCRATCH_DIR,
    SHARED_DIR,
)

_LEAVES = {OUTPUT_DIR: "output", CHECKPOINT_DIR: "checkpoints"}


class JobFolders:
    """Makes a node's folders: those that the variables name, else under batchgang-runs/<job id>/.

    A submitted job has a workspace on the node's scratch disk instead. Checkpoints go to the
    shared file system if there is one.
    """

    def __init__(self, job: NodeJob) -> None:
        self._name = _as_folder_name(job.run_id)
        self._scratch = job.environ.get(SCRATCH_DIR) or tempfile.gettempdir()
        self._workspace: Path | None = None
        self._defaults: list[Path] = []

    def create_workspace(self) -> Path:
        """Returns the folder for the code, which is inside it."""
        runs = _make_named(SCRATCH_DIR, Path(self._scratch, RUNS))
        self._workspace = Path(tempfile.mkdtemp(prefix=f"{self._name}-", dir=runs))
        return _make(self._workspace / "code")

    def remove_workspace(self) -> None:
        """Removes the code and the outputs, which would fill the disk of a host that stays up."""
        if self._workspace:
            shutil.rmtree(self._workspace, ignore_errors=True)

    def shared_checkpoints(self, shared: str, checkpoint_id: str | None = None) -> Path:
        """The checkpoint folder of that id, by default of this job's."""
        name = _as_folder_name(checkpoint_id) if checkpoint_id else self._name
        return Path(shared, _LEAVES[CHECKPOINT_DIR], name)

    def create(self, environ: Mapping[str, str], checkpoint_id: str | None) -> dict[str, str]:
        """Returns the variables, as absolute paths."""
        chosen = {name: Path(environ[name]) for name in _LEAVES if environ.get(name)}
        if shared := environ.get(SHARED_DIR):
            chosen.setdefault(CHECKPOINT_DIR, self.shared_checkpoints(shared, checkpoint_id))
        return {
            name: str(_make_named(name, chosen[name]) if name in chosen else self._default(leaf))
            for name, leaf in _LEAVES.items()
        }

    def tidy(self) -> list[Path]:
        """Removes our default folders if they are empty; returns those that hold something.

        Nodes may share them, so this is only for when every rank everywhere has ended.
        """
        for folder in self._defaults:
            with contextlib.suppress(OSError):
                for empty in (folder, folder.parent, folder.parent.parent):
                    empty.rmdir()
        return [folder for folder in self._defaults if _holds_something(folder)]

    def _default(self, leaf: str) -> Path:
        if self._workspace:
            return _make(self._workspace / leaf)
        try:
            folder = _make(Path(RUNS, self._name, leaf))
        except OSError:  # images often have a read-only working folder
            folder = _make(Path(tempfile.gettempdir(), RUNS, self._name, leaf))
        self._defaults.append(folder)
        return folder


def _as_folder_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text, flags=re.ASCII)[:128]


def _make_named(variable: str, folder: Path) -> Path:
    try:
        return _make(folder)
    except OSError as error:
        raise ConfigError(
            f"cannot create {variable}={folder}: {error.strerror}",
            "Name a folder that this user can write to.",
        ) from None


def _make(folder: Path) -> Path:
    for _ in range(3):  # another job's `tidy` can remove a parent in between
        with contextlib.suppress(FileNotFoundError):
            folder.mkdir(parents=True, exist_ok=True)
            break
    return folder.resolve(strict=True)


def _holds_something(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except OSError:
        return False
