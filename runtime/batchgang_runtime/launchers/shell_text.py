"""Reads shell text just far enough to see which programs it starts. It runs nothing. No I/O.

What it cannot work out keeps its `$`.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
# The choices in double quotes exclude each other, or a quote that never closes would take for ever.
_QUOTED = rf"""\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|{_SUBSTITUTION}|\$(?!\()|[^"\\$`])*\""""
_ARRAY = r"\w+\+?=\([^()]*\)"
_TOKEN = re.compile(
    r"(?P<skipped>[ \t\r]+|\\\r?\n|#[^\n]*|\(\([^()]*\)\))"
    r"|<<-?[ \t]*\\?['\"]?(?P<document>\w+)['\"]?"
    r"|(?P<duplicate>\d*[<>]&[\d-]+)|(?P<redirection>(?:\d*|&)(?:<<<|>>?\|?|<))"
    r"|(?P<operator>&&|\|\||\|&|;;|[;&|()\n])"
    rf"|(?P<word>{_ARRAY}|(?:{_QUOTED}|\\[^\r\n]|{_SUBSTITUTION}|\$\{{[^}}]*\}}|[^\s;&|()<>'\"\\])+)",
    re.DOTALL,
)
_VARIABLE = re.compile(r"'[^']*'|\$(?:(\w+)|\{(\w+)(?:\[[@*]\])?(?::?[-=]([^{}]*))?\})")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENS, _CLOSES = ("if", "case", "for", "while", "until", "{"), ("fi", "esac", "done", "}")
_LEADS = (*_OPENS, "then", "elif", "else", "do", "!")
_TESTS = ("if", "elif", "while", "until")
_DECLARES = ("export", "local", "declare", "readonly")
_LONGEST_VALUE = 20_000


@dataclass(frozen=True)
class ShellCommand:
    words: tuple[str, ...]
    is_certain: bool = True  # no condition, loop or function stands around it
    is_tested: bool = False  # as by `if` or `||`
    in_background: bool = False
    is_captured: bool = False  # as in $(...)
    folder: str = ""  # where the script has gone with `cd`, as far as that is known


def commands_in(
    text: str, known: Mapping[str, str | None], matters: Callable[[Sequence[str]], bool]
) -> list[ShellCommand]:
    """`known` has the values of variables; None for one that is set, but to what we cannot tell.

    Of several values that a variable may have, one that `matters` is taken, and else none.
    """
    values = dict(known)
    found: list[ShellCommand] = []
    for command in _split(text):
        for inner in (m[0] for word in command.words for m in re.finditer(_SUBSTITUTION, word)):
            inner = inner.removeprefix("$(").removesuffix(")").strip("`")
            found += (replace(c, is_captured=True) for c in commands_in(inner, values, matters))
        words = command.words[command.words[0] in _DECLARES :]
        if all(map(_ASSIGNMENT.fullmatch, words)):
            for word in words:
                _assign(word, values, matters, is_certain=command.is_certain)
        elif expanded := tuple(part for word in words for part in _expand(word, values)):
            found.append(replace(command, words=expanded))
    return found


def _split(text: str) -> Iterator[ShellCommand]:
    words: list[str] = []
    documents: list[str] = []
    at = depth = 0
    is_tested = follows_a_test = is_a_target = may_have_ended = False
    text += "\n"
    while at < len(text):
        token = _TOKEN.match(text, at)
        kind, at = (token.lastgroup, token.end()) if token else (None, at + 1)
        said = token[kind] if token and kind else ""
        if kind == "document":
            documents.append(said)
        elif kind == "redirection":
            is_a_target = True
        elif kind == "word" and is_a_target:
            is_a_target = False
        elif kind == "word" and said == "{" and words[:1] == ["function"]:
            words, depth = [], depth + 1
        elif kind == "word" and not words and said in (*_LEADS, *_CLOSES):
            depth = max(depth + (said in _OPENS) - (said in _CLOSES), 0)
            is_tested |= said in _TESTS
        elif kind == "word":
            words.append(said)
        elif kind == "operator":
            if words:
                is_certain = not depth and not follows_a_test and not may_have_ended
                may_have_ended |= words in (["exit"], ["exit", "0"]) or (
                    words[0] == "exec" and len(words) > 1
                )
                yield ShellCommand(tuple(words), is_certain, is_tested or said == "||", said == "&")
                follows_a_test = said == "||" or (said == "&&" and words[0] != "cd")
            words, is_tested, is_a_target = [], False, False
            while said == "\n" and documents:
                end = re.compile(rf"^\s*{documents.pop(0)}\s*?$", re.MULTILINE).search(text, at)
                at = end.end() if end else len(text)


def _assign(
    word: str,
    values: dict[str, str | None],
    matters: Callable[[Sequence[str]], bool],
    *,
    is_certain: bool,
) -> None:
    name, adds, text = _ASSIGNMENT.findall(word)[0]
    if text.startswith("("):
        parts = [each for command in _split(text[1:-1]) for each in command.words]
    else:
        parts = [text]
    value = " ".join(part for each in parts for part in _expand(each, values))
    if adds:
        value = f"{values.get(name) or ''} {value}"
    if (is_certain or matters(value.split())) and len(value) < _LONGEST_VALUE:
        values[name] = value
    elif not matters((values.get(name) or "").split()):
        values[name] = None


def _expand(word: str, values: Mapping[str, str | None]) -> list[str]:
    def value_of(found: re.Match[str]) -> str:
        name, default = found[1] or found[2], found[3]
        value = values.get(name, default) if name else None
        return found[0] if value is None else value or default or ""

    text = _VARIABLE.sub(value_of, word).replace("\\\n", "")
    if word.startswith('"${') and word.endswith('[@]}"'):
        text = text.strip('"')
    if re.search(_SUBSTITUTION, text) and not _VARIABLE.fullmatch(word):
        return [text.strip('"')]
    try:
        return shlex.split(text)
    except ValueError:
        return [text]
