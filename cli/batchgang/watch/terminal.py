"""Prints text that jobs wrote. It stays text: no control code in it reaches the terminal."""

import io
import json
import os
import re
import sys
from typing import TextIO

from batchgang_runtime.model import tags
from batchgang_runtime.model.verdict import Verdict, render

_STYLE = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]")  # colours and cursor moves say nothing in a log
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Keeps tabs and new lines."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _STYLE.sub("", text))


class Terminal:
    def __init__(self) -> None:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._out, self._errors = sys.stdout, sys.stderr
        self._coloured = [each for each in (self._out, self._errors) if each.isatty() and not plain]
        if isinstance(self._out, io.TextIOWrapper):
            self._out.reconfigure(errors="backslashreplace")

    def out(self, text: str) -> None:
        self._write(self._out, text)

    def error(self, text: str) -> None:
        self.flush()  # keeps the order where both streams go to one place
        self._write(self._errors, text)

    def say(self, text: str) -> None:
        self.error(_tagged(tags.MAIN, text))

    def warn(self, text: str) -> None:
        self.say(tags.WARNING + text)

    def verdict(self, verdict: Verdict, time_use: str = "") -> None:
        self.error(_tagged(tags.VERDICT, render(verdict, time_use)))

    def json(self, data: object, indent: int | None = 2) -> None:
        self._out.write(json.dumps(data, indent=indent) + "\n")

    def flush(self) -> None:
        self._out.flush()

    def _write(self, stream: TextIO, text: str) -> None:
        text = harmless(text)
        if stream in self._coloured:
            text = tags.coloured(text.encode()).decode()
        stream.write(text + "\n")


def _tagged(tag: str, text: str) -> str:
    return tag + text.replace("\n", "\n" + tag)
