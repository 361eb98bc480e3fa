"""Finds what the ranks' commands left running when they exited 0."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from batchgang_runtime.agent.probes import ProbedProcess
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.probe import HAS_TORCH, JOINED, JOINING, STARTED, Look
from batchgang_runtime.protocol.training import Leftovers
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.stopping import StopLimits
from batchgang_runtime.system.processes.table import read_traits

_SETTLE_S = 1.0  # for helpers that end by themselves, once their parent has gone
_TO_EXIT_S = 5.0
_TO_GET_FURTHER_S = {STARTED: 5.0, HAS_TORCH: 15.0}  # from a Python's start, by its standing
_TOGETHER_S = 0.5
_MOST_NAMED = 5


async def find_leftovers(
    ranks: Sequence[Rank], children: Children, limits: StopLimits, environ: Mapping[str, str]
) -> Leftovers | None:
    began = time.monotonic()
    while family := children.family():
        wanted = max(_settled_at(rank, began) for rank in ranks)
        if time.monotonic() >= max(began + _SETTLE_S, min(wanted, began + limits.grace_s)):
            break
        for rank in ranks:
            for each in rank.probes.attached():
                each.ask(Look())
        await asyncio.sleep(0.05)
    commands = [" ".join(read_traits(each.pid).command.split()) for each in family if each.pid > 0]
    trainers = [rank.number for rank in ranks if _has_abandoned(rank)]
    # A launcher has no probe, and may not have started its workers yet.
    if not any(rank.probes.attached() for rank in ranks) and any(map(_is_launcher, commands)):
        trainers = [ranks[0].number]
    if not commands and not trainers:
        return None
    named = (shorten(without_secrets(each, environ, os.environ), 120) for each in commands)
    return Leftovers(len(commands), tuple(dict.fromkeys(named))[:_MOST_NAMED], tuple(trainers))


def _settled_at(rank: Rank, began: float) -> float:
    """A Python may be about to exit, or too young to show that it is the trainer."""
    alive = [each for each in rank.probes.attached() if each.alive]
    moments = [began + _TO_EXIT_S for each in alive if each.sample.leaving]
    if not _has_abandoned(rank):
        moments += (e.started_at + _TO_GET_FURTHER_S.get(e.sample.standing, 0) for e in alive)
    return max(moments, default=began)


def _has_abandoned(rank: Rank) -> bool:
    """Whether its command left the trainer to be killed, or to crash after it had exited."""
    rank.probes.catch_up()
    known = rank.probes.attached()
    ended = [each for each in known if not each.alive and not each.error]
    return any(
        not any(_did_the_work(other, each) for other in ended)
        for each in known
        if each.alive or (each.error and each.gone_at > rank.ended_at)
        if each.sample.standing >= HAS_TORCH
    )


def _did_the_work(ended: ProbedProcess, left: ProbedProcess) -> bool:
    """Whether the process that is left may be only a server or a monitor for the one that ended."""
    theirs, own = ended.sample, left.sample
    ran_beside_it = ended.gone_at > left.started_at + _TOGETHER_S
    if own.standing >= JOINING and own.world_size > 1:  # an inference server forms a group too
        is_its_peer = theirs.world_size == own.world_size and theirs.rank != own.rank
        return ran_beside_it and theirs.standing == JOINED and not is_its_peer
    if theirs.standing == JOINED > own.standing:
        return True
    is_its_wrapper = ended.attached.pid == left.attached.parent and theirs.standing < own.standing
    return ran_beside_it and not is_its_wrapper


def _is_launcher(command: str) -> bool:
    with contextlib.suppress(ConfigError):
        return recognise(command.split(), Surroundings({})) is not None
    return True
