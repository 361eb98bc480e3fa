"""Nodes' log streams, and the reading side of CloudWatch Logs, with its awkward paging."""

import bisect
import heapq
import itertools
import threading
import time
from collections import Counter
from typing import NamedTuple

from moto.logs.models import logs_backends

from fake_aws.protocol import AwsError, paged, present
from fake_aws.settings import ACCOUNT

_PAGE_BYTES = 1024 * 1024
_EVENT_OVERHEAD_BYTES = 26
_MOST_STREAM_NAMES = 100
_serials = itertools.count(1)


def now_ms():
    return int(time.time() * 1000)


class Event(NamedTuple):
    timestamp: int
    serial: int
    ingested: int
    stream: str
    message: str


class Stream:
    def __init__(self, name, plan):
        self.name = name
        self.plan = plan
        self.created = now_ms() + int(plan.log_delay_s * 1000)
        self.events = []  # in time order
        self.repeats = Counter()  # by token, how often FilterLogEvents was given it
        self._lock = threading.Lock()

    def write(self, line, timestamp=None):
        if not line:  # CloudWatch Logs takes no empty message
            return
        with self._lock:
            latest = self.events[-1].timestamp if self.events else 0
            stamp = max(timestamp or now_ms(), latest)
            self.events.append(Event(stamp, next(_serials), now_ms(), self.name, line))

    def between(self, request, end_included):
        """The range of indexes that the request's startTime and endTime select."""
        start, end = request.get("startTime", 0), request.get("endTime", float("inf"))
        readable_ms = now_ms() - self.plan.event_delay_s * 1000
        readable = bisect.bisect_right(self.events, readable_ms, key=lambda each: each.ingested)
        return (
            bisect.bisect_left(self.events, (start,)),
            min(bisect.bisect_left(self.events, (end + end_included,)), readable),
        )


def get_log_events(tenant, region, request):
    stream = _streams(tenant, region, request).get(request["logStreamName"])
    if not stream:
        raise AwsError("ResourceNotFoundException", "The specified log stream does not exist.")
    first, end = stream.between(request, end_included=False)
    from_head = request.get("startFromHead")
    way, position, empties = _read_token(request, ("f", first, 0) if from_head else ("b", end, 0))
    if way == "f" and not from_head:
        raise AwsError("InvalidParameterException", "A forward token needs startFromHead.")
    if way == "b":
        earlier = (stream.events[index] for index in reversed(range(first, position)))
        page = _fill_page(earlier, request, stream.plan)[::-1]
        start, empties = position - len(page), 0
    else:
        later = (stream.events[index] for index in range(position, end))
        start, page = position, _fill_page(later, request, stream.plan)
        if page:
            page, empties = ([], empties + 1) if empties < stream.plan.empty_pages else (page, 0)
    return {
        "events": [_describe(event) for event in page],
        "nextForwardToken": f"f/{start + len(page)}/{empties}",
        "nextBackwardToken": f"b/{start}/0",
    }


def filter_log_events(tenant, region, request):
    names, prefix = request.get("logStreamNames"), request.get("logStreamNamePrefix", "")
    if names and (prefix or len(names) > _MOST_STREAM_NAMES):
        raise AwsError("InvalidParameterException", "Give up to 100 stream names, or a prefix.")
    if request.get("filterPattern") or request.get("startFromHead") is False:
        raise AwsError("NotImplemented", "The stand-in has no patterns or descending order.")
    streams = [
        stream
        for name, stream in _streams(tenant, region, request).items()
        if (name in names if names else name.startswith(prefix))
    ]
    if names and len(streams) < len(set(names)):
        raise AwsError("ResourceNotFoundException", "The specified log stream does not exist.")
    if (token := request.get("nextToken")) and streams:
        streams[0].repeats[token] += 1
        if streams[0].repeats[token] % (streams[0].plan.repeated_tokens + 1):
            return {"events": [], "nextToken": token}
    _, timestamp, serial, empties = _read_token(request, ("f", 0, 0, 0))

    def unread(stream):
        first, end = stream.between(request, end_included=True)
        resume = bisect.bisect_left(stream.events, (timestamp, serial))
        return (stream.events[index] for index in range(max(first, resume), end))

    plan = streams[0].plan if streams else tenant.plan
    merged, again = itertools.tee(heapq.merge(*map(unread, streams)))
    page = _fill_page(merged, request, plan)
    if page and empties < plan.empty_pages:
        return {"events": [], "nextToken": f"f/{timestamp}/{serial}/{empties + 1}"}
    following = next(itertools.islice(again, len(page), None), None)
    events = [
        {**_describe(event), "logStreamName": event.stream, "eventId": f"{event.serial:056}"}
        for event in page
    ]
    token = following and f"f/{following.timestamp}/{following.serial}/0"
    return present(events=events, nextToken=token)


def describe_log_streams(tenant, region, request):
    found = [
        {"logStreamName": name, "creationTime": stream.created}
        for name, stream in sorted(_streams(tenant, region, request).items())
        if name.startswith(request.get("logStreamNamePrefix", ""))
    ]
    page, more = paged(found, request.get("nextToken"), request.get("limit", 50))
    return {"logStreams": page, **more}


def _streams(tenant, region, request):
    wanted = request.get("logGroupName") or request.get("logGroupIdentifier")
    if wanted not in logs_backends[ACCOUNT][region].groups:
        raise AwsError("ResourceNotFoundException", "The specified log group does not exist.")
    return {
        name: stream
        for (group, name), stream in list(tenant.streams.items())
        if group == wanted and stream.created <= now_ms()
    }


def _read_token(request, default):
    if "nextToken" not in request:
        return default
    way, *numbers = request["nextToken"].split("/")
    if len(numbers) != len(default) - 1 or not all(map(str.isdigit, numbers)):
        raise AwsError("InvalidParameterException", "The specified nextToken is invalid.")
    return way, *map(int, numbers)


def _fill_page(events, request, plan):
    page, size = [], 0
    for event in itertools.islice(events, min(request.get("limit", 10_000), plan.page_size)):
        size += len(event.message.encode()) + _EVENT_OVERHEAD_BYTES
        if page and size > _PAGE_BYTES:
            break
        page.append(event)
    return page


def _describe(event):
    return {"timestamp": event.timestamp, "message": event.message, "ingestionTime": event.ingested}


HANDLERS = {
    "logs:DescribeLogStreams": describe_log_streams,
    "logs:FilterLogEvents": filter_log_events,
    "logs:GetLogEvents": get_log_events,
}
