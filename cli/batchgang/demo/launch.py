"""`batchgang demo`: the packaged training script under `local`."""

import importlib.util
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgang.local.run import run_local
from batchgang_runtime.model.errors import ConfigError


def run_demo(nodes: int, steps: int, flags: Mapping[str, Any], environ: Mapping[str, str]) -> int:
    if importlib.util.find_spec("torch") is None:
        install = shlex.join([sys.executable, "-m", "pip", "install", "torch", "numpy"])
        raise ConfigError("the demo needs PyTorch", f"Install it with: {install}")
    script = Path(__file__).with_name("train.py")
    return run_local(nodes, flags, [sys.executable, str(script), f"--steps={steps}"], environ)
