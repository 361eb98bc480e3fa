"""Watches this node's GPUs through NVML while the ranks run.

It prints each Xid as it comes, and the GPUs' use every second. At a line on standard input it
prints their health, and exits.
"""

import os
import sys
import threading
from pathlib import Path


def main() -> None:
    from batchgang_runtime.protocol import wire
    from batchgang_runtime.workers.check.nvml import (
        health_since,
        inspect_gpus,
        watch_use,
        watch_xids,
    )

    def tell(message: wire.Message) -> None:
        os.write(sys.stdout.fileno(), b"\n" + wire.to_json(message) + b"\n")

    before = inspect_gpus(os.environ)
    for watch in (watch_xids, watch_use):
        threading.Thread(target=watch, args=(os.environ, tell), daemon=True).start()
    if sys.stdin.readline():
        tell(health_since(before, inspect_gpus(os.environ)))


if __name__ == "__main__":
    sys.path[:] = [each for each in sys.path if each != str(Path(__file__).resolve().parent)]
    sys.path.append(str(Path(__file__).parents[2]))
    main()
    os._exit(0)  # another thread is inside the driver
