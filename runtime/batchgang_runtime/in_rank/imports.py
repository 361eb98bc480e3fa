"""Runs code once a module has been imported, without importing it."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Whatever `callback` raises is dropped."""
    if name in sys.modules:
        with contextlib.suppress(Exception):
            callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def import_without_collecting(name: str) -> None:
    """Garbage collection takes a sixth of the time of importing torch, and finds little."""
    sys.meta_path.insert(0, _Finder(name, lambda _: None, _collection_paused))


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Finder:
    def __init__(
        self,
        name: str,
        callback: Callable[[ModuleType], None],
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._around = around
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                self._watch(spec.loader)
                return spec
        return None

    def _watch(self, loader: Any) -> None:
        def execute(module: ModuleType) -> None:
            with self._around():
                original(module)
            if module.__name__ == self._name:  # one loader may serve a whole archive
                with contextlib.suppress(Exception):
                    self._callback(module)

        with contextlib.suppress(AttributeError):
            original = loader.exec_module
            loader.exec_module = execute
