"""The logs of this node's checks. Those of the last that did not pass become outputs."""

import shutil
from pathlib import Path

from batchgang_runtime.protocol.check import LOGS_FOLDER, logs_name


class CheckLogs:
    """Keeps them in scratch until the end, as some scripts refuse an output folder with files."""

    def __init__(self, scratch: Path, node: int) -> None:
        self.root = scratch
        self._node = node
        self._checks = 0
        self._not_passed: list[Path] = []

    def next_number(self) -> int:
        """Returns the number of a new check, which counts as not passed until `drop_latest`."""
        self._checks += 1
        self._not_passed.append(self.root / logs_name(self._checks))
        return self._checks

    def drop_latest(self) -> None:
        del self._not_passed[-1:]

    @property
    def are_wanted(self) -> bool:
        return bool(self._not_passed)

    def copy_to(self, output_folder: Path) -> None:
        """Blocks on the file system."""
        target = output_folder / LOGS_FOLDER / f"node-{self._node}"
        for log in self._not_passed[-1].glob("*.log"):
            if log.stat().st_size:
                target.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(log, target / log.name)
