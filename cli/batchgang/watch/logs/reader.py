"""Reads the log streams of one attempt from CloudWatch, merged in time order, each line once."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any

from botocore.exceptions import ClientError

from batchgang.aws.errors import BOTO_ERRORS, error_code
from batchgang.aws.session import Aws
from batchgang.watch.jobs.patience import Patience
from batchgang.watch.jobs.record import Job, NodeRun, Record, now_ms
from batchgang.watch.logs.cursor import STREAMS_PER_CALL, Cursor, share_calls
from batchgang.watch.logs.lines import LogLine, split_tag

_CALLS_PER_SECOND = 4  # the smallest quota of any region is 5, for the whole account
_MOST_PER_PAGE, _LEAST_PER_PAGE, _MOST_IN_MEMORY = 10_000, 100, 30_000  # events
_CLOCK_ERROR_MS = 300_000  # between Batch's times and a host's
_MOST_REPEATS = 5  # of a token that leads nowhere
_HELD_BACK_MS = 6000  # Docker sends a container's lines every 5 s
_SWEEP_EVERY_MS = 300_000


class RateLimiter:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_CALLS_PER_SECOND)

    def wait_for_turn(self) -> None:
        if len(self._recent) == _CALLS_PER_SECOND:
            time.sleep(max(self._recent[0] + 1 - time.monotonic(), 0))
        self._recent.append(time.monotonic())


class LogReader:
    def __init__(
        self,
        aws: Aws,
        job: Job,
        attempt: int,
        patience: Patience,
        limiter: RateLimiter,
        warn: Callable[[str], None],
        since_ms: int = 0,
    ) -> None:
        self._since_ms = max(since_ms, 0)
        self._aws, self._job, self._attempt = aws, job, attempt
        self._patience, self._limiter, self._warn = patience, limiter, warn
        self._has_warned = False
        self._cursors: dict[str, Cursor] = {}
        self._began_ms: int | None = None
        self._swept_ms = 0

    @property
    def now_ms(self) -> int:
        """When the latest pass began, by AWS's clock: the user's may be minutes off."""
        return self._began_ms or now_ms()

    @property
    def live_until_ms(self) -> int:
        """A poll leaves later lines for the next, as other nodes may still deliver earlier ones."""
        return self.now_ms - (_HELD_BACK_MS if self._job.nodes > 1 else 0)

    def lacks_a_stream(self) -> bool:
        """Asks only about the youngest that has been silent, which would be the last to appear."""
        silent = [each.stream for each in self._cursors.values() if each.newest_ms is None]
        if not silent:
            return False
        self._limiter.wait_for_turn()
        try:
            found = self._aws.logs.describe_log_streams(
                logGroupName=self._job.log_group, logStreamNamePrefix=silent[-1], limit=1
            )
        except BOTO_ERRORS:
            return False
        return not found["logStreams"]

    def lacks_verdict_of(self, run: NodeRun) -> bool:
        """batchgang-node prints its verdict last. A stream with no tag at all is not its own."""
        tags = self._cursors[run.log_stream or ""].tags
        return "verdict" not in tags and tags != {""}

    def add(self, job: Job, runs: Iterable[NodeRun]) -> None:
        """The times that are scanned stay narrow, since CloudWatch pages through empty ones too."""
        self._job = job
        main = job.main_run(self._attempt)  # one start for all, so that they share calls
        start_ms = max(
            ((main and main.started_ms) or job.created_ms) - _CLOCK_ERROR_MS, self._since_ms
        )
        for run in sorted(runs, key=lambda each: each.started_ms or 0):
            if run.has_log and (stream := run.log_stream):
                cursor = self._cursors.setdefault(stream, Cursor(stream, run.node, start_ms))
                cursor.end_ms = run.stopped_ms and run.stopped_ms + _CLOCK_ERROR_MS

    def sweep(self) -> Iterator[LogLine]:
        """Every line that CloudWatch has and that has not been read."""
        self._began_ms = None
        return self._read(list(self._cursors.values()), live=False)

    def poll(self) -> Iterator[LogLine]:
        """The new lines of a running job, in few calls however many nodes are silent."""
        asleep = [each for each in self._cursors.values() if each.is_asleep(self.now_ms)]
        if not asleep or self.now_ms - self._swept_ms > _SWEEP_EVERY_MS:
            asleep, self._swept_ms = [], self.now_ms
        self._began_ms = None
        skipped = {each.stream for each in asleep} - set(self._woken(asleep))
        wanted = [each for each in self._cursors.values() if each.stream not in skipped]
        return self._read(wanted, live=True)

    def _woken(self, asleep: list[Cursor]) -> Iterator[str]:
        """Asks only for what is newer than all that these streams had, which is mostly nothing."""
        for start in range(0, len(asleep), STREAMS_PER_CALL):
            group = asleep[start : start + STREAMS_PER_CALL]
            after_ms = max(each.newest_ms or 0 for each in group) + 1
            for event in self._events(group, after_ms, _MOST_PER_PAGE):
                yield event["logStreamName"]

    def _read(self, cursors: list[Cursor], live: bool) -> Iterator[LogLine]:
        groups = share_calls(cursors)
        limit = min(max(_MOST_IN_MEMORY // (len(groups) or 1), _LEAST_PER_PAGE), _MOST_PER_PAGE)
        for cursor in cursors:
            cursor.begin_pass()
        sources = [self._events(group, group[0].resume_ms, limit) for group in groups]
        for event in heapq.merge(*sources, key=_time_of):
            time_ms, cursor = event["timestamp"], self._cursors[event["logStreamName"]]
            if live and time_ms > self.live_until_ms:
                return
            if cursor.take(time_ms, event.get("ingestionTime", time_ms), self.now_ms):
                for text in event.get("message", "").removesuffix("\n").split("\n"):
                    cursor.tags.add(split_tag(text)[0])
                    yield LogLine(time_ms, self._attempt, cursor.node, text)

    def _events(self, group: list[Cursor], start_ms: int, limit: int) -> Iterator[Record]:
        request: dict[str, Any] = {
            "logGroupName": self._job.log_group,
            "logStreamNames": [each.stream for each in group],
            "startTime": start_ms,
            "limit": limit,
        }
        if all(each.end_ms for each in group):
            request["endTime"] = max(start_ms, *(each.end_ms or 0 for each in group))
        try:
            page = self._page(request)
        except ClientError as error:
            if error_code(error) != "ResourceNotFoundException":
                raise
            # Batch may name a stream before it exists, and that must not hide the others.
            if len(group) == 1 or "log group" in str(error).lower():
                return
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            yield from heapq.merge(
                *(self._events(h, start_ms, limit) for h in halves), key=_time_of
            )
            return
        yield from self._from_page_on(page, request)

    def _from_page_on(self, page: dict[str, Any], request: dict[str, Any]) -> Iterator[Record]:
        """Only a missing token is the end. One that comes back unchanged may still lead on."""
        repeats = 0
        given: set[str] = set()  # ids of the events that the current token has already led to
        while True:
            events = [each for each in page.pop("events", []) if each.get("eventId") not in given]
            yield from events
            if not (token := page.get("nextToken")):
                return
            if token != request.get("nextToken"):
                repeats, given = 0, set()
            elif events:
                repeats, given = 0, given | {each["eventId"] for each in events}
            elif (repeats := repeats + 1) > _MOST_REPEATS:
                return self._give_up()
            request["nextToken"] = token
            page = self._page(request)

    def _give_up(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"CloudWatch keeps sending the same page, so lines of attempt {self._attempt} "
                f"may be missing. Read them again: batchgang logs {self._job.id}"
            )

    def _page(self, request: dict[str, Any]) -> dict[str, Any]:
        self._limiter.wait_for_turn()
        page: dict[str, Any] = dict(
            self._patience.call(self._aws.logs.filter_log_events, **request)
        )
        if self._began_ms is None:
            date = page.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date")
            self._began_ms = (
                int(parsedate_to_datetime(date).timestamp()) * 1000 if date else now_ms()
            )
        return page


def _time_of(event: Record) -> int:
    return int(event["timestamp"])
