"""Finds hidden launchers from outside, on Linux.

A shell script that replaces PYTHONPATH shuts out the code that would run inside the launcher.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from batchgang_runtime.launchers.command_words import find_program
from batchgang_runtime.launchers.hidden import objection, refuse_unless_true
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.launchers.topology import read_topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.variables import PROBE_SOCKET
from batchgang_runtime.protocol.groups import GroupWarning
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.scripts import RANK_STARTUP

_EARLY_S, _EARLY_INTERVAL_S, _INTERVAL_S = 30.0, 0.4, 3.0
_SHUT_OUT = (
    'the command replaces PYTHONPATH, so "cuda" means GPU 0 in every rank, and neither hangs nor '
    "unrelated copies are noticed. Extend it instead: PYTHONPATH=$PYTHONPATH:FOLDER"
)


async def scan_for_launchers(children: Children, tell: Send) -> None:
    """Runs from the start of the ranks until it is cancelled."""
    judged: set[int] = set()
    started_at = time.monotonic()
    while True:
        early = time.monotonic() - started_at < _EARLY_S
        await asyncio.sleep(_EARLY_INTERVAL_S if early else _INTERVAL_S)
        pythons = dict(_outermost_pythons(children))
        for pid in pythons.keys() - judged:
            with contextlib.suppress(OSError, ValueError, TypeError):  # gone, or not our variable
                _judge(pid, pythons[pid], tell)
        judged = set(pythons)


def _outermost_pythons(children: Children) -> Iterator[tuple[int, list[str]]]:
    """What a Python starts in turn may be an evaluation, long after the training."""
    under_python: set[int] = set()
    for process in children.family():
        if process.parent in under_python:
            under_python.add(process.pid)
        elif find_program(argv := _words(process.pid, "cmdline")).under_python:
            under_python.add(process.pid)
            yield process.pid, argv


def _judge(pid: int, argv: list[str], tell: Send) -> None:
    environ = dict(each.partition("=")[::2] for each in _words(pid, "environ"))
    topology = read_topology(environ)
    if not topology or RANK_STARTUP in environ.get("PYTHONPATH", ""):
        return
    if PROBE_SOCKET in environ and topology.world_size > 1:  # the probe was meant to run
        tell(GroupWarning("PYTHONPATH", _SHUT_OUT))
    there = Surroundings(environ, Path(f"/proc/{pid}/cwd").readlink())
    if not topology.launcher_fitted and (launch := recognise(argv, there)):
        try:
            refuse_unless_true(launch, topology)
        except ConfigError as error:
            tell(objection(error, launch, topology))


def _words(pid: int, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]
    except OSError:
        return []
