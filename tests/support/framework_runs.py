"""Runs the examples under observation."""

import json
import sys
from pathlib import Path

from support.gang import NO_CHECK

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
}


def library_variables(gang):
    """No telemetry, and none of the developer's own caches or settings."""
    return {**QUIET, "HOME": str(gang.folder)}


def observed(gang):
    return {**library_variables(gang), "PYTHONPATH": str(Path(__file__).with_name("observer"))}


def example(name, *arguments):
    return [sys.executable, str(EXAMPLES / name), *arguments]


def run_observed(gang, command, *options, env=None):
    run = gang.local(2, command, *NO_CHECK, *options, env={**observed(gang), **(env or {})})
    assert run.wait() == 0, run.output
    assert "UNRELATED" not in run.output
    assert "] warning: " not in run.output
    return run


def records(gang):
    return [json.loads(file.read_text()) for file in sorted(gang.folder.glob("observed-*.json"))]


def assert_disjoint_data(ranks, samples):
    """The first `samples` that they saw between them, which is one epoch at most."""
    shares = [each["samples"][: samples // len(ranks)] for each in ranks]
    assert len({sample for share in shares for sample in share}) == samples


def assert_one_gang(gang, world_size=2, samples=256):
    ranks = records(gang)
    assert len(ranks) == world_size
    assert_disjoint_data(ranks, samples)
    assert len({each["weights"] for each in ranks}) == 1
    assert ranks[0]["weights"] != ranks[0]["first_weights"]


def imitate_launcher(gang, name):
    """A Python program of that name, which shows what it was given and costs no import of torch."""
    file = Path(gang.program(name, ""))
    file.write_text(
        f"#!{sys.executable}\nimport os, sys, time\n"
        "print('started', *sys.argv[1:], 'devices', os.environ.get('PL_TRAINER_DEVICES'))\n"
        "time.sleep(float(os.environ.get('LINGER', 0)))\n"
    )
