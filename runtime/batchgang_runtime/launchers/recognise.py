"""Finds the launcher in a command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from batchgang_runtime.launchers.accelerate import ACCELERATE
from batchgang_runtime.launchers.claims import Claims, Fit, fit_claims, without_truths
from batchgang_runtime.launchers.command_words import find_program
from batchgang_runtime.launchers.deepspeed import DEEPSPEED
from batchgang_runtime.launchers.framework_variables import framework_variables, torchrun_defaults
from batchgang_runtime.launchers.launcher import Fitted, Launcher, Surroundings
from batchgang_runtime.launchers.line import Line, parse_line
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.launchers.torchrun import TORCH_LAUNCH, TORCHRUN
from batchgang_runtime.model.errors import ConfigError

# By program or module, and subcommand.
_LAUNCHERS: dict[tuple[str, ...], Launcher] = {
    ("torchrun",): TORCHRUN,
    ("torch.distributed.run",): TORCHRUN,
    ("torch.distributed.launch",): TORCH_LAUNCH,
    ("accelerate", "launch"): ACCELERATE,
    ("accelerate-launch",): ACCELERATE,
    ("accelerate.commands.launch",): ACCELERATE,
    ("accelerate.commands.accelerate_cli", "launch"): ACCELERATE,
    ("deepspeed",): DEEPSPEED,
    ("deepspeed.launcher.runner",): DEEPSPEED,
}
LAUNCHER_PROGRAMS = tuple({words[0]: None for words in _LAUNCHERS if "." not in words[0]})


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    line: Line
    surroundings: Surroundings

    def claims(self) -> Claims:
        return self.launcher.claims(self.line, self.surroundings)

    @property
    def script_name(self) -> str:
        return next(filter("--".__ne__, self.line.script), "")

    def fit(self, shape: Shape, true_of: Topology | None = None) -> Fit:
        """What is `true_of` this node needs no correction. Raises ConfigError if none will do."""
        name = self.launcher.name
        try:
            fit = fit_claims(without_truths(self.claims(), true_of), shape)
        except ConfigError as error:
            raise ConfigError(f"{name} {error}", error.advice) from None
        corrections = tuple(f"correcting {name} {each}" for each in fit.corrections)
        return Fit(fit.procs, corrections, tuple(f"{name} {each}" for each in fit.warnings))

    def prepare(self, topology: Topology) -> Fitted:
        """Writes the files that the line needs. Its variables are all that the workers need."""
        topology = replace(topology, launcher_fitted=True)
        fitted = self.launcher.fit(self.line, topology, self.surroundings)
        for path, text in fitted.files.items():
            Path(path).write_text(text)
        threads = {"OMP_NUM_THREADS": self.surroundings.environ.get("OMP_NUM_THREADS", "1")}
        variables = {
            **(threads if topology.procs > 1 else {}),  # as for ranks that we start ourselves
            **topology.to_variable(),
            **torchrun_defaults(topology),
            **framework_variables(topology, self.surroundings.environ),
            **fitted.variables,
        }
        return replace(fitted, variables=variables)


def recognise(command: Sequence[str], surroundings: Surroundings) -> Launch | None:
    if found := _find_launcher(command):
        line = parse_line(command, found[1], found[0].grammar)
        return Launch(found[0], line, surroundings) if line.script else None  # as for --help
    return None


def names_a_launcher(command: Sequence[str]) -> bool:
    return _find_launcher(command) is not None


def _find_launcher(command: Sequence[str]) -> tuple[Launcher, int] | None:
    """With the word at which its arguments begin."""
    program = find_program(command)
    words = (program.name, *command[program.arguments_at :])
    for length in (1, 2):
        if launcher := _LAUNCHERS.get(words[:length]):
            return launcher, program.arguments_at + length - 1
    return None
