"""Runs in a launcher that the command has started, before that has read its arguments."""

import atexit
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

from batchgang_runtime.in_rank.channel import report_end
from batchgang_runtime.launchers.hidden import fit_hidden, objection
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.launches import begin_launch, rank_variables
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.launchers.topology import Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED, as_shell
from batchgang_runtime.protocol.groups import LaunchEnded, Reached, Refusal
from batchgang_runtime.protocol.wire import Send


def fit_this_launcher(topology: Topology, tell: Send) -> None:
    own_words = len(sys.orig_argv) - len(sys.argv) + 1
    sys.argv[1:] = _fitted(sys.orig_argv, topology, tell)[own_words:]


def fit_accelerate_calls(launch_module: ModuleType, topology: Topology, tell: Send) -> None:
    """A front end such as TRL's calls `accelerate launch` in its own process."""
    new_parser = launch_module.launch_command_parser

    def launch_command_parser(*arguments: Any, **keywords: Any) -> Any:
        parser = new_parser(*arguments, **keywords)
        parse = parser.parse_args

        def parse_args(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
            words = ["accelerate-launch", *(sys.argv[1:] if args is None else args)]
            return parse(_fitted(words, topology, tell)[1:], namespace)

        parser.parse_args = parse_args
        return parser

    launch_module.__dict__["launch_command_parser"] = launch_command_parser


def fit_torchrun_calls(run_module: ModuleType, topology: Topology, tell: Send) -> None:
    """Or it calls torchrun's `main`."""
    parse = run_module.parse_args

    def parse_args(args: Sequence[str] | None) -> Any:
        words = ["torchrun", *(sys.argv[1:] if args is None else args)]
        return parse(_fitted(words, topology, tell)[1:])

    run_module.__dict__["parse_args"] = parse_args


def run_as_a_rank(topology: Topology, tell: Send) -> NoReturn:
    """Starts this program again, as its node's only rank."""
    tell(Reached())
    topology = begin_launch(replace(topology, procs=1), sys.argv[0], tell)
    rank = subprocess.Popen(sys.orig_argv, env={**os.environ, **rank_variables(topology, 1, 0)})
    # The node takes a child with its parent's command for a worker, and does not signal it.
    signal.signal(signal.SIGTERM, lambda *_: rank.terminate())
    code = as_shell(rank.wait())
    report_end(LaunchEnded(sys.argv[0], code, topology.stops_at_failure))
    os._exit(code)


def _fitted(argv: Sequence[str], topology: Topology, tell: Send) -> Sequence[str]:
    if (launch := recognise(argv, Surroundings(os.environ))) is None:
        return argv
    try:
        fitted = fit_hidden(launch, topology, tell)
    except ConfigError as error:
        tell(message := objection(error, launch, topology))
        if isinstance(message, Refusal):
            os._exit(EXIT_MISCONFIGURED)  # SystemExit would be a fatal error this early
        return argv
    if topology.starts_launcher and not topology.in_launch:
        tell(Reached())
        _watch_exit(topology, launch.script_name, is_a_launch=fitted is not None)
    if fitted is None:
        return argv
    os.environ.update(fitted.variables)
    return fitted.argv


def _watch_exit(topology: Topology, what: str, *, is_a_launch: bool) -> None:
    """Exit handlers are not told the exit code."""
    pid, real_exit, code = os.getpid(), sys.exit, 0

    def exit_and_note(status: Any = None, /) -> NoReturn:
        nonlocal code
        code = status if isinstance(status, int) else int(status is not None)
        real_exit(status)

    def at_exit() -> None:
        if os.getpid() == pid:
            failure = code or int(hasattr(sys, "last_value"))
            report_end(LaunchEnded(what, failure, topology.stops_at_failure, is_a_launch))

    sys.exit = exit_and_note
    atexit.register(at_exit)
