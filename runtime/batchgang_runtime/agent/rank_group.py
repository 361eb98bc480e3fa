"""This node's ranks, for one start of them."""

import asyncio
from pathlib import Path

from batchgang_runtime.agent.gpu_watch import GpuWatch
from batchgang_runtime.agent.launcher_scan import scan_for_launchers
from batchgang_runtime.agent.leftovers import find_leftovers
from batchgang_runtime.agent.probes import OFF_SWITCH
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.agent.rank_command import rank_commands
from batchgang_runtime.agent.rank_environment import (
    ERROR_FILE,
    Placement,
    overwrite_notice,
    rank_environment,
)
from batchgang_runtime.agent.rank_monitor import RankMonitor
from batchgang_runtime.agent.sampler import NodeSampler
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.variables import OUTPUT_DIR
from batchgang_runtime.protocol.control import Start
from batchgang_runtime.protocol.groups import Refusal
from batchgang_runtime.protocol.hangs import Survey, folder_name
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.processes.limits import allow_open_files
from batchgang_runtime.system.processes.stopping import LEFTOVER_GRACE_S, StopLimits, stop_family
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import in_background


class RankGroup:
    """Starts the ranks at once, and owns them and their watchers until `stop`."""

    def __init__(
        self,
        job: NodeJob,
        order: Start,
        generation: int,
        own_address: str,
        program: Program,
        send: Send,
    ) -> None:
        layout = Layout(order.nodes, job.hello.main_node, job.hello.ranks_per_node)
        placement = Placement(layout, job.hello.node, job.run_id, generation, own_address, order)
        folder = Path(job.environ[OUTPUT_DIR], folder_name(order.restart_count))
        self._children = program.children
        self._environ, self._store_port, self._send = job.environ, order.master_port, send
        self._gpus = GpuWatch(job, program.children, send) if job.hello.gpus else None
        # For a shell: the first rank's, less the file in which that rank leaves its error.
        self.variables = rank_environment(job.environ, placement, 0, job.scratch)
        del self.variables[ERROR_FILE]
        self._ranks = _start_ranks(job, placement, program, send)
        self._monitor = RankMonitor(self._ranks, order, folder, program.console, send)
        self._launcher_scan = in_background(scan_for_launchers(program.children, send))
        gpu_uses = self._gpus.take_uses if self._gpus else tuple
        sampler = NodeSampler(self._ranks, layout.node_count, job.environ, gpu_uses)
        self._sampling = in_background(sampler.run(send))

    def survey(self, order: Survey) -> None:
        self._monitor.survey(order)

    async def stop(self, limits: StopLimits) -> list[int]:
        """Ends the ranks and all that they started. Returns the pids that SIGKILL has not ended."""
        self._monitor.close()
        self._launcher_scan.cancel()
        self._sampling.cancel()
        self._children.reap()  # a rank that has already ended was not asked to
        have_finished = all(rank.code == 0 for rank in self._ranks)
        for rank in self._ranks:
            rank.mark_asked_to_stop()
        reports = [in_background(self._gpus.report())] if self._gpus and not have_finished else []
        if have_finished and self._ranks:
            about = self._store_port, self._environ
            if left := await find_leftovers(self._ranks, self._children, limits, *about):
                self._send(left)
        if not any(rank.running for rank in self._ranks):
            limits.cut(LEFTOVER_GRACE_S)
        survivors = await stop_family(self._children, limits)
        for rank in self._ranks:
            rank.close()
        await asyncio.gather(*reports)
        if self._gpus:
            self._gpus.close()
        return survivors


def _start_ranks(job: NodeJob, placement: Placement, program: Program, send: Send) -> list[Rank]:
    layout, environ, say = placement.layout, dict(job.environ), program.console.say
    if not placement.order.restart_count and (notice := overwrite_notice(environ)):
        say(notice)
    try:
        commands = rank_commands(job, placement, say)
    except ConfigError as error:
        send(Refusal(str(error), error.advice))
        return []
    except OSError as error:
        send(Refusal(f"the files of its launch cannot be written: {error}", "Free some space."))
        return []

    allow_open_files(8 * job.hello.procs + 256)
    ranks = []
    for local_rank, number in enumerate(layout.ranks(job.hello.node)):
        rank = Rank(local_rank, number, job.hello.per_node, program.console, send)
        command = commands[local_rank]
        given = {
            **rank_environment(environ, placement, local_rank, job.scratch),
            **command.variables,
        }
        variables = {name: value for name, value in given.items() if value is not None}
        try:
            if environ.get(OFF_SWITCH, "0") in ("", "0"):
                variables = rank.probes.open(variables, job.scratch, job.hello.per_node)
        except OSError as error:
            program.console.warn(f"rank {number} runs without its probe for hangs: {error}")
        rank.start(program.children, command.argv, variables)
        ranks.append(rank)
    return ranks
