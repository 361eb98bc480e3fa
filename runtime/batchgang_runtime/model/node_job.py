"""This node's part of the job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from batchgang_runtime.model.batch import ATTEMPT
from batchgang_runtime.model.bench_options import BenchOptions
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.protocol.control import Hello


@dataclass(frozen=True)
class NodeJob:
    hello: Hello
    options: JobOptions
    command: Sequence[str]  # a submitted job's is empty until it has been fetched
    environ: Mapping[str, str]
    run_id: str
    scratch: Path
    place: JobPlace | None  # of a submitted job
    bench: BenchOptions | None  # in place of the command
    live_file: Path | None = None  # where the main node keeps its snapshot
    workspace: Path | None = None  # holds a submitted job's code and packages, once they are there

    @property
    def size(self) -> GangSize:
        return GangSize.within(self.hello.nodes, self.options)

    def in_attempt(self, attempt: int) -> "NodeJob":
        hello = replace(self.hello, attempt=attempt)
        return replace(self, hello=hello, environ={**self.environ, ATTEMPT: str(attempt)})
