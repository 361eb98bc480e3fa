"""Runs --setup, and ends whatever it leaves running."""

import asyncio
import os
from functools import partial

from batchgang_runtime.diagnosis.exits.tracebacks import MESSAGE_LINES, Tail
from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.model import tags
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import count, describe_exit, numbered, shorten
from batchgang_runtime.protocol.control import RELEASE_WAIT_S
from batchgang_runtime.protocol.files import Problem, Stage
from batchgang_runtime.system.output.console import STDERR, STDOUT
from batchgang_runtime.system.output.lines import tagged
from batchgang_runtime.system.output.relay import Relay
from batchgang_runtime.system.processes.stopping import LEFTOVER_GRACE_S, StopLimits, stop_family
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now

_SHELL = "/bin/sh"
_KEPT_BYTES = 256 * 1024


async def run_setup(command: str, job: NodeJob, order: Stage, program: Program) -> Problem | None:
    """Returns None if it succeeded. If it is cancelled, the caller must end its processes.

    No rank may be running, as it stops the node's whole family.
    """
    console, children, timeout_s = program.console, program.children, job.options.setup_timeout
    tag, output, started = tags.setup_tag(job.hello.node).encode(), bytearray(), now()
    exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def deliver(fd: int, lines: bytes) -> None:
        output.extend(lines)
        del output[:-_KEPT_BYTES]
        console.write(fd, tagged(tag, lines))

    console.say("running --setup")
    try:
        child = children.spawn([_SHELL, "-c", command], _environment(job, order), exited.set_result)
    except OSError as error:
        return Problem(f"--setup cannot be run: {error}", f"The image needs {_SHELL}.")
    relays = [
        Relay(pipe, partial(deliver, fd), partial(console.congested, fd))
        for pipe, fd in ((child.stdout, STDOUT), (child.stderr, STDERR))
    ]
    try:
        await asyncio.wait([exited], timeout=timeout_s)
        code = exited.result() if exited.done() else None
        if code == 0 and (left := children.family()):
            console.warn(f"stopping {count(len(left), 'process')} that --setup left running")
        survivors = await stop_family(children, StopLimits(LEFTOVER_GRACE_S, RELEASE_WAIT_S))
    finally:
        for relay in relays:
            relay.close()
    if code == 0 and survivors:
        summary = f"SIGKILL has not ended {numbered('pid', survivors)} of --setup"
        return Problem(summary, "It is stuck in a driver or a file system.", may_pass=True)
    if code == 0:
        console.say(f"--setup took {now() - started:.1f} s")
        return None
    evidence = _last_lines(
        without_secrets(output.decode(errors="replace"), job.environ, os.environ)
    )
    if code is None:
        advice = "If it is only slow, raise --setup-timeout."
        return Problem(f"--setup did not finish in {timeout_s:g} s", advice, evidence)
    advice = "Mend the command. batchgang local runs it too, at no cost."
    return Problem(f"--setup {describe_exit(code)}", advice, evidence)


def _environment(job: NodeJob, order: Stage) -> dict[str, str]:
    """It has no RANK or WORLD_SIZE, which would make a library look for peers."""
    rank = str(order.node_rank)
    facts = {"NODE_RANK": rank, "GROUP_RANK": rank, "GROUP_WORLD_SIZE": str(order.nodes)}
    return {"PYTHONUNBUFFERED": "1", **job.environ, **facts}


def _last_lines(output: str) -> str:
    tail = Tail()
    tail.add(output.encode(), 0)
    return shorten("\n".join(tail.last_lines()[-MESSAGE_LINES:]), 4000)
