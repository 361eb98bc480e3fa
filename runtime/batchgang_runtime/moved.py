"""Where the classes that users have pickled went.

A pickle names each class by its module, and Metaflow keeps reports and errors that way for ever.
When a class that the public ones hold moves, add a row.
"""

import importlib
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "batchgang_runtime."
_MOVED = {
    "bench.table": "model.bench",
    "check.judge.findings": "model.check_summary",
    "check.judge.pairing": "model.check_summary",
    "check.summary": "model.check_summary",
    "errors": "model.errors",
    "options": "model.options",
    "verdict.report": "model.report",
    "verdict.verdict": "model.verdict",
}


def spec_of_moved(name: str) -> ModuleSpec | None:
    """Returns None unless `name` is an old module in the table, or a package that held one."""
    old = name.removeprefix(_PACKAGE)
    is_package = any(each.startswith(f"{old}.") for each in _MOVED)
    if old not in _MOVED and not is_package:
        return None
    return ModuleSpec(name, _OldModule(), is_package=is_package)


class _OldModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        if new := _MOVED.get(module.__name__.removeprefix(_PACKAGE)):
            names = vars(importlib.import_module(_PACKAGE + new))
            vars(module).update({name: names[name] for name in names if not name.startswith("_")})
