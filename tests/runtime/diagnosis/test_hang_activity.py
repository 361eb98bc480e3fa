from dataclasses import replace

import pytest

from batchgang_runtime.diagnosis.hangs.activity import Activity, Traffic, Usage

STILL = Usage(frozenset({1}), cpu_s=5, least_bytes=90, most_bytes=100, bulk_bytes=0, on_disk=False)


def idle_after(usage_at, tcp_at=lambda now: 0, stack_at=lambda now: "sleep", spins=False):
    activity = Activity(0)
    for now in range(0, 601, 2):
        activity.note_usage(now, usage_at(now), lambda now=now: Traffic(tcp_at(now)), spins=spins)
        activity.note_stack(now, stack_at(now))
    return 600 - activity.active_at


@pytest.mark.parametrize(
    "usage_at",
    [
        lambda now: replace(STILL, cpu_s=0.012 * now),
        lambda now: replace(STILL, cpu_s=5 + 0.2 * (now >= 595)),  # once, after a long quiet
        lambda now: replace(STILL, least_bytes=now, most_bytes=now),
        lambda now: replace(STILL, on_disk=True),
        lambda now: replace(STILL, pids=frozenset({1, now})),
        lambda now: None,
    ],
)
def test_the_least_work_is_progress(usage_at):
    assert idle_after(usage_at) < 10


def test_a_download_and_a_new_line_are_progress():
    assert idle_after(lambda now: STILL, tcp_at=lambda now: 2000 * now) == 0
    assert idle_after(lambda now: STILL, stack_at=str) == 0


def test_a_rank_that_only_ticks_is_idle():
    def usage_at(now):  # the store's thread was reading while we counted
        return replace(STILL, cpu_s=round(0.003 * now, 2), least_bytes=90 + now % 7)

    assert idle_after(usage_at, lambda now: 100 * now, lambda now: f"poll {now % 3}") > 590


def test_an_operation_that_begins_or_ends_is_progress_but_a_closer_look_is_not():
    activity = Activity(0)
    looks = [(7, ""), (7, "a"), (7, "a"), (7, "b"), (8, ""), (8, "c")]
    changes = [activity.note_operations(now, *look) for now, look in enumerate(looks)]
    assert changes == [True, False, False, True, True, False]


def test_where_a_wait_spins_only_a_childs_cpu_time_is_work():
    assert idle_after(lambda now: replace(STILL, cpu_s=now, own_cpu_s=now), spins=True) > 590
    assert idle_after(lambda now: replace(STILL, cpu_s=now, own_cpu_s=now)) == 0
    assert idle_after(lambda now: replace(STILL, cpu_s=2 * now, own_cpu_s=now), spins=True) == 0


@pytest.mark.parametrize(
    ("open_at", "finished_at", "is_progress"),
    [
        (lambda now: now, lambda now: 0, True),
        (lambda now: 7, lambda now: now, True),
        (lambda now: 7, lambda now: 1, False),
    ],
)
def test_a_new_connection_is_progress(open_at, finished_at, is_progress):
    activity = Activity(0)
    for now in range(0, 601, 2):
        activity.note_usage(now, STILL, lambda now=now: Traffic(0, frozenset([open_at(now)])))
        activity.note_connections(now, finished_at(now))
    assert (activity.active_at == 600) == is_progress


@pytest.mark.parametrize(
    ("stack_at", "written_at", "polls", "moves"),
    [
        (lambda now: f"line {now % 4}", lambda now: 0, False, True),
        (lambda now: f"line {now % 4}", lambda now: 0, True, False),
        (lambda now: "item()", lambda now: now, False, True),
        (lambda now: "item()", lambda now: 0, False, False),
    ],
)
def test_the_main_thread_moves_when_it_changes_lines_or_writes(stack_at, written_at, polls, moves):
    activity = Activity(0)
    for now in range(0, 601, 2):  # another thread prints all the while
        usage = replace(STILL, least_bytes=now, most_bytes=now, main_bytes=written_at(now))
        activity.note_usage(now, usage, Traffic)
        activity.note_stack(now, stack_at(now), polls=polls)
    assert (activity.moved_at == 600) == moves
