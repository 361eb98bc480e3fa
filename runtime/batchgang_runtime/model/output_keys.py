"""How an output's path is spelled in S3, below its node's prefix.

Most paths are their own key. A name that S3 or its listings would spoil is percent-encoded and
marked, and a symbolic link is a small marked object that holds its target.
"""

import os
import re
from urllib.parse import quote, unquote_to_bytes

_ENCODED, _LINK = ".batchgang-name", ".batchgang-link"
# Control characters, backslashes, bytes that are not UTF-8, and what would pass for our marks.
_ODD = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff\ufffe\uffff]|\.batchgang-(name|link)\Z")


def key_of(path: str, *, is_link: bool = False) -> str:
    names = (
        quote(os.fsencode(name)) + _ENCODED if _ODD.search(name) else name
        for name in path.split("/")
    )
    return "/".join(names) + _LINK * is_link


def read_key(key: str) -> tuple[list[str], bool]:
    """Returns the names in the path, and whether it is a link. Trust neither: a job wrote them."""
    names = [
        os.fsdecode(unquote_to_bytes(name.removesuffix(_ENCODED)))
        if name.endswith(_ENCODED)
        else name
        for name in key.removesuffix(_LINK).split("/")
    ]
    return names, key.endswith(_LINK)
