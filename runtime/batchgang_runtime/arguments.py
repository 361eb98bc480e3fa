"""The command line of `batchgang-node`."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from batchgang_runtime.model.bench_options import BENCH_OPTIONS
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import OPTIONS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message, f"See {self.prog} --help.")


def parse_arguments(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags as typed, and the command."""
    parser = _Parser(
        prog="batchgang-node",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT ...]",
        description="Runs one node of a job: joins the others, checks the network, "
        "starts COMMAND once per rank and supervises it.",
        epilog="Each option is also a variable: --join-timeout is BATCHGANG_JOIN_TIMEOUT.",
        allow_abbrev=False,
    )
    bench = parser.add_argument_group("the bandwidth test")
    bench.add_argument("--bench", action="store_true", help="Run it, in place of a command.")
    for group, options in ((parser, OPTIONS), (bench, BENCH_OPTIONS)):
        for option in options:
            if option.metavar:
                how = "append" if option.is_repeatable else "store"
                group.add_argument(
                    *option.flags, action=how, metavar=option.metavar, help=option.help
                )
            else:
                group.add_argument(*option.flags, action="store_true", help=option.help)
    flags, command = _split(argv)
    return vars(parser.parse_args(flags)), command


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    # argparse never sees the command: it would remove a `--` from it.
    takes_value = {flag for each in OPTIONS + BENCH_OPTIONS if each.metavar for flag in each.flags}
    for at, word in enumerate(argv):
        if word == "--":
            return list(argv[:at]), list(argv[at + 1 :])
        if not word.startswith("-") and not (at and argv[at - 1] in takes_value):
            return list(argv[:at]), list(argv[at:])
    return list(argv), []


def require_command(command: Sequence[str], program: str) -> None:
    if not command or not command[0]:
        raise ConfigError("no command to run", f"Put one after --: {program} -- python train.py")
