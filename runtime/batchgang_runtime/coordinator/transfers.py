"""The main node's wait for every node to be ready, and at the end to have uploaded."""

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.protocol.files import CheckpointPlace, Prepared, Problem, Upload
from batchgang_runtime.system.tasks import now

_SILENCE = Problem("the node was lost or did not answer")


class Transfers:
    """Keeps the nodes' answers, which may come before the wait for them begins."""

    def __init__(self) -> None:
        self._prepared: dict[int, CheckpointPlace] = {}
        self._uploaded: dict[int, Problem | None] = {}

    def on_prepared(self, node: int, prepared: Prepared) -> None:
        if not prepared.problem:
            self._prepared[node] = prepared.checkpoints

    def on_uploaded(self, node: int, problem: Problem | None) -> None:
        self._uploaded[node] = problem

    def checkpoint_place(self, node: int) -> CheckpointPlace:
        return self._prepared[node]

    async def await_preparations(self, gang: Gang) -> None:
        await gang.unless_troubled(lambda: len(self._prepared) == gang.own.nodes, _deadline(gang))
        if not gang.troubled and (late := gang.roster.members.keys() - self._prepared.keys()):
            gang.fail(verdicts.not_prepared_in_time(late))

    async def upload_outputs(self, gang: Gang) -> dict[int, Problem]:
        """Returns why each node that did not upload everything did not."""
        # Only those that get the order: a node that joins from now on has no outputs.
        asked, prepared = set(gang.roster.connected), set(self._prepared)
        gang.broadcast(Upload())
        await gang.until(
            lambda: asked & gang.roster.connected <= self._uploaded.keys(), _deadline(gang)
        )
        answers = {node: self._uploaded.get(node, _SILENCE) for node in prepared}
        return {node: problem for node, problem in answers.items() if problem}


def _deadline(gang: Gang) -> float:
    return now() + gang.options.transfer_timeout + 10 * ANSWER_S
