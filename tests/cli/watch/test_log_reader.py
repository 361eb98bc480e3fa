"""The log reader against a CloudWatch in memory, whose clock and deliveries the test controls."""

import bisect
import random
import tracemalloc
from email.utils import formatdate
from itertools import islice
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError
from hypothesis import given, settings
from hypothesis import strategies as st

from batchgang.watch.jobs.patience import Patience
from batchgang.watch.jobs.record import NodeRun
from batchgang.watch.logs import events
from batchgang.watch.logs import reader as reader_module
from batchgang.watch.logs.folding import RepeatedLines
from batchgang.watch.logs.reader import LogReader, RateLimiter
from support.watched_jobs import a_job

START_MS = 1_800_000_000_000


class CloudWatch:
    """Sorts as the real one documents, and its tokens are places in that order."""

    def __init__(self, page_size=10_000):
        self.now_ms, self.page_size = START_MS, page_size
        self.events, self.missing = [], set()
        self.calls = self.returned = self.repeats = 0
        self.spans, self.warnings = [], []
        self.before_call = lambda: None

    def deliver(self, node, time_ms, text):
        bisect.insort(self.events, (time_ms, self.now_ms, len(self.events), f"s{node}", text))

    def filter_log_events(self, logStreamNames, startTime, limit, nextToken=None, **rest):
        self.before_call()
        self.calls += 1
        self.spans.append((startTime, rest.get("endTime")))
        if nextToken and self.repeats:
            self.repeats -= 1
            return {"events": [], "nextToken": nextToken}
        assert 1 <= len(logStreamNames) <= 100 and 1 <= limit <= 10_000
        if self.missing & set(logStreamNames):
            error = {"Code": "ResourceNotFoundException", "Message": "no such log stream"}
            raise ClientError({"Error": error}, "FilterLogEvents")
        size = min(limit, self.page_size)
        found = list(islice(self.matching(nextToken or (startTime,), logStreamNames), size + 1))
        page = {"ResponseMetadata": {"HTTPHeaders": {"date": formatdate(self.now_ms / 1000)}}}
        if len(found) > size:
            page["nextToken"] = found.pop()
        self.returned += len(found)
        names = ("timestamp", "ingestionTime", "eventId", "logStreamName", "message")
        return {**page, "events": [dict(zip(names, each, strict=True)) for each in found]}

    def matching(self, place, streams):
        wanted = set(streams)
        return (e for e in self.events[bisect.bisect_left(self.events, place) :] if e[3] in wanted)


def reader_of(cloud, nodes):
    job = a_job(nodes=nodes, created_ms=START_MS)
    no_pace = SimpleNamespace(wait_for_turn=lambda: None)
    reader = LogReader(
        SimpleNamespace(logs=cloud), job, 1, Patience(0), no_pace, cloud.warnings.append
    )
    reader.add(job, [NodeRun(n, 1, START_MS, log_stream=f"s{n}") for n in range(nodes)])
    return reader


def texts(lines):
    return [line.text for line in lines]


class Nodes:
    """Print as time passes, and deliver in batches whenever `lateness_ms` says."""

    def __init__(self, cloud, nodes, chance, lateness_ms):
        self.cloud, self.chance, self.lateness_ms = cloud, chance, lateness_ms
        self.unsent = {node: [] for node in range(nodes)}
        self.due_ms = dict.fromkeys(self.unsent, 0)
        self.printed = []

    def pass_time(self, step_ms):
        for node, unsent in self.unsent.items():
            if self.chance.random() < 0.3:
                if not unsent:
                    self.due_ms[node] = self.cloud.now_ms + self.chance.choice(self.lateness_ms)
                for _ in range(self.chance.randint(1, 4)):
                    self.printed.append(f"{node} {len(self.printed)}")
                    unsent.append((self.cloud.now_ms, self.printed[-1]))
        self.cloud.now_ms += step_ms
        self.deliver(self.cloud.now_ms)

    def deliver(self, until_ms=float("inf")):
        for node, unsent in self.unsent.items():
            while unsent and self.due_ms[node] <= until_ms:
                self.cloud.deliver(node, *unsent.pop(0))


@settings(max_examples=60)
@given(st.integers(), st.integers(1, 5), st.sampled_from([3, 7, 10_000]))
def test_no_line_is_lost_or_repeated_however_late_it_comes(seed, count, page_size):
    chance, cloud = random.Random(seed), CloudWatch(page_size)
    nodes = Nodes(cloud, count, chance, [0, 2000, 5000, 30_000, 400_000])
    cloud.before_call = lambda: nodes.pass_time(chance.choice([0, 0, 300]))  # also between pages
    reader, seen = reader_of(cloud, count), []
    for _ in range(25):
        nodes.pass_time(chance.choice([1, 1000, 3000, 25_000]))
        seen += texts(reader.poll())
    cloud.before_call = lambda: None
    nodes.deliver()
    seen += texts(reader.sweep())
    assert sorted(seen) == sorted(nodes.printed)


@settings(max_examples=30)
@given(st.integers())
def test_lines_that_come_as_docker_sends_them_are_in_time_order(seed):
    chance, cloud = random.Random(seed), CloudWatch(page_size=5)
    nodes, reader, seen = Nodes(cloud, 4, chance, [0, 2000, 5000]), reader_of(cloud, 4), []
    for _ in range(60):
        nodes.pass_time(chance.choice([1000, 1000, 1000, 30_000]))
        seen += reader.poll()
    assert len(seen) > len(nodes.printed) / 2
    assert [line.time_ms for line in seen] == sorted(line.time_ms for line in seen)


def test_a_batch_that_lands_between_two_pages_is_read_whole():
    cloud = CloudWatch(page_size=1)
    for second in (10, 20, 30):
        cloud.deliver(0, START_MS + second * 1000, f"zero {second}")
    cloud.now_ms += 100_000
    reader = reader_of(cloud, 2)
    lines = reader.sweep()
    seen = [next(lines).text]
    cloud.deliver(1, START_MS + 5000, "one 5")
    cloud.deliver(1, START_MS + 25_000, "one 25")
    seen += texts(lines) + texts(reader.sweep())
    assert sorted(seen) == ["one 25", "one 5", "zero 10", "zero 20", "zero 30"]


def test_equal_lines_of_one_millisecond_are_all_read_once():
    cloud = CloudWatch(page_size=2)
    reader, seen = reader_of(cloud, 1), []
    for _ in range(3):
        for _ in range(3):
            cloud.deliver(0, START_MS, "same")
        cloud.now_ms += 4000
        seen += texts(reader.sweep())
    assert seen == ["same"] * 9


def test_a_line_stamped_just_before_one_that_was_read_is_not_lost():
    cloud = CloudWatch()
    reader = reader_of(cloud, 1)
    cloud.deliver(0, START_MS, "stdout")
    cloud.now_ms += 5000
    assert texts(reader.sweep()) == ["stdout"]
    cloud.deliver(0, START_MS - 2, "stderr")
    assert texts(reader.sweep()) == ["stderr"]


def test_a_stream_that_does_not_exist_yet_hides_no_other():
    cloud = CloudWatch()
    cloud.missing = {"s5"}
    for node in (0, 4, 6, 9):
        cloud.deliver(node, START_MS - node, f"node {node}")
    reader = reader_of(cloud, 10)
    assert texts(reader.sweep()) == ["node 9", "node 6", "node 4", "node 0"]
    cloud.missing = set()
    cloud.deliver(5, START_MS - 60_000, "node 5")
    assert texts(reader.sweep()) == ["node 5"]


@pytest.mark.parametrize(("repeats", "lines", "warnings"), [(5, 4, 0), (100, 2, 1)])
def test_a_token_that_comes_back_is_tried_again_or_else_warned_of(repeats, lines, warnings):
    cloud = CloudWatch(page_size=2)
    for line in range(4):
        cloud.deliver(0, START_MS + line, str(line))
    cloud.repeats, reader = repeats, reader_of(cloud, 1)
    assert texts(reader.sweep()) + texts(reader.sweep()) == list("0123"[:lines])
    assert ["may be missing" in each for each in cloud.warnings] == [True] * warnings


def test_only_the_time_of_the_attempt_is_scanned():
    cloud, day_ms = CloudWatch(), 86_400_000
    run = NodeRun(0, 1, START_MS + day_ms, START_MS + 2 * day_ms, 0, log_stream="s0")
    reader = reader_of(cloud, 0)
    reader.add(a_job("SUCCEEDED", created_ms=START_MS, attempts=(run,)), [run])
    assert texts(reader.sweep()) == []
    assert cloud.spans == [(run.started_ms - 300_000, run.stopped_ms + 300_000)]


@pytest.mark.parametrize(
    ("code", "last", "late_s", "read", "waited_s"),
    [
        (7, "[verdict] FAILED", 0, True, 3),
        (7, "[verdict] FAILED", 25, True, 25),
        (7, "[verdict] FAILED", 999, False, 60),
        (137, "[rank 0] killed", 999, False, 3),
    ],
)
def test_an_ended_job_is_read_up_to_its_verdict(monkeypatch, code, last, late_s, read, waited_s):
    cloud = CloudWatch()
    run = NodeRun(0, 1, START_MS, START_MS, code, log_stream="s0")
    job = a_job("FAILED", nodes=1, created_ms=START_MS, attempts=(run,), runs=(run,))
    cloud.deliver(0, START_MS, "[rank 0] first")

    def sleep(seconds):
        cloud.now_ms += seconds * 1000
        if len(cloud.events) == 1 and cloud.now_ms >= START_MS + late_s * 1000:
            cloud.deliver(0, START_MS, last)

    monkeypatch.setattr(events, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: 0))
    monkeypatch.setattr(events, "RateLimiter", lambda: SimpleNamespace(wait_for_turn=lambda: None))
    monkeypatch.setattr(events, "load_job", lambda *_: job)
    cloud.describe_log_streams = lambda **_: {"logStreams": ["s0"]}
    aws = SimpleNamespace(logs=cloud)
    *lines, _ = events.job_events(aws, job, events.Selection(), True, Patience(0))
    assert texts(lines) == ["[rank 0] first", *[last] * read]
    assert cloud.now_ms - START_MS == waited_s * 1000


@pytest.mark.parametrize(("talkers", "most_calls"), [(1, 4), (256, 3)])
def test_following_256_nodes_takes_a_few_calls_a_poll(talkers, most_calls):
    cloud = CloudWatch()
    reader, polls, printed = reader_of(cloud, 256), 40, 0
    for node in range(256):
        for line in range(10):
            cloud.deliver(node, START_MS + line, "starting")
    cloud.now_ms += 60_000
    assert len(list(reader.poll())) == 2560
    cloud.calls = cloud.returned = 0
    for _ in range(polls):
        cloud.now_ms += 3000
        for node in range(talkers):
            cloud.deliver(node, cloud.now_ms, "step")
        printed += len(list(reader.poll()))
    assert printed == talkers * (polls - 2)
    assert cloud.calls <= most_calls * polls + 10
    assert cloud.returned <= 6 * talkers * polls + 2560  # what silent nodes once said stays read


def test_calls_are_paced_under_the_smallest_quota(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(reader_module, "time", clock)
    pace, times = RateLimiter(), []
    for _ in range(40):
        pace.wait_for_turn()
        times.append(clock.now)
    assert all(fifth - first >= 1 for first, fifth in zip(times, times[4:], strict=False))
    assert times[-1] == 9


class EndlessLog(CloudWatch):
    def __init__(self, lines):
        super().__init__(page_size=500)
        self.lines, self.now_ms = lines, START_MS + 10**9

    def matching(self, place, streams):
        for n in range(max(place[0] - START_MS, 0), self.lines):
            yield START_MS + n, START_MS + n, n, f"s{n % 4}", f"[rank {n % 4}] warning {n // 4}"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log():
    def peak_bytes(lines):
        reader = reader_of(EndlessLog(lines), 4)
        tracemalloc.start()
        try:
            folder = RepeatedLines()
            folds = sum(len(folder.add(line)) for line in reader.sweep()) + len(folder.release())
            assert folds == lines // 4
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(40_000) < 1.3 * peak_bytes(8000)
