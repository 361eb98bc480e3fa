"""Tells how a download went. Files' names stay text."""

from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from batchgang.watch.outputs.transfer import Done, Result
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.output_tree import Placed
from batchgang_runtime.model.phrases import count


def summarise(done: list[Done], folder: Path, if_different: str) -> int:
    """Returns the exit code: 0 only if the folder now holds every file."""

    def files(result: Result) -> list[Placed]:
        return [each.file for each in done if each.result is result]

    terminal = Terminal()
    if renamed := [each.file.path for each in done if each.file.instead_of]:
        terminal.say("different files have one name, so these have their node's too:")
        terminal.error(some_of(renamed))
    new, old = files(Result.DOWNLOADED), files(Result.ALREADY_THERE)
    links = (each.path for each in (*new, *old) if each.is_link)
    if dangling := [path for path in links if not (folder / path).exists()]:
        terminal.warn("what these links lead to was not downloaded:")
        terminal.error(some_of(dangling))
    also = f"; {len(old)} already there" if old else ""
    what = f"{count(len(new), 'file')} ({decimal(total_size(new))})"
    terminal.out(f"Downloaded {what} to {visible(str(folder))}{also}")
    if differing := files(Result.DIFFERS):
        terminal.error(f"error: kept what was there, in place of {count(len(differing), 'file')}:")
        terminal.error(some_of(each.path for each in differing))
        terminal.error(if_different)
    if failed := [each for each in done if each.result is Result.FAILED]:
        terminal.error(f"error: {count(len(failed), 'file')} could not be written:")
        terminal.error(some_of(f"{each.file.path}: {each.why}" for each in failed))
    return 1 if differing or failed else 0


def some_of(names: Iterable[str], most: int = 10) -> str:
    """The first few, indented, one to a line."""
    listed = sorted(names)
    more = [f"and {len(listed) - most} more"] if len(listed) > most else []
    return "\n".join(f"  {visible(name)}" for name in (*listed[:most], *more))


def visible(name: str) -> str:
    """On one line, with every character that a terminal would act on or hide spelled out."""
    if name.isprintable():
        return name
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def total_size(files: Iterable[Placed]) -> int:
    return sum(file.source.size for file in files)
