"""The probe's reading of torch. NCCL's entries are written after torch's source, not recorded."""

import ctypes
import os
import pickle
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.in_rank.calls import is_in_work_wait, polls
from batchgang_runtime.in_rank.collectives import C10D, Collectives, read_recorders, recorder_dump
from batchgang_runtime.in_rank.endings import CleanUps, is_on_its_way_up
from batchgang_runtime.in_rank.recorders import dump_recorders, turn_on_old_recorder
from batchgang_runtime.in_rank.role import is_launcher
from batchgang_runtime.model.stacks import Frame, from_faulthandler, place_of, render
from batchgang_runtime.protocol.probe import DEEP, GLANCE, IF_UNFINISHED, pack, unpack

MEMBERS = {"0": pack(range(4))}


def entry(number, name="nccl:all_reduce", retired=False, pg_id=0, **more):
    return {
        "pg_id": pg_id,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "profiling_name": name,
        "retired": retired,
        "time_created_ns": number,
        **more,
    }


SENT = entry(6, "nccl:send 0->1", retired=True, is_p2p=True, p2p_seq_id=7)


def dump(*entries, enqueued=9, completed=0):
    status = {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
    return {"entries": entries, "pg_status": {"0": status, "1": status}}


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        (dump(entry(1, retired=True), entry(2), entry(3)), [("all_reduce", 2, True)]),
        (dump(entry(1, "nccl:all_reduce_barrier")), [("barrier", 1, True)]),
        (dump(entry(1, "nccl:recv 1<-0", is_p2p=True)), [("recv", None, False)]),
        (dump(entry(1, "nccl:coalesced", is_p2p=True)), [("coalesced", None, False)]),
        (dump(entry(1, state="completed")), []),
        (dump(entry(1, "nccl:send 0->1"), entry(1, "nccl:coalesced", retired=True)), []),
        (dump(entry(1), enqueued=0), []),  # captured in a CUDA graph
        (dump(SENT, entry(7), enqueued="7", completed="7"), [("all_reduce", 7, True)]),
        (dump(entry(1), entry(1, retired=True, pg_id=1)), []),  # the group was made anew
        (dump(entry(1, "gloo:reduce"), entry(2, "gloo:reduce", True)), [("reduce", 1, True)]),
        (dump(entry(1, "gloo:reduce", True), entry(2, "gloo:reduce", True), completed=1), []),
        ({"entries": [{"another": "format"}]}, []),
    ],
)
def test_only_what_is_truly_unfinished_is_a_wait(recorded, expected):
    waits = read_recorders([recorded], MEMBERS, {"0": 9}).waits
    assert [(each.op, each.number, each.certain) for each in waits] == expected


def test_a_recorded_send_gives_its_peer_and_its_timeout():
    recorded = dump(entry(1, "nccl:send 0->1", is_p2p=True, timeout_ms=600_000))
    [wait] = read_recorders([recorded], {"0": pack([4, 6])}, {"0": 9}).waits
    assert (wait.op, wait.peer, wait.timeout_s) == ("send", 6, 600)


@pytest.mark.parametrize(
    ("line", "is_a_wait"),
    [
        ("work.wait()", True),
        ("[each.wait() for each in [work]]", True),
        ("(lambda: work)().wait()", True),
        ("work.wait(timeout=dict(hours=1 + 2))", True),
        ("work.join(work.wait)", False),
        ("work.join()", False),
        ("os = work; os.wait()", False),
    ],
)
def test_a_call_of_wait_is_told_by_its_instruction(line, is_a_wait):
    seen = []

    def look(*_, **__):
        seen.append(is_in_work_wait([sys._getframe(1)]))

    code = compile(line, "train.py", "exec")
    for _ in range(30):  # Python rewrites the instructions that run often
        exec(code, {"work": SimpleNamespace(wait=look, join=look)})
    assert set(seen) == {is_a_wait}


def test_a_destroyed_groups_entries_are_no_wait():
    assert read_recorders([dump(entry(1))], {}, {}).waits == ()
    assert read_recorders([dump(entry(1))], MEMBERS, {"0": 0}).waits == ()


class Group:
    _device_types = ("cpu",)
    count = 0
    backend = "gloo"

    def name(self):
        return self.backend

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self.count


def test_a_healthy_job_never_pays_for_the_recorder_and_its_count_always_grows(monkeypatch):
    group, dumps, status = Group(), [], {}
    world = SimpleNamespace(pg_names={group: "0"})
    recorder = SimpleNamespace(
        _dump_fr_trace=lambda *how: dumps.append(how) or pickle.dumps({"pg_status": {"0": status}})
    )
    monkeypatch.setitem(sys.modules, C10D, SimpleNamespace(_world=world))
    monkeypatch.setitem(sys.modules, "torch._C", SimpleNamespace(_distributed_c10d=recorder))
    collectives, issued = Collectives(), []
    for group.count in (5, 900, 3, 4):
        issued.append(collectives.read([], 2, IF_UNFINISHED, failed=False).issued)
    assert (issued, dumps) == ([5, 900, 903, 904], [])
    collectives.read([], 2, IF_UNFINISHED, failed=False)
    assert dumps == [(False, False, False)]  # the status, without the entries
    status["last_enqueued_collective"] = 4
    for depth, reads_entries in [(GLANCE, 0), (IF_UNFINISHED, 1), (IF_UNFINISHED, 0), (DEEP, 1)]:
        dumps.clear()
        collectives.read([], 2, depth, failed=False)
        assert dumps.count((True, False, False)) == reads_entries


def torch_with(monkeypatch, backend, **functions):
    group = Group()
    group.backend = backend
    world = SimpleNamespace(pg_names={group: "0"}, pg_group_ranks={group: range(4)})
    recorders = SimpleNamespace(**functions)
    monkeypatch.setitem(sys.modules, C10D, SimpleNamespace(_world=world))
    monkeypatch.setitem(sys.modules, "torch._C", SimpleNamespace(_distributed_c10d=recorders))
    return group


def nothing(entries, traces, only_active):
    return pickle.dumps({"pg_status": {}, "entries": []})


def stuck(entries, traces, only_active):
    return pickle.dumps(dump(entry(7)))


def stuck_in(recorder):
    return lambda *how, backend="gloo": (stuck if backend == recorder else nothing)(*how)


@pytest.mark.parametrize(
    ("backend", "functions"),
    [
        ("nccl", {"_dump_nccl_trace": stuck}),
        ("nccl", {"_dump_nccl_trace": stuck, "_dump_fr_trace": nothing}),
        ("nccl2", {"_dump_nccl_trace": nothing, "_dump_fr_trace": stuck_in("nccl2")}),
        ("nccl", {"_dump_nccl_trace": stuck, "_dump_fr_trace": stuck_in("nccl2")}),
    ],
    ids=["torch 2.7", "torch 2.13", "torch 2.15", "torch 2.15 with nccl-legacy"],
)
def test_nccls_recorder_is_found_wherever_torch_keeps_it(monkeypatch, backend, functions):
    torch_with(monkeypatch, backend, **functions).count = 7
    collectives = Collectives()
    [wait] = collectives.read([], 4, DEEP, failed=False).waits
    assert (wait.op, wait.number) == ("all_reduce", 7)
    assert pickle.loads(recorder_dump())["entries"][0]["collective_seq_id"] == 7
    assert not collectives.is_blind()


def test_a_stalling_rank_has_nccls_entries_read_though_the_counters_agree(monkeypatch):
    recorded = pickle.dumps(dump(SENT, entry(7), enqueued=7, completed=7))
    torch_with(monkeypatch, "nccl", _dump_nccl_trace=lambda *_: recorded).count = 7
    collectives = Collectives()
    readings = [collectives.read([], 4, IF_UNFINISHED, failed=False) for _ in range(2)]
    assert [each.number for each in readings[-1].waits] == [7]


@pytest.mark.parametrize(
    ("backend", "count", "blind"), [("nccl3", 2, True), ("nccl3", 1, False), ("gloo", 9, False)]
)
def test_it_is_blind_once_nccl_has_worked_unrecorded(monkeypatch, backend, count, blind):
    group = torch_with(monkeypatch, backend, _dump_nccl_trace=nothing, _dump_fr_trace=nothing)
    collectives = Collectives()
    assert not collectives.is_blind()
    group.count = count
    assert collectives.is_blind() == blind


def test_gloos_recorder_does_not_stand_in_for_nccls(monkeypatch):
    torch_with(monkeypatch, "nccl2", _dump_fr_trace=stuck_in("gloo")).count = 2
    assert Collectives().is_blind()


@pytest.mark.parametrize(
    ("version", "given", "size"),
    [("2.4.0a0+git1", None, "2000"), ("2.6.0", "0", "0"), ("2.13.0+cu130", None, None)],
)
def test_only_an_old_torch_has_its_recorder_turned_on(monkeypatch, version, given, size):
    name = "TORCH_NCCL_TRACE_BUFFER_SIZE"
    monkeypatch.setattr(os, "environ", {name: given} if given else {})
    turn_on_old_recorder(version)
    assert os.environ.get(name) == size


def test_entries_are_dumped_in_a_mode_that_spares_the_capture_of_a_cuda_graph(monkeypatch):
    thread, modes = SimpleNamespace(mode=0), []

    def exchange(mode):
        mode[0], thread.mode = thread.mode, mode[0]
        return 0

    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, mode: driver)
    torch_with(monkeypatch, "nccl", _dump_nccl_trace=lambda *_: modes.append(thread.mode))
    dump_recorders(["nccl"], entries=True)
    assert (modes, thread.mode) == ([2], 0)


@given(st.sets(st.integers(0, 60)))
def test_members_survive_packing(ranks):
    assert list(unpack(pack(list(ranks)))) == sorted(ranks)


def test_regular_groups_pack_small():
    assert pack(range(3, 8000, 8)) == (3, 7996, 8)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python /opt/bin/torchrun train.py", True),
        ("python -u -W ignore -m deepspeed.launcher.launch", True),
        ("python -mtorch.distributed.run", True),
        ("python -u train.py torchrun", False),
        ("python", False),
    ],
)
def test_launchers_are_told_from_their_workers(line, expected):
    assert is_launcher(line.split()) is expected


def test_the_place_is_the_users_innermost_line():
    library = "/opt/env/lib/python3.12/site-packages/"
    frames = from_faulthandler(
        [
            "Current thread 0x01 (most recent call first):",
            '  File "/x/probe.py", line 1 in _serve',
            "Thread 0x02 (most recent call first):",
            f'  File "{library}torch/utils/data/dataloader.py", line 3 in __next__',
            f'  File "{library}lightning/loop.py", line 8 in run',
            '  File "/code/train.py", line 41 in <module>',
        ]
    )
    assert place_of(frames) == "train.py:41"
    assert place_of([Frame("<frozen runpy>", 1, "run"), *frames[1:]]) == "loop.py:8"
    assert render(frames).splitlines()[1] == "lightning/loop.py:8 in run"
    assert len(render(frames * 400).splitlines()) < 70


def test_only_an_exception_that_stays_in_its_handler_is_being_cleaned_up_after():
    clean_ups, error = CleanUps(), ValueError("bad label")
    assert [clean_ups.is_for(error, issued) for issued in (7, 7, 8, 99)] == [
        False,
        True,
        True,
        False,
    ]
    assert not any(clean_ups.is_for(OSError(111, "refused"), 7) for _ in range(5))
    missing = ImportError("apex")
    assert not any(clean_ups.is_for(missing, 7) for _ in range(5))


def test_two_looks_in_one_pause_do_not_make_a_retry_a_clean_up(monkeypatch):
    clock, clean_ups, seen = [0.0], CleanUps(), []
    monkeypatch.setattr("batchgang_runtime.in_rank.endings.time.monotonic", lambda: clock[0])
    for pauses_s in ([0], [0, 0.01], [0, 2, 30], [0, 2, 120]):
        try:
            raise OSError(111, "refused")
        except OSError as error:
            for pause_s in pauses_s:
                clock[0] += pause_s
                seen.append(clean_ups.is_for(error, 7))
    assert seen == [False] * 8 + [True]


@pytest.mark.parametrize(
    ("code", "is_a_poll"),
    [
        ("while not work.is_completed(): look()", True),
        ("while not all(each.is_completed() for each in [work]): look()", True),
        ("while True:\n  if work.is_completed(): break\n  look()", True),
        ("while not seen: look()\nwork.is_completed()", False),
        ("for _ in range(2):\n  look()\n  work.is_completed()", False),
    ],
)
def test_only_a_loop_that_ends_with_the_operation_is_a_poll(code, is_a_poll):
    seen = []
    work = SimpleNamespace(is_completed=lambda: bool(seen))
    exec(code, {"work": work, "seen": seen, "look": lambda: seen.append(polls([sys._getframe(1)]))})
    assert seen[0] == is_a_poll


@pytest.mark.parametrize(
    ("code", "goes_up"),
    [
        ("try: 1 / 0\nfinally:\n  look()\n  if look: pass", True),
        ("with closing(SimpleNamespace(close=look)): 1 / 0", True),
        ("try: 1 / 0\nexcept Exception: look(); raise", True),
        ("try: 1 / 0\nexcept Exception as error: look()", False),
        ("try: 1 / 0\nexcept Exception:\n  look()\n  if not look: raise", False),
    ],
)
def test_a_handler_that_passes_its_exception_on_is_told_from_one_that_ends_it(code, goes_up):
    seen = []
    names = {"look": lambda: seen.append(is_on_its_way_up(sys.exc_info()[1]))}
    with suppress(ZeroDivisionError):
        exec(code, names | {"closing": closing, "SimpleNamespace": SimpleNamespace})
    assert seen == [goes_up]
