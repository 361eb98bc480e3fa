"""Finds where a log's last lines begin, without reading a week of it."""

from collections import deque
from dataclasses import replace

from batchgang.aws.session import Aws
from batchgang.watch.jobs.patience import BRIEF_S, Patience
from batchgang.watch.jobs.record import Job, now_ms
from batchgang.watch.logs.events import Selection, job_events
from batchgang.watch.logs.lines import LogLine

_FIRST_SPAN_MS, _GROWTH = 60_000, 8


def only_the_last(aws: Aws, job: Job, selection: Selection, lines: int) -> Selection:
    """Looks at ever longer spans before the log's end, until one holds that many lines."""
    selection.check(job)
    main = job.main_run(selection.attempt or job.attempt)
    end_ms, span_ms = (main and main.stopped_ms) or job.stopped_ms or now_ms(), _FIRST_SPAN_MS
    while True:
        since_ms = end_ms - span_ms
        is_all = since_ms <= max(selection.since_ms, job.created_ms)
        trial = selection if is_all else replace(selection, since_ms=since_ms)
        # Each line's time, and how many lines before it have had the same.
        places: deque[tuple[int, int]] = deque(maxlen=lines + 1)
        for event in job_events(aws, job, trial, False, Patience(BRIEF_S)):
            if isinstance(event, LogLine):
                is_a_repeat = places and places[-1][0] == event.time_ms
                places.append((event.time_ms, places[-1][1] + 1 if is_a_repeat else 0))
        if len(places) > lines:
            time_ms, earlier = places[0]  # of the last line to leave out
            return replace(selection, since_ms=time_ms, skipped=earlier + 1)
        if is_all:
            return selection
        span_ms *= _GROWTH
