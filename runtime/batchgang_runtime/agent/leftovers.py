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
from batchgang_runtime.protocol.probe import HAS_TORCH, JOINED, JOINING, Look
from batchgang_runtime.protocol.training import Leftovers
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.stopping import StopLimits
from batchgang_runtime.system.processes.table import read_traits
from batchgang_runtime.system.processes.tcp_usage import is_connected_to
from batchgang_runtime.system.scripts import SCRIPT_TOOLS

_SETTLE_S = 1.0  # for helpers that end by themselves, once their parent has gone
_TO_EXIT_S = 5.0
_TO_SHOW_ITSELF_S = 10.0  # for a trainer, from its start or the command's
_TOGETHER_S = 0.5
_MOST_NAMED = 5


async def find_leftovers(
    ranks: Sequence[Rank],
    children: Children,
    limits: StopLimits,
    store_port: int,
    environ: Mapping[str, str],
) -> Leftovers | None:
    began = time.monotonic()
    while True:
        pids = [each.pid for each in children.family() if each.pid > 0]
        commands = [" ".join(read_traits(pid).command.split()) for pid in pids]
        trainers = [rank.number for rank in ranks if _has_abandoned(rank)]
        if not trainers and _has_unprobed_trainer(ranks, pids, commands, store_port):
            trainers = [ranks[0].number]
        wanted = max(_settled_at(rank, began, is_decided=bool(trainers)) for rank in ranks)
        deadline = max(began + _SETTLE_S, min(wanted, began + limits.grace_s))
        if not pids or time.monotonic() >= deadline:
            break
        for rank in ranks:
            for each in rank.probes.attached():
                each.ask(Look())
        await asyncio.sleep(0.1)
    if not commands and not trainers:
        return None
    typed = (each.rpartition(f"{SCRIPT_TOOLS} ")[2] for each in commands)
    named = (shorten(without_secrets(each, environ, os.environ), 120) for each in typed)
    return Leftovers(len(commands), tuple(dict.fromkeys(named))[:_MOST_NAMED], tuple(trainers))


def _settled_at(rank: Rank, began: float, *, is_decided: bool) -> float:
    """What is left may be about to exit, or too young to show that it is the trainer."""
    alive = [each for each in rank.probes.attached() if each.alive]
    moments = [began + _TO_EXIT_S for each in alive if each.sample.leaving]
    if not is_decided:
        moments += (e.started_at + _TO_SHOW_ITSELF_S for e in alive if e.sample.standing < JOINED)
        if not _finished(rank):  # as after `nohup bash run.sh &`, whose Python is still to come
            moments.append(rank.started_at + _TO_SHOW_ITSELF_S)
    return max(moments, default=began)


def _finished(rank: Rank) -> list[ProbedProcess]:
    return [each for each in rank.probes.attached() if not each.alive and not each.error]


def _has_abandoned(rank: Rank) -> bool:
    """Whether its command left the trainer to be killed, or to crash after it had exited."""
    rank.probes.catch_up()
    return rank.has_left_a_launch or any(
        _is_in_the_gang(each) or not any(_was_served(other, each) for other in _finished(rank))
        for each in rank.probes.attached()
        if each.alive or (each.error and each.gone_at > rank.ended_at)
        if each.sample.standing >= HAS_TORCH
    )


def _is_in_the_gang(process: ProbedProcess) -> bool:
    """An inference server forms a group too, but with a store of its own."""
    seen = process.sample
    return seen.in_the_jobs_group or (seen.standing == JOINING and seen.world_size > 1)


def _was_served(ended: ProbedProcess, left: ProbedProcess) -> bool:
    """Whether the process that is left may be only a server or a monitor for the one that ended."""
    is_its_wrapper = ended.attached.pid == left.attached.parent
    is_its_wrapper &= ended.sample.standing < left.sample.standing
    return ended.gone_at > left.started_at + _TOGETHER_S and not is_its_wrapper


def _has_unprobed_trainer(
    ranks: Sequence[Rank], pids: Sequence[int], commands: Sequence[str], store_port: int
) -> bool:
    """A launcher may not have started its workers yet, and a script may have shut the probe out."""
    finished = [each for rank in ranks for each in _finished(rank)]
    if any(each.sample.standing == JOINED for each in finished):  # its forks share its sockets
        return False
    return any(map(_is_launcher, commands)) or is_connected_to(pids, store_port)


def _is_launcher(command: str) -> bool:
    with contextlib.suppress(ConfigError):
        return recognise(command.split(), Surroundings({})) is not None
    return True
