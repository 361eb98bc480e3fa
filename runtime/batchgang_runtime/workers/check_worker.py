"""Starts the check's process in the user's own Python, which need not have batchgang.

Usage: check_worker.py BACKEND NODES LOG_FOLDER [PYTHON ...]
Each PYTHON is tried in turn if torch is missing.
"""

import importlib.util
import os
import sys
from pathlib import Path


def load_runtime() -> None:
    """By path: its neighbours on sys.path could be another environment's torch."""
    package = Path(__file__).resolve().parents[1]
    sys.path[:] = [each for each in sys.path if each != str(package / "workers")]
    spec = importlib.util.spec_from_file_location("batchgang_runtime", package / "__init__.py")
    assert spec
    sys.modules.setdefault("batchgang_runtime", importlib.util.module_from_spec(spec))


def main(backend: str, nodes: str, logs: str, *others: str) -> None:
    too_old = sys.version_info[:2] < (3, 10)
    load_runtime()
    if others and (too_old or importlib.util.find_spec("torch") is None):
        os.execv(others[0], [others[0], __file__, backend, nodes, logs, *others[1:]])
    if too_old:
        sys.exit("the check needs Python 3.10 or later: use --check-python, or --check off")

    from batchgang_runtime.workers.check.server import serve

    serve(backend, int(nodes), Path(logs))


if __name__ == "__main__":
    main(*sys.argv[1:])
