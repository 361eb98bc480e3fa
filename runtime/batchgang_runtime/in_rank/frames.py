"""The other threads' frames, safely."""

import _thread
import gc
import sys
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """Before 3.11.9, a garbage collection inside this call could deadlock Python (gh-106883)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()
    frames.pop(_thread.get_ident())  # a frame that holds itself keeps the script's alive too
    return frames
