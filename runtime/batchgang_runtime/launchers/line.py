"""A launch line, taken apart as its launcher's own parser would. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from batchgang_runtime.model.phrases import shorten


@dataclass(frozen=True)
class Grammar:
    """Names are spelled with underscores. A flag that is not a switch takes one value."""

    switches: Collection[str]
    known_values: Collection[str]  # the flags with a value that we read or replace
    aliases: Mapping[str, str] = field(default_factory=dict)
    abbreviations: bool = True  # argparse takes --nproc for --nproc_per_node

    def name_of(self, spelling: str) -> str:
        name = spelling.lstrip("-").replace("-", "_")
        known = [*self.switches, *self.known_values, *self.aliases]
        if self.abbreviations and spelling.startswith("--") and name not in known:
            meant = {self.aliases.get(each, each) for each in known if each.startswith(name)}
            name = meant.pop() if len(meant) == 1 else name
        return self.aliases.get(name, name)


@dataclass(frozen=True)
class Flag:
    name: str
    value: str
    words: tuple[str, ...]  # as typed

    def __str__(self) -> str:
        return shorten(" ".join(self.words), 120)


@dataclass(frozen=True)
class Line:
    head: tuple[str, ...]  # up to the launcher's name
    flags: tuple[Flag, ...]
    script: tuple[str, ...]  # and its arguments

    def flag(self, name: str) -> Flag | None:
        """The last one wins, as in argparse."""
        return next((each for each in reversed(self.flags) if each.name == name), None)

    def rebuilt(
        self, *, drop: Collection[str], add: Sequence[str], script_flags: Sequence[str] = ()
    ) -> list[str]:
        kept = [word for each in self.flags if each.name not in drop for word in each.words]
        at = 2 if self.script[0] == "--" else 1
        return [*self.head, *add, *kept, *self.script[:at], *script_flags, *self.script[at:]]


def parse_line(command: Sequence[str], at: int, grammar: Grammar) -> Line:
    """The launcher's arguments begin `at` that word."""
    head, flags = tuple(command[:at]), []
    while at < len(command) and command[at].startswith("-") and command[at] != "--":
        flags.append(_parse_flag(command[at], "".join(command[at + 1 : at + 2]), grammar))
        at += len(flags[-1].words)
    return Line(head, tuple(flags), tuple(command[at:]))


def _parse_flag(word: str, following: str, grammar: Grammar) -> Flag:
    spelling, equals, value = word.partition("=")
    if not word.startswith("--") and len(spelling) > 2:  # -t3
        spelling, equals, value = word[:2], "=", word[2:]
    name = grammar.name_of(spelling)
    if equals or name in grammar.switches:
        return Flag(name, value, (word,))
    # A later version's switch must not swallow the next flag, or the script.
    looks_like_no_value = following.startswith("--") or following.endswith(".py")
    if name not in grammar.known_values and looks_like_no_value:
        return Flag(name, "", (word,))
    return Flag(name, following, (word, following))
