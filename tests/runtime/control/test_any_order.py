"""What holds of a job whatever happens to its ranks and nodes, and in whatever order."""

import random
import signal
import tempfile
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

import pytest

from batchgang_runtime.model.verdict import Cause, Outcome
from batchgang_runtime.protocol.files import Problem
from support.in_memory.job import Job
from support.in_memory.machine import FakeRanks

STORIES = 300
TRAINING_S = 2.0
HARMLESS = (
    "stacks",
    "short freeze",
    "short partition",
    "slow to save",
    "slow to die",
    "slow to survey",
)
MISHAPS = (
    *HARMLESS,
    *("kill", "kill", "SIGTERM", "SIGTERM", "SIGINT"),
    *("freeze", "partition", "long freeze", "long partition"),
    *("unkillable", "unkillable", "fetch fails", "upload fails", "check crashes"),
)
# After the job's or the ranks' start. They crowd around the moments at which the job moves on.
MOMENTS_S = (0, 0.5, 1, 1.75, 2, 2.05, 2.3, 2.75, 2.85, 3.5)


@dataclass
class Story:
    settings: dict
    start_delays_s: list  # by node; None if it never comes
    rank_faults: list  # each a generation, a rank, what it does, and how long after its start
    mishaps: list  # each a generation (None: from the job's start), a delay, a node and a kind
    struck: set = field(default_factory=set)  # the nodes that something harmful has happened to


def draw(seed):
    chance = random.Random(seed)
    pick = chance.choice
    nodes, procs, restarts = chance.randint(1, 4), pick([1, 2]), pick([0, 1, 2])
    settings = {
        "nodes": nodes,
        "procs": procs,
        "main": chance.randrange(nodes),
        "check": pick(["off", "strict"]),
        "submitted": pick([False, True]),
        "restarts": restarts,
        "grace": pick([0, 20]),
        "gpus": pick([0, procs]),
        "seed": seed,
        "most_delay_s": pick([0, 0.01, 0.4]),
    }
    delays_s = [pick([0, 1, 2] * 10 + [61.5, None]) for _ in range(nodes)]
    delays_s[settings["main"]] = pick([0, 1])
    kinds = ["raise", "raise", "exit", "echo", "hang"]
    faults = [
        (generation, chance.randrange(nodes * procs), pick(kinds), pick([0, 1, TRAINING_S]))
        for generation in range(restarts + 1)
        for _ in range(pick([0, 0, 1, 1, 2]))
    ]
    mishaps = [
        (pick([None, 0, 0, restarts]), pick(MOMENTS_S) + pick([0, 0.005]), node, pick(MISHAPS))
        for node in chance.choices(range(nodes), k=pick([0, 1, 1, 2, 3]))
    ]
    return Story(settings, delays_s, faults, mishaps)


def play(story, job):
    job.on_start = partial(on_start, story, job)
    for node, delay_s in zip(job.nodes, story.start_delays_s, strict=True):
        if delay_s is not None:
            node.start(delay_s)
        if delay_s is None or delay_s > 60:
            story.struck.add(node.index)
        arrange_mishaps(story, job, node, None)
    job.until(lambda: all(node.code is not None for node in job.nodes) or job.now > 400)
    assert all(map(has_ended, job.nodes)), "it does not end"


def arrange_mishaps(story, job, node, generation):
    for when, after_s, index, kind in story.mishaps:
        if (when, index) == (generation, node.index):
            job.loop.call_later(after_s, strike, story, job, node, kind, context=Context())


def has_ended(node):
    return not node.was_started or node.code is not None or node.process.paused


def on_start(story, job, new):
    """Ranks train and then exit 0, unless the story has something else for them."""
    is_ranks = isinstance(new, FakeRanks)
    for old in job.started:
        together = type(old) is type(new) and old.node is not new.node
        together = together and (not is_ranks or old.generation == new.generation)
        assert old.is_gone or together, "it starts beside processes of an earlier start"
    if not is_ranks:
        return
    arrange_mishaps(story, job, new.node, new.generation)
    faults = {
        rank: how for generation, rank, *how in story.rank_faults if generation == new.generation
    }
    hung = {rank for rank, (kind, _) in faults.items() if kind == "hang"}
    for rank in new.numbers:
        kind, after_s = faults.get(rank, ("wait" if hung else "finish", TRAINING_S))
        deeds = {
            "finish": partial(new.exit, rank),
            "raise": partial(new.exit, rank, 1, f"Error{'ABC'[new.generation]}"),
            "exit": partial(new.exit, rank, 7),
            "echo": partial(new.exit, rank, 1, "Connection closed by peer", echo=True),
            "wait": partial(new.wait_in_collective, rank),
            "hang": partial(new.wait_in_collective, rank)
            if len(hung) == new.layout.world_size
            else int,
        }
        new.node.process.run(lambda deed=deeds[kind]: new.is_stopping or deed(), after_s=after_s)


def strike(story, job, node, kind):
    behaviour, later = node.behaviour, job.loop.call_later
    if kind not in HARMLESS:
        story.struck.add(node.index)
    if kind == "kill":
        node.kill()
    elif kind in ("SIGTERM", "SIGINT", "stacks"):
        node.signal(getattr(signal, kind, signal.SIGUSR1))
    elif kind.endswith(("freeze", "partition")):
        begin, end = (
            (node.freeze, node.thaw) if "freeze" in kind else (node.cut_off, node.host.reconnect)
        )
        begin()
        if lasts_s := {"short": 1.5, "long": 31}.get(kind.split()[0]):
            later(lasts_s, end)
    elif kind == "slow to survey":
        behaviour.survey_s = 3
        node.signal(signal.SIGUSR1)
    elif kind == "slow to save":
        behaviour.sigterm_s = 12
    elif kind in ("slow to die", "unkillable"):
        behaviour.sigterm_s, behaviour.sigkill_s = 999, 2 if kind == "slow to die" else 999
    elif kind == "fetch fails":
        behaviour.fetch_problem = Problem("no route", may_pass=True)
    elif kind == "upload fails":
        behaviour.upload_problem = Problem("AccessDenied")
    else:
        behaviour.check_crashes = True


@pytest.mark.parametrize("seed", range(STORIES))
def test_every_job_ends_and_its_verdict_is_earned(seed):
    story = draw(seed)
    limits = {"join_timeout": 60, "transfer_timeout": 60, "hang_timeout": 40}
    with tempfile.TemporaryDirectory() as folder, Job(folder, **story.settings, **limits) as job:
        play(story, job)
        for node in job.nodes:
            if node.report:
                assert node.report.verdict.cause not in (Cause.INTERNAL_ERROR, Cause.UNKNOWN)
                assert (node.code == 75) == (node.report.verdict.outcome is Outcome.BAD_NODE)
                assert all(each.is_stopping for each in job.started if each.node is node)
            if node.code == 0:
                assert_success_is_earned(job)
        if job.report:
            assert_verdict_fits(story, job)


def assert_success_is_earned(job):
    assert len({node.ranks.generation for node in job.nodes}) == 1
    for node in job.nodes:
        exits = [(each.code, each.asked) for each in node.ranks.exits.values()]
        assert exits == [(0, False)] * len(node.ranks.numbers)
        assert not job.place or node.s3.uploaded_at >= node.ranks.exited_at


def assert_verdict_fits(story, job):
    report, verdict, main = job.report, job.report.verdict, job.main
    assert report.restarts <= story.settings["restarts"]
    assert not job.place or job.stored_report == report
    faulty_ranks = {
        rank for generation, rank, *_ in story.rank_faults if generation == report.restarts
    }
    if not story.struck:
        assert (verdict.outcome is Outcome.SUCCEEDED) == (not faulty_ranks)
        assert verdict.outcome in (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.HUNG)
        assert {node.code for node in job.nodes} == {main.code}
        assert "ignored" not in main.output and "did not answer" not in main.output
        assert all(each.is_gone for each in job.started)
    if verdict.cause is Cause.RANK_FAILED:
        assert {each.rank for each in verdict.culprits} <= faulty_ranks
    if verdict.outcome is Outcome.BAD_NODE and main.index not in story.struck:
        blamed = {each.node for each in verdict.culprits}
        others = {node.index for node in job.nodes} - {main.index}
        # It cannot tell its own isolation from the silence of every other node.
        assert blamed <= story.struck or (blamed == {main.index} and others <= story.struck)
