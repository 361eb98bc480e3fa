"""Keeps secrets out of a verdict, which is stored and passed around."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote

from batchgang_runtime.model.phrases import CUT

_SHORTEST_SECRET, _SHORTEST_PART = 4, 8
TELLING_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|_KEY(_|$)", re.IGNORECASE)


def without_secrets(text: str, environ: Mapping[str, str], inherited: Mapping[str, str]) -> str:
    """Puts ${NAME} in the place of a value. Any variable that the job has added may be a secret."""
    names = {
        spelling: name
        for name, value in environ.items()
        if inherited.get(name) != value or TELLING_NAME.search(name)
        for piece in (value, *value.splitlines())
        if len(piece.strip()) >= _SHORTEST_SECRET
        for spelling in _spellings(piece)
    }
    if not names:
        return text
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    text = re.sub(values, lambda found: f"${{{names[found[0]]}}}", text)
    if CUT in text:  # a long text may have been shortened in the middle of a value
        for spelling, name in names.items():
            for length in range(min(len(spelling), len(text)), _SHORTEST_PART - 1, -1):
                text = text.replace(spelling[:length] + CUT, f"${{{name}}}{CUT}")
                text = text.replace(CUT + spelling[-length:], f"{CUT}${{{name}}}")
    return text


def _spellings(value: str) -> tuple[str, ...]:
    """As it is, and as it stands in a URL, or between the quotes of Python, JSON or a shell."""
    raw = value.encode(errors="replace")
    in_url = quote(raw), quote(raw, safe="")
    # Python escapes a ' only if the text has a " too.
    in_python = repr(value)[1:-1], repr(f'"{value}')[2:-1], repr(raw)[2:-1], repr(b'"' + raw)[3:-1]
    return value, *in_url, *in_python, json.dumps(value)[1:-1], value.replace("'", "'\"'\"'")
