"""Makes the folder that --checkpoints names be the job's checkpoint folder, and fills that."""

import os
from collections.abc import Callable
from pathlib import Path

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count
from batchgang_runtime.system.folder_links import copy_missing, replace_with_link


def refuse_unless_a_folder(own: Path) -> None:
    if own.exists() and not own.is_dir():
        raise ConfigError(f"--checkpoints is {own.name}, which is a file", "Name a folder.")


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
    own = own if own and own.is_dir() and not own.is_symlink() and any(own.iterdir()) else None
    if not (earlier or own) or (mark and mark.exists()):
        return
    if earlier:
        if not earlier.is_dir():
            raise ConfigError(f"{earlier}, which --from would copy, is gone", "Name another job.")
        copy_missing(earlier, folder)
    if own and own.resolve() != folder and (kept := copy_missing(own, folder)):
        warn(
            f"the checkpoint folder already has {count(len(kept), 'file')} of the uploaded "
            f"{own.name}, such as {kept[0]}; the job uses the checkpoint folder's"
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
            f"--checkpoints is {own.name}, but the checkpoint folder is {folder}",
            "Unset BATCHGANG_CHECKPOINT_DIR, or leave --checkpoints out.",
        )
    replace_with_link(own, folder)
