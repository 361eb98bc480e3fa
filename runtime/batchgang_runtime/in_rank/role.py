"""Which of the Python processes under a rank's command get a probe.

Every helper of a rank runs this as it starts, so the probe itself is imported only when needed.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial

from batchgang_runtime.in_rank.channel import tell
from batchgang_runtime.model.variables import PROBE_JOINED, PROBE_SOCKET, PROBE_SPAWNS_RANKS

_LAUNCHER_PROGRAMS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds")
_LAUNCHER_MODULES = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.",
    "deepspeed.launcher.",
)


def take_role() -> None:
    path = os.environ[PROBE_SOCKET]
    # A process of multiprocessing's is a data loader's worker, unless it goes on to join.
    spawned = program_of(sys.orig_argv).startswith("from multiprocessing.")
    is_helper = PROBE_JOINED in os.environ or (spawned and PROBE_SPAWNS_RANKS not in os.environ)
    if not is_helper and not is_launcher(sys.orig_argv):
        with contextlib.suppress(Exception):
            from batchgang_runtime.in_rank.probe import Probe

            Probe(path).install(dormant=spawned)

    from batchgang_runtime.in_rank.frameworks import install

    install(partial(tell, path), is_launcher=is_launcher(sys.orig_argv))


def is_launcher(argv: Sequence[str]) -> bool:
    program = program_of(argv)
    return program.rpartition("/")[2] in _LAUNCHER_PROGRAMS or program.startswith(_LAUNCHER_MODULES)


def program_of(argv: Sequence[str]) -> str:
    """The script, module or code in a Python command line."""
    words = iter(argv[1:])
    for word in words:
        if not word.startswith("-"):
            return word
        if word in ("-W", "-X", "--check-hash-based-pycs"):
            next(words, "")
        elif word.startswith(("-m", "-c")) and word[2:]:
            return word[2:]
    return ""
