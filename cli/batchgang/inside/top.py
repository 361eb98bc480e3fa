"""`batchgang top`: looks at a running job again and again, or once."""

import contextlib
import json
import os
import select
import shutil
import sys
import termios
import time
import tty
from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from batchgang.aws.errors import BOTO_ERRORS, aws_errors, is_transient
from batchgang.inside import screen
from batchgang.inside.jobs import RUNNING, BatchJob, LocalJob, Look, open_job
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.live import IN_GANG
from batchgang_runtime.model.timeline import TRAINING

_FIRST_FIGURES_S, _POLL_S = 15.0, 1.0
_LOOK_S, _REDRAW_S = 2.5, 0.25
_OUTAGE_S = 900.0
_PRINTED_LINES, _PRINTED_WIDTH = 50, 160
_LEAST_WIDTH = 20


@aws_errors()
def run_top(
    wanted: str | None,
    cluster: str | None,
    region: str | None,
    *,
    node: int | None,
    once: bool,
    as_json: bool,
) -> None:
    job, terminal = open_job(wanted, cluster, region), Terminal()
    look = job.look()
    if isinstance(job, BatchJob) and not look.reading:
        if not job.job.place:
            raise ConfigError(f"{job.title} was not submitted by batchgang, so it sends no figures")
        job.require("live", "live figures")
    if not (once or as_json) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        with contextlib.suppress(KeyboardInterrupt):
            if (look := _show_live(job, look, node)).has_ended:
                terminal.out(_without_figures(job, look))
        return
    look = _first_figures(job, look)
    if as_json:
        terminal.json(_facts(job, look, node))
        return
    width = shutil.get_terminal_size((_PRINTED_WIDTH, 0)).columns
    terminal.out("\n".join(text for text, _ in _lines(job, look, node, width, _PRINTED_LINES)))


def _first_figures(job: LocalJob | BatchJob, look: Look) -> Look:
    """Gives a job that has only just started the time to send some."""

    def is_early() -> bool:
        snapshot = look.reading.snapshot if look.reading else None
        if not snapshot or snapshot.phase != TRAINING:
            return not snapshot
        gang = (each for each in snapshot.nodes if each.part == IN_GANG)
        return not snapshot.samples_are_due and not all(each.use for each in gang)

    deadline = time.monotonic() + _FIRST_FIGURES_S
    while look.status == RUNNING and is_early() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        look = job.look()
    return look


def _facts(job: LocalJob | BatchJob, look: Look, node: int | None) -> dict[str, object]:
    known: dict[str, object] = {"job_id": job.id, "status": look.status, "age_s": None, "nodes": []}
    if not look.reading:
        return known
    snapshot = look.reading.snapshot
    nodes = screen.worst_first(snapshot) if node is None else [screen.node_in(snapshot, node)]
    stored = json.loads(replace(snapshot, nodes=tuple(nodes)).to_json())
    return {**known, "age_s": round(look.reading.age_s, 1), **stored}


def _lines(
    job: LocalJob | BatchJob, look: Look, node: int | None, width: int, height: int
) -> list[screen.Line]:
    width = max(width, _LEAST_WIDTH)
    if look.reading:
        return screen.draw(job.title, look.reading, node, width, height)
    return screen.wrapped(_without_figures(job, look), screen.PLAIN, width)


def _without_figures(job: LocalJob | BatchJob, look: Look) -> str:
    if look.status == RUNNING:
        return f"{job.title} is running, and has sent no figures yet."
    if isinstance(job, LocalJob):
        return f"{job.title} has ended."
    what = "how it ended" if look.has_ended else "why it waits"
    return f"{job.title} is {look.status}. `batchgang status {job.job.short_id}` says {what}."


def _show_live(job: LocalJob | BatchJob, look: Look, node: int | None) -> Look:
    """Until the job ends or the user quits. Returns the last look."""
    console, seen_at = Console(), time.monotonic()
    due_at, shown = seen_at + _LOOK_S, None
    with Live(console=console, screen=True, auto_refresh=False) as display, _single_keys():
        while not look.has_ended:
            width, height = console.size
            lines = _lines(job, _aged(look, time.monotonic() - seen_at), node, width, height - 1)
            lines = [*lines[: height - 1], ("q quits. ? is unknown."[:width], screen.FAINT)]
            if (lines, width, height) != shown:
                shown = lines, width, height
                display.update(
                    Group(*(Text(text, style, no_wrap=True) for text, style in lines)), refresh=True
                )
            if _wants_to_quit(_REDRAW_S):
                break
            if time.monotonic() >= due_at:
                try:
                    look, seen_at = job.look(), time.monotonic()
                except BOTO_ERRORS as error:  # meanwhile the screen says how old its figures are
                    if not is_transient(error) or time.monotonic() - seen_at > _OUTAGE_S:
                        raise
                interval_s = look.reading.snapshot.interval_s / 2 if look.reading else 0
                due_at = time.monotonic() + max(_LOOK_S, interval_s)
    return look


def _aged(look: Look, seconds: float) -> Look:
    """Adds to the age in whole intervals, so that the screen stays still between two looks."""
    if not look.reading:
        return look
    step_s = look.reading.snapshot.interval_s
    age_s = look.reading.age_s + seconds // step_s * step_s
    return replace(look, reading=replace(look.reading, age_s=age_s))


def _has_keyboard() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    with contextlib.ExitStack() as afterwards:
        if _has_keyboard():
            afterwards.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setcbreak(0)
        yield


def _wants_to_quit(wait_s: float) -> bool:
    if not select.select([0] if _has_keyboard() else [], [], [], wait_s)[0]:
        return False
    keys = os.read(0, 1024)
    return not keys or b"q" in keys.lower()
