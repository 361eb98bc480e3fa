"""How a job was asked for. It lies beside the job's files, so it outlasts Batch's record."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

_VERSION = 1


@dataclass(frozen=True)
class Submission:
    """The command, the code and the values of variables are in job.json, and not here again."""

    options: dict[str, Any]  # by their keys in a job file
    variables: list[str] = field(default_factory=list)  # the names that the user gave
    folder: str | None = None  # that the code came from, on the user's machine
    git: dict[str, Any] | None = None  # commit, branch and has_changes
    image: str | None = None  # the one that it got, which may be the fleet's

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: bytes) -> "Submission":
        """Raises ValueError, KeyError or TypeError."""
        facts = json.loads(text)
        return cls(**{each.name: facts[each.name] for each in fields(cls)})
