"""What runs on every node. From Python, `launch(argv)` runs one node of a job."""

import sys

TYPE_CHECKING = False  # every rank imports this package, so it loads nothing, not even typing
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from batchgang_runtime.library import ConfigError, JobFailedError, launch

__all__ = ["ConfigError", "JobFailedError", "launch"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchgang_runtime import library

    return getattr(library, name)


class _MovedModules:
    """Python asks this last, for a module that it has not found, as when it reads an old pickle."""

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if not name.startswith(f"{__name__}."):
            return None
        from batchgang_runtime.moved import spec_of_moved

        return spec_of_moved(name)


sys.meta_path.append(_MovedModules())
