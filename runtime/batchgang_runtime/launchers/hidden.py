"""A launcher that the command starts out of sight, as a shell script or a front end does."""

import os
import shlex
from dataclasses import replace

from batchgang_runtime.launchers.claims import contradictions, shape_for
from batchgang_runtime.launchers.command_words import find_program
from batchgang_runtime.launchers.launcher import Fitted
from batchgang_runtime.launchers.launches import begin_launch
from batchgang_runtime.launchers.recognise import Launch
from batchgang_runtime.launchers.topology import TOPOLOGY, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.groups import AFTERWARDS, GroupWarning, LaunchNotice, Refusal
from batchgang_runtime.protocol.wire import Send

_OUT_OF_REACH = (
    "It cannot be corrected, as the command replaces PYTHONPATH. Extend that instead: "
    "PYTHONPATH=$PYTHONPATH:FOLDER"
)


def fit_hidden(launch: Launch, topology: Topology, tell: Send) -> Fitted | None:
    """Begins the launch. None leaves it as it is, and no part of the gang. Raises ConfigError."""
    if _is_meant_to_be_alone(launch, topology):
        tell(_afterwards(launch))
        leave_the_gang()
        return None
    _refuse_once_per_rank(launch, topology)
    if not topology.framework_defaults and not topology.starts_launcher:
        _refuse_contradictions(launch, topology)
    fit = launch.fit(shape_for(launch.claims(), topology), true_of=topology)
    topology = replace(topology, procs=fit.procs or topology.procs)
    launch.launcher.fit(launch.line, topology, launch.surroundings)  # its refusals come first
    if _names_one_machine(launch) and topology.nodes > 1:
        topology.widened_mark.touch()
    fitted = launch.prepare(begin_launch(topology, launch.script_name, tell))
    for text in fit.corrections:
        tell(LaunchNotice(text))
    for text in fit.warnings:
        tell(LaunchNotice(text, is_a_warning=True))
    if topology.node_rank == 0:
        tell(LaunchNotice(f"once per node; on the first: {_shown(fitted.argv)}"))
    return fitted


def refuse_unless_true(launch: Launch, topology: Topology) -> None:
    """For one that nothing of ours runs in. Raises ConfigError."""
    if not _is_meant_to_be_alone(launch, topology):
        _refuse_once_per_rank(launch, topology)
        if not (launch.launcher.reads_variables or launch.claims().nodes or topology.nodes == 1):
            alone = "with no number of nodes: each node would train alone"
            raise ConfigError(f"the command starts {launch.launcher.name} {alone}", _OUT_OF_REACH)
        _refuse_contradictions(launch, topology, _OUT_OF_REACH)


def objection(error: ConfigError, launch: Launch, topology: Topology) -> Refusal | GroupWarning:
    if not topology.framework_defaults and not topology.starts_launcher:
        return GroupWarning("launcher", f"{error}\n{error.advice}")
    return Refusal(str(error), error.advice, _shown(launch.line.rebuilt(drop=(), add=())))


def leave_the_gang() -> None:
    """Or a launcher in this process would wait for the other nodes."""
    for name in [name for name in os.environ if name.startswith("PET_") or name == TOPOLOGY]:
        del os.environ[name]


def _is_meant_to_be_alone(launch: Launch, topology: Topology) -> bool:
    """Such as an evaluation after the training, in a script that knows that it has many nodes."""
    if not topology.joined_mark.exists():
        return False
    if not topology.starts_own_workers:
        return True
    knows_the_gang = topology.knows_nodes and not topology.widened_mark.exists()
    return (
        knows_the_gang
        and topology.nodes > 1
        and _names_one_machine(launch)
        and not topology.in_launch
    )


def _names_one_machine(launch: Launch) -> bool:
    claims = launch.claims()
    return bool(claims.nodes and claims.nodes.value == "1" and not claims.node_rank)


def _afterwards(launch: Launch) -> GroupWarning:
    text = f"{launch.launcher.name} is started after the training, and is no part of the gang"
    return GroupWarning(AFTERWARDS, text)


def _refuse_once_per_rank(launch: Launch, topology: Topology) -> None:
    if topology.starts_own_workers:
        return
    times = "once per rank" if topology.procs == 1 else f"{topology.procs} times on each node"
    advice = "Add --starts-launcher: the command then runs once per node, as one gang."
    raise ConfigError(
        f"the command starts {launch.launcher.name} {times}, each with workers of its own",
        "Give that srun --ntasks-per-node=1." if topology.in_launch else advice,
    )


def _refuse_contradictions(launch: Launch, topology: Topology, why: str = "") -> None:
    procs = launch.fit(shape_for(launch.claims(), topology)).procs or topology.procs
    if found := contradictions(launch.claims(), replace(topology, procs=procs)):
        raise ConfigError(
            f"the command starts {launch.launcher.name} with " + "; and ".join(found),
            f"{why}\nOr pass {launch.launcher.true_flags}."
            if why
            else f"Pass {launch.launcher.true_flags}.",
        )


def _shown(argv: list[str]) -> str:
    program = find_program(argv)
    return shorten(shlex.join([program.name, *argv[program.arguments_at :]]), 600)
