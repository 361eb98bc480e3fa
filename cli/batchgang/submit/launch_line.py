"""Settles a launch line before anything is sent.

A node learns its command only after it has joined, and by then it must know whether the command
runs once per node, and with how many processes.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from batchgang.notices import Notices
from batchgang.submit.folder import Listing
from batchgang.submit.spec import JobSpec
from batchgang_runtime.launchers.accelerate import ACCELERATE, default_config_file
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import Launch, recognise
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import VARIABLES, resolve_options
from batchgang_runtime.system.gpus import interpret_gpus
from batchgang_runtime.system.network.interfaces import LOOPBACK


@dataclass(frozen=True)
class _Upload(Surroundings):
    """Of this machine's files, the nodes will see only the uploaded ones."""

    listing: Listing | None = None

    def read(self, name: str) -> str | None:
        if self.listing is None or Path(name).is_absolute() or not self.listing.holds(name):
            return None
        return super().read(name)


def settle_launch_line(
    spec: JobSpec, fleet_gpus: int, listing: Listing | None, notices: Notices
) -> JobSpec:
    """Returns the job with the options that its launcher needs. Raises ConfigError."""
    options = resolve_options({}, spec.variables)
    upload = _Upload(spec.env, listing.root if listing else Path(), listing)
    gpus = 0
    with contextlib.suppress(ConfigError):  # CUDA_VISIBLE_DEVICES hides them all
        gpus = len(interpret_gpus(None, fleet_gpus, spec.env).ids)

    launch = recognise(spec.command, upload)
    if launch is None:
        several = spec.nodes * (options.procs or gpus or 1) > 1
        if several and not options.per_node and (hidden := _hidden_launch(spec.command, upload)):
            notices.warn(
                f"the command seems to start {hidden.launcher.name}. If it does, the job will be "
                "stopped, as that would happen once per rank: add --per-node"
            )
        return spec

    fit = launch.fit(Shape(spec.nodes, gpus, options.procs))
    trial = Topology(spec.nodes, 0, fit.procs or gpus or 1, gpus, LOOPBACK, 0, "")
    # For its refusals only: each node fits the line to its own place.
    launch.launcher.fit(launch.line, replace(trial, local_rank_arg=options.local_rank_arg), upload)
    notices.say(f"{launch.launcher.name} will run once per node, with the job's topology")
    for correction in fit.corrections:
        notices.say(correction)
    for warning in (*fit.warnings, *_left_behind(launch)):
        notices.warn(warning)
    procs = {VARIABLES["procs"]: str(fit.procs)} if fit.procs else {}
    return replace(spec, variables={**spec.variables, VARIABLES["per_node"]: "1", **procs})


def _left_behind(launch: Launch) -> Iterator[str]:
    if launch.launcher is ACCELERATE and not launch.line.flag("config_file"):
        file = default_config_file(os.environ)
        if Surroundings({}).read(file):
            yield f"{file} stays on this machine: copy it into the folder and pass --config_file"


def _hidden_launch(command: Sequence[str], upload: _Upload) -> Launch | None:
    """A guess, from the lines of `sh -c TEXT` or of an uploaded script."""
    for word in command[:3]:
        text = (upload.read(word) if word.endswith(".sh") else word) or ""
        for line in text.replace("\\\n", " ").replace("&&", "\n").splitlines():
            with contextlib.suppress(ValueError):  # a quote that spans lines
                words = shlex.split(line.strip().removeprefix("exec "), comments=True)
                if launch := recognise(["env", *words], upload):
                    return launch
    return None
