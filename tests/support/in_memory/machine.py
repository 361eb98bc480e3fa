"""Stand-ins for a node's processes, which say what the real ones do and take fake time."""

import asyncio
import json
import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from batchgang_runtime.agent.node_files import NodeFiles
from batchgang_runtime.diagnosis.hangs.progress import what_to_tell
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.output_plan import OutputPlan
from batchgang_runtime.protocol import check, hangs
from batchgang_runtime.protocol.control import Exited
from batchgang_runtime.protocol.files import LeftBehind, Problem, TransferError
from batchgang_runtime.protocol.probe import WORLD, Wait, pack
from batchgang_runtime.protocol.training import Leftovers
from batchgang_runtime.system.tasks import now
from batchgang_runtime.workers.check.nccl_log import read_nccl_log

STUCK_PID = 4242
HANGS = "hangs"  # a trial's problem that no rank reports


@dataclass
class Behaviour:
    """How a node's processes behave. A test may change it at any time."""

    import_s: float = 2.0  # of torch, in the check
    check_crashes: bool = False
    check_needs_p2p_limit: str | None = None  # or it hangs
    trial_problem: Callable[[check.Trial], str | None] = lambda _: None  # of its ranks here
    health: check.GpuHealth | None = None  # as read under load
    sweep_note: str = ""
    facts: dict = field(default_factory=dict)  # more fields of NodeFacts
    nccl_log: str = ""  # of each rank of a trial
    traffic: dict = field(default_factory=dict)  # what the EFAs count in a trial
    gb_s: float = 1.0
    survey_s: float = 0.0
    sigterm_s: float = 0.1  # that a rank takes to exit; longer than the grace means never
    sigkill_s: float = 0.0  # that a killed process takes to go
    job_file: dict = field(default_factory=dict)  # more of its fields
    secrets: dict = field(default_factory=dict)  # their values, by variable
    fetch_s: float = 1.0
    fetch_problem: Problem | None = None
    upload_s: float = 1.0
    upload_problem: Problem | None = None
    left_behind: tuple[LeftBehind, ...] = ()
    report_s: float = 0.5  # of its upload
    stage_s: float = 0.0
    stage_problem: Problem | None = None
    retire_problem: str = ""
    earlier_attempts_s: float = 0.0  # as they have noted it in S3
    block_ends_at: float = 0.0  # on the fake clock
    limits_problem: Problem | None = None  # in asking for either


class FakeMachine:
    """Has the real `NodeFiles`, over a fake S3."""

    def __init__(self, node):
        scratch = node.job.scratch / f"scratch-{node.index}"
        self.files = NodeFiles(replace(node.job, scratch=scratch), node.program)
        self._node = node
        self._check = None

    def open_check(self, own_address, send, *, stays_warm):
        is_warm = self._check is not None and self._check.is_warm
        self._check = FakeCheck(self._node, self.files.check_logs, send, is_warm, stays_warm)
        return self._node.note_start(self._check)

    async def stage(self, order):
        self._node.stage_orders.append(order)
        await asyncio.sleep(self._node.behaviour.stage_s)
        return self._node.behaviour.stage_problem or await self.files.stage(order)

    def close(self):
        pass

    def kill_all_at(self, deadline):
        self._node.guard_deadline = deadline

    async def retire_host(self, order):
        await asyncio.sleep(1)
        self._node.retirements.append((now(), order))
        return self._node.behaviour.retire_problem

    async def stop_setup(self, limits):
        return await _Processes(self._node, None).after_sigkill(limits)

    def start_ranks(self, order, generation, own_address, send):
        return self._node.note_start(FakeRanks(self._node, order, generation, send))


class _Processes:
    def __init__(self, node, send):
        self.node = node
        self.send = send
        self.is_gone = False
        self.is_stopping = self.is_killed = False

    async def after_sigkill(self, limits):
        self.is_killed = True
        began, sigkill_s = now(), self.node.behaviour.sigkill_s
        await _wait(lambda: began + min(sigkill_s, limits.kill_wait_s))
        self.is_gone = now() >= began + sigkill_s
        return [] if self.is_gone else [STUCK_PID]


async def _wait(until):
    """The limits of a stop can be cut while it is under way."""
    while (left_s := until() - now()) > 0:
        await asyncio.sleep(min(left_s, 0.1))


class FakeCheck(_Processes):
    def __init__(self, node, logs, send, is_warm, stays_warm):
        super().__init__(node, send)
        self.trials = []
        self._logs, self._log_folder = logs, logs.root / check.logs_name(logs.next_number())
        self._stays_warm, self._is_busy = stays_warm, False
        news = check.NodeFacts(1, 2, "2.13.0", **node.behaviour.facts)
        if node.behaviour.check_crashes:
            news = check.CheckProcessFailed(check.CRASHED, "was killed by SIGABRT")
        self._say(0.05 if is_warm else node.behaviour.import_s, news)

    @property
    def is_warm(self):
        return self._stays_warm and not self._is_busy and not self.node.behaviour.check_crashes

    def pass_on(self, order):
        behaviour = self.node.behaviour
        match order:
            case check.TryPaths():
                self._say(0.01, check.PathsTried(()))
            case check.Trial():
                self.trials.append(order)
                self._is_busy = True
                self._try(order)
            case check.EndTrial():
                self._end_trial(behaviour.nccl_log)
            case check.DropLogs():
                self._logs.drop_latest()

    async def stop(self, limits):
        self.is_stopping = True
        return await self.after_sigkill(limits)

    def _try(self, trial):
        def of_every_rank(*news):
            return [check.RankNews(each, *news) for each in range(trial.procs)]

        behaviour = self.node.behaviour
        self._say(0.01, *filter(None, [behaviour.health]), *of_every_rank(check.READY))
        if problem := behaviour.trial_problem(trial):
            if problem != HANGS:
                self._say(0.1, *of_every_rank(problem, "exited with code 1", "Its traceback"))
        elif behaviour.check_needs_p2p_limit in (None, trial.p2p_limit):
            measurements = self._measurements(trial) * (trial.node_rank == 0)
            self._say(0.3, *measurements, *of_every_rank(check.DONE))

    def _end_trial(self, log):
        self._is_busy = False
        if log:
            self._log_folder.mkdir(parents=True, exist_ok=True)
            (self._log_folder / f"trial-{len(self.trials)}.log").write_text(log)
        logs = (read_nccl_log(log),) * self.trials[-1].procs
        self._say(0.01, check.TrialEnded(logs, self.node.behaviour.traffic, bool(log)))

    def _measurements(self, trial):
        behaviour, plan = self.node.behaviour, trial.sweep
        rate = behaviour.gb_s
        if plan is None:
            return [check.Figures(2**20, rate, rate)]
        row = check.Row(plan.scope, plan.collectives[0], plan.sizes[0], 1.0, rate, rate, 0)
        return [row, *map(check.SweepNote, filter(None, [behaviour.sweep_note]))]

    def _say(self, after_s, *news):
        def say():
            for each in () if self.is_stopping else news:
                self.send(each)

        self.node.process.run(say, after_s=after_s)


@dataclass(frozen=True)
class Doing:
    """What a rank does from some moment on. By default nothing, as from its start."""

    since: float
    works: bool = False
    waits: bool = False  # in a collective
    torch_timeout_s: float = 0.0
    is_leaving: bool = False
    error: str = ""  # that it has raised
    handling: str = ""


class FakeRanks(_Processes):
    def __init__(self, node, order, generation, send):
        super().__init__(node, send)
        self.order = order
        self.generation = generation
        hello = node.job.hello
        self.layout = Layout(order.nodes, hello.main_node, hello.ranks_per_node)
        self.numbers = self.layout.ranks(hello.node)
        self.exits = {}  # by rank
        self.exited_at = None
        self.collectives = 0
        self.is_stuck = False  # for a story to read
        self.place = "train.py:2"  # of the ranks that do not wait
        self.last_words = []  # what the node says as it stops them
        self._doings = dict.fromkeys(self.numbers, Doing(now()))
        self._owed = set()  # surveys
        self._watch(hangs.Waiting(False))

    def exit(self, rank, code=0, error="", *, echo=False, evidence="", known_error=""):
        if rank not in self.exits:
            doing = self._doings[rank]
            error, age_s = error or doing.error, now() - doing.since if doing.error else 0.0
            raised, text = bool(error), evidence or error
            self.exits[rank] = Exited(
                rank - self.numbers[0], code, self.is_stopping, echo, error, text, raised,
                raised and not echo, age_s, known_error, left_a_python=self._leaves_a_trainer,
            )  # fmt: skip
            self.exited_at = now()
            self._doings[rank] = replace(doing, since=now(), works=False)
            self.send(self.exits[rank])

    @property
    def _leaves_a_trainer(self):
        return any(isinstance(each, Leftovers) and each.trainers for each in self.last_words)

    def begin(self, rank, **doing):
        self._doings[rank] = Doing(now(), **doing)

    def wait_in_collective(self, rank):
        self.begin(rank, waits=True)

    def survey(self, order):
        self._owed.add(order.number)
        self.node.process.run(self._answer, order.number, after_s=self.node.behaviour.survey_s)

    def _answer(self, number):
        if number in self._owed:
            self._owed.remove(number)
            views = () if self.is_stopping else tuple(map(self._view, self.numbers))
            self.send(hangs.Views(number, views, last=True))

    async def stop(self, limits):
        self.is_stopping, sigterm_s = True, self.node.behaviour.sigterm_s
        for number in list(self._owed):
            self._answer(number)
        for news in self.last_words:
            self.send(news)
        if len(self.exits) == len(self.numbers):
            self.is_gone = True
            return []
        began = now()
        await _wait(lambda: began + min(sigterm_s, limits.grace_s))
        obeyed = sigterm_s <= limits.grace_s
        survivors = [] if obeyed else await self.after_sigkill(limits)
        self.is_gone = not survivors
        for rank in () if survivors else self.numbers:
            self.exit(rank, -signal.SIGTERM if obeyed else -signal.SIGKILL)
        return survivors

    def _watch(self, told):
        if not self.is_stopping:
            notice_s = hangs.notice_after_s(self.order.hang_timeout_s, self.order.idle_timeout_s)
            if (news := what_to_tell(list(map(self._view, self.numbers)), notice_s)) != told:
                self.send(news)
            self.node.process.run(self._watch, news, after_s=hangs.look_interval_s(notice_s))

    def _view(self, rank):
        world_size, ended, doing = self.layout.world_size, self.exits.get(rank), self._doings[rank]
        wait = Wait("all_reduce", WORLD, pack(range(world_size)), self.collectives + 1)
        wait = replace(wait, timeout_s=doing.torch_timeout_s)
        state = hangs.LEAVING if doing.is_leaving else hangs.RUNNING
        state = state if not ended else hangs.FAILED if ended.code else hangs.EXITED
        for_s, place = now() - doing.since, "train.py:1" if doing.waits else self.place
        idle_s = 0.0 if doing.works else for_s
        return hangs.RankView(
            rank, world_size, state, (wait,) * doing.waits, {}, self.collectives, for_s, idle_s,
            idle_s, doing.works, "all_reduce" * doing.waits, place, f"{place} in <module>",
            ended.error if ended else doing.error, handling=doing.handling,
            raised_s=for_s if doing.error and not ended else 0.0,
            held_by="thread loader at train.py:3" * doing.is_leaving,
            holder="thread" * doing.is_leaving,
        )  # fmt: skip


class FakeS3:
    """In place of the S3 worker."""

    def __init__(self, node, objects):
        self.uploaded_at = None  # when the last mirror that succeeded began
        self.plans = []  # of every mirror
        self.lineups = []
        self.time_notes = []  # when each was stored, and its seconds
        self._node = node
        self._objects = objects

    async def run(self, timeout_s, task, *arguments):
        behaviour, began_at = self._node.behaviour, now()
        if task == "fetch":
            await _take(behaviour.fetch_s, timeout_s, behaviour.fetch_problem)
            file = JobFile(["python", "train.py"], **behaviour.job_file)
            return {"job": file.to_json(), "secrets": behaviour.secrets}
        if task == "mirror":
            self.plans.append(OutputPlan.from_json(arguments[0]))
            await _take(behaviour.upload_s, timeout_s, behaviour.upload_problem)
            self.uploaded_at = began_at
            return {"files": 1, "left_behind": list(map(as_json, behaviour.left_behind))}
        if task == "time-spent":
            await _take(0.5, timeout_s, behaviour.limits_problem)
            return behaviour.earlier_attempts_s
        if task == "block-time-left":
            await _take(0.5, timeout_s, behaviour.limits_problem)
            return behaviour.block_ends_at - now()
        if task == "baseline":
            return await _take(0.1, timeout_s)
        if task == "left-behind":
            return list(map(as_json, behaviour.left_behind))
        return await _take(timeout_s + 1, timeout_s)  # nobody asks for stacks

    async def put(self, text, bucket, key):
        await _take(self._node.behaviour.report_s, 60)
        if "/spent/" in key:
            self.time_notes.append((now(), float(text)))
        else:
            (self.lineups if key.endswith("lineup.json") else self._objects).append(text)


def as_json(record):
    return json.loads(json.dumps(asdict(record)))


async def _take(seconds, timeout_s, problem=None):
    await asyncio.sleep(min(seconds, timeout_s))
    if seconds > timeout_s:
        problem = Problem(f"it did not finish in {timeout_s:g} s", may_pass=True)
    if problem:
        raise TransferError(problem)
