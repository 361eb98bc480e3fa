"""Finds and dumps torch's flight recorders. Where they are depends on torch's version."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Record = Mapping[str, Any]

GLOO = "gloo"
_CAPTURE_MODE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def turn_on_old_recorder(torch_version: str) -> None:
    """NCCL's recorder was once off by default. A later torch warns that this name is deprecated."""
    if tuple(map(int, torch_version.split(".")[:2])) < (2, 7):
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")


def dump_recorders(backends: Collection[str], *, entries: bool) -> list[Record]:
    """`backends` are the names that the live ones give themselves. gloo's recorder comes last."""
    import pickle  # torch has imported it

    # From torch 2.15 on, "nccl" makes a backend named nccl2, whose recorder goes by that name.
    calls: list[tuple[str, dict[str, str]]] = [("_dump_nccl_trace", {})]
    calls += [("_dump_fr_trace", {"backend": name}) for name in sorted(backends) if name != GLOO]
    calls += [("_dump_fr_trace", {})] * (GLOO in backends)
    dumps = []
    with _sparing_graph_captures() if entries else contextlib.nullcontext():
        for function, keywords in calls:
            with contextlib.suppress(Exception):
                dump = getattr(sys.modules["torch._C"]._distributed_c10d, function)
                # No stack traces: the first dump with them imports hundreds of modules.
                dumps.append(pickle.loads(dump(entries, False, False, **keywords)))
    return dumps


@contextlib.contextmanager
def _sparing_graph_captures() -> Iterator[None]:
    """Dumping NCCL's entries queries CUDA events, which spoils a graph that is being captured.

    A thread is exempt once it changes its capture mode, as torch's watchdog does. The driver is
    asked, because CUDA's runtime would open GPU 0 for that.
    """
    with contextlib.ExitStack() as afterwards:
        with contextlib.suppress(OSError, AttributeError, ImportError):
            import ctypes

            driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            exchange = driver.cuThreadExchangeStreamCaptureMode
            mode = ctypes.pointer(ctypes.c_int(_CAPTURE_MODE_RELAXED))
            if exchange(mode) == 0:
                afterwards.callback(exchange, mode)  # which now holds the earlier mode
        yield
