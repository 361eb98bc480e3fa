"""The main node's proof, before any rank starts, that all nodes have one checkpoint folder."""

import contextlib
import os
import time
from collections.abc import Mapping
from functools import partial

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.variables import CHECKPOINT_DIR, DISK_IS_KEPT
from batchgang_runtime.model.verdict import Cause, Verdict, bad_node, misconfigured
from batchgang_runtime.protocol.files import LOCAL, SHARED, CheckpointPlace, FindMark
from batchgang_runtime.system import checkpoint_files
from batchgang_runtime.system.blocking import FILE_SYSTEM_TIMEOUT_S, run_with_timeout
from batchgang_runtime.system.tasks import now


class Checkpoints:
    """Owns the place of the checkpoint folder, and the nodes' answers on whether they see it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._disk_is_kept = environ.get(DISK_IS_KEPT) == "1"
        self._folder, self._kind = "", LOCAL
        self._answers: dict[int, str] = {}

    def on_answer(self, node: int, problem: str) -> None:
        self._answers[node] = problem

    async def prove(self, gang: Gang, place: CheckpointPlace) -> None:
        """Leaves a file in the main node's folder, and has every node look for it in its own."""
        folder, self._kind = place.folder, place.kind
        self._folder = folder
        if place.kind == LOCAL:
            if gang.own.job_id and not self._disk_is_kept:
                gang.console.say(
                    "there is no /shared, so checkpoints will not outlive this attempt"
                )
                if gang.size.spares:
                    gang.console.warn(
                        "a spare will not find the checkpoints of a node that it replaces"
                    )
            return
        try:
            earlier = await run_with_timeout(partial(checkpoint_files.holds_something, folder))
            blind = await self._seek_everywhere(gang)
        except OSError as error:
            earlier, blind = False, {gang.own.node: error.strerror or str(error)}
        if gang.troubled:
            return
        if not blind:
            seen = f", which all {count(len(gang.nodes), 'node')} see" * (len(gang.nodes) > 1)
            holds = "; it holds earlier ones" * earlier
            if own := gang.options.checkpoints:
                gang.console.say(f"checkpoints in {own} go to {folder}{seen}{holds}")
            else:  # only a script that reads the variable saves there
                gang.console.say(f"${CHECKPOINT_DIR} is {folder}{seen}{holds}")
            if place.resumes and not earlier:
                gang.console.warn("the job to resume left no checkpoint there")
        else:
            self._note_blind(gang, blind, len({*gang.nodes, gang.own.node}))

    async def prove_for_latecomer(self, gang: Gang) -> None:
        if self._kind == LOCAL:
            return
        try:
            blind = await self._seek_everywhere(gang)
        except OSError as error:
            blind = dict.fromkeys(gang.nodes, error.strerror or str(error))
        if blind and not gang.troubled:
            self._note_blind(gang, blind, gang.own.nodes)

    def _note_blind(self, gang: Gang, blind: Mapping[int, str], nodes: int) -> None:
        if self._kind == SHARED:
            gang.fail(_not_shared(self._folder, blind, nodes))
        else:
            gang.console.warn(
                f"{_unseen(self._folder, blind)}. A checkpoint in shards will save, but not load."
            )

    async def stamp(self) -> int | None:
        """Returns a number that changes when a checkpoint is written; None if there is none."""
        if not self._folder:
            return None
        try:
            return await run_with_timeout(partial(checkpoint_files.stamp_of, self._folder))
        except OSError:
            return time.monotonic_ns()  # a folder that cannot be read may have changed

    async def _seek_everywhere(self, gang: Gang) -> dict[int, str]:
        """Returns the nodes that do not see the folder, each with its reason."""
        number = int.from_bytes(os.urandom(6), "big")
        mark = checkpoint_files.mark_in(self._folder, number)
        await run_with_timeout(mark.touch)
        gang.broadcast(FindMark(number))
        deadline = now() + FILE_SYSTEM_TIMEOUT_S + ANSWER_S
        await gang.unless_troubled(lambda: gang.members <= self._answers.keys(), deadline)
        with contextlib.suppress(OSError):
            await run_with_timeout(mark.unlink, ANSWER_S)
        answers = {node: self._answers.get(node, "no answer") for node in sorted(gang.nodes)}
        return {node: problem for node, problem in answers.items() if problem}


def _unseen(folder: str, blind: Mapping[int, str]) -> str:
    why = next(iter(blind.values()))
    return f"the checkpoint folder {folder} is not shared with {numbered('node', blind)}: {why}"


def _not_shared(folder: str, blind: Mapping[int, str], nodes: int) -> Verdict:
    """Another attempt can help only if some nodes do share it."""
    kind = bad_node if len(blind) < nodes - 1 else misconfigured
    advice = "Check that the shared file system is mounted on every host, and can be written to."
    return kind(Cause.CHECKPOINTS_NOT_SHARED, _unseen(folder, blind), blind, advice)
