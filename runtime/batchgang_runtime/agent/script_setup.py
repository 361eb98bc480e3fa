"""The variables and programs for a command that starts launchers, or is written for Slurm."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from batchgang_runtime.agent.rank_environment import Placement
from batchgang_runtime.launchers.command_words import after_wrappers
from batchgang_runtime.launchers.front_ends import PROGRAMS, front_end_in, front_end_variables
from batchgang_runtime.launchers.recognise import LAUNCHER_PROGRAMS
from batchgang_runtime.launchers.scripts import Script
from batchgang_runtime.launchers.slurm_allocation import (
    Allocation,
    allocation_of,
    is_for_slurm,
    job_variables,
)
from batchgang_runtime.launchers.slurm_flags import SBATCH
from batchgang_runtime.launchers.topology import Topology
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.system.scripts import RANK_STARTUP, SCRIPT_TOOLS

# With these, a front end or a script's plain Python would take itself for a rank.
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")
_KNOWS_NODES = r"\$\{?(NODE_RANK|GROUP_RANK|RANK|AWS_BATCH_JOB_NODE_INDEX|SLURM_(NODEID|PROCID))\b"
_SEES_FAILURES = r"\$\?|PIPESTATUS|\btrap\s|\bset \+e"
_RESTORE_PROBE = f"""case ":$PYTHONPATH:" in *:{shlex.quote(RANK_STARTUP)}:*) ;; *)
  export PYTHONPATH={shlex.quote(RANK_STARTUP)}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
"""
_FIND_THE_REAL_ONE = """IFS=:
for folder in $PATH; do
  real=${folder:-.}/${0##*/}
  if [ -f "$real" ] && [ -x "$real" ] && [ ! "$real" -ef "$0" ]; then exec "$real" "$@"; fi
done
echo "${0##*/}: command not found" >&2
exit 127
"""
_DO_NOTHING = (
    """echo "batchgang: \\`${0##*/} $*\\` does nothing: software comes from the image" >&2\n"""
)


@dataclass(frozen=True)
class ScriptSetup:
    argv: Sequence[str]
    variables: Mapping[str, str]
    unset: Sequence[str]


def set_up_script(
    job: NodeJob, script: Script, placement: Placement, topology: Topology, local_rank: int
) -> ScriptSetup:
    """Raises ConfigError, or OSError if the programs cannot be written."""
    argv, programs = _with_a_shell(job.command, script), {}
    variables: dict[str, str] = {}
    unset: list[str] = []
    if job.options.starts_launcher:
        topology = _for_launches(topology, script)
        unset = [name for name in _OF_A_RANK if not script.mentions(rf"\$\{{?{name}\b")]
        if script.mentions(r"\bPYTHONPATH="):
            names = [*LAUNCHER_PROGRAMS, *PROGRAMS, "python", "python3"]
            found = (each for each in names if shutil.which(each, path=job.environ.get("PATH")))
            programs = dict.fromkeys(found, _RESTORE_PROBE + _FIND_THE_REAL_ONE)
        for front_end in filter(None, (front_end_in(each.words) for each in script.launches)):
            variables |= front_end_variables(front_end, topology.procs)
    if is_for_slurm(script):
        allocation = allocation_of(script, topology.shape)
        if not topology.per_node:  # the script itself is each rank
            allocation = replace(allocation, tasks=topology.procs)
        variables |= _slurm_variables(job, allocation, placement, topology, local_rank)
        tools = f'exec {shlex.join([sys.executable, "-I", "-S", SCRIPT_TOOLS])} "${{0##*/}}" "$@"\n'
        programs |= dict.fromkeys(("srun", "scontrol"), _RESTORE_PROBE + tools)
        programs |= dict.fromkeys(("module", "ml"), _DO_NOTHING)
        if allocation.folder not in ("", "."):
            argv = ["sh", "-c", 'cd "$0" && exec "$@"', allocation.folder, *argv]
    if programs:
        folder = _write_programs(job.scratch / "programs", programs)
        variables["PATH"] = f"{folder}{os.pathsep}{job.environ.get('PATH', os.defpath)}"
    return ScriptSetup(argv, variables | topology.to_variable(), unset)


def _slurm_variables(
    job: NodeJob, allocation: Allocation, placement: Placement, topology: Topology, local_rank: int
) -> dict[str, str]:
    """A host goes by its address. Only a command that runs once per node is told all of them."""
    order, place = placement.order, (topology.nodes, topology.node_rank, local_rank)
    start_id = f"{job.run_id} {job.hello.attempt} {order.restart_count}"
    hosts = ",".join(order.peers) or order.master_address
    return {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), hosts),
        "SLURMD_NODENAME": placement.own_address,
        "SLURM_SUBMIT_DIR": str(Path.cwd()),
        "SLURM_RESTART_COUNT": str(order.restart_count + job.hello.attempt - 1),
        **job_variables(allocation, *place, start_id, os.cpu_count() or 1),
    }


def _for_launches(topology: Topology, script: Script) -> Topology:
    started = [each for each in script.commands if each in script.steps or each in script.launches]
    goes_on_by_design = any(each.is_tested for each in started) or script.mentions(_SEES_FAILURES)
    due = [*script.steps, *(each for each in script.launches if not front_end_in(each.words))]
    return replace(
        topology,
        starts_launcher=True,
        knows_nodes=script.mentions(_KNOWS_NODES),
        stops_at_failure=not goes_on_by_design,
        launches_due=sum(each.is_certain and not each.is_captured for each in due),
    )


def _with_a_shell(command: Sequence[str], script: Script) -> Sequence[str]:
    """sbatch runs a file that is not executable, and so do we."""
    at = after_wrappers(command)
    source = script.sources[0] if script.sources else None
    if not source or (Path(command[at]).name != SBATCH and not source.needs_a_shell):
        return command
    if Path(command[at]).name == "srun":
        return command
    shebang = re.match(r"#!(.*)", source.text)
    # A login shell would take the PATH from /etc/profile, without the job's programs.
    words = re.sub(r" --login| -l\b|(?<= -)l", "", shebang[1]) if shebang else ""
    interpreter = words.split()
    return [
        *command[:at],
        *(interpreter or ["bash"]),
        str(Path(source.name).absolute()),
        *source.arguments,
    ]


def _write_programs(folder: Path, programs: Mapping[str, str]) -> Path:
    folder.mkdir(exist_ok=True)
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o755)
    return folder
