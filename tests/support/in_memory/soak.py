"""One seeded random job in memory, and what holds of it whatever happens to its ranks and nodes."""

import random
import signal
import tempfile
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

from batchgang_runtime.model.verdict import Cause, Outcome
from batchgang_runtime.protocol.files import Problem
from batchgang_runtime.protocol.training import Leftovers, NanLoss, Xid
from support.in_memory.job import Job
from support.in_memory.machine import FakeRanks

TRAINING_S = 2.0
HANG_TIMEOUT_S, IDLE_TIMEOUT_S = 40, 60
SLOW_S = 70  # longer than either
LONGEST_S = 700
# What a rank does, and the outcome and cause that it earns.
FAULTS = {
    "raises": ("failed", "rank_failed"),
    "raises as its host dies": ("failed", "rank_failed"),
    "exits with 7": ("failed", "rank_failed"),
    "loses a peer": ("failed", "peer_lost"),
    "raises and is held": ("failed", "rank_failed"),
    "raises and works on": ("failed", "rank_failed"),
    "hangs": ("hung", "hang"),
    "hangs in its clean-up": ("hung", "hang"),
    "idles with all others": ("hung", "idle"),
    "is stuck at exit": ("hung", "stuck_at_exit"),
    "leaves its trainer": ("failed", "left_in_background"),
    "has an ECC error": ("bad_node", "gpu_fault"),
    "raises after an Xid": ("bad_node", "gpu_fault"),
}
QUIRKS = ("is slow", "is slow to exit", "prints NaN", "leaves a daemon")  # which earn a success
_KEEPS_PEERS_WAITING = (
    "hangs",
    "hangs in its clean-up",
    "raises and is held",
    "raises and works on",
)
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
    *("freeze", "partition", "long freeze", "long freeze", "long partition"),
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
    blows: list = field(default_factory=list)  # each of those things, as a node and a kind

    def faults_of(self, generation):
        """By rank, what it does and when."""
        return {rank: how for number, rank, *how in self.rank_faults if number == generation}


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
    kinds = [*FAULTS, *QUIRKS, "raises", "is slow"]
    faults = [
        (generation, rank, pick(kinds), pick([0, 1, TRAINING_S]))
        for generation in range(restarts + 1)
        for rank in chance.sample(range(nodes * procs), min(pick([0, 1, 1, 1, 2]), nodes * procs))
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
    job.until(lambda: all(node.code is not None for node in job.nodes) or job.now > LONGEST_S)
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
    faults = story.faults_of(new.generation)
    for rank in new.numbers:
        new.begin(rank, works=True)
        if rank in faults and faults[rank][0] == "raises as its host dies":
            blow = partial(strike, story, job, new.node, "kill")
            job.loop.call_later(faults[rank][1] + 0.5, blow, context=Context())
        for after_s, deed in deeds_of(new, rank, faults):
            new.node.process.run(lambda deed=deed: new.is_stopping or deed(), after_s=after_s)


def deeds_of(ranks, rank, faults):
    """Each is a time after the start, and what the rank then does."""
    begin, leave = partial(partial, ranks.begin, rank), partial(partial, ranks.exit, rank)
    kind, at_s = faults.get(rank, ("", TRAINING_S))
    kinds, error = {kind for kind, _ in faults.values()}, f"Error{'ABC'[ranks.generation]}"
    instead = {
        "raises": [leave(1, error)],
        "raises as its host dies": [leave(1, error)],
        "exits with 7": [leave(7)],
        "loses a peer": [leave(1, "[pair.cc] Connection closed by peer", echo=True)],
        "raises and is held": [begin(error=error, is_leaving=True)],
        "raises and works on": [begin(error=error, is_leaving=True, works=True)],
        "hangs": [begin()],
        "hangs in its clean-up": [begin(handling=f"{error} at train.py:9")],
        "idles with all others": [begin()],
        "has an ECC error": [leave(1, "uncorrectable ECC error", known_error="gpu-fault")],
        "raises after an Xid": [partial(ranks.send, Xid(0, 79)), leave(1, error)],
    }
    if kind in instead:
        return [(at_s, deed) for deed in instead[kind]]
    if not kinds.isdisjoint(_KEEPS_PEERS_WAITING):
        return [(TRAINING_S, begin(waits=True))]
    if "idles with all others" in kinds:
        return [(TRAINING_S, begin())]
    end_s = SLOW_S if "is slow" in kinds else TRAINING_S
    deeds = [(TRAINING_S, begin(waits=True))] if end_s == SLOW_S and kind != "is slow" else []
    if kind == "is stuck at exit":
        return [*deeds, (end_s, begin(is_leaving=True))]
    if kind == "is slow to exit":
        return [*deeds, (end_s, begin(is_leaving=True, works=True)), (end_s + SLOW_S, leave())]
    last_words = {
        "prints NaN": NanLoss(rank, 9, "loss nan"),
        "leaves a daemon": Leftovers(1, ("tensorboard",)),
        "leaves its trainer": Leftovers(1, ("python train.py",), (rank,)),
    }
    if kind in last_words:  # a node tells of its leftovers once, and a trainer is among them
        ranks.last_words.insert(len(ranks.last_words) * ("trainer" in kind), last_words[kind])
    return [*deeds, (end_s, leave())]


def strike(story, job, node, kind):
    behaviour, later = node.behaviour, job.loop.call_later
    if kind not in HARMLESS:
        story.struck.add(node.index)
        story.blows.append((node.index, kind))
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


def play_and_judge(seed):
    """Returns the main node's outcome. Raises AssertionError if anything about the job is wrong."""
    story = draw(seed)
    limits = {"join_timeout": 60, "transfer_timeout": 60, "hang_timeout": HANG_TIMEOUT_S}
    limits["idle_timeout"] = IDLE_TIMEOUT_S
    with tempfile.TemporaryDirectory() as folder, Job(folder, **story.settings, **limits) as job:
        play(story, job)
        for node in job.nodes:
            if node.report:
                assert node.report.verdict.cause not in (Cause.INTERNAL_ERROR, Cause.UNKNOWN)
                assert (node.code == 75) == (node.report.verdict.outcome is Outcome.BAD_NODE)
                assert all(each.is_stopping for each in job.started if each.node is node)
            if node.code == 0:
                assert_success_is_earned(story, job)
        if job.report:
            assert_verdict_fits(story, job)
        return job.blame[0] if job.report else "without a main node"


def assert_success_is_earned(story, job):
    kinds = {kind for kind, _ in story.faults_of(job.main.ranks.generation).values()}
    assert kinds <= set(QUIRKS)
    assert len({node.ranks.generation for node in job.nodes}) == 1
    for node in job.nodes:
        exits = [(each.code, each.asked) for each in node.ranks.exits.values()]
        assert exits == [(0, False)] * len(node.ranks.numbers)
        assert not job.place or node.s3.uploaded_at >= node.ranks.exited_at


def assert_verdict_fits(story, job):
    report, verdict, main = job.report, job.report.verdict, job.main
    assert report.restarts <= story.settings["restarts"]
    assert not job.place or job.stored_report == report
    for generation in range(report.restarts):
        assert any(kind in FAULTS for kind, _ in story.faults_of(generation).values())
    deeds = {rank: kind for rank, (kind, _) in story.faults_of(report.restarts).items()}
    faults = {rank: kind for rank, kind in deeds.items() if kind in FAULTS}
    if not story.struck:
        assert_an_undisturbed_verdict_fits(job, deeds, faults)
    if verdict.outcome is Outcome.HUNG:
        assert faults, "a healthy job was stopped"
    if verdict.cause in (Cause.RANK_FAILED, Cause.HANG, Cause.STUCK_AT_EXIT):
        assert {each.rank for each in verdict.culprits} <= faults.keys()
    blamed = {each.node for each in verdict.culprits}
    died_before_stopping = {
        node.index
        for node in job.nodes
        if node.code == -9 and node.ranks and not node.ranks.is_gone
    }
    if blamed & died_before_stopping and not any(kind[:3] == "SIG" for _, kind in story.blows):
        assert verdict.outcome is Outcome.BAD_NODE or job.cause == "left_in_background"
    if verdict.cause is Cause.GPU_FAULT:
        broken = (rank for rank, kind in faults.items() if FAULTS[kind][1] == "gpu_fault")
        assert blamed <= set(map(main.ranks.layout.node_of, broken))
    elif verdict.outcome is Outcome.BAD_NODE:
        others = {node.index for node in job.nodes} - {main.index}
        # It cannot tell its own isolation from the silence of every other node.
        is_cut_off = any(node == main.index and "partition" in kind for node, kind in story.blows)
        is_a_toss_up = (is_cut_off and len(others - story.struck) == 1) or others <= story.struck
        is_a_toss_up |= is_cut_off and verdict.cause is Cause.NODE_MISSING
        is_a_toss_up |= is_cut_off and report.startup == {} and _has_had_one_child(main)
        assert blamed <= story.struck or (is_a_toss_up and blamed <= {main.index, *others})


def assert_an_undisturbed_verdict_fits(job, deeds, faults):
    verdict, main = job.report.verdict, job.main
    assert {node.code for node in job.nodes} == {main.code}
    assert "ignored" not in main.output and "did not answer" not in main.output
    assert all(each.is_gone for each in job.started)
    outcome, _, culprits = job.blame
    if not faults:
        assert outcome == "succeeded"
        notes = {each.kind for each in verdict.notes}
        assert ("nan_loss" in notes) == ("prints NaN" in deeds.values())
        assert ("killed_at_the_end" in notes) == ("leaves a daemon" in deeds.values())
    elif "loses a peer" in faults.values():  # which puts suspicion on a rank that had ended
        assert outcome != "succeeded"
    else:
        earned = {FAULTS[kind] for kind in faults.values()}
        if len(faults) == main.ranks.layout.world_size:  # no rank is left to wait for another
            earned |= {("hung", "idle")} if ("hung", "hang") in earned else set()
        assert (outcome, job.cause) in earned
        assert culprits or job.cause == "idle"


def _has_had_one_child(main):
    return len({end.other.host for end in main.host.ends if end.has_heard} - {main.host}) == 1
