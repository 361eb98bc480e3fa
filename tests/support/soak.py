"""One seeded random job, and what a right verdict on it is."""

import contextlib
import json
import random
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from batchgang_runtime.model.layout import Layout
from support.gang import NO_CHECK, exit_codes, script, wait_until

CRASHES = {"raise": 1, "raise and stay": 1, "exit": 7, "SIGKILL": 137, "SIGSEGV": 139, "leave": 1}
AT_EXIT = ("exit handler", "thread", "destructor", "GIL")
HEALTHY = ("slow", "slow exit")
RANK_FAULTS = (*CRASHES, *AT_EXIT, *HEALTHY, "sleep", "sleep", "slow")
NODE_FAULTS = ("killed", "terminated", "frozen", "missing")
TIMEOUT_S = 4


@dataclass(frozen=True)
class Job:
    layout: Layout
    delays_s: dict  # before each node starts, in the order of starting
    rank_faults: dict  # a kind and a step, by rank
    node_faults: dict  # a kind, by node
    fault_delay_s: float
    starved: bool
    real_torch: bool
    restarts: int


def draw(seed):
    chance = random.Random(seed)
    real_torch = seed % 3 == 2
    nodes = chance.randint(2, 3 if real_torch else 6)
    layout = Layout.main_first(
        nodes, chance.randrange(nodes), 1 if real_torch else chance.randint(1, 3)
    )
    delays_s = {
        node: chance.choice([0, 0, 0.05, 0.4]) for node in chance.sample(range(nodes), nodes)
    }
    rank_faults, node_faults, step = {}, {}, chance.randrange(30)
    for _ in range(chance.choice([0, 1, 1, 1, 1, 2, 2])):
        if chance.random() < 0.7:
            kind, when = chance.choice(RANK_FAULTS), chance.choice(["start", "end", step, step])
            if kind in (*AT_EXIT, "slow exit"):
                when = "end"
            elif kind == "leave" or (kind == "sleep" and when == "end"):
                when = step
            rank_faults[chance.randrange(layout.world_size)] = (kind, when)
        else:
            node, kind = chance.randrange(nodes), chance.choice(NODE_FAULTS)
            node_faults[node] = "frozen" if (node, kind) == (layout.main_node, "missing") else kind
    starved = chance.random() < 0.2
    delay_s, restarts = chance.uniform(0, 0.3), chance.choice([0, 0, 1])
    return Job(layout, delays_s, rank_faults, node_faults, delay_s, starved, real_torch, restarts)


def right_verdicts(job):
    """Outcomes with their exit codes and whom they may name. Of two faults, either may win."""
    allowed, needs_a_restart = {}, False
    for rank, (kind, _) in job.rank_faults.items():
        culprit = job.layout.node_of(rank), rank
        if kind in AT_EXIT:
            allowed.setdefault(("hung", 124), set()).add(culprit)
        elif kind not in HEALTHY:
            needs_a_restart = bool(job.restarts)
            if not job.restarts or job.node_faults:
                ending = ("hung", 124) if kind == "sleep" else ("failed", CRASHES[kind])
                allowed.setdefault(ending, set()).add(culprit)
    for node, kind in job.node_faults.items():
        if (node, kind) == (job.layout.main_node, "terminated"):
            allowed["stopped", 143] = set()
        else:
            allowed.setdefault(("bad_node", 75), set()).add((node, None))
    if needs_a_restart and not job.node_faults:
        return {("succeeded", 0): set()}
    return allowed or {("succeeded", 0): set()}


@contextlib.contextmanager
def starvation(wanted):
    spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 2: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(6 if wanted else 0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def play(job, gang):
    """Returns the outcome. Fails on a wrong verdict, an unbounded wait or a leftover process."""
    layout, kinds = job.layout, job.node_faults.values()
    steps = 10**9 if job.node_faults else 30
    command = script(
        "soak_rank.py", steps, json.dumps(job.rank_faults), *["torch"] * job.real_torch
    )
    options = [*NO_CHECK, f"--procs={layout.procs}", "--grace=2", f"--restarts={job.restarts}"]
    options += [f"--hang-timeout={TIMEOUT_S}", f"--idle-timeout={TIMEOUT_S}"]
    options += ["--join-timeout=10"] * ("missing" in kinds) + ["--node-timeout=5"] * (
        "frozen" in kinds
    )
    runs = {}
    with starvation(job.starved):
        for node, delay_s in job.delays_s.items():
            time.sleep(delay_s)
            if job.node_faults.get(node) != "missing":
                runs[node] = gang.node(
                    node, layout.node_count, command, *options, main=layout.main_node
                )
        main = runs[layout.main_node]
        for node in runs.keys() & job.node_faults.keys():
            _strike(job, runs[node], job.node_faults[node], main)
        if job.node_faults.get(layout.main_node) == "frozen":
            exit_codes([run for node, run in runs.items() if node not in job.node_faults])
            time.sleep(6 if runs.keys() <= job.node_faults.keys() else 0)
            main.signal(signal.SIGCONT)
        code = main.wait()
        for node in runs.keys() & job.node_faults.keys():
            runs[node].signal(signal.SIGCONT)
        codes = exit_codes(list(runs.values()))
    wait_until(lambda: not gang.processes(), "every process ending")

    if code == -signal.SIGKILL:
        assert 0 not in codes, f"{job}\n{main.output}"
        return "without a main node"
    outcome, reported_code, culprits = gang.blame
    allowed, story = right_verdicts(job), f"{job}\n{main.output}"
    assert code == reported_code and (outcome, code) in allowed, story
    assert set(culprits) <= allowed[outcome, code], story
    # No rank is seen to wait on a plain socket, so there one sleeper makes an idle gang.
    sleepers = sum(kind == "sleep" for kind, _ in job.rank_faults.values())
    may_name_no_one = gang.report["cause"] == "idle" and (sleepers > 1 or not job.real_torch)
    assert bool(culprits) == bool(allowed[outcome, code]) or may_name_no_one, story
    if job.restarts and not job.node_faults:
        is_cured = any(kind in (*CRASHES, "sleep") for kind, _ in job.rank_faults.values())
        assert gang.report["restarts"] == is_cured, story
    if code == 0:
        assert set(codes) == {0}, story
        assert len(list(gang.folder.glob("finished-*"))) == layout.world_size, story
    return outcome


def _strike(job, run, kind, main):
    def is_due():
        joined = "joined the main node" in run.output or run is main
        return (joined and " = " in main.output) or main.process.poll() is not None

    wait_until(is_due, "the gang forming")
    time.sleep(job.fault_delay_s)
    run.signal({"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}.get(kind, signal.SIGTERM))
