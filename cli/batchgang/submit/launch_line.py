"""Settles a launch line or a script before anything is sent.

A node learns its command only after it has joined, and by then it must know whether the command
runs once per node, and with how many processes.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from batchgang.notices import Notices
from batchgang.submit.features import Features, lacks
from batchgang.submit.folder import Listing
from batchgang.submit.spec import JobSpec
from batchgang_runtime.launchers.accelerate import ACCELERATE, default_config_file
from batchgang_runtime.launchers.front_ends import front_end_in
from batchgang_runtime.launchers.launcher import MOST_FILE_BYTES, Surroundings
from batchgang_runtime.launchers.preview import preview
from batchgang_runtime.launchers.recognise import Launch, recognise
from batchgang_runtime.launchers.scripts import read_script
from batchgang_runtime.launchers.slurm_allocation import is_for_slurm
from batchgang_runtime.launchers.start import options_for
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import VARIABLES, resolve_options
from batchgang_runtime.system.gpus import interpret_gpus
from batchgang_runtime.system.network.interfaces import LOOPBACK


@dataclass(frozen=True)
class Upload(Surroundings):
    """Of this machine's files, the nodes will see only the uploaded ones."""

    listing: Listing | None = None

    def read(self, name: str, most_bytes: int = MOST_FILE_BYTES) -> str | None:
        if self.listing is None or Path(name).is_absolute() or not self.listing.holds(name):
            return None
        return super().read(name, most_bytes)


def settle_launch_line(
    spec: JobSpec, fleet_gpus: int, upload: Upload, features: Features, notices: Notices
) -> JobSpec:
    """Returns the job with the options that its launcher needs. Raises ConfigError."""
    options = resolve_options({}, spec.variables)
    gpus = 0
    with contextlib.suppress(ConfigError):  # CUDA_VISIBLE_DEVICES hides them all
        gpus = len(interpret_gpus(None, fleet_gpus, spec.env).ids)

    launch = recognise(spec.command, upload)
    if launch is None:
        return _settle_script(
            spec, Shape(spec.nodes, gpus, options.procs), upload, features, notices
        )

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


def _settle_script(
    spec: JobSpec, shape: Shape, upload: Upload, features: Features, notices: Notices
) -> JobSpec:
    options = resolve_options({}, spec.variables)
    script = read_script(spec.command, upload)
    if not options_for(spec.command, options, shape.nodes, shape.gpus, upload).starts_launcher:
        for notice in preview(spec.command, shape, upload).of_slurm if is_for_slurm(script) else ():
            notices.say(notice)
        return spec
    # An older image has always run a lone rank's script, launcher and all.
    is_a_lone_rank = shape.nodes * (shape.procs or shape.gpus or 1) == 1
    is_plain = not (options.starts_launcher or is_for_slurm(script) or front_end_in(spec.command))
    if is_a_lone_rank and is_plain and (features is None or lacks(features, "starts_launcher")):
        return spec
    found = preview(spec.command, shape, upload)
    notices.say("the command will run once per node, and what it launches gets the job's topology")
    for notice in (*found.of_slurm, *found.corrections):
        notices.say(notice)
    for warning in found.warnings:
        notices.warn(warning)
    chosen = dict.fromkeys((VARIABLES["per_node"], VARIABLES["starts_launcher"]), "1")
    return replace(spec, variables={**spec.variables, **chosen})
