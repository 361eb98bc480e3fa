"""Makes the folder that --checkpoints names be the job's checkpoint folder, and fills that."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import CHECKPOINT_DIR
from batchgang_runtime.system.folder_links import copy_missing, replace_with_link


def refuse_unless_a_folder(own: Path) -> None:
    if own.exists() and not own.is_dir():
        raise ConfigError(f"--checkpoints is {_shown(own)}, which is a file", "Name a folder.")


def is_ours_to_replace(own: Path, workspace: Path, lasting: Iterable[str]) -> bool:
    """Whether `own` is part of the upload or the image, and not of a `lasting` file system."""
    place = own.parent.resolve() / own.name
    if place.is_relative_to(workspace):
        return True
    mounts = [Path(each).resolve() for each in lasting]
    overlaps = any(place.is_relative_to(each) or each.is_relative_to(place) for each in mounts)
    return not overlaps and not os.path.ismount(place)


def fill_once(
    folder: Path,
    mark: Path | None,
    earlier: Path | None,
    own: Path | None,
    warn: Callable[[str], None],
) -> None:
    """Copies in an `earlier` job's checkpoints, and what the script's `own` folder came with.

    `mark` says that this is done, or a later attempt would bring back what the script has deleted.
    """
    own = own if own and own.is_dir() and any(own.iterdir()) else None
    if not (earlier or own) or (mark and mark.exists()):
        return
    if earlier:
        if not earlier.is_dir():
            raise ConfigError(f"{earlier}, which --from would copy, is gone", "Name another job.")
        copy_missing(earlier, folder)
    if own and not folder.is_relative_to(own.resolve()) and (kept := copy_missing(own, folder)):
        warn(
            f"the checkpoint folder already has {count(len(kept), 'file')} of the uploaded "
            f"{_shown(own)}, such as {kept[0]}; the job uses the checkpoint folder's"
        )
    if mark:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def link_to_checkpoints(own: Path, folder: Path, *, is_a_copy: bool) -> None:
    """Unless the working folder `is_a_copy`, nothing that the user has there is replaced."""
    if Path(os.path.realpath(own)) == folder:
        return
    if not is_a_copy:
        raise ConfigError(
            f"--checkpoints is {_shown(own)}, but the checkpoint folder is {folder}",
            f"Unset {CHECKPOINT_DIR}, or leave --checkpoints out.",
        )
    replace_with_link(own, folder)


def is_another_folder(own: Path, folder: Path) -> bool:
    return own.is_dir() and os.path.realpath(own) != os.path.realpath(folder)


def _shown(own: Path) -> str:
    return os.path.relpath(own)
