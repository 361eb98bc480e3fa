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
    _send_reports_to(reports_fd)
    return run_node(sys.argv[1:], {**os.environ, **added})


def _send_reports_to(fd: int) -> None:
    import asyncio

    from batchgang_runtime.model.report import Report
    from batchgang_runtime.system import program, report_store

    def send(report: Report) -> None:
        # The write ends when `local` reads, which it always does, or dies.
        with contextlib.suppress(OSError), open(fd, "w", encoding="ascii", closefd=False) as pipe:
            print(json.dumps(report.to_json()), file=pipe)

    class SendingStore(report_store.ReportStore):
        def save_early(self, report: Report) -> "asyncio.Task[str | None]":
            send(report)
            return super().save_early(report)

        async def save_final(self, report: Report) -> Report:
            send(report)
            return await super().save_final(report)

    program.ReportStore = SendingStore  # type: ignore[attr-defined]


if __name__ == "__main__":
    sys.exit(main())
