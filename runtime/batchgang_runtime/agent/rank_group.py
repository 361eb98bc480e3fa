"""Starts this node's ranks."""

from collections.abc import Callable

from batchgang_runtime.agent.probes import OFF_SWITCH
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.agent.rank_command import adapt
from batchgang_runtime.agent.rank_environment import Placement, overwrite_notice, rank_environment
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.node_job import NodeJob, command_layout
from batchgang_runtime.protocol.control import Start
from batchgang_runtime.protocol.groups import Refusal
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.processes.limits import allow_open_files
from batchgang_runtime.system.program import Program


def start_ranks(
    job: NodeJob, order: Start, own_address: str, program: Program, send: Callable[[Message], None]
) -> list[Rank]:
    layout, environ = command_layout(job.hello), dict(job.environ)
    placement = Placement(
        layout,
        job.hello.node,
        job.run_id,
        order.master_address,
        order.master_port,
        own_address,
        order.peers,
        order.restart_count,
        order.max_restarts,
    )
    if not order.restart_count and (notice := overwrite_notice(environ)):
        program.console.say(notice)

    try:
        commands = [
            adapt(job, placement, each, program.console.say) for each in range(layout.procs)
        ]
    except ConfigError as error:
        send(Refusal(str(error), error.advice))
        return []

    allow_open_files(8 * job.hello.procs + 256)
    ranks = []
    for local_rank, number in enumerate(layout.ranks(job.hello.node)):
        rank = Rank(local_rank, number, job.hello.per_node, program.console, send)
        argv, adapted = commands[local_rank]
        variables = rank_environment(environ, placement, local_rank, job.scratch) | adapted
        try:
            if environ.get(OFF_SWITCH, "0") in ("", "0"):
                variables = rank.probes.open(variables, job.scratch, job.hello.per_node)
        except OSError as error:
            program.console.warn(f"rank {number} runs without its probe for hangs: {error}")
        rank.start(program.children, argv, variables)
        ranks.append(rank)
    return ranks
