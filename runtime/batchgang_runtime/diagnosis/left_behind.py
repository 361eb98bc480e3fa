"""Words for the files that a job made and that do not come back."""

from collections.abc import Sequence

from batchgang_runtime.model.phrases import count, size
from batchgang_runtime.protocol.files import (
    CREDENTIALS,
    OUTER_LINK,
    OVER_THE_LIMIT,
    UNREADABLE,
    LeftBehind,
)

_MOST_NAMED = 5
_WHY = {
    OVER_THE_LIMIT: "The working folder's new files are over the limit: name those to keep with "
    "--output, or raise --output-limit.",
    CREDENTIALS: "A file of such a name may hold credentials: name it with --output to keep it.",
    OUTER_LINK: "A link that leads elsewhere is not followed: name it with --output to keep what "
    "it leads to.",
    UNREADABLE: "Such a file cannot be read, or its path is too long for S3.",
}


def describe_left_behind(alike: Sequence[LeftBehind]) -> str:
    """For files that stay behind for one reason, on one node or on several."""
    files, size_bytes = sum(each.files for each in alike), sum(each.size_bytes for each in alike)
    names = list(dict.fromkeys(name for each in alike for name in each.largest))
    is_all = len(names) <= _MOST_NAMED and all(len(each.largest) == each.files for each in alike)
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:_MOST_NAMED])
    amount = count(files, "file") + (f" ({size(size_bytes)})" if size_bytes else "")
    verb = "stays" if files == 1 else "stay"
    return (
        f"{amount} {verb} behind: {shown}{'' if is_all else ' and more'}. {_WHY[alike[0].reason]}"
    )
