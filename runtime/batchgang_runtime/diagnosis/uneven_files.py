"""Whether ranks failed or fell out of step because only some nodes have a file.

A script that was written for one machine takes it for granted that all ranks see what one wrote.
"""

import re
from collections.abc import Mapping, Sequence

from batchgang_runtime.diagnosis import blame
from batchgang_runtime.diagnosis.events import Event
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import UNEVEN_FILES, Cause, Note, Verdict
from batchgang_runtime.protocol.files import FilesSeen

_OUT_OF_STEP = (
    Cause.HANG,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.SHAPES_DIFFER,
    Cause.RANK_LEFT_EARLY,
    Cause.RANK_STOPPED_ANSWERING,
)
_MOST_PATHS, _LAST_LINES = 20, 3
_WORD = r"[\w./@+=~-]{1,300}"
# A bare word is a path only where the error says so: "timed out" does not name the folder `out`.
_PATH = re.compile(
    rf"""['"`]([^'"`\n]{{1,300}})['"`]|({_WORD}): No such file"""
    rf"|\b(?:at|in|from|directory|file) ({_WORD})|((?=\S*[./]\w){_WORD})"
)
# What rank 0 writes in every job, and no rank reads.
_LOGS = re.compile(
    r"(^|/)(\w*logs?|wandb|mlruns|runs|tensorboard|tb|\.hydra|core)(/|$)|\.(log|out|err|csv|png)$"
    r"|tfevents"
)
_FIX = (
    "Each node has a working folder of its own. Name a folder that all must see with "
    "--checkpoints{folder}, bring data with --data, or use /shared."
)


def may_be_about_files(verdict: Verdict) -> bool:
    return verdict.cause is Cause.RANK_FAILED or verdict.cause in _OUT_OF_STEP


def paths_in_error(
    verdict: Verdict, events: Sequence[Event], working_folders: Mapping[int, str]
) -> tuple[str, ...]:
    """What may be paths in the culprit's error, relative to its working folder where they are."""
    ended = blame.culprits_exit(verdict, events)
    if verdict.cause is not Cause.RANK_FAILED or ended is None:
        return ()
    lines = ended.report.evidence.splitlines()[-_LAST_LINES:]
    text = "\n".join([ended.report.error, *(each for each in lines if not each.startswith(" "))])
    words = (next(filter(None, groups)).rstrip("./") for groups in _PATH.findall(text))
    folder = working_folders.get(ended.node, "").rstrip("/") + "/"
    paths = (word.removeprefix(folder).removeprefix("./") for word in words)
    return tuple(dict.fromkeys(filter(None, paths)))[:_MOST_PATHS]


def uneven_files_note(verdict: Verdict, seen: Mapping[int, FilesSeen]) -> Note | None:
    seen = {node: each for node, each in seen.items() if each.is_known}
    culprits = {each.node for each in verdict.culprits}
    if not culprits or not culprits < seen.keys() or not may_be_about_files(verdict):
        return None
    if verdict.cause is Cause.RANK_FAILED:
        return _lacks_what_it_named(min(culprits), seen)
    return _splits_the_gang(culprits, seen)


def _lacks_what_it_named(culprit: int, seen: Mapping[int, FilesSeen]) -> Note | None:
    own = seen[culprit].found
    for path in sorted({path for each in seen.values() for path in each.found}, key=len)[::-1]:
        richer = [
            node for node, each in seen.items() if each.found.get(path, -1) > own.get(path, -1)
        ]
        if richer:
            how = "has only a part of" if path in own else "does not have"
            has = "has" if len(richer) == 1 else "have"
            return _note(
                f"Node {culprit} {how} {path}, which {numbered('node', richer)} {has}.", path
            )
    return None


def _splits_the_gang(culprits: set[int], seen: Mapping[int, FilesSeen]) -> Note | None:
    """Looks for a file that is on exactly the culprits' nodes, or on exactly the others."""
    # Numbers are left out, as each rank may write a file of its own under its number.
    kinds = {node: {re.sub(r"\d+", "0", path) for path in each.made} for node, each in seen.items()}
    for side in (seen.keys() - culprits, culprits):
        others = seen.keys() - side
        if not all(seen[node].is_whole for node in others):
            continue
        only_here = set.intersection(*(kinds[node] for node in side)).difference(
            *(kinds[node] for node in others)
        )
        for path in seen[min(side)].made:
            if re.sub(r"\d+", "0", path) in only_here and not _LOGS.search(path):
                return _note(
                    f"The job wrote {path} only on {numbered('node', side)}. If the script looks "
                    "for it, that is why its ranks went different ways.",
                    path,
                )
    return None


def _note(finding: str, path: str) -> Note:
    top = path.partition("/")[0]
    folder = f" {top}" if "/" in path and top not in ("", "..") else " DIR"
    text = f"{finding} {_FIX.format(folder=folder)}"
    return Note(UNEVEN_FILES, text if text.isprintable() else ascii(text)[1:-1])
