"""Watches, inside a rank, whether its script sets out to join the job's own process group."""

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from batchgang_runtime.in_rank.collectives import C10D
from batchgang_runtime.in_rank.imports import after_import
from batchgang_runtime.in_rank.step_watch import StepWatch
from batchgang_runtime.launchers.topology import TOPOLOGY, Topology, is_this_machine
from batchgang_runtime.model import stacks
from batchgang_runtime.model.phrases import count
from batchgang_runtime.protocol.groups import GroupWarning, Joining, Present
from batchgang_runtime.protocol.wire import Send

_WATCHED = ("MASTER_ADDR", "WORLD_SIZE", "RANK")


class JoinWatch:
    """Nothing that it does may raise into the script."""

    def __init__(self, topology: Topology, tell: Send) -> None:
        self._topology = topology
        self._tell = tell
        self._slot = None if topology.starts_own_workers else int(os.environ["RANK"])
        self._given = {name: os.environ.get(name, "") for name in _WATCHED}
        self._overwrites: dict[str, str] = {}
        self._has_joined = False

    def install(self) -> None:
        if self._slot is not None:
            self._tell(Present())
        # What a script sets for its launcher is corrected there.
        if self._topology.in_launch or not self._topology.starts_launcher:
            for name in filter(os.environ.__contains__, _WATCHED):
                self._doubt(name, self._given[name], "the command's wrapper")
        self._watch_variables()
        after_import(C10D, self._watch_joins)
        after_import("torch", StepWatch(self._tell, _place).install)

    def _watch_variables(self) -> None:
        putenv = os.putenv  # every write to os.environ goes through it

        @functools.wraps(putenv)
        def watched(key: Any, value: Any, /) -> None:
            putenv(key, value)
            with contextlib.suppress(Exception):
                name, text = os.fsdecode(key), os.fsdecode(value)
                if name in _WATCHED and text != self._given[name] and not self._has_joined:
                    self._overwrites[name] = f"{_place()} sets {name}={text[:100]}"
                    self._doubt(name, text, _place())

        os.putenv = watched

    def _doubt(self, name: str, value: str, place: str) -> None:
        """Only a warning as yet: the script may put the value back, or never use it."""
        if truth := _truth_against(name, value, self._topology):
            said = self._overwrites[name] = f"{place} sets {name}={value[:100]}"
            self._tell(
                GroupWarning(name, f"{said}, but {truth}. Remove that: batchgang sets {name}.")
            )

    def _watch_joins(self, c10d: ModuleType) -> None:
        original = c10d.init_process_group

        @functools.wraps(original)
        def init_process_group(*arguments: Any, **keywords: Any) -> Any:
            with contextlib.suppress(Exception):
                self._joining(inspect.signature(original).bind(*arguments, **keywords).arguments)
            return original(*arguments, **keywords)

        c10d.__dict__["init_process_group"] = init_process_group

    def _joining(self, arguments: Mapping[str, Any]) -> None:
        if self._has_joined or arguments.get("backend") == "fake":  # torch's, for dry runs
            return
        rank, world_size, host = group_asked_for(arguments, os.environ)
        flaw, certain = flaw_in_group(world_size, host, self._topology)
        evidence = "\n".join(self._overwrites.values())
        self._tell(Joining(rank, world_size, self._slot, _place(), flaw, certain, evidence))
        # What it starts from now on, such as an evaluation under torchrun, is its own affair.
        self._has_joined = True
        os.environ.pop(TOPOLOGY, None)
        if not flaw:  # the same goes for the later lines of its shell script
            self._topology.joined_mark.touch()


def group_asked_for(
    arguments: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[int, int, str | None]:
    """The rank, size and host that init_process_group will use. Raises where torch will too."""
    url = arguments.get("init_method") or "env://"

    def number(name: str) -> int:
        in_url = re.search(rf"[?&]{name}=(\d+)", url)
        given = arguments.get(name, -1)
        return int(given if given != -1 else in_url[1] if in_url else environ[name.upper()])

    host = None
    if tcp := re.match(r"tcp://(.*):\d+", url):
        host = tcp[1]
    elif url.startswith("env://") and arguments.get("store") is None:
        host = environ.get("MASTER_ADDR", "")
    return number("rank"), number("world_size"), host


def flaw_in_group(world_size: int, host: str | None, topology: Topology) -> tuple[str, bool]:
    """What is wrong with such a group, if anything, and whether that is certain."""
    ours = not topology.starts_own_workers
    if host is not None and (truth := _truth_against("MASTER_ADDR", host, topology)):
        flaw = f"looks for rank 0 at {host[:100]!r}, but {truth}"
        return flaw, ours or (is_this_machine(host) and world_size > 1)
    if truth := _truth_against("WORLD_SIZE", str(world_size), topology):
        return f"forms a group of {world_size}, but {truth}", ours
    return "", ours


def _truth_against(name: str, value: str, topology: Topology) -> str:
    if name == "MASTER_ADDR" and topology.misses_main_node(value):
        return f"the main node is {topology.master_address}"
    if name == "WORLD_SIZE":
        size = int(value) if value.strip().isdecimal() else 0
        if not topology.starts_own_workers and size != topology.world_size:
            return f"the job has {count(topology.world_size, 'rank')}"
        if not size or size % topology.nodes:
            return f"the job has {count(topology.nodes, 'node')}"
    return ""


def _place() -> str:
    return stacks.place_of([stacks.as_frame(each) for each in stacks.walk(sys._getframe())])
