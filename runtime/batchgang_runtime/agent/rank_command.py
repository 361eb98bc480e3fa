"""The command and the variables that make a rank's framework or launcher join the gang."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from batchgang_runtime.agent.rank_environment import Placement
from batchgang_runtime.launchers.command_words import with_local_rank
from batchgang_runtime.launchers.framework_variables import (
    PEERS,
    framework_variables,
    torchrun_defaults,
)
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import Launch, recognise
from batchgang_runtime.launchers.scripts import Script, read_script
from batchgang_runtime.launchers.slurm_allocation import is_for_slurm
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.tags import WARNING


@dataclass(frozen=True)
class RankCommand:
    argv: Sequence[str]
    variables: Mapping[str, str | None]  # None unsets a variable


def rank_commands(
    job: NodeJob, placement: Placement, say: Callable[[str], None]
) -> list[RankCommand]:
    """Returns one for each local rank. Raises ConfigError for a file that contradicts the job."""
    topology, here = _topology(job, placement), Surroundings(job.environ)
    if topology.per_node and (launch := recognise(job.command, here)):
        commands = [_of_a_launcher(launch, job, placement, topology, say)]
    else:
        script = read_script(job.command, here)
        commands = [
            _of_a_script(script, job, placement, topology, local_rank)
            for local_rank in range(placement.layout.procs)
        ]
    common = _common_variables(job, placement, topology)
    return [RankCommand(each.argv, {**common, **each.variables}) for each in commands]


def _common_variables(job: NodeJob, placement: Placement, topology: Topology) -> dict[str, str]:
    variables = topology.to_variable() | framework_variables(topology, job.environ)
    if topology.per_node:
        variables |= torchrun_defaults(topology)
        variables[PEERS] = ",".join(placement.order.peers)
        variables["PET_LOCAL_ADDR"] = placement.own_address  # or torchrun advertises a host name
    return variables


def _of_a_launcher(
    launch: Launch,
    job: NodeJob,
    placement: Placement,
    topology: Topology,
    say: Callable[[str], None],
) -> RankCommand:
    fit = launch.fit(Shape(job.size.wanted, topology.gpus, topology.procs))
    fitted = launch.prepare(topology)
    if topology.node_rank == 0 and not placement.order.restart_count:
        for correction in fit.corrections:
            say(correction)
        for warning in fit.warnings:
            say(WARNING + warning)
    say(f"once per node; here: {shorten(shlex.join(fitted.argv), 600)}")
    return RankCommand(fitted.argv, fitted.variables)


def _of_a_script(
    script: Script, job: NodeJob, placement: Placement, topology: Topology, local_rank: int
) -> RankCommand:
    argv = job.command
    variables: dict[str, str | None] = {}
    if job.options.starts_launcher or is_for_slurm(script):
        # Imported only here, so that other jobs' nodes use less memory.
        from batchgang_runtime.agent.script_setup import set_up_script

        setup = set_up_script(job, script, placement, topology, local_rank)
        argv, variables = setup.argv, {**setup.variables, **dict.fromkeys(setup.unset)}
    if topology.local_rank_arg and not topology.per_node:
        argv = with_local_rank(argv, topology.local_rank_arg, local_rank)
    return RankCommand(argv, variables)


def _topology(job: NodeJob, placement: Placement) -> Topology:
    hello, options = job.hello, job.options
    return Topology(
        nodes=placement.layout.node_count,
        node_rank=placement.layout.node_rank(placement.node),
        procs=hello.procs,
        gpus=hello.gpus,
        master_address=placement.order.master_address,
        master_port=placement.order.master_port,
        scratch=str(job.scratch),
        generation=placement.generation,
        per_node=hello.per_node,
        procs_chosen=options.procs is not None,
        framework_defaults=not options.no_framework_defaults,
        set_device=not options.no_set_device,
        local_rank_arg=options.local_rank_arg,
        wanted_nodes=job.size.wanted,
        workspace=str(job.workspace or ""),
    )
