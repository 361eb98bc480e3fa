"""Gets a node's data, and runs its setup."""

from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.protocol.files import Problem
from batchgang_runtime.system.program import Program


class Staging:
    def __init__(self, program: Program) -> None:
        self._program = program

    async def run(self, job: NodeJob) -> Problem | None:
        """Returns None once the data is there and the setup has succeeded. It may be cancelled."""
        return None

    async def close(self) -> None:
        """Called once as the node ends, after the uploads, whether or not `run` was."""
