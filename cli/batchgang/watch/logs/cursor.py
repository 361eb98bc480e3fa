"""How far each log stream has been read, and which streams can share a call.

FilterLogEvents reads 100 streams at once but resumes only by time, and nodes deliver their lines
late by different amounts. So each stream has its own resume time, and what is read twice is
counted off. Events of one millisecond keep their order, so a count identifies them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

STREAMS_PER_CALL = 100

_SETTLED_MS = 60_000  # an event ingested this long ago is on every page that covers its time
_DISORDER_MS = 1000  # a container's two outputs are stamped before they are merged
_AWAKE_MS = 20_000
_SHARED_SPAN_MS = 10_000  # sharing a call means reading at most this much again


@dataclass
class Cursor:
    stream: str
    node: int
    resume_ms: int
    end_ms: int | None = None  # no event is later; None while the node runs
    newest_ms: int | None = None  # None until the stream's first event
    tags: set[str] = field(default_factory=set)  # the kinds that its lines have had
    _ingested_ms: int = 0
    _taken: dict[int, int] = field(default_factory=dict)  # by time, from `resume_ms` on
    _place: tuple[int, int] = (0, 0)  # in this pass: a time, and how many events have had it

    def begin_pass(self) -> None:
        self._place = (0, 0)

    def take(self, time_ms: int, ingested_ms: int, pass_began_ms: int) -> bool:
        """Whether this event is new. A pass offers a stream's events in time order."""
        if time_ms < self.resume_ms:
            return False
        nth = self._place[1] + 1 if time_ms == self._place[0] else 1
        self._place = (time_ms, nth)
        is_new = nth > self._taken.get(time_ms, 0)
        if is_new:
            self._taken[time_ms] = nth
            self.newest_ms = max(time_ms, self.newest_ms or 0)
            self._ingested_ms = max(ingested_ms, self._ingested_ms)
        # A batch that lands between two pages shows only its later part until the next pass.
        # CloudWatch does not say how soon after its ingestion it lands.
        if not is_new or ingested_ms <= pass_began_ms - _SETTLED_MS:
            self._advance(time_ms - _DISORDER_MS)
        return is_new

    def is_asleep(self, now_ms: int) -> bool:
        return self.newest_ms is not None and now_ms - self._ingested_ms > _AWAKE_MS

    def _advance(self, time_ms: int) -> None:
        self.resume_ms = max(self.resume_ms, time_ms)
        if time_ms - next(iter(self._taken)) > _DISORDER_MS:
            self._taken = {at: n for at, n in self._taken.items() if at >= self.resume_ms}


def share_calls(cursors: Iterable[Cursor]) -> list[list[Cursor]]:
    """Groups streams that resume at about the same time. Each group's first resumes earliest."""
    groups: list[list[Cursor]] = []
    for cursor in sorted(cursors, key=lambda each: (each.resume_ms, each.node)):
        if (
            groups
            and len(groups[-1]) < STREAMS_PER_CALL
            and cursor.resume_ms - groups[-1][0].resume_ms <= _SHARED_SPAN_MS
        ):
            groups[-1].append(cursor)
        else:
            groups.append([cursor])
    return groups
