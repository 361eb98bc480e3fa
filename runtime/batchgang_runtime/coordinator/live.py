"""Follows a job as it runs: for its warnings, for `top`, and for the report's timeline."""

import asyncio
from collections import defaultdict

from batchgang_runtime.coordinator.pool import Pool
from batchgang_runtime.coordinator.progress import Progress
from batchgang_runtime.coordinator.states import State
from batchgang_runtime.coordinator.use_watch import UseWatch
from batchgang_runtime.diagnosis.use.history import History
from batchgang_runtime.diagnosis.use.overview import concerns, gang_use
from batchgang_runtime.model import live
from batchgang_runtime.model.lineup import Recovery
from batchgang_runtime.model.live import NodeView, Snapshot
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.timeline import RECOVERY, WARNING, Straggler, Timeline
from batchgang_runtime.protocol.samples import sample_interval_s
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.tasks import now

_LATEST_MARKS, _MOST_LATE = 5, 64
_SAME_TIMELINE_S = 10.0


class Live:
    """Owns the job's history and its watch over the samples, on the main node."""

    def __init__(self, job: NodeJob, console: Console, progress: Progress, pool: Pool) -> None:
        self.interval_s = sample_interval_s(job.size.wanted)
        self.uses = UseWatch(console, self.interval_s)
        self.hold: tuple[str, float] | None = None  # the failure, and when its hold ends
        self._job, self._progress, self._pool = job, progress, pool
        self._history = History(self.interval_s)
        self._began_at = self._phase_began_at = now()
        self._trained_node_s = 0.0
        self._timeline: Timeline | None = None
        self._history.enter(progress.states.state.value, 0.0)
        console.on_warning = lambda text: self._history.mark(WARNING, text, self._seconds)

    @property
    def _seconds(self) -> float:
        return now() - self._began_at

    @property
    def stragglers(self) -> tuple[Straggler, ...]:
        return tuple(self.uses.named.values())

    def note_phase(self, state: State) -> None:
        self._history.enter(state.value, self._seconds)
        self._phase_began_at = now()
        self.uses.forget_ranks()

    def note_training(self, node_s: float) -> None:
        self._trained_node_s += node_s

    def note_recovery(self, recovery: Recovery) -> None:
        self._history.mark(RECOVERY, recovery.describe(), self._seconds)

    async def watch_training(self) -> None:
        """Judges the samples until cancelled: twice an interval, as nodes are not in step."""
        while True:
            await asyncio.sleep(self.interval_s / 2)
            if (samples := self.uses.recent()) and not self._progress.gang.troubled:
                self.uses.judge(self._seconds)
                self._history.add(samples, self._seconds)

    def timeline(self) -> Timeline:
        """A submitted job reuses a recent one, so that its report need not be uploaded again."""
        last = self._timeline if self._job.place else None
        is_current = last and self._seconds - last.seconds < _SAME_TIMELINE_S
        if not last or not is_current or last.marks != tuple(self._history.marks):
            paid = self._seconds, self._job.size.total, self._trained_node_s
            named = {each.node for each in self.stragglers} | set(self._pool.departures.nodes)
            last = self._timeline = self._history.timeline(*paid, named)
        return last

    def snapshot(self) -> Snapshot:
        samples, late_on = self.uses.recent(), defaultdict(list)
        for each in self.uses.late:
            late_on[each.node].append(each)

        def view(node: int) -> NodeView:
            use, late = samples.get(node), late_on[node]
            return NodeView(
                node, self._part_of(node), bool(late), concerns(use, late) if use else (), use
            )

        in_phase_s = now() - self._phase_began_at
        failure, ends_at = self.hold or ("", None)
        return Snapshot(
            self._job.run_id,
            self._job.hello.attempt,
            self._progress.states.state.value,
            round(self._seconds, 1),
            self.interval_s,
            gang_use(samples),
            tuple(map(view, range(self._job.size.total))),
            tuple(self.uses.late[:_MOST_LATE]),
            tuple(self._history.marks[-_LATEST_MARKS:]),
            failure,
            None if ends_at is None else round(max(ends_at - now(), 0.0)),
            self._progress.states.state is State.TRAINING and in_phase_s > 2 * self.interval_s,
        )

    def _part_of(self, node: int) -> str:
        gang = self._progress.gang
        if node not in gang.roster.members:
            return live.AWAITED
        if node not in gang.members and self._pool.is_out(node):
            return live.LEFT
        if node not in gang.roster.connected:
            return live.LOST
        return live.IN_GANG if node in gang.members else live.SPARE
