"""`batchgang shared ls`."""

from datetime import datetime, timezone
from typing import Any

from rich.filesize import decimal

from batchgang.shared.job import SharedJob
from batchgang.shared.on_node import FOLDER, LINK
from batchgang.shared.paths import in_full, under_shared
from batchgang.watch.outputs.summary import visible
from batchgang.watch.terminal import Terminal

_FIELDS = ("path", "kind", "size", "size_is_whole", "target")


def list_folder(job: SharedJob, path: str, recursive: bool, as_json: bool) -> None:
    path = under_shared(path)
    job.plan("ls")
    job.send_request({"path": path, "recursive": recursive})
    entries, terminal = job.run()["entries"], Terminal()
    if as_json:
        terminal.json([_facts(entry) for entry in entries])
        return
    for entry in entries:
        terminal.out(_row(entry))
    if not entries:
        terminal.error(f"{in_full(path)} is empty.")
    if not all(entry["size_is_whole"] for entry in entries):
        terminal.say("there was no time to count all the files of the folders marked >")


def _facts(entry: dict[str, Any]) -> dict[str, Any]:
    modified = _modified(entry).isoformat(timespec="seconds")
    return {**{name: entry[name] for name in _FIELDS}, "modified": modified}


def _row(entry: dict[str, Any]) -> str:
    size, name = ">" * (not entry["size_is_whole"]) + decimal(entry["size"]), entry["path"]
    if entry["kind"] == LINK:
        size, name = "link", f"{name} -> {entry['target']}"
    elif entry["kind"] == FOLDER:
        name += "/"
    return f"{size:>10}  {_modified(entry).astimezone():%Y-%m-%d %H:%M}  {visible(name)}"


def _modified(entry: dict[str, Any]) -> datetime:
    return datetime.fromtimestamp(entry["modified"], timezone.utc)
