"""What holds of a job whatever happens to its ranks and nodes, and in whatever order."""

import signal
import tempfile
from dataclasses import dataclass, field
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from batchgang_runtime.model.verdict import Cause, Outcome
from batchgang_runtime.protocol.files import Problem
from support.in_memory.job import Job
from support.in_memory.machine import FakeRanks

# A job with a check trains from about 3 s to 5 s. Few values, so that events often coincide.
TIMES = st.builds(lambda s, ms: s + ms / 1000, st.integers(0, 9), st.sampled_from([0, 5, 350, 760]))
HARMLESS = ("stacks", "short freeze", "short partition", "slow to save", "slow to die")
MISHAPS = (
    *HARMLESS,
    *("kill", "SIGTERM", "SIGINT", "freeze", "partition", "long freeze", "long partition"),
    *("unkillable", "fetch fails", "upload fails", "check crashes"),
)


@dataclass
class Story:
    settings: dict
    start_delays_s: list  # by node; None if it never comes
    rank_faults: list  # each a generation, a rank, what it does, and how long after its start
    mishaps: list  # each a time, a node and a kind
    struck: set = field(default_factory=set)  # the nodes that something harmful has happened to


@st.composite
def stories(draw):
    nodes, procs = draw(st.integers(1, 4)), draw(st.integers(1, 2))
    node, rank = st.integers(0, nodes - 1), st.integers(0, nodes * procs - 1)
    job = {
        "nodes": nodes,
        "procs": procs,
        "main": draw(node),
        "check": draw(st.sampled_from(["off", "strict"])),
        "submitted": draw(st.booleans()),
        "restarts": draw(st.integers(0, 2)),
        "grace": draw(st.sampled_from([0, 20])),
        "seed": draw(st.integers(0, 99)),
        "most_delay_s": draw(st.sampled_from([0, 0.01, 0.4])),
    }
    delays_s = [
        draw(st.sampled_from([0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 61.5, None])) for _ in range(nodes)
    ]
    delays_s[job["main"]] = draw(st.sampled_from([0, 1]))
    fault = st.tuples(
        st.sampled_from([0, 0, 1, 2]),
        rank,
        st.sampled_from(["raise", "exit", "echo", "hang"]),
        st.sampled_from([0, 1, 2]),
    )
    mishap = st.tuples(TIMES, node, st.sampled_from(MISHAPS))
    return Story(
        job, delays_s, draw(st.lists(fault, max_size=3)), draw(st.lists(mishap, max_size=3))
    )


def play(story, job):
    job.on_start = partial(on_start, story, job)
    for node, delay_s in zip(job.nodes, story.start_delays_s, strict=True):
        if delay_s is not None:
            node.start(delay_s)
        if delay_s is None or delay_s > 60:
            story.struck.add(node.index)
    for at, index, kind in story.mishaps:
        job.loop.call_later(at, strike, story, job, job.nodes[index], kind)
    job.advance(10)
    job.until(lambda: all(has_ended(node) for node in job.nodes), 600)


def has_ended(node):
    return not node.was_started or node.code is not None or node.process.paused


def on_start(story, job, new):
    """Ranks train for 2 s and exit 0, unless the story has something else for them."""
    is_ranks = isinstance(new, FakeRanks)
    for old in job.started:
        together = type(old) is type(new) and old.node is not new.node
        together = together and (not is_ranks or old.generation == new.generation)
        assert old.is_gone or together, "it starts beside processes of an earlier start"
    if not is_ranks:
        return
    faults = {
        rank: how for generation, rank, *how in story.rank_faults if generation == new.generation
    }
    hung = {rank for rank, (kind, _) in faults.items() if kind == "hang"}
    for rank in new.numbers:
        kind, after_s = faults.get(rank, ("wait" if hung else "finish", 2))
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


@settings(max_examples=300)
@given(stories())
def test_every_job_ends_and_its_verdict_is_earned(story):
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
