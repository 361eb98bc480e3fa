"""One seeded random job with spares or --min-nodes, in memory, and what must hold of it."""

import random
import signal
import tempfile
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from batchgang_runtime.model.verdict import Cause, Outcome
from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.files import Problem
from batchgang_runtime.protocol.training import Xid
from batchgang_runtime.system.gpus import Gpus
from support.in_memory.job import Job
from support.in_memory.machine import FakeRanks

TRAINING_S = 45.0  # longer than --node-timeout, as ranks do not end while a peer is away
LONGEST_S = 3000
LIMITS = {"join_timeout": 60, "transfer_timeout": 60, "setup_timeout": 60, "hang_timeout": 40}
SILENCES = ("freeze", "partition", "long freeze", "long partition")
OF_HARDWARE = ("ECC error", "Xid", "bad GPU in the check", "no GPUs")
SPARE_THE_LEADER = (*OF_HARDWARE, "check crashes", "stage fails")
BEFORE_THE_START = ("never comes", "no GPUs", "fetch fails", "stage fails")
HARMLESS = ("comes late", "fetches slowly", "stages slowly", "short freeze", "short partition")
AT_ANY_TIME = (
    *("kill", "kill", "kill", "SIGTERM", *SILENCES),
    *("ECC error", "Xid", "bad GPU in the check", "check crashes", "unkillable after an ECC error"),
    *("short freeze", "short partition", "the script raises", "the script hangs"),
)
# After some node's check or ranks start. They crowd around a swap's steps.
MOMENTS_S = (0, 0, 0.005, 0.1, 0.4, 0.8, 1, 1.5, 2.1, 3, 5, 30.5, 31, 33)


@dataclass
class Story:
    settings: dict
    quirks: dict  # by node, how it starts
    mishaps: list  # each follows the nth start of processes by a delay, and has a node and a kind
    blows: list = field(default_factory=list)  # what did harm, each as a node and a kind

    def struck(self, *kinds):
        return {node for node, kind in self.blows if not kinds or kind in kinds}


def draw(seed):
    chance = random.Random(seed)
    pick = chance.choice
    wanted, spares = chance.randint(1, 4), pick([0, 1, 1, 2, 2, 3])
    least = pick([None, None, chance.randint(1, wanted)])
    if not spares:
        wanted, least = wanted + 1, chance.randint(1, wanted)
    nodes, procs = wanted + spares, pick([1, 2])
    settings = {
        "nodes": nodes,
        "spares": spares,
        "min_nodes": least,
        "procs": procs,
        "gpus": procs,
        "main": chance.randrange(nodes),
        "check": pick(["off", "strict", "strict"]),
        "submitted": pick([False, True]),
        "restarts": pick([0, 0, 1]),
        "grace": pick([0, 20]),
        "env": {"BATCHGANG_BAD_HOSTS": pick(["keep", "terminate"])},
        "seed": seed,
        "most_delay_s": pick([0, 0.01, 0.4]),
    }
    kinds = [*BEFORE_THE_START, *HARMLESS[:3], "comes late"]
    quirks = {node: pick(kinds) for node in range(nodes) if chance.random() < 0.15}
    if quirks.get(settings["main"]) in ("never comes", "comes late"):
        del quirks[settings["main"]]
    checks = nodes * (settings["check"] != "off")
    mishaps, nth = [], pick([chance.randrange(checks + wanted), checks, checks])
    for _ in range(pick([1, 1, 2, 2, 3, 4])):
        node, kind = chance.randrange(pick([nodes, wanted])), pick(AT_ANY_TIME)
        if node == settings["main"] and chance.random() < 0.7:
            kind = pick(["ECC error", "Xid", "bad GPU in the check"])
        mishaps.append((nth, pick(MOMENTS_S), node, kind))
        nth += pick([0, 0, 1, wanted, wanted + 1])
    return Story(settings, quirks, mishaps)


def play(story, job):
    job.on_start = partial(on_start, story, job)
    for node in list(job.nodes):
        start(story, job, node, story.quirks.get(node.index))
    job.until(lambda: all(map(has_ended, job.nodes)) or job.now > LONGEST_S)
    job.advance(100)  # for those that were frozen to wake
    assert all(map(has_ended, job.nodes)), "it does not end"


def has_ended(node):
    return not node.was_started or node.code is not None or node.process.paused


def start(story, job, node, quirk):
    if quirk in BEFORE_THE_START:
        story.blows.append((node.index, quirk))
    if quirk == "no GPUs":
        node = job.replace_node(node.index, gpus=Gpus(fault="nvidia-smi -L failed"))
    behaviour, problem = node.behaviour, Problem("no route", may_pass=True)
    behaviour.fetch_problem = problem if quirk == "fetch fails" else None
    behaviour.stage_problem = problem if quirk == "stage fails" else None
    behaviour.fetch_s = 20 if quirk == "fetches slowly" else 1
    behaviour.stage_s = 50 if quirk == "stages slowly" else 1
    if quirk != "never comes":
        node.start(25 if quirk == "comes late" else 0)


def on_start(story, job, new):
    for nth, after_s, node, kind in story.mishaps:
        if nth == len(job.started):
            blow = partial(strike, story, job, job.nodes[node], kind)
            job.loop.call_later(after_s, blow, context=Context())
    if isinstance(new, FakeRanks):
        assert_no_earlier_ranks_run(job, new)
        for rank in new.numbers:
            new.begin(rank, works=True)
        new.node.process.run(end_with_the_others, job, new, after_s=TRAINING_S)


def assert_no_earlier_ranks_run(job, new):
    for old in all_ranks(job):
        node = old.node
        is_killed = node.code == -9 or node.guard_deadline <= job.now or old.is_killed
        assert old.generation >= new.generation or old.is_gone or is_killed, "two gangs at once"


def end_with_the_others(job, ranks):
    """Unless a peer is away, for which they wait."""
    peers = [each for each in all_ranks(job) if each.generation == ranks.generation]
    if ranks.is_stopping:
        return
    is_whole = len(peers) == ranks.layout.node_count and not any(each.is_stuck for each in peers)
    is_whole &= all(not end.code for each in peers for end in each.exits.values())
    for rank in () if ranks.is_stuck else ranks.numbers:
        ranks.exit(rank) if is_whole else ranks.wait_in_collective(rank)


def all_ranks(job):
    return [each for each in job.started if isinstance(each, FakeRanks)]


def strike(story, job, node, kind):
    ranks, later = node.ranks, job.loop.call_later
    is_training = ranks and not ranks.is_stopping and not ranks.exits
    if kind in ("ECC error", "Xid") or "script" in kind or "unkillable" in kind:
        if is_training and not node.process.paused:
            node.process.run(fail_a_rank, node, kind)
            story.blows.append((node.index, "ECC error" if "ECC" in kind else kind))
        return
    if kind not in HARMLESS:
        story.blows.append((node.index, kind))
    if kind == "kill":
        node.kill()
    elif kind == "SIGTERM":
        node.signal(signal.SIGTERM)
    elif kind == "bad GPU in the check":
        node.behaviour.health = check.GpuHealth(("GPU 0 has uncorrected ECC errors",), (), "570")
    elif kind == "check crashes":
        node.behaviour.check_crashes = True
    else:
        is_freeze = "freeze" in kind
        begin, end = (node.freeze, node.thaw) if is_freeze else (node.cut_off, node.host.reconnect)
        begin()
        if lasts_s := {"short": 1.5, "long": 40}.get(kind.split()[0]):
            later(lasts_s, end)


def fail_a_rank(node, kind):
    ranks, rank = node.ranks, node.ranks.numbers[-1]
    if "unkillable" in kind:
        node.behaviour.sigterm_s = node.behaviour.sigkill_s = 999
    if "ECC" in kind:
        ranks.exit(rank, 1, "uncorrectable ECC error", known_error="gpu-fault")
    elif kind == "the script hangs":
        ranks.is_stuck = True
        ranks.begin(rank)
        for other in ranks.numbers[:-1]:
            ranks.wait_in_collective(other)
    else:
        if kind == "Xid":
            ranks.send(Xid(0, 79))
        ranks.exit(rank, 1, f"Error{'ABCDEFGHIJKL'[ranks.generation]}")


def play_and_judge(seed):
    """Returns how it went. Raises AssertionError if anything about the job is wrong."""
    story = draw(seed)
    options = story.settings | LIMITS | {"idle_timeout": 60}
    with tempfile.TemporaryDirectory() as folder, Job(folder, **options) as job:
        play(story, job)
        for node in job.nodes:
            if node.report:
                assert node.report.verdict.cause not in (Cause.INTERNAL_ERROR, Cause.UNKNOWN)
                assert all(each.is_stopping for each in job.started if each.node is node)
            if node.code == 0:
                assert_success_is_earned(job)
        assert_only_bad_hosts_are_retired(story, job)
        if not job.report:
            return "without a main node"
        assert_only_struck_nodes_have_left(story, job)
        if must_succeed(story, job):
            assert job.blame[0] == "succeeded", "spares could have saved it"
        kinds = {each.kind for each in job.report.recoveries} - {"restart"}
        return job.blame[0] + " after a swap or shrink" * bool(kinds)


def assert_success_is_earned(job):
    last = all_ranks(job)[-1]
    assert job.main.job.size.least <= last.layout.node_count <= job.main.job.size.wanted
    for node in (job.nodes[index] for index in last.layout.nodes):
        assert node.ranks.generation == last.generation
        exits = [(each.code, each.asked) for each in node.ranks.exits.values()]
        assert exits == [(0, False)] * len(node.ranks.numbers)
        assert not job.place or node.s3.uploaded_at >= node.ranks.exited_at
    if job.report:
        assert job.report.gang == last.layout.nodes
        is_short = last.layout.node_count < job.main.job.size.wanted
        assert not is_short or "GLOBAL BATCH" in job.report.verdict.advice


def assert_only_bad_hosts_are_retired(story, job):
    retired = [node for node in job.nodes if node.retirements]
    assert {node.index for node in retired} <= story.struck(*OF_HARDWARE)
    assert 2 * len(retired) <= len(job.nodes)
    assert not retired or story.settings["env"]["BATCHGANG_BAD_HOSTS"] != "keep"
    for node in retired:
        [(at, order)] = node.retirements
        assert not job.place or not node.s3.plans or node.s3.uploaded_at < at
        assert order.after_exit == (node is job.main and node.code != 75) or node.code == -9


def assert_only_struck_nodes_have_left(story, job):
    report, main = job.report, job.main
    assert report.restarts <= story.settings["restarts"]
    assert not job.place or job.stored_report == report
    if main.index in story.struck(*SILENCES):
        return  # it cannot always tell its own trouble from the others'
    at_fault = {node for node, kind in story.blows if "script" not in kind}
    never_joined = {node.index for node in job.nodes if "joined" not in node.output} - {main.index}
    assert {node for each in report.recoveries for node in each.left} <= at_fault
    assert {node.index for node in job.nodes if "without this node" in node.summary} <= at_fault
    if report.verdict.outcome is Outcome.BAD_NODE and job.cause != "main_node_lost":
        assert {each.node for each in report.verdict.culprits} <= at_fault | never_joined
    layouts = {each.generation: each.layout.nodes for each in all_ranks(job)}
    for before, after in pairwise(layouts[number] for number in sorted(layouts)):
        stayed = set(before) & set(after)
        if not any(each.kind == "shrink" for each in report.recoveries):
            assert all(before.index(node) == after.index(node) for node in stayed)


def must_succeed(story, job):
    size, main = job.main.job.size, job.main.index
    of_nodes = [(node, kind) for node, kind in story.blows if "script" not in kind]
    if any(node == main and kind not in SPARE_THE_LEADER for node, kind in of_nodes):
        return False
    if len(story.blows) - len(of_nodes) > story.settings["restarts"]:
        return False
    struck = {node for node, _ in of_nodes}
    silent, sound = story.struck(*SILENCES), set(range(size.total)) - struck
    is_unsure_of_itself = len(silent) > 1 and (
        sound <= {main} or "comes late" in story.quirks.values()
    )
    # What is wrong with every node of a check is taken for a fault of the image.
    is_of_a_whole_check = job.blame[:2] == ("misconfigured", 78) and story.struck("check crashes")
    # A node that is lost after the last rank has ended takes its outputs along.
    lost_its_outputs = job.cause == "not_saved" and struck & set(job.report.gang)
    excused = is_unsure_of_itself or is_of_a_whole_check or lost_its_outputs
    return len(sound) >= size.least and not excused
