"""--isolate: each node works in its own copy of what `submit` would upload.

batchgang-runs/JOB/node-N/work     its working folder
batchgang-runs/JOB/node-N/output   its BATCHGANG_OUTPUT_DIR
batchgang-runs/JOB/checkpoints     common to all, as /shared is
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchgang.local.copies import copy_upload, remove_unchanged, take_fingerprints
from batchgang.local.plan import MAIN_NODE, NodePlace
from batchgang.local.run_folder import CHECKPOINTS, locked, sole_use_of
from batchgang.submit.folder import Listing
from batchgang_runtime.agent import checkpoint_folder
from batchgang_runtime.model.data_sets import WORKING_COPY
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import CHECKPOINT_DIR, OUTPUT_DIR, RUNS

_WORK, _OUTPUT = "work", "output"
# What the copies held at the start. It is there until they are tidied, so that a later run can
# tidy up after one that was killed.
_FINGERPRINTS = ".upload.json"
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class CheckpointWishes:
    own: str | None = None  # --checkpoints
    resumed: Path | None = None
    copied: Path | None = None


class IsolatedNodes:
    """Owns one job's folder under batchgang-runs/. Its methods block, and raise OSError."""

    def __init__(self, listing: Listing, job_id: str, nodes: int) -> None:
        self.folder = listing.root.joinpath(RUNS, job_id).resolve()
        self._listing = listing
        self._copies = [self.folder / f"node-{node}" / _WORK for node in range(nodes)]
        self._locks = contextlib.ExitStack()
        self._checkpoints = self.folder / CHECKPOINTS

    def create(
        self,
        shell: Mapping[str, str],
        env: Mapping[str, str],
        wishes: CheckpointWishes,
        warn: Callable[[str], None],
        go_on: Callable[[], None],
    ) -> list[NodePlace]:
        """`env` is what --env gave. `go_on` raises to stop. A failure leaves no copy behind."""
        self.folder.mkdir(parents=True)
        try:
            self._locks.enter_context(locked(self.folder))
            first, *others = self._copies
            copy_upload(self._listing, self._listing.root, first, go_on)
            for copy in others:  # of the first, so that an edit meanwhile cannot set them apart
                copy_upload(self._listing, first, copy, go_on)
            places = [self._place(copy, shell, env, wishes.resumed) for copy in self._copies]
            self._share_checkpoints(places, wishes, warn)
            (self.folder / _FINGERPRINTS).write_text(json.dumps(take_fingerprints(first)))
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._locks.close()
            raise
        return places

    def absent(self, paths: Sequence[str]) -> list[str]:
        """Those that no node has."""
        return [
            path for path in paths if not any(os.path.lexists(copy / path) for copy in self._copies)
        ]

    def finish(self) -> list[str]:
        """Leaves only what the job made. Returns the lines that say where that is."""
        with self._locks:
            lines = _tidy(self.folder, self._listing.root)
        if self._checkpoints.is_dir() and any(self._checkpoints.iterdir()):
            where = _shown(self._checkpoints, self._listing.root)
            can_resume = (self.folder / CHECKPOINTS).exists()
            how = f"; to go on from them, add --resume {self.folder.name}" * can_resume
            lines.append(f"the checkpoints are in {where}{how}")
        return lines or ["the nodes made no files in their folders"]

    def _place(
        self, copy: Path, shell: Mapping[str, str], env: Mapping[str, str], resumed: Path | None
    ) -> NodePlace:
        """A path from --env is the node's, as on Batch. One from the shell is the user's."""
        root, node = self._listing.root, copy.parent
        output = root / shell[OUTPUT_DIR] / node.name if shell.get(OUTPUT_DIR) else node / _OUTPUT
        chosen = root / shell[CHECKPOINT_DIR] if shell.get(CHECKPOINT_DIR) else resumed
        folders = {OUTPUT_DIR: output, CHECKPOINT_DIR: chosen or self.folder / CHECKPOINTS}
        folders |= {name: copy / env[name] for name in folders if env.get(name)}
        variables = {name: os.path.realpath(path) for name, path in folders.items()}
        variables[WORKING_COPY] = str(copy)  # --data may replace what is in it
        # A node has no repository, and git must not find the user's above the copy.
        return NodePlace(copy, variables | {"PWD": str(copy), "GIT_CEILING_DIRECTORIES": str(node)})

    def _share_checkpoints(
        self, places: Sequence[NodePlace], wishes: CheckpointWishes, warn: Callable[[str], None]
    ) -> None:
        folders = [Path(place.variables[CHECKPOINT_DIR]) for place in places]
        self._checkpoints = folders[MAIN_NODE]
        own = self._copies[MAIN_NODE] / wishes.own if wishes.own else None
        if own:
            checkpoint_folder.refuse_unless_a_folder(own)
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        self._locks.enter_context(sole_use_of(self._checkpoints))
        if self._checkpoints == wishes.resumed:  # so that this job can be resumed in turn
            (self.folder / CHECKPOINTS).symlink_to(os.path.relpath(wishes.resumed, self.folder))
        checkpoint_folder.fill_once(self._checkpoints, None, wishes.copied, own, warn)
        if wishes.own:
            for copy, folder in zip(self._copies, folders, strict=True):
                path = copy / wishes.own
                is_a_copy = path.parent.resolve().is_relative_to(copy)
                checkpoint_folder.link_to_checkpoints(path, folder, is_a_copy=is_a_copy)


def tidy_killed_jobs(root: Path) -> list[str]:
    """Does what they could not, and returns the lines that say so."""
    lines = []
    for file in sorted(root.glob(f"{RUNS}/*/{_FINGERPRINTS}")):
        with contextlib.suppress(OSError, ValueError), locked(file.parent) as is_ours:
            if is_ours:
                lines += [f"{file.parent.name} was killed: {e}" for e in _tidy(file.parent, root)]
    return lines


def _tidy(folder: Path, root: Path) -> list[str]:
    try:
        before = json.loads((folder / _FINGERPRINTS).read_text())
    except FileNotFoundError:  # the job removed its own folder
        return []
    lines = []
    for node in sorted(folder.glob("node-*"), key=lambda path: (len(path.name), path.name)):
        if node.is_symlink():
            continue
        kept = {_WORK: remove_unchanged(node / _WORK, before), _OUTPUT: [*_files(node / _OUTPUT)]}
        for leaf, names in kept.items():
            if names:
                some = ", ".join(n if n.isprintable() else ascii(n) for n in names[:_NAMES_SHOWN])
                lines.append(
                    f"{node.name.replace('-', ' ')} left {count(len(names), 'file')} in "
                    f"{_shown(node / leaf, root)}: {some}{', ...' * (len(names) > _NAMES_SHOWN)}"
                )
        _remove_if_empty(node / _OUTPUT, node)
    (folder / _FINGERPRINTS).unlink()
    _remove_if_empty(folder / CHECKPOINTS, folder, root / RUNS)
    return lines


def _files(folder: Path) -> Iterator[str]:
    for parent, _, names in sorted(os.walk(folder)):
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in sorted(names))


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _shown(path: Path, root: Path) -> Path:
    return path.relative_to(root) if path.is_relative_to(root) else path
