"""The allocation that a Slurm script asks for, and the variables that it finds. No I/O."""

import json
import posixpath
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from batchgang_runtime.launchers.command_words import after_wrappers
from batchgang_runtime.launchers.scripts import Script
from batchgang_runtime.launchers.slurm_flags import (
    SBATCH,
    SRUN,
    Flags,
    directives_in,
    seconds_of,
    sort_out,
    split_flags,
)
from batchgang_runtime.launchers.topology import Shape
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count

ALLOCATION = "BATCHGANG_SLURM_ALLOCATION"


@dataclass(frozen=True)
class Request:
    """What can serve as a default for `submit`."""

    nodes: int | None = None
    seconds: int | None = None
    name: str | None = None


@dataclass(frozen=True)
class Allocation:
    written_for: int  # nodes; the job may have another number
    tasks: int  # of each node
    gpus: int  # of each node: those that were asked for, else all
    gpus_per_task: int = 0  # that each task alone may see
    cpus_per_task: int = 0
    name: str = ""
    folder: str = ""
    exports: str = ""
    notices: Sequence[str] = ()

    def to_variable(self) -> dict[str, str]:
        return {ALLOCATION: json.dumps({**asdict(self), "notices": []})}


def read_allocation(environ: Mapping[str, str]) -> Allocation:
    return Allocation(**json.loads(environ[ALLOCATION]))


def is_for_slurm(script: Script) -> bool:
    has_directives = any(
        line.startswith("#SBATCH") for each in script.sources[:1] for line in each.text.splitlines()
    )
    return has_directives or bool(script.steps) or _program_of(script) == SBATCH


def request_of(script: Script) -> Request:
    """Raises ConfigError."""
    flags, _ = _flags_of(script)
    nodes, time, name = (flags.get(each) for each in ("nodes", "time", "job-name"))
    return Request(
        nodes.number if nodes else None,
        seconds_of(time) if time else None,
        name.value if name else None,
    )


def allocation_of(script: Script, shape: Shape) -> Allocation:
    """Each node gets what one was to get, however many there are. Raises ConfigError."""
    flags, ignored = _flags_of(script)
    written_for = flags["nodes"].number if "nodes" in flags else shape.nodes
    if "nodes" not in flags and "ntasks" in flags and flags["ntasks"].number == 1:
        written_for = 1
    asked = gpus_asked_for(flags, written_for)
    tasks = tasks_asked_for(flags, written_for, asked or shape.gpus) or shape.procs or 1
    per_task = flags["gpus-per-task"].number if "gpus-per-task" in flags else 0
    asked = asked or per_task * tasks
    if shape.gpus and asked > shape.gpus:
        raise ConfigError(
            f"the script asks Slurm for {count(asked, 'GPU')} a node, and these have {shape.gpus}",
            "Choose a fleet with as many, or lower the number in the script.",
        )
    notices = [f"these flags of Slurm's mean nothing here: {', '.join(ignored)}"] * bool(ignored)
    if asked and not shape.gpus:
        notices.append(f"the script asks Slurm for {count(asked, 'GPU')} a node, and gets none")
    if written_for != shape.nodes:
        notices.append(
            f"the script asks Slurm for {count(written_for, 'node')}, and gets {shape.nodes}"
        )
    name, folder, exports = (
        flags[each].value if each in flags else "" for each in ("job-name", "chdir", "export")
    )
    cpus = flags["cpus-per-task"].number if "cpus-per-task" in flags else 0
    bound = 0 if is_unbound(flags) else per_task
    gpus = asked or shape.gpus
    return Allocation(written_for, tasks, gpus, bound, cpus, name, folder, exports, notices)


def is_unbound(flags: Flags) -> bool:
    return "gpu-bind" in flags and flags["gpu-bind"].value == "none"


def gpus_asked_for(flags: Flags, nodes: int) -> int:
    if "gpus" in flags:
        return _each(flags, "gpus", nodes)
    return next((flags[each].number for each in ("gpus-per-node", "gres") if each in flags), 0)


def tasks_asked_for(flags: Flags, nodes: int, gpus: int) -> int | None:
    """Of each node."""
    if "ntasks-per-node" in flags:
        return flags["ntasks-per-node"].number
    if "ntasks" in flags:
        return _each(flags, "ntasks", nodes)
    return flags["ntasks-per-gpu"].number * max(gpus, 1) if "ntasks-per-gpu" in flags else None


def job_variables(
    allocation: Allocation, nodes: int, node_rank: int, local_rank: int, start_id: str, cpus: int
) -> dict[str, str]:
    """`start_id` is the same on every node, and new at each restart."""
    tasks = allocation.tasks
    job_id = 10_000_000 + zlib.crc32(start_id.encode()) % 90_000_000
    facts: dict[str, object] = {
        **task_facts(nodes, node_rank, tasks, local_rank),
        "JOB_ID": job_id,
        "JOBID": job_id,
        "JOB_NAME": allocation.name or "batchgang",
        "JOB_NUM_NODES": nodes,
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": _on_each_node(cpus, nodes),
        "CPUS_PER_TASK": min(allocation.cpus_per_task or cpus, max(cpus // tasks, 1)),
        "CLUSTER_NAME": "batchgang",
    }
    if gpus := allocation.gpus:
        facts |= {"GPUS_ON_NODE": gpus, "GPUS_PER_NODE": gpus, "GPUS": gpus * nodes}
    return as_slurm_variables(facts) | exported(allocation.exports) | allocation.to_variable()


def task_facts(nodes: int, node_rank: int, tasks: int, local: int) -> dict[str, object]:
    """What a job and a step both tell a task of its place. Each node has that many `tasks`."""
    return {
        "NNODES": nodes,
        "NTASKS": nodes * tasks,
        "NPROCS": nodes * tasks,
        "NTASKS_PER_NODE": tasks,
        "TASKS_PER_NODE": _on_each_node(tasks, nodes),
        "NODEID": node_rank,
        "PROCID": node_rank * tasks + local,
        "LOCALID": local,
    }


def as_slurm_variables(facts: Mapping[str, object]) -> dict[str, str]:
    return {f"SLURM_{name}": str(value) for name, value in facts.items()}


def _on_each_node(number: int, nodes: int) -> str:
    return f"{number}(x{nodes})" if nodes > 1 else str(number)


def exported(text: str) -> dict[str, str]:
    """What --export sets. Every other variable is passed on as well."""
    return {
        name: value for name, equals, value in (e.partition("=") for e in text.split(",")) if equals
    }


def _each(flags: Flags, name: str, nodes: int) -> int:
    each, left_over = divmod(flags[name].number, max(nodes, 1))
    if each and left_over:
        raise ConfigError(
            f"{flags[name].typed} cannot be shared evenly among {nodes} nodes",
            f"Give --{name}-per-node instead.",
        )
    return each or 1


def _program_of(script: Script) -> str:
    words = script.commands[0].words
    return posixpath.basename("".join(words[after_wrappers(words) :][:1]))


def _flags_of(script: Script) -> tuple[Flags, list[str]]:
    """Those of the command win over the script's lines."""
    words, program = script.commands[0].words, _program_of(script)
    given = split_flags(words[after_wrappers(words) + 1 :])[0] if program in (SBATCH, SRUN) else []
    if program == SRUN:  # it makes an allocation of its own
        given = [each for each in given if each.name not in ("chdir", "export")]
        sort_out(given, SRUN)
        return sort_out(given, SBATCH)
    return sort_out(
        [*(directives_in(script.sources[0].text) if script.sources else []), *given], SBATCH
    )
