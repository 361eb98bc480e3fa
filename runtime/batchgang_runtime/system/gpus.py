"""The GPUs that ranks will see, found without torch or CUDA in this process."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.fleet import read_fleet
from batchgang_runtime.model.phrases import count, shorten
from batchgang_runtime.model.variables import CPU_ADVICE, VISIBLE_DEVICES
from batchgang_runtime.system.processes.capture import capture
from batchgang_runtime.system.processes.children import Children

_NVIDIA_SMI_TIMEOUT_S = 60  # a cold driver takes seconds per GPU


@dataclass(frozen=True)
class Gpus:
    ids: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES spells them
    fault: str = ""  # why GPUs that should be here cannot be listed


async def find_gpus(children: Children, environ: Mapping[str, str]) -> Gpus:
    mask = environ.get(VISIBLE_DEVICES)
    if mask is not None and mask.strip() in ("", "-1"):
        return Gpus()
    device_files = len(list(Path("/dev").glob("nvidia[0-9]*")))
    listing = None
    if program := shutil.which("nvidia-smi", path=environ.get("PATH")):
        listing = await capture(children, [program, "-L"], environ, _NVIDIA_SMI_TIMEOUT_S)
    return interpret_gpus(listing, device_files, environ)


def interpret_gpus(
    listing: tuple[int | None, str] | None, device_files: int, environ: Mapping[str, str]
) -> Gpus:
    """`listing` is the exit code and output of `nvidia-smi -L`, or None if it is not installed."""
    # The ECS agent lists a task's GPUs here. CUDA images say `all` even on a machine with none.
    promised = environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "all", "none", "void")
    if listing is None:
        installed = device_files
    else:
        code, output = listing
        installed = len(re.findall(r"^GPU \d+:", output, re.MULTILINE))
        none_there = "No devices were found" in output and not device_files
        if code is None:
            return Gpus(fault=f"nvidia-smi -L gave no answer in {_NVIDIA_SMI_TIMEOUT_S} s")
        if code != 0 and not none_there:
            return Gpus(fault=f"nvidia-smi -L failed: {shorten(' '.join(output.split()), 300)}")
    if installed < (expected := read_fleet(environ).gpus or 0):
        return Gpus(fault=f"it shows {installed} of the {count(expected, 'GPU')} of its type")
    if promised and not installed:
        return Gpus(fault="NVIDIA_VISIBLE_DEVICES lists GPUs, but none is present")
    mask = environ.get(VISIBLE_DEVICES)
    visible = _visible(installed, mask)
    if installed and not visible:
        raise ConfigError(
            f"{VISIBLE_DEVICES} is {mask!r}, which selects none of the {count(installed, 'GPU')}",
            f"Number them from 0, or unset it. {CPU_ADVICE}",
        )
    return Gpus(visible)


def _visible(installed: int, mask: str | None) -> tuple[str, ...]:
    if mask is None or not installed:
        return tuple(map(str, range(installed)))
    visible: list[str] = []
    for entry in _mask_entries(mask):
        if entry in visible or (entry.isdigit() and int(entry) >= installed):
            break
        visible.append(entry)
    return tuple(visible)


def _mask_entries(mask: str) -> Sequence[str]:
    # CUDA reads the list up to its first invalid entry, which is how -1 hides everything.
    entries = []
    for entry in map(str.strip, mask.split(",")):
        if not re.fullmatch(r"[0-9]{1,6}|(GPU|MIG)-\S+", entry):
            break
        entries.append(entry)
    return entries
