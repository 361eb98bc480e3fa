"""What we must know about each launcher."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from batchgang_runtime.launchers.claims import Claims
from batchgang_runtime.launchers.command_words import local_rank_flag
from batchgang_runtime.launchers.line import Grammar, Line
from batchgang_runtime.launchers.topology import Topology

MOST_FILE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Surroundings:
    """Where the launcher will run."""

    environ: Mapping[str, str]
    folder: Path = Path()

    def read(self, name: str, most_bytes: int = MOST_FILE_BYTES) -> str | None:
        """None if it cannot be read. The launcher itself will complain of a missing file."""
        try:
            if not (self.folder / name).is_file():
                return None
            with (self.folder / name).open("rb") as file:
                return file.read(most_bytes).decode("utf-8-sig", errors="replace")
        except (OSError, ValueError):
            return None


@dataclass(frozen=True)
class Fitted:
    """A launch line with the job's true topology."""

    argv: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # to write first: their text, by path


@dataclass(frozen=True)
class Launcher:
    name: str
    grammar: Grammar
    claims: Callable[[Line, Surroundings], Claims]
    fit: Callable[[Line, Topology, Surroundings], Fitted]
    true_flags: str  # what a shell script under --per-node may pass
    reads_variables: bool = False  # and so knows the topology with no flags at all


def elastic_script_flags(topology: Topology) -> list[str]:
    """torch's agent fills this macro in for each worker."""
    style = topology.local_rank_arg
    return [local_rank_flag(style, "${local_rank}")] if style else []
