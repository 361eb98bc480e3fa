"""A launcher that the command starts out of sight, as a shell script does.

It is never corrected, as the script may have computed other things from the same wrong values.
"""

import os
import shlex
import sys
from dataclasses import replace

from batchgang_runtime.launchers.claims import contradictions
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import Launch, recognise
from batchgang_runtime.launchers.topology import TOPOLOGY, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED
from batchgang_runtime.protocol.groups import AFTERWARDS, GroupWarning, Refusal
from batchgang_runtime.protocol.wire import Send

_IN_SIGHT = "give the launch line to batchgang itself, after --"


def judge_hidden(launch: Launch, topology: Topology, *, can_fit: bool) -> Topology:
    """Returns the topology with the launcher's own count of processes. Raises ConfigError."""
    launcher, name = launch.launcher, launch.launcher.name
    if not topology.starts_own_workers:
        times = "once per rank" if topology.procs == 1 else f"{topology.procs} times on each node"
        raise ConfigError(
            f"the command starts {name} {times}, and each would start workers of its own",
            f"Add --per-node, or {_IN_SIGHT}.",
        )
    topology = replace(topology, procs=launch.fit(topology.shape).procs or topology.procs)
    claims = launch.claims()
    found = contradictions(claims, topology)
    if not (can_fit or launcher.reads_variables or claims.nodes or topology.nodes == 1):
        found.append("no number of nodes: each node would train alone")
    if found:
        raise ConfigError(
            f"the command starts {name} with " + "; and ".join(found),
            f"{'Leave that out, or pass' if can_fit else 'Pass'} {launcher.true_flags}. "
            f"Or {_IN_SIGHT}, which corrects it.",
        )
    return topology


def objection(error: ConfigError, launch: Launch, topology: Topology) -> Refusal | GroupWarning:
    if topology.joined_mark.exists():  # an evaluation, say, after the training
        text = f"{launch.launcher.name} is started after the training, and is no part of the gang"
        return GroupWarning(AFTERWARDS, text)
    if not topology.framework_defaults:
        return GroupWarning("launcher", f"{error}\n{error.advice}")
    line = launch.line.rebuilt(drop=(), add=())
    return Refusal(str(error), error.advice, shorten(shlex.join(line), 1000))


def fit_this_launcher(topology: Topology, tell: Send) -> None:
    """In the launcher's own process, before it has read its arguments."""
    launch = recognise(sys.orig_argv, Surroundings(os.environ))
    if launch is None:
        return
    try:
        topology = judge_hidden(launch, topology, can_fit=True)
        fitted = launch.prepare(topology)
    except ConfigError as error:
        tell(message := objection(error, launch, topology))
        if isinstance(message, Refusal):
            os._exit(EXIT_MISCONFIGURED)  # SystemExit would be a fatal error this early
        if message.topic == AFTERWARDS:  # or it would wait for the other nodes
            for name in [name for name in os.environ if name.startswith("PET_")]:
                del os.environ[name]
            del os.environ[TOPOLOGY]
        return
    for warning in launch.fit(topology.shape).warnings:
        tell(GroupWarning("launcher", warning))
    sys.argv[1:] = fitted.argv[len(sys.orig_argv) - len(sys.argv) + 1 :]
    os.environ.update(fitted.variables)
