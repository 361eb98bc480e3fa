"""A whole job in one thread: the real coordinator and agents, over fake links, with a fake clock.

    job = in_memory(nodes=3, restarts=1).start()
    job.until_training()
    job.exit(2, 7)            # rank 2 exits with code 7
    job.until_training(1)     # the ranks have been restarted
    job.nodes[1].kill()
    assert job.wait() == [75, -9, 75]

Nothing happens, and no time passes, except in `advance`, `until` and `wait`.
"""

import asyncio
import math
import os
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.model import tags
from batchgang_runtime.model.batch import Identity
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import render
from batchgang_runtime.node import hello_of, take_part
from batchgang_runtime.system.gpus import Gpus
from batchgang_runtime.system.processes.signals import Signals
from batchgang_runtime.system.program import Program, report_of
from batchgang_runtime.system.report_store import ReportStore
from support.in_memory.loop import FakeLoop, Process
from support.in_memory.machine import Behaviour, FakeMachine, FakeRanks, FakeS3
from support.in_memory.network import Host

PATIENCE_S = 4000.0
_PLACE = JobPlace("bucket", "job/")


class Job:
    """Keywords other than these are job options. The check is off unless asked for."""

    def __init__(
        self, folder, nodes=2, *, main=0, gpus=0, submitted=False, bench=None, env=None,
        seed=0, most_delay_s=0.01, **options,
    ):  # fmt: skip
        self.folder = Path(folder)
        self.loop = FakeLoop()
        self.options = JobOptions(**{"check": "off", **options})
        self.hosts = {}
        self.stored_reports = []  # as S3 got them
        self.started = []  # every FakeCheck and FakeRanks, in order
        self.on_start = lambda processes: None
        self.delay_s = partial(random.Random(seed).uniform, 0, most_delay_s)
        self.place, self.bench = _PLACE if submitted else None, bench
        self.environ = {"BATCHGANG_SCRATCH_DIR": str(folder), **(env or {})}
        self._identity = Identity(nodes, main, main, f"10.0.0.{main + 1}", "job-1", 1, "token")
        self._gpus = Gpus(tuple(map(str, range(gpus))))
        self._errors = []
        self._everyone = []
        self.loop.set_exception_handler(lambda _, context: self._errors.append(context))
        self.nodes = [self.add_node(index) for index in range(nodes)]
        self.main = self.nodes[main]

    def __enter__(self):
        self._came_from = Path.cwd()
        os.chdir(self.folder)  # for the folders that a node makes
        return self

    def __exit__(self, *error):
        for node in self._everyone:
            node.process.resume()
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()
        os.chdir(self._came_from)

    def add_node(self, index, *, options=None, gpus=None, env=None, address=None, **identity):
        """With an index that is taken, or another identity, it is a duplicate or a stranger."""
        address = address or f"10.0.0.{len(self._everyone) + 1}"
        who = replace(self._identity, node=index, **identity)
        options, environ = replace(self.options, **options or {}), {**self.environ, **(env or {})}
        self._everyone.append(Node(self, address, who, options, gpus or self._gpus, environ))
        return self._everyone[-1]

    def replace_node(self, index, **differences):
        """Before it starts. It keeps its address."""
        address = self.nodes[index].host.address
        self.nodes[index] = self.add_node(index, address=address, **differences)
        self.main = self.nodes[self._identity.main_node]
        return self.nodes[index]

    def start(self, *indexes):
        for index in indexes or range(len(self.nodes)):
            self.nodes[index].start()
        return self

    @property
    def now(self):
        return self.loop.time()

    def advance(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        for context in self._errors:
            raise context.get("exception") or AssertionError(context["message"])

    def until(self, condition, patience_s=PATIENCE_S):
        """Looks often at first, and less often as time goes by."""
        began = self.now
        while not condition():
            assert self.now - began < patience_s, f"it never happened:\n{self.main.output}"
            self.advance(0.01 + (self.now - began) / 50)

    def until_training(self, generation=0):
        self.until(lambda: all(n.ranks and n.ranks.generation == generation for n in self.nodes))
        return self

    def until_gang_is(self, *nodes):
        """Until those nodes, in the order of their ranks, have all started new ranks."""

        def trains(node):
            return node.ranks and not node.ranks.is_stopping and node.ranks.layout.nodes == nodes

        self.until(lambda: all(trains(self.nodes[index]) for index in nodes))
        return self

    def wait(self):
        """The exit codes of the nodes that were started, once those that can have ended."""
        started = [node for node in self.nodes if node.was_started]
        self.until(lambda: all(node.code is not None or node.process.paused for node in started))
        return [node.code for node in started]

    def node_of(self, rank):
        return self.nodes[self.layout.node_of(rank)]

    @property
    def layout(self):
        """Of the latest ranks."""
        return next(each.layout for each in reversed(self.started) if isinstance(each, FakeRanks))

    def exit(self, rank, *how, after_s=0.0, **more):
        node = self.node_of(rank)
        node.process.run(lambda ranks=node.ranks: ranks.exit(rank, *how, **more), after_s=after_s)

    def finish(self):
        """Every rank that still runs exits 0."""
        for rank in range(self.layout.world_size):
            self.exit(rank, after_s=0.001)
        return self.wait()

    def wait_in_collective(self, *ranks):
        self.begin(*ranks, waits=True)

    def begin(self, *ranks, **doing):
        """The keywords are fields of `Doing`."""
        for rank in ranks:
            node = self.node_of(rank)
            node.process.run(partial(node.ranks.begin, rank, **doing))

    def tell(self, node, news):
        """Has that node say something of its ranks."""
        self.nodes[node].process.run(self.nodes[node].ranks.send, news)

    @property
    def report(self):
        return self.main.report

    @property
    def blame(self):
        """The outcome, the exit code and the culprits as (node, rank)."""
        verdict = self.report.verdict
        culprits = [(each.node, each.rank) for each in verdict.culprits]
        return verdict.outcome.value, verdict.exit_code, culprits

    @property
    def cause(self):
        return self.report.verdict.cause.value

    @property
    def stored_report(self):
        return Report.from_json(self.stored_reports[-1])


class Node:
    def __init__(self, owner, address, identity, options, gpus, environ):
        self.index = identity.node
        self.process = Process(owner.loop)
        self.host = owner.hosts[address] = Host(address, self.process, owner.hosts, owner.delay_s)
        self.behaviour = Behaviour()
        self.console = _Console(tags.MAIN if identity.is_main else tags.child_tag(identity.node))
        self.s3 = FakeS3(self, owner.stored_reports)
        hello = hello_of(identity, options, gpus)
        command, place, bench = ["python", "train.py"], owner.place, owner.bench
        self.job = NodeJob(hello, options, command, environ, "job-1", owner.folder, place, bench)
        self.was_started = False
        self.stage_orders, self.retirements = [], []
        self.guard_deadline = math.inf
        self.program = self.ranks = self.report = self.code = self.ended_at = None
        self._owner, self._identity = owner, identity

    @property
    def output(self):
        return self.console.text

    @property
    def verdict(self):
        return render(self.report.verdict)

    @property
    def summary(self):
        return self.report.verdict.summary if self.report else ""

    def start(self, after_s=0.0):
        self.was_started = True
        self.process.run(lambda: asyncio.create_task(self._live()), after_s=after_s)
        return self

    def signal(self, number, after_s=0.0):
        def deliver():
            if self.program and self.code is None:
                self.program.signals.receive(number)

        self.process.run(deliver, after_s=after_s)

    def kill(self):
        if self.code is None:
            self._end(-9)

    def freeze(self):
        self.process.paused = True

    def thaw(self):
        if self.code is None:
            self.process.resume()

    def cut_off(self):
        self.host.is_cut_off = True

    def note_start(self, processes):
        if isinstance(processes, FakeRanks):
            self.ranks = processes
        self._owner.on_start(processes)
        self._owner.started.append(processes)
        return processes

    async def _live(self):
        """What `batchgang-node` does once it has read its options."""
        reports = ReportStore(self.s3)
        self.program = Program(self.console, Signals(), None, self.host, self.s3, reports)
        report = await reports.save_final(await report_of(self._work(), self.console))
        if self.code is None:
            self.report = report
            self._end(report.verdict.exit_code)

    async def _work(self):
        if self._identity.is_main:
            await self.program.reports.add_file(self.job.options.report)
            if self.job.place:
                patience_s, warn = self.job.options.transfer_timeout, self.console.warn
                self.program.reports.add_object("bucket", "report.json", patience_s, warn)
        return await take_part(self.job, self._identity, self.program, self._new_machine)

    def _new_machine(self, job, program):
        self.job = job
        return FakeMachine(self)

    def _end(self, code):
        self.code, self.ended_at, self.process.paused = code, self._owner.now, True
        self.host.close_all()


class _Console:
    def __init__(self, tag):
        self.tag = tag
        self.text = ""
        self.warnings = []
        self.on_warning = lambda _: None

    def say(self, text):
        self.text += f"{text}\n"

    def warn(self, text):
        self.say(tags.WARNING + text)
        self.on_warning(text)
        self.warnings.append(text.partition("\n")[0])

    def write(self, fd, lines):
        self.text += lines.decode()

    def hurry(self):
        pass
