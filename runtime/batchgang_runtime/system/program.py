"""The frame around a supervising process: however its work ends, it cleans up and gives a verdict.

`batchgang-node` and `batchgang local` both run inside it.
"""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model import tags
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, bad_input, failed
from batchgang_runtime.system.network.tcp import Network
from batchgang_runtime.system.output.console import Console, open_standard_streams
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.signals import Signals, StoppedEarlyError
from batchgang_runtime.system.processes.stopping import StopLimits, stop_family
from batchgang_runtime.system.report_store import ReportStore
from batchgang_runtime.system.s3 import S3Worker


@dataclass(frozen=True)
class Program:
    """All of a supervising process's I/O, so that a test can replace it."""

    console: Console
    signals: Signals
    children: Children
    network: Network
    s3: S3Worker
    reports: ReportStore


Work = Callable[[Program], Awaitable[Report]]


def run_program(
    work: Work, environ: Mapping[str, str], on_report: Callable[[Report], None] | None = None
) -> int:
    """Returns the exit code."""
    open_standard_streams()
    return asyncio.run(_run(work, environ, on_report))


async def report_of(work: Awaitable[Report], console: Console) -> Report:
    """Turns whatever `work` raises into a report too."""
    try:
        return await work
    except ConfigError as error:
        return Report(bad_input(error))
    except StoppedEarlyError as stop:
        return Report(verdicts.stopped_by(stop.number, "this node, before it joined"))
    except Exception as error:
        summary = f"batchgang itself failed: {error!r}"
        evidence = traceback.format_exc()
        if console.tag != tags.MAIN:  # where logs are merged, a child's verdict is hidden
            console.warn(f"{summary}\n{evidence}")
        return Report(failed(Cause.INTERNAL_ERROR, summary, "Please report this.", evidence))


async def _run(
    work: Work, environ: Mapping[str, str], on_report: Callable[[Report], None] | None
) -> int:
    console, signals = Console(environ), Signals()
    signals.install()
    signals.listen(lambda _: console.hurry())
    signals.on_stacks_wanted = lambda: console.say("there are no stacks to show yet")
    children = Children()
    s3 = S3Worker(children, console.say)
    program = Program(console, signals, children, Network(), s3, ReportStore(s3, on_report))
    try:
        report = await report_of(_unless_a_callback_fails(work(program)), console)
        await stop_family(children, StopLimits(0))
        report = await program.reports.save_final(report)
    finally:
        children.close()
    console.say(report.render(), tags.VERDICT)
    await console.flush()
    signals.close()
    return report.verdict.exit_code


async def _unless_a_callback_fails(work: Awaitable[Report]) -> Report:
    """asyncio would log an exception in a callback and carry on, and the gang could hang."""
    loop = asyncio.get_running_loop()
    task = asyncio.ensure_future(work)
    crashed: asyncio.Future[Report] = loop.create_future()

    def on_error(_: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        of_a_connection = isinstance(error, OSError) and "handle" not in context
        if isinstance(error, Exception) and not of_a_connection and not crashed.done():
            crashed.set_exception(error)

    loop.set_exception_handler(on_error)
    try:
        await asyncio.wait([task, crashed], return_when=asyncio.FIRST_COMPLETED)
        return (task if task.done() else crashed).result()
    finally:
        task.cancel()
        crashed.cancel()
