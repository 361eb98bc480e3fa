"""The probe: a thread in a rank's process that tells the agent what the rank is doing.

It wraps no collective, and adds to a training step only the noting of its time. It must never
break a job, so every way in from the script's own threads swallows its errors.
"""

import _thread
import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from batchgang_runtime.in_rank import calls, endings
from batchgang_runtime.in_rank.channel import Channel
from batchgang_runtime.in_rank.collectives import C10D, Collectives, recorder_dump
from batchgang_runtime.in_rank.connections import Connections
from batchgang_runtime.in_rank.frames import current_frames
from batchgang_runtime.in_rank.imports import after_import, import_without_collecting
from batchgang_runtime.in_rank.pace import count_steps
from batchgang_runtime.in_rank.recorders import turn_on_old_recorder
from batchgang_runtime.in_rank.sampler import Sampler
from batchgang_runtime.model import stacks
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.variables import PROBE_JOINED
from batchgang_runtime.protocol import probe
from batchgang_runtime.protocol.probe import DEEP, GLANCE, Attached, Finalizing, Look, RankSample
from batchgang_runtime.protocol.samples import Measure
from batchgang_runtime.protocol.wire import Message

_STACK_SIGNAL = signal.SIGRTMIN + 11 if hasattr(signal, "SIGRTMIN") else 0
_LOOK_S = 2.0


class Probe:
    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._channel: Channel | None = None
        # Outside a launch, a script's Python stands for its node.
        self._rank = int(os.environ.get("RANK") or os.environ["GROUP_RANK"])
        self._world_size = int(os.environ.get("WORLD_SIZE") or os.environ["GROUP_WORLD_SIZE"])
        self._store_port = os.environ.get("MASTER_PORT")
        self._is_in_the_jobs_group = False
        self._main_thread = 0
        self._has_joined = self._has_left_group = self._is_leaving = False
        self._clean_ups = endings.CleanUps()
        self._connections = Connections()
        self._collectives = Collectives()
        self._sampler = Sampler()
        self._looking = threading.Lock()
        self._served = threading.Event()

    def install(self, *, dormant: bool) -> None:
        """A `dormant` probe starts only if its process joins a process group."""
        after_import(C10D, self._watch_joins)
        after_import("torch.version", lambda module: turn_on_old_recorder(module.__version__))
        after_import("torch", partial(count_steps, self._sampler.steps))
        import_without_collecting("torch")
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._close)
        # Runs before Python waits for other threads and exit handlers, either of which can hang.
        getattr(threading, "_register_atexit", atexit.register)(self._leaving)
        if not dormant:
            self._start()

    def _tell(self, message: Message) -> None:
        if self._channel:
            self._channel.send(message)

    def _start(self) -> None:
        self._channel = channel = Channel(self._socket_path)
        self._main_thread, attached = threading.get_ident(), threading.Event()
        self._sampler.watch(self._main_thread, threading.get_native_id())
        with contextlib.suppress(AttributeError):
            self._connections.install()
        # Unknown to `threading`, so that a script that joins or counts its threads never meets it.
        _thread.start_new_thread(self._serve, (channel, attached))
        attached.wait(_LOOK_S)

    def _serve(self, channel: Channel, attached: threading.Event) -> None:
        with contextlib.suppress(Exception):
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {_STACK_SIGNAL})
            if _STACK_SIGNAL:
                faulthandler.register(_STACK_SIGNAL, channel.fd)
            thread = threading.get_native_id()
            who = os.getpid(), thread, self._rank, self._world_size
            channel.send(Attached(*who, _STACK_SIGNAL, os.getppid()))
            attached.set()
            for question in channel.receive(self._sampler.look_if_due):
                with contextlib.suppress(Exception), self._looking:
                    if isinstance(question, Look):
                        self._answer(question)
                    elif isinstance(question, Measure):
                        self._tell(self._sampler.measure(self._rank))
                    self._sampler.note_groups(has_peers=self._has_peers)
        self._served.set()

    @property
    def _has_peers(self) -> bool:
        return self._world_size > 1 and not self._is_leaving

    def _answer(self, look: Look) -> None:
        with contextlib.suppress(Exception):
            if look.dump_to and (dump := recorder_dump()):
                Path(look.dump_to).write_bytes(dump)
        others = current_frames()
        stack = stacks.walk(others.pop(self._main_thread, None))
        self._tell(self._sample(stack, look.depth, others))

    def _sample(
        self,
        stack: list[FrameType],
        depth: int,
        others: dict[int, FrameType],
        *,
        leaving: bool = False,
    ) -> RankSample:
        is_news = not self._is_leaving and (leaving or endings.is_joining_threads(stack))
        self._is_leaving |= is_news
        holder, held_by = endings.what_holds(stack, others) if self._is_leaving else ("", "")
        frames, text = list(map(stacks.as_frame, stack)), ""
        if error := endings.uncaught_exception():
            steps = list(traceback.walk_tb(error.__traceback__))
            stack, frames = [frame for frame, _ in steps], [stacks.as_frame(*s) for s in steps]
            if depth == DEEP or is_news:
                depth, text = DEEP, endings.format_error(error)
        reading = self._collectives.read(stack, self._world_size, depth, failed=bool(error))
        standing = probe.HAS_TORCH if "torch" in sys.modules else probe.STARTED
        if self._has_joined or reading.call == probe.INIT:
            standing = probe.JOINED if self._has_joined else probe.JOINING
        sample = RankSample(
            self._rank,
            self._world_size,
            standing,
            depth == DEEP,
            reading.issued,
            reading.mark,
            reading.waits,
            reading.reached,
            reading.call,
            stacks.place_of(frames),
            stacks.render(frames),
            _describe_threads(others) if depth == DEEP else "",
            text,
            self._is_leaving,
            self._world_size > 1 and self._collectives.is_blind(),
            polls=bool(reading.waits) and calls.polls(stack),
            connections=self._connections.finished,
            left_group=self._has_left_group,
            held_by=held_by,
            holder=holder,
            threads_may_work=(reading.only_gloo or self._is_leaving)
            and endings.has_lasting_threads(),
            in_the_jobs_group=self._is_in_the_jobs_group,
        )
        handled = error.__context__ if error else endings.handled_in(self._main_thread)
        if handled and self._clean_ups.is_for(handled, reading.issued):
            return _with_clean_up(sample, handled)
        return sample

    def _watch_joins(self, c10d: ModuleType) -> None:
        """torch calls this function of its own as the default group comes and goes."""
        original = c10d._update_default_pg

        def update_default_pg(pg: Any) -> None:
            original(pg)
            with contextlib.suppress(Exception):
                self._has_left_group = pg is None
                if pg is not None:
                    self._joined(pg.rank(), pg.size())
                    self._is_in_the_jobs_group |= _store_port(c10d, pg) == self._store_port
                self._report()

        c10d.__dict__["_update_default_pg"] = update_default_pg

    def _joined(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size, self._has_joined = rank, world_size, True
        self._collectives.note_join()
        os.environ[PROBE_JOINED] = "1"
        if not self._channel:
            self._start()

    def _leaving(self) -> None:
        with contextlib.suppress(Exception):
            self._report(leaving=True)

    def _report(self, *, leaving: bool = False) -> None:
        if self._channel and self._looking.acquire(timeout=_LOOK_S):
            try:
                self._tell(self._sample([], GLANCE, {}, leaving=leaving))
            finally:
                self._looking.release()

    def _close(self) -> None:
        """Ends the thread: one that is inside torch as Python shuts down aborts the process."""
        if self._channel:
            self._tell(Finalizing())
            self._channel.stop_receiving()
            self._served.wait(_LOOK_S)

    def _forked(self) -> None:
        self._looking, self._served = threading.Lock(), threading.Event()
        if self._channel:
            self._channel.close()
            self._channel = None


def _store_port(c10d: ModuleType, pg: Any) -> str:
    with contextlib.suppress(Exception):
        store = c10d._world.pg_map[pg][1]
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(store.port)
    return ""


def _with_clean_up(sample: RankSample, error: BaseException) -> RankSample:
    lines = "".join(traceback.format_exception_only(type(error), error)).splitlines()
    said = next(line for line in lines if not line.startswith(" "))
    handling = f"{shorten(said, 300)} at {endings.raised_at(error)}"
    sample = replace(sample, handling=handling, unwinding=endings.is_on_its_way_up(error))
    if not sample.deep:
        return sample
    text = f"which is handling:\n{endings.format_error(error)}\n{sample.other_threads}"
    return replace(sample, other_threads=text)


def _describe_threads(threads: dict[int, FrameType]) -> str:
    names = {each.ident: each.name for each in threading.enumerate()} if threads else {}
    parts = [
        f"thread {names.get(ident, ident)}:\n"
        + stacks.render(list(map(stacks.as_frame, stacks.walk(frame))))
        for ident, frame in threads.items()
    ]
    return shorten("\n".join(parts), endings.TEXT_CHARACTERS)
