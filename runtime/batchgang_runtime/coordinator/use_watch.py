"""The main node's watch over what the nodes measure. It warns, and stops nothing."""

from collections.abc import Iterable
from dataclasses import replace

from batchgang_runtime.diagnosis.use.evidence import Samples
from batchgang_runtime.diagnosis.use.shortages import ShortageSearch
from batchgang_runtime.diagnosis.use.slowdowns import SlowdownSearch
from batchgang_runtime.diagnosis.use.stragglers import StragglerSearch, straggler_warning
from batchgang_runtime.model.timeline import Straggler
from batchgang_runtime.protocol.samples import NodeSample
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.tasks import now

_RECENT_INTERVALS = 3
_MOST_STRAGGLERS, _MOST_STRAGGLER_WARNINGS = 64, 8
_SLOWDOWN = "slowdown"


class UseWatch:
    """Lasts for the whole job, so that it warns of each thing once."""

    def __init__(self, console: Console, interval_s: float) -> None:
        self.named: dict[tuple[int, int | None], Straggler] = {}  # by node and rank
        self._console = console
        self._recent_s = _RECENT_INTERVALS * interval_s
        self._warned_of: set[str] = set()
        self._straggler_warnings = 0
        self.forget_ranks()

    def forget_ranks(self) -> None:
        """Starts the searches afresh, as the next ranks may differ in pace and number."""
        self.late: list[Straggler] = []  # now
        self._samples: dict[int, tuple[float, NodeSample]] = {}
        self._stragglers, self._slowdowns = StragglerSearch(), SlowdownSearch()
        self._shortages = ShortageSearch()

    def on_sample(self, node: int, sample: NodeSample) -> None:
        self._samples[node] = now(), sample
        self._shortages.note(node, sample, now())

    def recent(self) -> Samples:
        since = now() - self._recent_s
        return {node: sample for node, (at, sample) in self._samples.items() if at >= since}

    def judge(self, at_s: float) -> None:
        samples = self.recent()
        self.late = self._stragglers.late_ranks(samples)
        slowdown = self._slowdowns.slowdown(samples)
        new = self._name(self.late, at_s)
        if new and self._straggler_warnings < _MOST_STRAGGLER_WARNINGS:
            self._straggler_warnings += 1
            self._console.warn(straggler_warning(new, samples))
        if slowdown and not self.late:  # a straggler would already explain it
            self.late = list(slowdown.suspects)
            if self._warn_once(_SLOWDOWN, slowdown.warning):
                self._name(self.late, at_s)
        for kind, warning in self._shortages.warnings(samples, now()):
            self._warn_once(kind, warning)

    def _name(self, late: Iterable[Straggler], at_s: float) -> list[Straggler]:
        """Returns those that had not been named before."""
        new = [each for each in late if (each.node, each.rank) not in self.named]
        room = _MOST_STRAGGLERS - len(self.named)
        self.named |= {(s.node, s.rank): replace(s, at_s=round(at_s, 1)) for s in new[:room]}
        return new if room else []

    def _warn_once(self, kind: str, warning: str) -> bool:
        if is_new := kind not in self._warned_of:
            self._warned_of.add(kind)
            self._console.warn(warning)
        return is_new
