"""The frame around a supervising process: however its work ends, it cleans up and gives a verdict.

`batchgang-node` and `batchgang local` both run inside it.
"""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model import tags
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import (
    Outcome,
    Verdict,
    misconfigured,
    render,
    with_save_failure,
)
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.output.console import Console, open_standard_streams
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.signals import StoppedEarlyError, StopSignals
from batchgang_runtime.system.processes.stopping import stop_family
from batchgang_runtime.system.report_store import prepare_report, write_report
from batchgang_runtime.system.s3 import S3Worker
from batchgang_runtime.system.tasks import in_background


@dataclass
class Program:
    console: Console
    signals: StopSignals
    children: Children
    report_file: str | None = None
    report_place: tuple[str, str] | None = None  # a bucket and a key
    _published: Report | None = None
    _uploaded: Report | None = None
    _publishing: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def s3(self) -> S3Worker:
        return S3Worker(self.children, self.console.say)

    def report_to(self, name: str | None) -> None:
        if name:
            self.report_file = prepare_report(name)

    def publish_early(self, report: Report) -> None:
        in_background(self.publish(report))

    async def published(self, report: Report) -> Report:
        """The report as it stands once it has been saved, or has failed to be."""
        if report is not self._published and (flaw := await self.publish(report)):
            report = replace(report, verdict=with_save_failure(report.verdict, flaw))
            await self.publish(report)  # to wherever still takes it
        self._published = report
        return report

    async def publish(self, report: Report) -> str | None:
        """Returns what went wrong."""
        flaw = None
        async with self._publishing:
            if self.report_file:
                try:
                    write_report(self.report_file, report)
                except OSError as error:
                    flaw = f"the report {self.report_file} could not be written: {error.strerror}"
            if self.report_place and report != self._uploaded:
                try:
                    self._uploaded = None
                    await self._upload(report, *self.report_place)
                    self._uploaded = report
                except (OSError, TransferError) as error:
                    flaw = f"the report could not be uploaded: {error}"
        return flaw

    async def _upload(self, report: Report, bucket: str, key: str) -> None:
        await self.s3.put(report.to_json(), bucket, key)


Work = Callable[[Program], Awaitable[Report]]


def run_program(work: Work, environ: Mapping[str, str]) -> int:
    """Returns the exit code."""
    open_standard_streams()
    return asyncio.run(_run(work, environ))


async def _run(work: Work, environ: Mapping[str, str]) -> int:
    program = Program(Console(environ), StopSignals(), Children())
    program.signals.listen(lambda _: program.console.hurry())
    try:
        report = await _guarded(work, program)
        await stop_family(program.children, 0)
        verdict = (await program.published(report)).verdict
    finally:
        program.children.close()
    program.console.say(render(verdict), tags.VERDICT)
    await program.console.flush()
    program.signals.close()
    return verdict.exit_code


async def _guarded(work: Work, program: Program) -> Report:
    loop = asyncio.get_running_loop()
    task = asyncio.ensure_future(work(program))
    crashed: asyncio.Future[Report] = loop.create_future()

    # asyncio would log an exception in a callback and carry on, which could leave a gang hanging.
    def on_error(_: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        of_a_connection = isinstance(error, OSError) and "handle" not in context
        if isinstance(error, Exception) and not of_a_connection and not crashed.done():
            crashed.set_exception(error)

    loop.set_exception_handler(on_error)
    await asyncio.wait([task, crashed], return_when=asyncio.FIRST_COMPLETED)
    try:
        return (task if task.done() else crashed).result()
    except ConfigError as error:
        return Report(misconfigured(str(error), [], error.advice))
    except StoppedEarlyError as stop:
        return Report(verdicts.stopped_by(stop.number, "this node, before it joined"))
    except Exception as error:
        summary = f"batchgang itself failed: {error!r}"
        evidence = traceback.format_exc()
        if program.console.tag != tags.MAIN:  # where logs are merged, a child's verdict is hidden
            program.console.warn(f"{summary}\n{evidence}")
        return Report(Verdict(Outcome.FAILED, 1, summary, (), evidence, "Please report this."))
    finally:
        task.cancel()
        crashed.cancel()
