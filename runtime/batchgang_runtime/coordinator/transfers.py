"""The main node's wait for every node to be ready, and at the end to have uploaded."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Verdict, bad_node, misconfigured, with_save_failure
from batchgang_runtime.protocol.files import Prepared, Problem, Upload, Uploaded
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import in_background

_HEAD_START_S = 10.0  # a report that is stuck must not use up the time until Batch's SIGKILL


class Transfers:
    def __init__(self, gang: Gang, program: Program) -> None:
        self._gang = gang
        self._program = program
        self._prepared: set[int] = set()
        self._uploaded: dict[int, Problem | None] = {}

    def on_message(self, node: int, message: Message) -> None:
        match message:
            case Prepared(problem=None):
                self._prepared.add(node)
            case Prepared(problem=Problem() as problem):
                self._gang.fail(_not_ready(node, problem))
            case Uploaded(problem):
                self._uploaded[node] = problem

    async def await_preparations(self) -> None:
        gang = self._gang
        await gang.unless_troubled(lambda: len(self._prepared) == gang.own.nodes, self._deadline())
        if not gang.troubled and (late := sorted(gang.roster.members.keys() - self._prepared)):
            summary = f"{numbered('node', late)} did not get ready in time"
            gang.fail(bad_node(summary, late, "If that is only slow, raise --transfer-timeout."))

    async def finish(self, report: Report) -> Report:
        """The report goes first, in case the node is killed while it uploads."""
        gang, roster = self._gang, self._gang.roster
        if not self._program.report_place:
            return report
        await asyncio.wait([in_background(self._program.publish(report))], timeout=_HEAD_START_S)
        roster.broadcast(Upload())
        await gang.until(lambda: roster.connected <= self._uploaded.keys(), self._deadline())
        silence = Problem("the node was lost or did not answer")
        outcomes = {node: self._uploaded.get(node, silence) for node in sorted(self._prepared)}
        failures = {node: problem for node, problem in outcomes.items() if problem}
        verdict = _with_lost_outputs(report.verdict, failures) if failures else report.verdict
        return await self._program.published(replace(report, verdict=verdict))

    def _deadline(self) -> float:
        return time.monotonic() + self._gang.options.transfer_timeout + 10 * ANSWER_S


def _not_ready(node: int, problem: Problem) -> Verdict:
    summary = f"node {node} could not get the job ready: {problem.summary}"
    if problem.may_pass:
        return bad_node(summary, [node], problem.advice, problem.evidence)
    # Every node was given the same job, so the one that spoke first is no culprit.
    return misconfigured(summary, [], problem.advice, problem.evidence)


def _with_lost_outputs(verdict: Verdict, failures: Mapping[int, Problem]) -> Verdict:
    first = next(iter(failures.values()))
    flaw = f"the outputs of {numbered('node', failures)} were not all uploaded: {first.summary}"
    return with_save_failure(verdict, flaw, first.advice)
