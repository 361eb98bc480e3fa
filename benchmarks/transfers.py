"""The S3 worker's uploads and downloads as multiples of s5cmd's, against SeaweedFS on loopback.

Each time is a whole process's, from its start to its exit. Each round runs both tools in shuffled
order and gives one ratio. Exits 1 on a missed target. For the two programs:
micromamba create -p TOOLS -c conda-forge seaweedfs s5cmd, and then put TOOLS/bin on the PATH.
"""

import argparse
import filecmp
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from batchgang_runtime.model.data_sets import StageOrder
from batchgang_runtime.model.output_plan import OutputPlan, Source
from batchgang_runtime.protocol.files import ANSWER_MARK
from batchgang_runtime.system.scripts import S3_WORKER
from results import judge, spread
from s3_server import BUCKET, serving

KIB, MIB = 2**10, 2**20
LARGE_TARGET, SMALL_TARGET = 1.1, 1.5
MOST_MIB = 300
FLAT = 1.25  # the most that four times the bytes may add to the memory
WARM_TARGET = 1.25
LIMIT_S = 1800
LIST_ONLY = """
import os, sys
from batchgang_runtime.workers.s3.store import Store
list(Store(sys.argv[1]).list(sys.argv[2]))
os._exit(0)  # as the worker does
"""


class Run(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float


Pairs = list[tuple[Run, Run]]  # ours, and s5cmd's


def measure(*argv: object) -> tuple[Run, str]:
    began = time.perf_counter()
    with subprocess.Popen(list(map(str, argv)), stdout=subprocess.PIPE, text=True) as process:
        limit = threading.Timer(LIMIT_S, process.kill)
        limit.daemon = True  # or Ctrl-C would wait for it
        limit.start()
        assert process.stdout
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
        limit.cancel()
    if status:
        raise SystemExit(f"{argv} failed: {output}")
    return Run(wall_s, used.ru_utime + used.ru_stime, used.ru_maxrss / KIB), output


def worker(*argv: object) -> Run:
    run, output = measure(sys.executable, *argv)
    answer = json.loads(output.partition(ANSWER_MARK)[2])
    if problem := answer.get("problem") or (answer["result"] or {}).get("problem"):
        raise SystemExit(f"the worker failed: {problem}")
    return run


def our_upload(folder: Path, prefix: str) -> Run:
    """A job's last round, with nothing uploaded before."""
    plan = OutputPlan((Source(str(folder), ""),)).to_json()
    ledger = folder.with_name(f"ledger-{uuid.uuid4()}")
    return worker(S3_WORKER, "mirror", plan, BUCKET, prefix, ledger, LIMIT_S)


def our_download(prefix: str, folder: Path) -> Run:
    """What --data does on a node. The host is warm until `cache_of(folder)` is removed."""
    order = StageOrder(
        f"{folder}=s3://{BUCKET}/{prefix}",
        job="benchmark",
        cache=str(cache_of(folder)),
        cache_is_shared=False,
        is_a_copy=True,
        record="",
        folder_is_shared=False,
        timeout_s=LIMIT_S,
    )
    return worker(S3_WORKER, "stage", json.dumps(asdict(order)))


def cache_of(folder: Path) -> Path:
    sets = folder.with_name("sets")
    sets.mkdir(exist_ok=True)
    return sets / folder.name


def s5cmd(*words: object) -> Run:
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    return measure("s5cmd", "--endpoint-url", endpoint, "--log", "error", *words)[0]


def make_files(folder: Path, count: int, size: int) -> Path:
    folder.mkdir()
    for number in range(count):
        with (folder / str(number)).open("wb") as file:
            for at in range(0, size, MIB):
                file.write(os.urandom(min(MIB, size - at)))
    os.sync()
    return folder


def round_trip(folder: Path, ours: bool) -> tuple[Run, Run]:
    """Up and down again. What comes back must be what went."""
    prefix, back = f"{uuid.uuid4()}/", folder.with_name("back")
    url = f"s3://{BUCKET}/{prefix}"
    back.mkdir()
    up = our_upload(folder, prefix) if ours else s5cmd("cp", f"{folder}/", url)
    os.sync()  # or the server's writing would slow the next run
    down = our_download(prefix, back) if ours else s5cmd("cp", f"{url}*", f"{back}/")
    with os.scandir(folder) as sent:
        for each in sent:
            if not filecmp.cmp(each, back / each.name, shallow=False):
                raise SystemExit(f"{each.path} came back changed")
    shutil.rmtree(back)
    shutil.rmtree(cache_of(back), ignore_errors=True)
    return up, down


def compare(folder: Path, rounds: int) -> dict[str, Pairs]:
    pairs: dict[str, Pairs] = {"up": [], "down": []}
    for _ in range(rounds):
        trips = {ours: round_trip(folder, ours) for ours in random.sample([True, False], 2)}
        for way, ours, theirs in zip(pairs, trips[True], trips[False], strict=True):
            pairs[way].append((ours, theirs))
    return pairs


def show(case: str, pairs: Pairs) -> float:
    """Returns the median ratio."""
    ratios = [ours.wall_s / theirs.wall_s for ours, theirs in pairs]
    ours, theirs = (typical(runs) for runs in zip(*pairs, strict=True))
    print(
        f"{case:<26}{spread(ratios, 'x'):<24}{ours.wall_s:.2f} s against {theirs.wall_s:.2f}, "
        f"CPU {ours.cpu_s:.2f} s against {theirs.cpu_s:.2f}, {ours.peak_mib:.0f} MiB",
        flush=True,
    )
    return median(ratios)


def typical(runs: Sequence[Run]) -> Run:
    return Run(*map(median, zip(*runs, strict=True)))


def speed(work: Path, options: argparse.Namespace) -> dict[str, bool]:
    targets = {}
    for name, count, size, target in (
        (f"1 file of {options.large_mib:,} MiB", 1, options.large_mib * MIB, LARGE_TARGET),
        (f"{options.small_files:,} of 16 KiB", options.small_files, 16 * KIB, SMALL_TARGET),
    ):
        folder = make_files(work / "files", count, size)
        for way, pairs in compare(folder, options.rounds).items():
            targets[f"{name}, {way}: at most {target}x"] = show(f"{name}, {way}", pairs) <= target
        shutil.rmtree(folder)
    return targets


def memory(work: Path, options: argparse.Namespace) -> dict[str, bool]:
    def peaks(count: int, size: int) -> list[float]:
        folder = make_files(work / "files", count, size)
        up, down = round_trip(folder, ours=True)
        shutil.rmtree(folder)
        print(
            f"{count:,} of {size:,} bytes: {up.peak_mib:.0f} MiB up in {up.wall_s:.1f} s, "
            f"{down.peak_mib:.0f} MiB down in {down.wall_s:.1f} s",
            flush=True,
        )
        return [up.peak_mib, down.peak_mib]

    half, double = (peaks(1, options.large_mib * size) for size in (MIB // 2, 2 * MIB))
    many = peaks(options.many_files, 100)
    return {
        "memory is flat with size": all(b <= FLAT * a for a, b in zip(half, double, strict=True)),
        f"under {MOST_MIB} MiB at {options.many_files:,} files": max(many) < MOST_MIB,
    }


def warm(work: Path, options: argparse.Namespace) -> dict[str, bool]:
    """Staging a set that the host has, against a process that only lists it."""
    prefix, back = "warm/", work / "back"
    our_upload(make_files(work / "files", options.small_files, 16 * KIB), prefix)
    our_download(prefix, back)
    pairs = []
    for _ in range(options.rounds):
        shutil.rmtree(back)  # each job has a new working folder
        listing = measure(sys.executable, "-c", LIST_ONLY, BUCKET, prefix)[0]
        pairs.append((our_download(prefix, back), listing))
    ratio = show(f"{options.small_files:,} files, warm", pairs)
    return {f"a warm host: at most {WARM_TARGET}x the listing": ratio <= WARM_TARGET}


# Each part gets an empty folder and a running server, and returns its targets.
PARTS = {"speed": speed, "memory": memory, "warm": warm}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large-mib", type=int, default=1024)
    parser.add_argument("--small-files", type=int, default=4000)
    parser.add_argument("--many-files", type=int, default=100_000)
    options = parser.parse_args()
    if lacking := [name for name in ("weed", "s5cmd") if not shutil.which(name)]:
        parser.error(f"{' and '.join(lacking)} must be on the PATH; --help says how")
    targets = {}
    for part in [PARTS[options.only]] if options.only else PARTS.values():
        with tempfile.TemporaryDirectory() as work, serving("weed", Path(work, "server")):
            targets.update(part(Path(work), options))
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
