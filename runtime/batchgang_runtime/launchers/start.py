"""Chooses how a command is started. `local`, `submit` and every node go by this one reading."""

import re
from collections.abc import Sequence
from dataclasses import replace

from batchgang_runtime.launchers.command_words import find_program
from batchgang_runtime.launchers.front_ends import front_end_in
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import recognise
from batchgang_runtime.launchers.scripts import Script, read_script
from batchgang_runtime.launchers.topology import Shape
from batchgang_runtime.model.options import JobOptions

_READS_LOCAL_RANK = r"\$\{?LOCAL_RANK\b"
_ASKS_IF_IT_IS_A_RANK = r"-[zn] \"?\$\{?RANK\b"
_JOINS_A_GROUP = re.compile(r"init_process_group|\b(Trainer|Accelerator|Fabric)\(|deepspeed\.init")


def options_for(
    command: Sequence[str], options: JobOptions, nodes: int, gpus: int, surroundings: Surroundings
) -> JobOptions:
    """Whatever starts a launcher runs once per node. Raises ConfigError."""
    if launch := recognise(command, surroundings):
        fit = launch.fit(Shape(nodes, gpus, options.procs))
        return replace(options, per_node=True, starts_launcher=False, procs=fit.procs)
    if options.starts_launcher or _starts_a_launcher(command, options, surroundings):
        return replace(options, per_node=True, starts_launcher=True)
    return options


def _starts_a_launcher(
    command: Sequence[str], options: JobOptions, surroundings: Surroundings
) -> bool:
    script = read_script(command, surroundings)
    if front_end_in(command) or script.steps:
        return True
    if options.per_node:  # it keeps the variables that such a command has always had
        return False
    if not script.launches or options.no_framework_defaults or script.mentions(_READS_LOCAL_RANK):
        return False
    is_sure = any(each.is_certain for each in script.launches)
    may_be_a_rank = script.mentions(_ASKS_IF_IT_IS_A_RANK) and not is_sure
    return not may_be_a_rank and not _trains_first(script, surroundings)


def _trains_first(script: Script, surroundings: Surroundings) -> bool:
    """Whether it trains as a plain rank, and starts a launcher only for something else."""
    launches = script.launches
    launched = {word for each in launches for word in each.words}
    for command in script.commands:
        if command == launches[0]:
            break
        program = find_program(command.words)
        file = "".join(command.words[: program.arguments_at][-1:])
        if program.under_python and command.is_certain and file not in launched:
            text = surroundings.read(file) if program.name else file  # or it is `python -c TEXT`
            if _JOINS_A_GROUP.search(text or ""):
                return True
    return False
