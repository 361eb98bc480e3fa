"""Runs one node's tasks of an srun, in srun's own process."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchgang_runtime.in_rank.line_relay import LineRelay, say
from batchgang_runtime.model.verdict import as_shell

_LOOK_S = 0.02
_PEERS_S = 1.0  # after a task's failure, for the others to end by themselves
_GRACE_S = 30.0


class StepEnd(NamedTuple):
    code: int = 0  # of the first task that did not exit 0, as a shell would give it
    is_a_failure: bool = False  # not so if the script has killed a monitor


def run_tasks(
    command: Sequence[str], variables: Sequence[Mapping[str, str]], *, is_a_helper: bool
) -> StepEnd:
    """The first task to fail ends the rest. A helper is a step that is no launch of the gang."""
    # A shell starts what comes before an & with Ctrl-C ignored.
    is_a_monitor = is_a_helper and signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    sigterms: list[int] = []  # from the script, as by `kill $!`; the node signals the tasks itself
    signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))
    pipe = subprocess.PIPE if len(variables) > 1 else None
    tasks = [
        subprocess.Popen(command, env={**os.environ, **each}, stdout=pipe, stderr=pipe)
        for each in variables
    ]
    relays = {task: LineRelay(task) for task in tasks}
    end, failed_at, signalled = StepEnd(), 0.0, False
    running = dict(zip(tasks, variables, strict=True))
    while running:
        time.sleep(_LOOK_S)
        for task in [each for each in running if each.poll() is not None]:
            rank, code = running.pop(task)["SLURM_PROCID"], task.returncode
            relays[task].finish()
            was_stopped = bool(sigterms) or as_shell(code) == as_shell(-signal.SIGTERM)
            if is_a_failure := code != 0 and not (is_a_monitor and was_stopped):
                # In torchrun's words, which the node knows.
                say(f"srun: task {rank} failed, exitcode: {code} (pid: {task.pid})")
            if code and not end.code:
                end, failed_at = StepEnd(as_shell(code), is_a_failure), time.monotonic()
        # After a SIGTERM the tasks may be saving, for as long as its sender allows.
        waited_s = time.monotonic() - failed_at if end.code and not sigterms else 0.0
        if waited_s > _GRACE_S or ((sigterms or waited_s > _PEERS_S) and not signalled):
            for task in running:
                with contextlib.suppress(OSError):
                    task.kill() if signalled else task.terminate()
            signalled = True
    return end
