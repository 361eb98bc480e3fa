"""Makes a folder of the script's own lead somewhere else, losing nothing that it holds."""

import os
import shutil
from pathlib import Path

_DRAFT = ".batchgang-draft"


def copy_missing(source: Path, target: Path) -> list[str]:
    """Copies what `target` lacks, with its times and links. A file appears only once it is whole.

    Returns the paths of the files that `target` already had. Raises OSError.
    """
    kept = []
    target.mkdir(parents=True, exist_ok=True)
    for entry in sorted(source.iterdir()):
        there, draft = target / entry.name, target / _DRAFT
        if (
            entry.is_dir()
            and not entry.is_symlink()
            and (there.is_dir() or not os.path.lexists(there))
        ):
            kept += [f"{entry.name}/{name}" for name in copy_missing(entry, there)]
            shutil.copystat(entry, there)  # a script may take the newest folder by its time
        elif os.path.lexists(there):
            kept.append(entry.name)
        elif entry.is_symlink():
            there.symlink_to(entry.readlink())
        elif entry.is_file() and entry.name != _DRAFT:
            shutil.copy2(entry, draft)
            draft.replace(there)
    return kept


def replace_with_link(path: Path, target: Path) -> None:
    """Only for a copy of the user's folder that is ours to change. Raises OSError."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
