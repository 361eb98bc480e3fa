"""Starts the probe in a rank's Python, then gives way to the user's own sitecustomize.

This folder is first on a rank's PYTHONPATH. Any Python that the rank runs reads this file, so its
syntax suits them all.
"""

# ruff: noqa: PTH100, PTH118, PTH120, UP036
import sys
from os import path as _path

_HERE = _path.dirname(_path.abspath(__file__))


def _start_probe():  # type: () -> None
    """By path, as this Python need not have batchgang."""
    from importlib import util

    file = _path.join(_path.dirname(_path.dirname(_HERE)), "__init__.py")
    spec = util.spec_from_file_location("batchgang_runtime", file)
    if spec and spec.loader and "batchgang_runtime" not in sys.modules:
        sys.modules["batchgang_runtime"] = package = util.module_from_spec(spec)
        spec.loader.exec_module(package)
        from batchgang_runtime.in_rank.role import take_role

        take_role()


def _give_way():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [each for each in sys.path if _path.abspath(each) != _HERE]
try:
    if sys.version_info[:2] >= (3, 10):
        _start_probe()
except Exception:
    pass  # the job matters more than its probe
_give_way()
