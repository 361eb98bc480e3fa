"""`batchgang-node` as `local` starts it, by path. It adds what a submitted job gets from S3.

The job's variables (--env, --requirements) arrive under a prefix. So, as on Batch, they reach the
check and the ranks, and neither this Python nor its helpers. Reports go back through the pipe that
is standard input, one to a line: the job may have filled every disk.
"""

import contextlib
import gc
import json
import os
import sys
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchgang_runtime.model.report import Report

JOB_VARIABLE_PREFIX = "BATCHGANG_JOB_ENV_"


def main() -> int:
    reports_fd = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wrapped = [name for name in os.environ if name.startswith(JOB_VARIABLE_PREFIX)]
    added = {name.removeprefix(JOB_VARIABLE_PREFIX): os.environ.pop(name) for name in wrapped}

    # The same savings as batchgang-node's own entry point. `local` already holds the signals.
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    gc.disable()
    from batchgang_runtime.node import run_node

    gc.freeze()
    gc.enable()
    return run_node(sys.argv[1:], {**os.environ, **added}, on_report=partial(_send, reports_fd))


def _send(fd: int, report: "Report") -> None:
    # The write ends when `local` reads, which it always does, or dies.
    with contextlib.suppress(OSError), open(fd, "w", encoding="ascii", closefd=False) as pipe:
        print(json.dumps(report.to_json()), file=pipe)


if __name__ == "__main__":
    sys.exit(main())
