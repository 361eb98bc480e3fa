"""The entry point of `batchgang-node`."""

import gc
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    if sys.argv[1:2] == ["--enter"]:
        from batchgang_runtime.enter import enter

        enter(sys.argv[2:])

    # Hold signals until their handlers exist. Until then PID 1 would never see them, and
    # any other process would die without a verdict. The imports below take most of that time.
    held = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT}
    signal.pthread_sigmask(signal.SIG_BLOCK, held)

    # asyncio does without ssl, which costs a node megabytes and is never used here.
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    gc.disable()  # importing makes no garbage
    from batchgang_runtime.node import run_node

    gc.freeze()
    gc.enable()
    sys.exit(run_node(sys.argv[1:], os.environ))
