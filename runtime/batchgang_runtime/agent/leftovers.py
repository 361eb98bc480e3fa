"""Finds what the ranks' commands left running when they exited 0."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.probe import JOINING, Look
from batchgang_runtime.protocol.training import Leftovers
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.stopping import StopLimits
from batchgang_runtime.system.processes.table import read_traits

_SETTLE_S = 1.0  # for helpers that end by themselves, once their parent has gone
_LONGEST_S = 5.0
_STARTING_S = 10.0
_MOST_NAMED = 5


async def find_leftovers(
    ranks: Sequence[Rank], children: Children, limits: StopLimits, environ: Mapping[str, str]
) -> Leftovers | None:
    began = time.monotonic()
    while family := children.family():
        longest_s = min(_LONGEST_S, limits.grace_s) if _is_unsettled(ranks) else 0.0
        if time.monotonic() >= began + max(_SETTLE_S, longest_s):
            break
        for rank in ranks:
            for each in rank.probes.attached():
                each.ask(Look())
        await asyncio.sleep(0.05)
    commands = [" ".join(read_traits(each.pid).command.split()) for each in family if each.pid > 0]
    trainers = [rank.number for rank in ranks if rank.probes.has_abandoned(rank.ended_at)]
    # A launcher has no probe, and may not have started its workers yet.
    if not any(rank.probes.attached() for rank in ranks) and any(map(_is_launcher, commands)):
        trainers = [ranks[0].number]
    if not commands and not trainers:
        return None
    named = (shorten(without_secrets(each, environ, os.environ), 120) for each in commands)
    return Leftovers(len(commands), tuple(dict.fromkeys(named))[:_MOST_NAMED], tuple(trainers))


def _is_unsettled(ranks: Sequence[Rank]) -> bool:
    """Whether a Python is about to exit, or is too young to show that it is a trainer."""
    young = time.monotonic() - _STARTING_S
    return any(
        each.sample.leaving or (each.started_at > young and each.sample.standing < JOINING)
        for rank in ranks
        for each in rank.probes.attached()
        if each.alive
    )


def _is_launcher(command: str) -> bool:
    with contextlib.suppress(ConfigError):
        return recognise(command.split(), Surroundings({})) is not None
    return True
