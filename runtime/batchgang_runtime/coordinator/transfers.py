"""The main node's wait for every node to be ready, to have its data, and to have uploaded."""

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model.verdict import Cause
from batchgang_runtime.protocol.files import (
    CheckpointPlace,
    Prepared,
    Problem,
    Stage,
    Upload,
    Uploaded,
)
from batchgang_runtime.system.blocking import FILE_SYSTEM_TIMEOUT_S
from batchgang_runtime.system.tasks import now

_SILENCE = Uploaded(Problem("the node was lost or did not answer"))


class Transfers:
    """Keeps the nodes' answers, which may come before the wait for them begins."""

    def __init__(self) -> None:
        self._prepared: dict[int, Prepared] = {}
        self._staged: set[int] = set()
        self._uploaded: dict[int, Uploaded] = {}

    def on_prepared(self, node: int, prepared: Prepared) -> None:
        if not prepared.problem:
            self._prepared[node] = prepared

    def on_staged(self, node: int) -> None:
        self._staged.add(node)

    def on_uploaded(self, node: int, uploaded: Uploaded) -> None:
        self._uploaded[node] = uploaded

    def checkpoint_place(self, node: int) -> CheckpointPlace:
        return self._prepared[node].checkpoints

    @property
    def working_folders(self) -> dict[int, str]:
        return {node: each.working_folder for node, each in self._prepared.items()}

    async def await_preparations(self, gang: Gang) -> None:
        await gang.unless_troubled(lambda: len(self._prepared) == gang.own.nodes, _deadline(gang))
        if not gang.troubled and (late := gang.roster.members.keys() - self._prepared.keys()):
            gang.fail(verdicts.not_prepared_in_time(late))

    async def stage(self, gang: Gang) -> None:
        """Has every node get its data and run its setup."""
        gang.broadcast(Stage())
        # The data, the setup, and a look at the working folder.
        deadline = _deadline(gang) + gang.options.setup_timeout + gang.options.transfer_timeout
        await gang.unless_troubled(lambda: len(self._staged) == gang.own.nodes, deadline)
        if not gang.troubled and (late := gang.roster.members.keys() - self._staged):
            gang.fail(verdicts.not_prepared_in_time(late, Cause.NOT_STAGED))

    async def upload_outputs(self, gang: Gang) -> dict[int, Uploaded]:
        """Returns how it went on each node that could have outputs."""
        # Only those that get the order: a node that joins from now on has no outputs.
        asked, prepared = set(gang.roster.connected), set(self._prepared)
        gang.broadcast(Upload())
        await gang.until(
            lambda: asked & gang.roster.connected <= self._uploaded.keys(), _deadline(gang)
        )
        return {node: self._uploaded.get(node, _SILENCE) for node in prepared}


def _deadline(gang: Gang) -> float:
    return now() + gang.options.transfer_timeout + FILE_SYSTEM_TIMEOUT_S + 10 * ANSWER_S
