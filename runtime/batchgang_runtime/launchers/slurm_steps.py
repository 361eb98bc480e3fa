"""What one `srun` means on a node that runs the whole script. No I/O."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from batchgang_runtime.launchers.command_words import after_wrappers
from batchgang_runtime.launchers.shell_text import ShellCommand
from batchgang_runtime.launchers.slurm_allocation import (
    Allocation,
    as_slurm_variables,
    exported,
    is_unbound,
    task_facts,
    tasks_asked_for,
)
from batchgang_runtime.launchers.slurm_flags import SRUN, sort_out, split_flags
from batchgang_runtime.launchers.topology import Shape
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import MOST_PROCS


@dataclass(frozen=True)
class Step:
    command: Sequence[str]
    tasks: int  # of each node
    only_on: str | None  # the one host that runs it; empty for the first
    gpus_per_task: int
    folder: str
    variables: Mapping[str, str]

    @property
    def asks_for_names(self) -> bool:
        """`hostname` is how a script learns of another node, so every node must get its answer."""
        return posixpath.basename(self.command[0]) == "hostname"


def only_asks(arguments: Sequence[str]) -> bool:
    return "".join(arguments[:1]) in ("--version", "-V", "--help", "-h", "--usage")


def plan_step(arguments: Sequence[str], allocation: Allocation, nodes: int) -> Step:
    """Raises ConfigError."""
    given, command = split_flags(arguments)
    flags, _ = sort_out(given, SRUN)
    if not command:
        raise ConfigError("srun has no command to run")
    everyone = {nodes, allocation.written_for}
    hosts = flags["nodelist"].value.split(",") if "nodelist" in flags else []
    wanted = flags["nodes"].number if "nodes" in flags else len(hosts) or nodes
    if "ntasks" in flags and flags["ntasks"].number < min(everyone):
        wanted = min(wanted, flags["ntasks"].number)
    is_alone = wanted == 1 and (bool(hosts) or wanted not in everyone)
    if wanted not in everyone and not is_alone:
        raise ConfigError(
            f"batchgang cannot honour an srun on {wanted} of the job's {nodes} nodes",
            "A step runs on all nodes or on one: remove its --nodes, --ntasks or --nodelist.",
        )
    # A count that the script has computed fits the job, and one that it has spelt out, its own.
    shared_by = wanted
    if not is_alone and "nodes" not in flags and "ntasks" in flags:
        is_computed = flags["ntasks"].number in (
            nodes,
            nodes * allocation.tasks,
            nodes * allocation.gpus,
        )
        shared_by = nodes if is_computed else allocation.written_for
    tasks = tasks_asked_for(flags, shared_by, allocation.gpus) or allocation.tasks
    if tasks > MOST_PROCS:
        raise ConfigError(f"srun asks for {tasks} tasks on each node, and {MOST_PROCS} is the most")
    per_task = (
        flags["gpus-per-task"].number if "gpus-per-task" in flags else allocation.gpus_per_task
    )
    variables = exported(flags["export"].value) if "export" in flags else {}
    if "cpus-per-task" in flags and flags["cpus-per-task"].value:
        variables["SLURM_CPUS_PER_TASK"] = flags["cpus-per-task"].value
    folder = flags["chdir"].value if "chdir" in flags else ""
    only_on = "".join(hosts[:1]) if is_alone else None
    return Step(command, tasks, only_on, 0 if is_unbound(flags) else per_task, folder, variables)


def refuse_unfit_step(command: ShellCommand, allocation: Allocation, shape: Shape) -> None:
    """By reading alone, so a flag whose value has yet to be computed is passed over."""
    if only_asks(arguments := command.words[after_wrappers(command.words) + 1 :]):
        return
    given, rest = split_flags(arguments)
    sort_out(given, SRUN)
    if not rest or rest[0].startswith("$"):  # more flags may hide in it
        return
    known = (f"--{e.name}={e.value}" for e in given if "$" not in e.value or e.name == "nodelist")
    if (
        any(each.name == "nodelist" and "$" in each.value for each in given)
        and not command.is_captured
    ):
        return
    step = plan_step([*known, "--", *rest], allocation, shape.nodes)
    if (
        command.is_captured
        and step.only_on is not None
        and shape.nodes > 1
        and not step.asks_for_names
    ):
        raise ConfigError(
            f"the script reads the output of one node's `srun {rest[0]}`, which no other node sees",
            "Every node runs the script. For the first node's address, use $MASTER_ADDR.",
        )


def task_variables(step: Step, node_rank: int, nodes: int, local: int) -> dict[str, str]:
    """Slurm's own, for the task numbered `local` on its node."""
    facts, first = task_facts(nodes, node_rank, step.tasks, local), node_rank * step.tasks
    facts |= {
        "STEP_NUM_NODES": nodes,
        "STEP_NUM_TASKS": facts["NTASKS"],
        "STEP_TASKS_PER_NODE": facts["TASKS_PER_NODE"],
        "GTIDS": ",".join(map(str, range(first, first + step.tasks))),
        "STEP_ID": 0,
        "STEPID": 0,
    }
    return {**as_slurm_variables(facts), **step.variables}
