"""The main node's wait for every node to be ready, to have its data, and to have uploaded."""

from collections.abc import Collection, Set

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.coordinator.join import await_enough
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
        """Afterwards the gang holds only nodes that are prepared, unless it is troubled."""
        deadline, main_node = _deadline(gang), gang.own.node

        def prepared() -> Collection[int]:
            return gang.members & self._prepared.keys()

        # It makes the checkpoint folder ready, even if it will not train.
        if not await gang.unless_troubled(lambda: main_node in self._prepared, deadline):
            late = (gang.connected | {main_node}) - self._prepared.keys()
        elif not await await_enough(gang, prepared, lambda: gang.connected, deadline):
            late = gang.connected - self._prepared.keys()
        else:
            late = frozenset()
        if late and not gang.troubled:
            gang.fail(verdicts.not_prepared_in_time(late))
        if not gang.troubled:
            gang.leave_out(gang.members - self._prepared.keys())

    async def stage(self, gang: Gang, first_rank: int = 0) -> None:
        """Has every node get its data and run its setup, unless it has."""
        for node_rank, node in enumerate(gang.nodes, start=first_rank):
            if node not in self._staged:
                gang.send(node, Stage(node_rank, gang.size.wanted))
        # The data, the setup, and a look at the working folder.
        deadline = _deadline(gang) + gang.options.setup_timeout + gang.options.transfer_timeout
        await gang.unless_troubled(lambda: gang.members <= self._staged, deadline)
        if not gang.troubled and (late := gang.members - self._staged):
            gang.fail(verdicts.not_prepared_in_time(late, Cause.NOT_STAGED))

    async def upload_outputs(self, gang: Gang, nodes: Set[int]) -> dict[int, Uploaded]:
        """Returns how it went on each of them that could have outputs."""
        # Only those that get the order: a node that joins from now on has no outputs.
        connected = gang.roster.connected
        asked, prepared = nodes & connected, nodes & self._prepared.keys()
        gang.roster.broadcast(Upload(), gang.generation, asked)
        await gang.until(lambda: asked & connected <= self._uploaded.keys(), _deadline(gang))
        return {node: self._uploaded.get(node, _SILENCE) for node in prepared}


def _deadline(gang: Gang) -> float:
    return now() + gang.options.transfer_timeout + FILE_SYSTEM_TIMEOUT_S + 10 * ANSWER_S
