"""Every node's watch over its own ranks. It speaks only when one has waited long, or when asked."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from batchgang_runtime.agent.probes import ProbedProcess
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.agent.watched_ranks import MUTE_LOOKS, WatchedRank, watched_ranks
from batchgang_runtime.diagnosis.hangs.activity import Activity, Traffic
from batchgang_runtime.diagnosis.hangs.progress import what_to_tell
from batchgang_runtime.protocol import hangs, wire
from batchgang_runtime.protocol.control import Start
from batchgang_runtime.protocol.hangs import RankView, Survey, Views, Waiting
from batchgang_runtime.protocol.probe import DEEP, GLANCE, IF_UNFINISHED, Look
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.output.console import STDERR, STDOUT, Console
from batchgang_runtime.system.processes.table import read_table, send_signal
from batchgang_runtime.system.processes.tcp_usage import read_traffic
from batchgang_runtime.system.processes.usage import read_usage
from batchgang_runtime.system.tasks import in_background, with_timeout

_ANSWER_S = 1.0  # for a probe; it needs the GIL for well under a millisecond
_BUSY_WITHIN_S = 10.0
_SAVE_S = 5.0
_RANKS_A_MESSAGE = 8
_BLIND = (
    "no flight recorder shows NCCL's collectives, so a hang in one is left to torch's own timeout, "
    "with no culprit. If TORCH_FR_BUFFER_SIZE or TORCH_NCCL_TRACE_BUFFER_SIZE is 0, unset it; "
    "otherwise batchgang cannot read this version of torch."
)


class RankMonitor:
    """Samples the probes and /proc, and answers the main node's surveys."""

    def __init__(
        self,
        commands: Sequence[Rank],
        order: Start,
        folder: Path,
        console: Console,
        send: Send,
    ) -> None:
        """`folder` is where a hang's stacks and flight recorders go."""
        self._commands = commands
        self._nodes = len(order.nodes)
        self._store_port = order.master_port
        self._notice_s = hangs.notice_after_s(order.hang_timeout_s, order.idle_timeout_s)
        self._interval_s = hangs.look_interval_s(self._notice_s)
        self._folder = folder
        self._console = console
        self._send = send
        self._activities: dict[tuple[int, int], Activity] = {}
        self._told, self._stalling = Waiting(False), False
        self._clock, self._looked_at = 0.0, time.monotonic()
        self._surveys: asyncio.Queue[Survey] = asyncio.Queue()
        self._owed: set[int] = set()
        self._task = in_background(self._watch())

    def survey(self, order: Survey) -> None:
        self._owed.add(order.number)
        self._surveys.put_nowait(order)

    def close(self) -> None:
        """Whoever waits for an answer gets an empty one."""
        self._task.cancel()
        for number in self._owed:
            self._send(Views(number, (), last=True))

    async def _watch(self) -> None:
        while True:
            order = None
            with contextlib.suppress(asyncio.TimeoutError):
                order = await with_timeout(self._interval_s, self._surveys.get())
            views = await (self._look_closely() if order else self._look(deep=False))
            if order:
                if order.save:
                    await self._save(views)
                self._owed.discard(order.number)
                for message in _as_messages(order.number, views):
                    self._send(message)
            self._stalling = any(each.unchanged_s >= self._notice_s / 3 for each in views)
            if (news := what_to_tell(views, self._notice_s)) != self._told:
                self._told = news
                self._send(news)

    async def _look_closely(self) -> list[RankView]:
        """Goes on until every probe has answered or is known to be unable to."""
        for _ in range(MUTE_LOOKS):
            views = await self._look(deep=True)
            if not any(each.state == hangs.RUNNING for each in self._late()):
                break
        return views

    def _late(self) -> Iterator[RankView]:
        return (each.view() for each in self._watched() if _is_late(each.probed))

    async def _look(self, *, deep: bool) -> list[RankView]:
        asked = [each for command in self._commands for each in command.probes.attached()]
        for each in asked:
            each.ask(Look(DEEP if deep else IF_UNFINISHED if self._stalling else GLANCE))
        await self._answers(asked, _ANSWER_S)
        # Time that this process spent suspended or starved is not held against its ranks.
        now = time.monotonic()
        self._clock += min(now - self._looked_at, 2 * (self._interval_s + _ANSWER_S))
        self._looked_at = now
        table = functools.cache(read_table)
        views = []
        for watched in self._watched():
            pids = functools.cache(lambda watched=watched: watched.pids(table()))
            if deep and watched.is_mute and watched.view().state != hangs.SUSPENDED:
                await _dump_stack(watched, pids())
            views.append(self._measured(watched, pids))
            # Every rank has the same torch, so one speaks for the job.
            if watched.rank == 0 and watched.probed and watched.probed.sample.blind:
                self._console.warn_once(_BLIND)
        return views

    def _watched(self) -> list[WatchedRank]:
        return watched_ranks(self._commands, self._nodes)

    async def _answers(self, asked: Sequence[ProbedProcess], timeout_s: float) -> None:
        deadline, pause_s = time.monotonic() + timeout_s, 0.005
        while time.monotonic() < deadline:
            await asyncio.sleep(pause_s)
            if not any(_is_late(each) and each.unanswered <= MUTE_LOOKS for each in asked):
                break
            pause_s = min(2 * pause_s, 0.1)

    def _measured(self, watched: WatchedRank, pids: Callable[[], set[int]]) -> RankView:
        view, now, probed = watched.view(), self._clock, watched.probed
        activity = self._activities.setdefault((view.rank, view.world_size), Activity(now))
        operations = (id(probed), watched.running, view.issued, view.state == hangs.LEAVING)
        mark = f"{probed.sample.mark} {view.call}" if probed and probed.sample.mark else ""
        changed = activity.note_operations(now, operations, mark)
        if watched.running and (self._console.congested(STDOUT) or self._console.congested(STDERR)):
            activity.note_progress(now)  # it may be waiting for whoever reads our output
        elif watched.running and not changed:
            self._note_work(activity, watched, view, pids())
        if view.state == hangs.RUNNING and _is_late(probed):
            return view  # what we know of it is old, so it proves nothing
        window_s = min(self._notice_s / 3, _BUSY_WITHIN_S)
        has_been_measured = now - activity.changed_at > window_s + 2 * self._interval_s
        return replace(
            view,
            unchanged_s=now - activity.changed_at,
            idle_s=now - activity.active_at,
            dry_s=now - activity.flowed_at,
            still_s=now - activity.moved_at,
            busy=now - activity.active_at < window_s if has_been_measured else None,
        )

    def _note_work(
        self, activity: Activity, watched: WatchedRank, view: RankView, pids: set[int]
    ) -> None:
        now, probed = self._clock, watched.probed
        threads = {each.attached.thread for each in watched.command.probes.attached()}
        usage = read_usage(pids, threads, probed.attached.pid if probed else 0) if pids else None
        surely_waits = any(each.certain for each in view.waits)
        talk = Traffic if surely_waits else functools.partial(read_traffic, pids, self._store_port)
        activity.note_usage(now, usage, talk, spins=watched.may_spin(view))
        if probed and view.state in (hangs.RUNNING, hangs.LEAVING):
            activity.note_stack(now, view.stack + view.held_by, polls=probed.sample.polls)
            activity.note_connections(now, probed.sample.connections)

    async def _save(self, views: Sequence[RankView]) -> None:
        ranks = [each for each in self._watched() if each.world_size]
        others = {each.rank: each.probed.sample.other_threads for each in ranks if each.probed}

        def write() -> None:
            self._folder.mkdir(parents=True, exist_ok=True)
            for each in views:
                if each.stack:
                    text = f"main thread:\n{each.stack}\n{others.get(each.rank, '')}".strip() + "\n"
                    file = self._folder / f"stacks_{each.rank}.txt"
                    file.write_text(text, "utf-8", "backslashreplace")

        try:
            await run_with_timeout(write, _SAVE_S)
        except OSError as error:
            self._console.warn(f"the stacks could not be saved in {self._folder}: {error}")
            return
        asked = {each.rank: each.probed for each in ranks if each.probed}
        for rank, probed in asked.items():
            probed.ask(Look(DEEP, str(self._folder / f"flight_recorder_{rank}")))
        await self._answers(list(asked.values()), _SAVE_S)


def _is_late(probed: ProbedProcess | None) -> bool:
    return probed is not None and probed.alive and (probed.deep_unanswered or probed.unanswered > 0)


async def _dump_stack(watched: WatchedRank, pids: set[int]) -> None:
    """faulthandler needs no GIL. Sent to the probe's thread, the signal interrupts no call."""
    assert watched.probed
    attached = watched.probed.attached
    if attached.pid in pids and _catches(attached.pid, attached.thread, attached.stack_signal):
        watched.probed.dump = []
        send_signal(attached.thread, attached.stack_signal)
        for _ in range(20):
            lines = len(watched.probed.dump)
            await asyncio.sleep(0.05)
            if lines == len(watched.probed.dump) > 0:
                break


def _catches(pid: int, thread: int, number: int) -> bool:
    """If the script has reset the handler, the signal would kill it."""
    with contextlib.suppress(OSError, ValueError):
        status = Path(f"/proc/{pid}/task/{thread}/status").read_bytes()
        return bool(int(status.partition(b"SigCgt:")[2].partition(b"\n")[0], 16) >> number - 1 & 1)
    return False


def _as_messages(survey: int, views: Sequence[RankView]) -> Iterator[Views]:
    for at in range(0, len(views) or 1, _RANKS_A_MESSAGE):
        part = list(views[at : at + _RANKS_A_MESSAGE])
        for index in range(len(part) - 1, 0, -1):
            if part[index].stack and part[index].stack == part[index - 1].stack:
                part[index] = replace(part[index], stack=hangs.SAME_STACK)
        message = Views(survey, tuple(part), last=at + _RANKS_A_MESSAGE >= len(views))
        if len(wire.to_json(message)) >= wire.MAX_MESSAGE_BYTES:
            bare = (RankView(each.rank, each.world_size, hangs.UNPROBED) for each in part)
            message = replace(message, ranks=tuple(bare))
        yield message
