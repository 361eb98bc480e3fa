"""`batchgang bench`: the bandwidth test as a job, here or on a fleet."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgang.reports.files import check_writable, read_report, write_page
from batchgang_runtime.model.bench_options import BENCH, BENCH_OPTIONS, resolve_bench
from batchgang_runtime.model.options import report_option

_FLEET_TIMEOUT_S = 2 * 3600  # so that a forgotten test cannot bill for days


@dataclass(frozen=True)
class BenchPlace:
    nodes: int
    fleet: str | None  # None: this machine
    image: str | None
    env: Mapping[str, str]
    cluster: str | None
    region: str | None


def run_bench(place: BenchPlace, flags: Mapping[str, Any], html: Path | None, as_json: bool) -> int:
    variables = bench_variables(flags, os.environ)
    if html:
        check_writable(html)
    with tempfile.TemporaryDirectory(prefix="batchgang-") as scratch:
        file = Path(report_option(flags, os.environ) or Path(scratch, "report.json")).absolute()
        with _output_on_standard_error() if as_json else contextlib.nullcontext():
            run = _here if place.fleet is None else _on_a_fleet
            exit_code = run(place, {**flags, "report": str(file)}, variables)
        if not file.is_file():
            return exit_code
        report = read_report(file)
    if as_json:
        print(report.to_json(), end="")
    if html:
        write_page(html, report)
    return exit_code


def bench_variables(flags: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    options = resolve_bench(flags, environ)
    values = {each.variable: getattr(options, each.name) for each in BENCH_OPTIONS}
    return {BENCH: "1", **{name: str(each) for name, each in values.items() if each is not None}}


def _here(place: BenchPlace, flags: Mapping[str, Any], variables: dict[str, str]) -> int:
    from batchgang.local.run import run_local

    return run_local(place.nodes, flags, [], {**os.environ, **place.env, **variables})


def _on_a_fleet(place: BenchPlace, flags: Mapping[str, Any], variables: dict[str, str]) -> int:
    from batchgang.submit.run import run_submit
    from batchgang.submit.spec import JobSpec, option_variables

    def make_spec() -> JobSpec:
        return JobSpec(
            [],
            nodes=place.nodes,
            fleet=place.fleet,
            name="bench",
            env=place.env,
            variables=option_variables(flags, os.environ) | variables,
            image=place.image,
            timeout_s=_FLEET_TIMEOUT_S,
            retries=0,  # a bad node is a result here, and a retry would hide it
        )

    return run_submit(make_spec, place.cluster, place.region, report_file=flags["report"])


@contextlib.contextmanager
def _output_on_standard_error() -> Iterator[None]:
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
