"""Reads the text files that users write."""

import codecs
from pathlib import Path

from batchgang_runtime.model.errors import ConfigError

SAVE_AS_UTF_8 = "Save the file as UTF-8."


def read_text(path: Path, errors: str = "strict") -> str:
    """Reads what Windows editors and PowerShell save the same as a clean file."""
    try:
        raw = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot be read ({getattr(error, 'strerror', error)})") from None
    try:
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ConfigError(f"line {line} is not UTF-8", SAVE_AS_UTF_8) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
