"""The main node's proof, before any rank starts, that all nodes have one checkpoint folder."""

import contextlib
import os
import time
from collections.abc import Mapping

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.verdict import Verdict, bad_node, misconfigured
from batchgang_runtime.protocol import files
from batchgang_runtime.protocol.files import CheckpointPlace, FindMark, MarkSought
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system import checkpoint_files
from batchgang_runtime.system.blocking import run_with_timeout

NOT_KEPT = "there is no /shared, so checkpoints will not outlive this attempt"


class Checkpoints:
    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._place = CheckpointPlace("", files.LOCAL, resumes=False)
        self._answers: dict[int, str] = {}

    def on_message(self, node: int, message: Message) -> None:
        if isinstance(message, CheckpointPlace) and node == self._gang.own.node:
            self._place = message
        elif isinstance(message, MarkSought):
            self._answers[node] = message.problem

    async def prove(self) -> None:
        gang, place = self._gang, self._place
        if place.kind == files.LOCAL:
            if gang.own.job_id:
                gang.console.say(NOT_KEPT)
            return
        try:
            earlier = await run_with_timeout(
                checkpoint_files.ANSWER_S, lambda: checkpoint_files.holds_something(place.folder)
            )
            blind = await self._seek_everywhere()
        except OSError as error:
            earlier, blind = False, {gang.own.node: error.strerror or str(error)}
        if gang.troubled:
            return
        if not blind:
            seen = f", which all {count(gang.own.nodes, 'node')} see" * (gang.own.nodes > 1)
            holds = "; it holds earlier ones" * earlier
            gang.console.say(f"checkpoints go to {place.folder}{seen}{holds}")
            if place.resumes and not earlier:
                gang.console.warn("the job to resume left no checkpoint there")
        elif place.kind == files.SHARED:
            gang.fail(_not_shared(place.folder, blind, gang.own.nodes))
        else:
            gang.console.warn(
                f"{_unseen(place.folder, blind)}. A checkpoint in shards will save, but not load."
            )

    async def stamp(self) -> int | None:
        """A folder that cannot be read may have changed."""
        try:
            return await run_with_timeout(
                checkpoint_files.ANSWER_S, lambda: checkpoint_files.stamp_of(self._place.folder)
            )
        except OSError:
            return time.monotonic_ns()

    async def _seek_everywhere(self) -> dict[int, str]:
        """Why each node that does not see the folder does not."""
        gang, number = self._gang, int.from_bytes(os.urandom(6), "big")
        mark = checkpoint_files.mark_in(self._place.folder, number)
        await run_with_timeout(checkpoint_files.ANSWER_S, mark.touch)
        gang.roster.broadcast(FindMark(number))
        deadline = time.monotonic() + checkpoint_files.ANSWER_S + ANSWER_S
        await gang.unless_troubled(lambda: len(self._answers) == gang.own.nodes, deadline)
        with contextlib.suppress(OSError):
            await run_with_timeout(ANSWER_S, mark.unlink)
        answers = {node: self._answers.get(node, "no answer") for node in range(gang.own.nodes)}
        return {node: problem for node, problem in answers.items() if problem}


def _unseen(folder: str, blind: Mapping[int, str]) -> str:
    why = next(iter(blind.values()))
    return f"the checkpoint folder {folder} is not shared with {numbered('node', blind)}: {why}"


def _not_shared(folder: str, blind: Mapping[int, str], nodes: int) -> Verdict:
    """Another attempt can help only if some nodes do share it."""
    kind = bad_node if len(blind) < nodes - 1 else misconfigured
    advice = "Check that the shared file system is mounted on every host, and can be written to."
    return kind(_unseen(folder, blind), list(blind), advice)
