"""`srun` and `scontrol`. Every node runs the script, so each srun starts its own node's tasks."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from batchgang_runtime.in_rank.channel import report_end, tell
from batchgang_runtime.in_rank.slurm_tasks import StepEnd, run_tasks
from batchgang_runtime.launchers.command_words import find_program
from batchgang_runtime.launchers.hidden import leave_the_gang
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.launches import begin_launch, rank_variables
from batchgang_runtime.launchers.pythons import is_a_python_script
from batchgang_runtime.launchers.scripts import read_script
from batchgang_runtime.launchers.slurm_allocation import read_allocation
from batchgang_runtime.launchers.slurm_steps import Step, only_asks, plan_step, task_variables
from batchgang_runtime.launchers.topology import Topology, read_topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import PROBE_SOCKET, VISIBLE_DEVICES
from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED
from batchgang_runtime.protocol.groups import (
    LaunchDoubt,
    LaunchEnded,
    LaunchNotice,
    Reached,
    Refusal,
)

_NOT_RUNNABLE, _NOT_FOUND = 126, 127

_tell = partial(tell, os.environ.get(PROBE_SOCKET, ""))


def scontrol(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["show"] and "".join(arguments[1:2]) in ("hostname", "hostnames"):
        print(*("".join(arguments[2:3]) or os.environ["SLURM_JOB_NODELIST"]).split(","), sep="\n")
        return 0
    print("batchgang: scontrol can only `show hostnames` here", file=sys.stderr)
    return 1


def srun(arguments: Sequence[str]) -> int:
    _tell(Reached())
    if only_asks(arguments):
        print("batchgang's srun, which starts this node's tasks")
        return 0
    what, stops, is_a_launch = "srun", False, False
    try:
        if (topology := read_topology(os.environ)) is None or topology.in_launch:
            raise ConfigError("batchgang cannot honour an srun inside another step or launch")
        if not topology.per_node:
            raise ConfigError("the command runs srun once per rank", "Add --starts-launcher.")
        step = plan_step(arguments, read_allocation(os.environ), topology.nodes)
        os.chdir(step.folder or ".")
        script = read_script(step.command, Surroundings(os.environ))
        pythons = [each.words for each in script.commands if _runs_python(each.words)]
        what = find_program(pythons[-1] if pythons else step.command).name or "python"
        trains = bool(pythons or script.launches)
        stops = trains and topology.stops_at_failure
        is_a_launch = trains and (step.only_on is None or topology.nodes == 1)
        python = what if pythons else None
        end = _run_step(step, topology, python, bool(script.launches), is_a_helper=not is_a_launch)
    except ConfigError as error:
        print(f"srun: {error.full_text}", file=sys.stderr, flush=True)
        _tell(Refusal(str(error), error.advice))
        return EXIT_MISCONFIGURED
    except OSError as error:
        print(f"srun: {error.filename}: {error.strerror}", file=sys.stderr)
        code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        end = StepEnd(code, is_a_failure=True)
    report_end(LaunchEnded(what, end.code if end.is_a_failure else 0, stops, is_a_launch))
    return end.code


def _run_step(
    step: Step, topology: Topology, python: str | None, has_launcher: bool, *, is_a_helper: bool
) -> StepEnd:
    """`python` is the name of the Python program that it runs."""
    hosts = os.environ["SLURM_JOB_NODELIST"].split(",")
    if step.only_on and step.only_on not in hosts:
        raise ConfigError(
            f"srun --nodelist names {step.only_on[:80]}, which is no node of this job"
        )
    chosen = hosts if step.only_on is None else [step.only_on or hosts[0]]
    if step.asks_for_names:
        print(*(host for host in chosen for _ in range(step.tasks)), sep="\n")
        return StepEnd()
    os.environ["SLURM_STEP_NODELIST"] = ",".join(chosen)
    if has_launcher and step.tasks > 1:
        text = f"correcting srun's {step.tasks} tasks a node: a launcher runs once on each"
        _tell(LaunchNotice(text))
        step = replace(step, tasks=1, gpus_per_task=0)
    if step.only_on is not None and topology.nodes > 1:
        if hosts.index(chosen[0]) != topology.node_rank:
            return StepEnd()
        if has_launcher:
            _tell(
                LaunchDoubt("an srun on one node starts a launcher, which is no part of the gang")
            )
        leave_the_gang()
        own = [task_variables(step, 0, 1, n) for n in range(step.tasks)]
        return run_tasks(step.command, own, is_a_helper=is_a_helper)

    own = [task_variables(step, topology.node_rank, topology.nodes, n) for n in range(step.tasks)]
    if python and not has_launcher:  # a launcher counts itself as a launch
        topology = _begin(step, topology, python)
        own = [_as_rank(step, topology, n) | each for n, each in enumerate(own)]
    elif step.tasks > 1:  # so that a launcher which reading has missed is refused
        os.environ.update(
            replace(topology, procs=step.tasks, per_node=False, in_launch=True).to_variable()
        )
    return run_tasks(step.command, own, is_a_helper=is_a_helper)


def _runs_python(command: Sequence[str]) -> bool:
    return find_program(command).under_python or is_a_python_script(command, os.environ)


def _begin(step: Step, topology: Topology, what: str) -> Topology:
    gpus = topology.gpus
    if gpus and step.tasks * step.gpus_per_task > gpus:
        raise ConfigError(f"srun's tasks need more than each node's {count(gpus, 'GPU')}")
    if step.tasks * max(step.gpus_per_task, 1) < gpus:
        text = f"srun starts {count(step.tasks, 'task')} on each node's {gpus} GPUs"
        _tell(LaunchNotice(f"{text}: for one on each, give it --ntasks-per-node={gpus}", True))
    topology = begin_launch(topology, what, _tell)
    # A lone task may start workers of its own. Several are the ranks themselves.
    return topology if step.tasks == 1 else replace(topology, procs=step.tasks, per_node=False)


def _as_rank(step: Step, topology: Topology, local: int) -> dict[str, str]:
    variables = rank_variables(topology, step.tasks, local)
    if (each := step.gpus_per_task) and topology.gpus:
        visible = os.environ.get(VISIBLE_DEVICES, "").split(",")
        gpus = visible if any(visible) else list(map(str, range(topology.gpus)))
        variables |= {VISIBLE_DEVICES: ",".join(gpus[local * each :][:each]), "LOCAL_RANK": "0"}
    return variables
