"""Guesses which parts of a job's command and variables are secrets, and hides them. No I/O."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from batchgang_runtime.diagnosis.secret_values import TELLING_NAME

HIDDEN = "HIDDEN"
_SHORTEST = 4  # a shorter value would also be found inside other words
_MORE_NAMES = re.compile(r"APIKEY|SIGNATURE|(^|_)(PASS|PWD|AUTH)$", re.IGNORECASE)
_NUMBER = re.compile(r"[\d.e_-]{0,9}|true|false", re.IGNORECASE)  # as in MAX_TOKENS=2048
# A name and its value: --token X, token=X and "token": "X".
_NAMED = re.compile(
    r"""(?<![\w-])(?=(--[\w-]+[= ]|[\w-]+=|[\w-]+": ?)("[^"]*"|'[^']*'|[^\s;&|-][^\s;&|]*))"""
)
_TOKEN_PREFIX = r"(?:hf_|ghp_|github_pat_|sk-|xox[bp]-)"
_BY_SHAPE = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # a URL's user and password
    r"|(?<=Bearer )[\w.~+/=-]+"
    rf"|\b{_TOKEN_PREFIX}[\w-]{{20,}}"
)


def secrets_in(command: Sequence[str], variables: Mapping[str, str]) -> set[str]:
    flags = (
        (before if re.fullmatch(r"--[\w-]+", before) and not word.startswith("-") else "", word)
        for before, word in pairwise(["", *command])
    )
    found = (each for pair in (*flags, *variables.items()) for each in _secrets_of(*pair))
    return {each for each in found if len(each) >= _SHORTEST}


def hidden(text: str, secrets: Iterable[str]) -> str:
    for each in sorted(secrets, key=len, reverse=True):
        text = text.replace(each, HIDDEN)
    return text


def hiding(secrets: Collection[str]) -> Callable[[str], str]:
    """For a rank's error, which often quotes the command's arguments, or a request's token."""
    return lambda text: hidden(text, {*secrets, *filter(is_a_token, re.findall(r"[\w-]+", text))})


def is_a_token(text: str) -> bool:
    """It asks for a long unbroken run, as the name of a secret may begin as a token does."""
    return bool(re.match(_TOKEN_PREFIX, text) and re.search("[A-Za-z0-9]{20}", text))


def _secrets_of(name: str, value: str) -> Iterator[str]:
    for each, text in ((name, value), *((k, v.strip("\"'")) for k, v in _NAMED.findall(value))):
        plain = each.rstrip('=": ').replace("-", "_")
        is_telling = TELLING_NAME.search(plain) or _MORE_NAMES.search(plain)
        if is_telling and not _NUMBER.fullmatch(text):
            yield text
    yield from _BY_SHAPE.findall(value)
