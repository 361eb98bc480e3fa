"""Runs first in each node's check process, and notes the moment at which `import torch` ends.

It appends that moment to the file that TORCH_LOADED_FILE names. Network namespaces share the
monotonic clock, so the benchmark can compare it with its own.
"""

import os
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


class NotingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        loaded_at = time.monotonic()
        with Path(os.environ["TORCH_LOADED_FILE"]).open("a") as file:
            file.write(f"{loaded_at}\n")


class TorchFinder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.origin:
            spec.loader = NotingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder())
