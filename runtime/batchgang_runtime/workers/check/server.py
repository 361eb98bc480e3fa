"""One node's check process: it imports torch once, then forks a process for each piece of work.

It reads orders on standard input and writes news on standard output, a JSON line each. It never
opens a GPU itself, or its children could not. So it can also wait beside the ranks for the next
check.
"""

import contextlib
import gc
import importlib.util
import os
import re
import selectors
import signal
import socket
import sys
from functools import partial
from pathlib import Path

from batchgang_runtime.protocol import check, wire
from batchgang_runtime.protocol.check import (
    BeginCheck,
    CheckProcessFailed,
    EndTrial,
    RankNews,
    Trial,
    TrialEnded,
    TryPaths,
)
from batchgang_runtime.system import efa_devices
from batchgang_runtime.system.network.ports import claim_port
from batchgang_runtime.workers.check import efa, facts, paths, rank
from batchgang_runtime.workers.check.forks import Fork, tell_through
from batchgang_runtime.workers.check.nccl_log import read_nccl_log

# NCCL reports a peer's death as a system error. Here, unlike in training, no other socket is open.
_PEER_GONE = re.compile(r"Connection (refused|reset)|No route to host|Broken pipe")


def serve(backend: str, nodes: int, logs: Path) -> None:
    news = os.dup(1)
    os.dup2(2, 1)  # libraries print
    gc.disable()  # collecting takes a fifth of torch's import, and finds nothing
    reason = _why_torch_is_unfit(backend)
    gc.freeze()
    gc.enable()
    if reason:
        tell_through(news)(CheckProcessFailed(check.BAD_TORCH, reason))
        sys.stdin.read()
        return
    with (
        claim_port() as store_port,
        claim_port() as probe_port,
        socket.create_server(("", probe_port), backlog=nodes + 128) as listener,
    ):
        report_facts = partial(facts.report_facts, backend, nodes, store_port, probe_port)
        _Server(backend, news, listener, logs, report_facts).run()


def _why_torch_is_unfit(backend: str) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return f"torch is not installed for {sys.executable}"
    try:
        import torch.distributed
    except Exception as error:
        return f"importing torch failed in {sys.executable}: {error!r}"[:600]
    if not torch.distributed.is_available():
        return "this torch was built without torch.distributed"
    importlib.import_module("batchgang_runtime.workers.check.measure")  # once, for every fork
    from batchgang_runtime.workers.check import device

    return device.why_no_nccl() if backend == "nccl" else None


class _Server:
    def __init__(
        self,
        backend: str,
        news: int,
        listener: socket.socket,
        logs: Path,
        report_facts: "partial[None]",
    ) -> None:
        self._all_logs = self._log_folder = logs
        self._report_facts = report_facts
        self._trials = 0
        self._backend = backend
        self._news = news
        self._tell = tell_through(news)
        self._listener = listener
        self._selector = selectors.PollSelector()  # the one kind that forks do not share
        self._unread = b""
        self._ranks: list[Fork] = []
        self._logs: list[Path] = []
        self._counters: efa_devices.Counters = {}
        listener.setblocking(False)
        self._selector.register(0, selectors.EVENT_READ, self._on_orders)
        self._selector.register(listener, selectors.EVENT_READ, self._on_probe)

    def run(self) -> None:
        while True:
            for key, _ in self._selector.select()[:1]:  # one may close the others
                key.data()

    def start(self, work: "partial[None]", name: str, local_rank: int | None = None) -> Fork:
        fork = Fork(work, self._log_folder / f"{name}.output.log")
        self._selector.register(
            fork.news, selectors.EVENT_READ, partial(self._on_news, fork, local_rank)
        )
        return fork

    def _on_probe(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.accept()[0].close()

    def _on_orders(self) -> None:
        if not (data := os.read(0, 1 << 16)):
            os.killpg(0, signal.SIGKILL)  # the agent has gone
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            match wire.parse(line):
                case BeginCheck(number):
                    self._trials, self._log_folder = 0, self._all_logs / check.logs_name(number)
                    self._log_folder.mkdir(parents=True)
                    self.start(self._report_facts, "facts")
                case TryPaths() as order:
                    self.start(partial(paths.report_unreachable, order), "paths")
                case Trial() as order:
                    self._begin(order)
                case EndTrial():
                    self._end()

    def _on_news(self, fork: Fork, local_rank: int | None) -> None:
        if (lines := fork.read_lines()) is not None:
            with open(self._news, "wb", closefd=False) as news:
                news.write(lines)
            return
        self._selector.unregister(fork.news)
        code, reason, evidence = fork.reap()
        if local_rank is not None:  # a rank waits to be killed
            echo = evidence.echo or _PEER_GONE.search(evidence.text)
            stage = check.LOST_A_PEER if echo else check.CRASHED
            self._tell(RankNews(local_rank, stage, reason, evidence.text))
        elif code:
            self._tell(CheckProcessFailed(check.CRASHED, reason, evidence.text))

    def _begin(self, trial: Trial) -> None:
        self._counters = efa_devices.read_counters(facts.sys_folder())
        self._trials += 1
        for local_rank in range(trial.procs):
            name = f"trial-{self._trials}-{trial.task}-local-rank-{local_rank}"
            log = self._log_folder / f"{name}.nccl.log"
            work = partial(rank.run_rank, self._backend, trial, local_rank, log)
            self._logs.append(log)
            self._ranks.append(self.start(work, name, local_rank))

    def _end(self) -> None:
        running = [fork for fork in self._ranks if not fork.reaped]
        for fork in running:
            self._selector.unregister(fork.news)
            os.kill(fork.pid, signal.SIGKILL)
        for fork in running:
            fork.reap()
        logs, has_logs = [], False
        for fork, path in zip(self._ranks, self._logs, strict=True):
            text = (path.read_text(errors="replace") if path.exists() else "") + fork.output
            logs.append(read_nccl_log(text))
            has_logs |= bool(text)
            if os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
                print(text, end="", file=sys.stderr, flush=True)
        traffic = efa.traffic_between(self._counters, efa_devices.read_counters(facts.sys_folder()))
        self._ranks, self._logs = [], []
        self._tell(TrialEnded(tuple(logs), traffic, has_logs))
