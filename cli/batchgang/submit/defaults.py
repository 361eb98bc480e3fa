"""What a command itself says of its job: variables before it, and a script's #SBATCH lines."""

import re
from dataclasses import replace

from batchgang.submit.launch_line import Upload
from batchgang.submit.spec import SHORTEST_TIMEOUT_S, JobSpec
from batchgang_runtime.arguments import require_command
from batchgang_runtime.launchers.command_words import split_assignments
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.scripts import read_script
from batchgang_runtime.launchers.slurm_allocation import request_of


def with_commands_defaults(spec: JobSpec, *, has_nodes: bool) -> JobSpec:
    """What the user has given wins over a script. Raises ConfigError."""
    assigned, command = split_assignments(spec.command)
    require_command(command, "batchgang submit --nodes 2")
    spec = replace(spec, command=command, env={**spec.env, **assigned})
    surroundings = Surroundings(spec.env, spec.folder) if spec.folder else Upload(spec.env)
    request = request_of(read_script(command, surroundings))
    name = re.sub(r"[^\w-]+", "-", request.name or "", flags=re.ASCII).strip("-_")[:128]
    limit_s = request.seconds and max(request.seconds, SHORTEST_TIMEOUT_S)
    return replace(
        spec,
        nodes=spec.nodes if has_nodes else request.nodes or spec.nodes,
        name=spec.name or name or None,
        timeout_s=spec.timeout_s or limit_s,
    )
