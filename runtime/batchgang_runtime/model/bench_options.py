"""The options of the bandwidth test, with nccl-tests' names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchgang_runtime.model.bench import COLLECTIVES
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import (
    declared,
    option,
    read_options,
    read_value,
    switch,
    whole_number,
)
from batchgang_runtime.model.phrases import size

BENCH = "BATCHGANG_BENCH"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_DEFAULT_RANGE = {"gloo": (2**10, 2**24), "nccl": (2**10, 2**30)}


def _bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,13}) ?([KMG]?)(I?B)?", text.strip().upper())
    if not found or not 4 <= int(found[1]) * _UNITS[found[2]] <= 2**40:
        raise ValueError("a size from 4 to 1024G, such as 512, 64K, 8M or 1G")
    return int(found[1]) * _UNITS[found[2]]


def _collectives(text: str) -> str:
    spelled = {name.replace("_", ""): name for name in COLLECTIVES}
    names = [re.sub("[_ -]", "", each) for each in text.lower().split(",")]
    if names == ["all"]:
        return "all"
    if not all(name in spelled for name in names):
        raise ValueError(f"all, or some of {','.join(COLLECTIVES)}")
    return ",".join(dict.fromkeys(spelled[name] for name in names))


@dataclass(frozen=True)
class BenchOptions:
    minbytes: int | None = option(None, _bytes, "SIZE", "The smallest message. Default: 1K.", "-b")
    maxbytes: int | None = option(
        None, _bytes, "SIZE", "The largest message. Default: 1G on GPUs, else 16M.", "-e"
    )
    stepfactor: int = option(4, whole_number(2, 2**20), "N", "From one size to the next.", "-f")
    iters: int | None = option(
        None, whole_number(1, 10**6), "N", "Timed runs per size. Default: 20 on GPUs, else 5.", "-n"
    )
    warmup_iters: int = option(1, whole_number(0, 10**6), "N", "Untimed runs per size.", "-w")
    collectives: str = option("all", _collectives, "LIST", f"Of {', '.join(COLLECTIVES)}.")
    all_pairs: bool = option(False, switch, None, "Measure every pair of nodes, not just a few.")

    @property
    def chosen_collectives(self) -> tuple[str, ...]:
        return COLLECTIVES if self.collectives == "all" else tuple(self.collectives.split(","))

    def sizes(self, backend: str) -> tuple[int, ...]:
        smallest, largest = _DEFAULT_RANGE[backend]
        smallest = self.minbytes or min(smallest, self.maxbytes or smallest)
        largest = self.maxbytes or max(largest, smallest)
        sizes = [smallest]
        while sizes[-1] * self.stepfactor <= largest:
            sizes.append(sizes[-1] * self.stepfactor)
        return tuple(sizes)


BENCH_OPTIONS = declared(BenchOptions, f"{BENCH}_")


def resolve_bench(flags: Mapping[str, Any], environ: Mapping[str, str]) -> BenchOptions:
    bench = BenchOptions(**read_options(BENCH_OPTIONS, flags, environ))
    if bench.minbytes and bench.maxbytes and bench.minbytes > bench.maxbytes:
        smallest, largest = size(bench.minbytes), size(bench.maxbytes)
        raise ConfigError(f"-b is {smallest}, which is more than -e, {largest}", "Swap them.")
    return bench


def bench_wanted(
    flags: Mapping[str, Any], command: Sequence[str], environ: Mapping[str, str]
) -> BenchOptions | None:
    """What `batchgang-node` was asked for."""
    if flags.get("bench") or read_value(BENCH, environ.get(BENCH) or "0", switch):
        if command:
            raise ConfigError("--bench runs no command", "Leave one of the two out.")
        return resolve_bench(flags, environ)
    if stray := [each.flag for each in BENCH_OPTIONS if flags.get(each.name)]:
        raise ConfigError(f"{stray[0]} is an option of the bandwidth test", "Add --bench.")
    return None
