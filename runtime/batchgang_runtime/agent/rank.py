"""One rank's process: its output while it runs, and a report when it ends."""

import asyncio
import contextlib
import errno
import json
import math
import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.agent.probes import ProbedProcess, Probes
from batchgang_runtime.agent.rank_environment import ERROR_FILE
from batchgang_runtime.diagnosis.exits.evidence import RECENT_S, SUDDEN_DEATHS, Evidence, examine
from batchgang_runtime.diagnosis.exits.known_errors import HOST_MEMORY, OF_A_SILENT_PEER, recognise
from batchgang_runtime.diagnosis.exits.probe_evidence import (
    ExitCause,
    ProcessEnd,
    of_a_launcher,
    of_a_rank,
    raised,
)
from batchgang_runtime.diagnosis.exits.tracebacks import Tail
from batchgang_runtime.diagnosis.nan_losses import LossWatch
from batchgang_runtime.launchers.launches import is_launch_running
from batchgang_runtime.launchers.slurm_flags import SBATCH
from batchgang_runtime.launchers.topology import Topology, read_topology
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.variables import PROBE_SOCKET
from batchgang_runtime.model.verdict import as_shell
from batchgang_runtime.protocol.control import Exited, Worker
from batchgang_runtime.protocol.groups import LaunchDoubt, LaunchEnded, Launching
from batchgang_runtime.protocol.wire import Message, Send
from batchgang_runtime.system.memory import oom_kills
from batchgang_runtime.system.output.console import STDERR, STDOUT, Console
from batchgang_runtime.system.output.lines import tagged
from batchgang_runtime.system.output.relay import Relay
from batchgang_runtime.system.processes.children import Children

_ERROR_FILE_BYTES = 256 * 1024
_TIME_TO_EXIT_S = 10.0
_NEVER_LAUNCHED = (
    "the script has a launch that was not seen to run. What it starts without a launcher or srun "
    "is no rank of the gang: to train that way, give the Python command itself, after --"
)


class Rank:
    """Owns one command's process, pipes and probes, in the agent. It sends one `Exited`."""

    def __init__(
        self,
        local_rank: int,
        number: int,
        per_node: bool,
        console: Console,
        send: Send,
    ) -> None:
        """A command that runs `per_node` is a launcher, and `number` is its node's rank."""
        self.number = number
        self.per_node = per_node
        self.running = False
        self.pid = 0
        self.code: int | None = None
        self.started_at, self.ended_at = time.monotonic(), math.inf
        self.probes = Probes(self._pass_on, self._on_failed_launch)
        self._error_file = Path(os.devnull)
        self._topology: Topology | None = None
        self._losses = LossWatch(number)
        self._closed = False
        self._last_words: tuple[str, str] | None = None
        self._asked_at = math.inf
        self._exit_watch: asyncio.TimerHandle | None = None
        self._local_rank = local_rank
        self._tag = f"[rank {number}] "
        self._console = console
        self._send = send
        self._tails = {STDOUT: Tail(), STDERR: Tail()}
        self._relays: list[Relay] = []
        self._oom_kills = oom_kills()

    def start(self, children: Children, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        self._error_file = Path(environ[ERROR_FILE])
        if PROBE_SOCKET in environ:
            self._topology = read_topology(environ)
        try:
            child = children.spawn(argv, environ, self._ended)
        except OSError as error:
            not_found = error.errno == errno.ENOENT
            reason = _why_not_found(argv[0], environ) if not_found else error.strerror
            problem = f"cannot run {shorten(repr(argv[0]), 200)}: {reason}"
            code = 127 if not_found else 126  # as a shell would
            self._report(code, ExitCause(Evidence(problem)))
            return
        self.running, self.pid = True, child.pid
        self._relays = [
            Relay(pipe, partial(self._deliver, fd), partial(self._console.congested, fd))
            for pipe, fd in ((child.stdout, STDOUT), (child.stderr, STDERR))
        ]

    @property
    def has_left_a_launch(self) -> bool:
        """For a script that has exited 0: whether a launch in its background did not finish."""
        return self._launches_due is not None and self.probes.launches.last_launch_failed

    @property
    def _launches_due(self) -> int | None:
        return self._topology.launches_due if self._topology else None

    def mark_asked_to_stop(self) -> None:
        self._asked_at = min(self._asked_at, time.monotonic())

    def last_words(self) -> tuple[str, str]:
        """The error and the line that it had just printed when this was first asked."""
        if self._last_words is None:
            stdout, stderr, now = self._tails[STDOUT], self._tails[STDERR], time.monotonic()
            printed = examine(1, stdout, stderr, "", now)
            error = (
                printed.error if printed.traceback_age_s is not None and not printed.echo else ""
            )
            lines = stderr.last_lines()[-1:] if now - stderr.written_at < RECENT_S else []
            self._last_words = shorten(error, 300), shorten("".join(lines), 300)
        return self._last_words

    def close(self) -> None:
        self._closed = True
        self.probes.close()
        for relay in self._relays:
            relay.close()
        if news := self._losses.at_the_end():
            self._send(news)

    def _deliver(self, fd: int, lines: bytes) -> None:
        if self._tails[fd].add(lines, time.monotonic()) and fd == STDERR and not self._exit_watch:
            loop = asyncio.get_running_loop()
            self._exit_watch = loop.call_later(_TIME_TO_EXIT_S, self._warn_if_it_cannot_exit)
        self._console.write(fd, tagged(self._tag.encode(), lines))
        if news := self._losses.read(lines):
            self._send(news)

    def _warn_if_it_cannot_exit(self) -> None:
        self._exit_watch = None
        if self.running and self._asked_at == math.inf:
            overdue_at = time.monotonic() - _TIME_TO_EXIT_S / 2
            for each in self._tails[STDERR].tracebacks()[-1:]:
                if each.uncaught and each.at < overdue_at:
                    self._console.warn(
                        f"{self._tag.strip('[] ')} raised {shorten(each.error, 200)}, but has not "
                        "exited: a thread or an exit handler holds it"
                    )

    def _pass_on(self, news: Message) -> None:
        if self.code is None or not isinstance(news, Launching):  # a later one is a leftover
            self._send(news)

    def _on_failed_launch(self, ended: LaunchEnded) -> bool:
        """Returns whether it counts as the command's own failure, as under `set -e`."""
        if self.code is not None or self._asked_at < math.inf:
            return False
        if not ended.ends_the_command:
            went_on = f"{ended.what} failed with code {ended.code}, and the script went on"
            self._send(LaunchDoubt(went_on))
        elif self.running:
            asyncio.get_running_loop().call_soon(self._conclude, as_shell(ended.code))
            return True
        return False

    def _ended(self, code: int) -> None:
        self.running, self.ended_at = False, time.monotonic()
        self._conclude(code)

    def _conclude(self, code: int) -> None:
        # If it has outlasted SIGKILL, its exit must not pass for a restarted rank's.
        if self._closed or self.code is not None:
            return
        self.probes.catch_up()
        for relay in self._relays:
            relay.catch_up()
        cause = ExitCause(Evidence())
        unasked = self._asked_at == math.inf
        if code == 0 and unasked and (crashed := self.probes.unanswered_crash(self.per_node)):
            self._console.warn(
                f"the command of {self._tag.strip('[] ')} exited 0, but its script had died of an "
                "exception, so that counts as code 1. A pipe or a later line of shell hid it."
            )
            code, now = 1, time.monotonic()
            worker = Worker(crashed.sample.rank) if self.per_node else None
            cause = ExitCause(raised(Evidence(), _end_of(crashed), now), worker)
        elif not unasked or (code := code or self._hidden_failure()):
            stdout, stderr = self._tails[STDOUT], self._tails[STDERR]
            recorded, now = _recorded(self._error_file), time.monotonic()
            printed = examine(code, stdout, stderr, recorded, now, self._asked_at)
            cause = self._with_probe_evidence(printed, now)
        elif self.per_node and (workers := self.probes.workers()):
            first = min(workers, key=lambda each: each.ended_at)
            cause = ExitCause(Evidence(), left_first=first.sample.rank)
        self._report(code, cause)

    def _hidden_failure(self) -> int:
        """The code that a script's exit with 0 stands for."""
        launches, due = self.probes.launches, self._launches_due
        if launches.is_open and self._topology and is_launch_running(self._topology):
            return 0  # it is in the background, and is judged with the leftovers
        if failure := launches.hidden_failure(due, self._tails[STDERR].last_lines()):
            code, what = failure
            who = f"the command of {self._tag.strip('[] ')}"
            self._console.warn(f"{who} exited 0, but {what}, so that counts as code {code}")
            return code
        if launches.misses_a_launch(due):
            self._send(LaunchDoubt(_NEVER_LAUNCHED))
        return 0

    def _with_probe_evidence(self, printed: Evidence, now: float) -> ExitCause:
        workers = list(map(_end_of, self.probes.workers())) if self.per_node else []
        if any(each.pid != self.pid for each in workers):
            lines = self._tails[STDERR].last_lines()
            return of_a_launcher(printed, workers, lines, now, self._asked_at)
        trainer = self.probes.trainer()
        if trainer and any(each.started_at > trainer.gone_at for each in self.probes.attached()):
            trainer = None  # the command went on to another script
        return of_a_rank(printed, _end_of(trainer) if trainer else None, now, self._asked_at)

    def _known_error(self, code: int, cause: ExitCause) -> str:
        if cause.worker and cause.worker.code is not None:
            code = cause.worker.code
        text = cause.evidence.text
        was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL) or "signal: Killed" in text
        if was_killed and oom_kills() > self._oom_kills:
            return HOST_MEMORY
        if not text or code in SUDDEN_DEATHS:
            return ""
        log = (line for tail in self._tails.values() for line in tail.last_lines())
        return recognise(text, "\n".join(log))

    def _report(self, code: int, cause: ExitCause) -> None:
        self.code, evidence = code, cause.evidence
        known_error = self._known_error(code, cause)
        if code and known_error in OF_A_SILENT_PEER:  # NCCL's log may show what its error does not
            evidence = replace(evidence, echo=True, uncaught=False)
        self._send(
            Exited(
                local_rank=self._local_rank,
                code=code,
                asked=self._asked_at < math.inf,
                echo=evidence.echo,
                error=evidence.error,
                evidence=evidence.text,
                raised=evidence.traceback_age_s is not None,
                uncaught=evidence.uncaught,
                onset_age_s=evidence.traceback_age_s or 0.0,
                known_error=known_error,
                worker=cause.worker,
                left_first=cause.left_first,
                left_a_python=self.has_left_a_launch
                or any(each.alive for each in self.probes.attached()),
            )
        )


def _end_of(process: ProbedProcess) -> ProcessEnd:
    return ProcessEnd(
        process.attached.pid,
        process.sample.rank,
        process.error,
        process.ended_at,
        process.gone_at,
        shut_down=process.left_at < math.inf,
    )


def _why_not_found(program: str, environ: Mapping[str, str]) -> str:
    if program == SBATCH:  # which is replaced by a shell, once its script has been read
        return "the script that it names is missing"
    if shutil.which(program, path=environ.get("PATH")):
        return "the interpreter on its #! line is missing, or that line has a Windows line ending"
    if Path(program).is_file():
        return "it is not on the PATH; put its interpreter first, as in python train.py"
    return "command not found"


def _recorded(error_file: Path) -> str:
    """The traceback that torch's `@record` saved, if any."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError),
        error_file.open() as file,
    ):
        return str(json.loads(file.read(_ERROR_FILE_BYTES))["message"]["extraInfo"]["py_callstack"])
    return ""
