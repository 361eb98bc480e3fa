"""Reading a node's use, from a made-up /proc and /sys and from the real ones."""

import os
import sys
import types

import pytest

from batchgang_runtime.agent.sampler import fit_for_the_wire, shares_of_late, with_rates
from batchgang_runtime.protocol.samples import GpuUse, NodeSample, Profile, RankUse, Room
from batchgang_runtime.system.node_use import Counters, read_counters, read_memory, read_room
from batchgang_runtime.workers.check import nvml
from support.fake_gpus import NVML, add_device, set_counters, write

GIB = 2**30


def machine(root, *, user, idle, sent, waited_ns):
    write(root / "proc/stat", f"cpu  {user} 0 0 {idle} {idle} 0 0 0 {user} 0\ncpu0 1 2 3\n")
    figures = f"{2 * sent} 1 0 0 0 0 0 0 {sent} 1 0 0 0 0 0 0"
    write(root / "proc/net/dev", f"Inter-|\n face |\n    lo: {figures}\n  eth0:{figures}\n")
    write(root / "proc/7/schedstat", f"500 {waited_ns} 3\n")
    write(root / "proc/8/schedstat", "0 0 0\n")
    return read_counters([7, 8, 9], root / "sys", root / "proc")


def test_two_readings_give_the_rates(tmp_path):
    add_device(tmp_path, 0, counters={"tx_bytes": 0, "rx_bytes": 0, "retrans_timeout_events": 3})
    before = machine(tmp_path, user=100, idle=100, sent=1000, waited_ns=0)
    set_counters(tmp_path, 0, {"tx_bytes": 50_000, "rx_bytes": 10_000})
    past = [(0.0, before), (5.0, machine(tmp_path, user=400, idle=150, sent=6000, waited_ns=10**9))]
    sample = with_rates(NodeSample(), past)
    assert (sample.cpu, sample.sent_bytes_s, sample.received_bytes_s) == (0.75, 11_000, 4000)
    assert before.efa_faults == 3
    assert shares_of_late(past, lambda each: each.starved_s) == {7: 0.2}


def test_what_cannot_be_read_is_unknown_and_not_0(tmp_path):
    nothing = read_counters([7], tmp_path, tmp_path)
    assert nothing == Counters(None, None, None, {}, {})
    assert with_rates(NodeSample(), [(0.0, nothing), (5.0, nothing)]) == NodeSample()
    assert read_memory(tmp_path, tmp_path) is read_room(str(tmp_path / "absent")) is None


@pytest.mark.parametrize(
    ("limit", "expected"), [("max", Room(6 * GIB, 16 * GIB)), (8 * GIB, Room(4 * GIB, 8 * GIB))]
)
def test_memory_is_the_containers_where_that_has_less_left(tmp_path, limit, expected):
    write(
        tmp_path / "meminfo",
        f"MemTotal: {16 * 2**20} kB\nMemFree: 1 kB\nMemAvailable: {10 * 2**20} kB\n",
    )
    write(tmp_path / "self/cgroup", "0::/\n")
    write(tmp_path / "memory.max", f"{limit}\n")
    write(tmp_path / "memory.current", f"{7 * GIB}\n")
    write(tmp_path / "memory.stat", f"anon 1\ninactive_file {2 * GIB}\nactive_file {GIB}\n")
    assert read_memory(tmp_path, tmp_path) == expected


def test_a_file_system_without_bounds_has_no_figure(monkeypatch):
    assert 0 < read_room("/").share < 1
    like_efs = os.statvfs_result((1024, 1024, 2**53, 2**53 - 9, 2**53 - 9, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: like_efs)
    assert read_room("/") is None


def test_a_sample_that_would_cost_the_link_is_cut_down_or_dropped():
    lines = {f"{'x' * 90}.py:{line}": 0.1 for line in range(8)}
    use = RankUse(0, profile=Profile(1, (0.1,), (0.1,), 9, 0.1, 0.1, 0.0, lines))
    assert fit_for_the_wire(NodeSample((use,) * 8)) == NodeSample((use,) * 8)
    assert fit_for_the_wire(NodeSample((use,) * 1024)) == NodeSample((RankUse(0),) * 1024)
    assert fit_for_the_wire(NodeSample(gpus=(GpuUse(0, celsius=-4),))) is None


def test_nvml_gives_what_each_of_the_jobs_gpus_supports(monkeypatch):
    known = {"use": 93, "memory": (10, 80), "mW": 301_500, "celsius": 71, "reasons": 0x24}
    module = types.ModuleType("pynvml")
    exec(f"GPUS = {[known, known, {}]!r}\n{NVML}", module.__dict__)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    told = []

    def tell(message):
        told.append(message)
        raise EOFError

    nvml.watch_use({"CUDA_VISIBLE_DEVICES": "1,2"}, tell)
    assert told[0].gpus == (GpuUse(1, 0.93, Room(10, 80), 301.5, 71, ("thermal",)), GpuUse(2))
