"""`batchgang shared get`: the job uploads the files as its outputs, and they are downloaded."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from batchgang.notices import Notices
from batchgang.shared.job import SharedJob
from batchgang.shared.on_node import FILE, FILES, FOLDER, LINK, OTHER
from batchgang.shared.paths import names_a_folder, under_shared
from batchgang.watch.outputs.summary import some_of, summarise, total_size, visible
from batchgang.watch.outputs.transfer import Transfer, stored_under
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.output_keys import key_of
from batchgang_runtime.model.output_tree import Placed, Stored, plan_download
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import SHARED_PATH


def get_files(job: SharedJob, path: str, to: str, overwrite: bool) -> int:
    """Returns the exit code: 0 only if every file is now here."""
    path, terminal = under_shared(path), Terminal()
    name = PurePosixPath(SHARED_PATH, path).name
    copy = Path(to, name) if names_a_folder(to) else Path(to)
    _refuse_unless_writable(copy)
    job.plan("get")
    job.send_request({"path": path})
    entries = job.run()["entries"]

    folder = copy
    if entries[0]["kind"] != FOLDER:
        copy = copy / name if copy.is_dir() and not names_a_folder(to) else copy
        folder, entries[0]["path"] = copy.parent, copy.name
    prefix, bucket = job.outputs_prefix + FILES, job.place.bucket
    stored = {each.key.removeprefix(prefix): each for each in stored_under(job.aws, bucket, prefix)}
    terminal.say(f"a copy stays in s3://{bucket}/{prefix}, where it is billed until it is deleted")
    files = place_files(entries, stored)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with Notices().progress("downloading", total_size(files)) as advance:
            transfer = Transfer(job.aws, bucket, folder.resolve(), overwrite, advance)
            not_made = ["/".join(each) for each in _folders(entries) if not _make(transfer, each)]
            done = transfer.run(files)
    except OSError as error:
        raise ConfigError(f"cannot make {visible(str(folder))}: {error.strerror}") from None
    code = summarise(done, folder, "Pass --overwrite, or name another place.")
    if not_made:
        terminal.error(f"error: these folders could not be made:\n{some_of(not_made)}")
        code = 1
    if special := [each["path"] for each in entries if each["kind"] == OTHER]:
        terminal.warn(f"left out, as they are no files, folders or links:\n{some_of(special)}")
    if lost := [e["path"] for n, e in enumerate(entries) if _travels(e) and str(n) not in stored]:
        terminal.error(some_of(lost))
        raise job.failure(
            f"{count(len(lost), 'file')}, named above, did not come: "
            "the job was cut short, or another removed them meanwhile"
        )
    return code


def place_files(entries: list[dict[str, Any]], stored: Mapping[str, Stored]) -> list[Placed]:
    """Gives the numbered objects their paths, by the rules for a job's outputs."""
    sources = {
        f"node-0/{key_of(entry['path'], is_link=entry['kind'] == LINK)}": stored[str(number)]
        for number, entry in enumerate(entries)
        if str(number) in stored
    }
    named = (replace(source, key=key) for key, source in sources.items())
    files = plan_download(named, "", 0, sys.platform != "linux", sys.platform)
    return [replace(file, source=sources[file.source.key]) for file in files]


def _folders(entries: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """Returns the folders to make, empty ones too, named by the same rules as the files."""
    paths = (each["path"] for each in entries[1:] if each["kind"] == FOLDER)
    inside = (Stored(f"node-0/{key_of(path)}/-", 1, "") for path in paths)
    return [file.parts[:-1] for file in plan_download(inside, "", platform=sys.platform)]


def _make(transfer: Transfer, folder: tuple[str, ...]) -> bool:
    try:
        return transfer.make_folder(folder)
    except OSError:
        return False


def _travels(entry: dict[str, Any]) -> bool:
    return entry["kind"] in (FILE, LINK)


def _refuse_unless_writable(copy: Path) -> None:
    """Raises ConfigError if the copy could not be written. Call it before starting a paid job."""
    way = (copy, *copy.absolute().parents) if os.path.isdir(copy) else copy.absolute().parents  # noqa: PTH112
    nearest = next(each for each in way if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(
            f"{visible(str(nearest))} is not a folder that you can write to", "Name another place."
        )
