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
    "bench.table": {"BenchResult": "model.bench.BenchResult", "Row": "protocol.check.SweepRow"},
    "check.judge.findings": {
        "Finding": "model.check_summary.Finding",
        "NodeName": "model.check_summary.NodeName",
    },
    "check.judge.pairing": {"PairRate": "model.check_summary.PairRate"},
    "check.summary": {"CheckSummary": "model.check_summary.CheckSummary"},
    "errors": {"ConfigError": "model.errors.ConfigError"},
    "options": {"JobOptions": "model.options.JobOptions"},
    "verdict.report": {"Report": "model.report.Report"},
    "verdict.verdict": {
        "Culprit": "model.verdict.Culprit",
        "Outcome": "model.verdict.Outcome",
        "Verdict": "model.verdict.Verdict",
    },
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
        for name, place in _MOVED.get(module.__name__.removeprefix(_PACKAGE), {}).items():
            new_module, _, new_name = (_PACKAGE + place).rpartition(".")
            setattr(module, name, getattr(importlib.import_module(new_module), new_name))
