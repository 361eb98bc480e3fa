"""What reading a script shows before any node has started: its faults, and what will change."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from batchgang_runtime.launchers.command_words import find_program
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.launches import ONE_AT_A_TIME, SIDE_BY_SIDE
from batchgang_runtime.launchers.recognise import Launch, recognise
from batchgang_runtime.launchers.scripts import Script, read_script
from batchgang_runtime.launchers.shell_text import ShellCommand
from batchgang_runtime.launchers.slurm_allocation import allocation_of, is_for_slurm
from batchgang_runtime.launchers.slurm_flags import SBATCH
from batchgang_runtime.launchers.slurm_steps import refuse_unfit_step
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten

_AT_ONCE = ("echo", "printf", "date", "disown", "exit", "true")  # none can wait for a launch


@dataclass
class Preview:
    of_slurm: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def preview(command: Sequence[str], shape: Shape, surroundings: Surroundings) -> Preview:
    """Raises ConfigError, but never for a line that the script may not reach."""
    script, found = read_script(command, surroundings), Preview()
    name = next((each.name for each in script.sources if each.name), "the command")
    for source in script.sources:
        if source.name and re.search(r"\r\n|\A[^\n]*\r[^\n]*\Z", source.text):
            raise ConfigError(
                f"{source.name} ends its lines with CR, as on Windows, which a shell misreads",
                f"Save it with LF, or run: perl -pi -e 's/\\r\\n?/\\n/g' {source.name}",
            )
    for each in _certain(script.commands[1:]):
        if find_program(each.words).name == SBATCH:
            raise ConfigError(
                f"{name} calls sbatch, and there is no Slurm on the nodes",
                f"Make that the job's command: -- {shorten(shlex.join(each.words), 200)}",
            )
    if is_for_slurm(script):
        allocation = allocation_of(script, shape)
        found.of_slurm += allocation.notices
        for step in filter(lambda each: each.is_certain, script.steps):
            refuse_unfit_step(step, allocation, shape)
    _refuse_backgrounds(script, name)
    for each in script.launches:
        if launch := recognise(each.words, surroundings):
            with contextlib.suppress(*[] if each.is_certain else [ConfigError]):
                _preview_launch(launch, shape, name, found)
    return found


def _preview_launch(launch: Launch, shape: Shape, name: str, found: Preview) -> None:
    flags = tuple(each for each in launch.line.flags if not set("$`") & set(each.value))
    launch = replace(launch, line=replace(launch.line, flags=flags))
    try:
        fit = launch.fit(shape)
        trial = Topology(shape.nodes, 0, fit.procs or shape.gpus or 1, shape.gpus, "", 0, "")
        launch.launcher.fit(launch.line, trial, launch.surroundings)
    except ConfigError as error:
        raise ConfigError(f"in {name}, {error}", error.advice) from None
    found.corrections += (each for each in fit.corrections if each not in found.corrections)
    found.warnings += (each for each in fit.warnings if each not in found.warnings)


def _refuse_backgrounds(script: Script, name: str) -> None:
    launches, is_running = list(_certain(script.launches)), False
    last = next((each for each in script.commands[::-1] if each.words[0] not in _AT_ONCE), None)
    for each in _certain(script.commands):
        is_a_launch = any(each.words[-len(launch.words) :] == launch.words for launch in launches)
        if is_a_launch and is_running:
            raise ConfigError(f"{name} {SIDE_BY_SIDE}", ONE_AT_A_TIME)
        if is_a_launch and each.in_background and each is last and not script.mentions(r"\btrap\s"):
            raise ConfigError(
                f"{name} ends with its launch in the background, where it would be killed",
                "Remove the &, or add a last line: wait $!",
            )
        is_running = (is_running and each.words[0] == "sleep") or (
            is_a_launch and each.in_background
        )


def _certain(commands: Sequence[ShellCommand]) -> Iterator[ShellCommand]:
    return (each for each in commands if each.is_certain)
