"""What `submit` says of a job before it starts: its cost, and what may go wrong."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.submit.folder import Listing
from batchgang.submit.spec import JobSpec
from batchgang.watch.jobs.checkpoints import chosen_folder
from batchgang_runtime.launchers.scripts import SUFFIXES
from batchgang_runtime.launchers.slurm_flags import SBATCH, split_flags
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.phrases import count, duration
from batchgang_runtime.model.variables import CHECKPOINT_DIR


def checkpoints_warning(cluster: Cluster, file: JobFile, own: str | None) -> str | None:
    if own and cluster.shared == "none":
        return (
            f"cluster {cluster.name} has no /shared, so each node has its own {own}, and neither "
            "another attempt nor --resume will find it. Add a file system under [shared] in "
            "batchgang.toml"
        )
    if own and own in file.links and chosen_folder(file, own) != file.links[own]:
        return (
            f"{own} is a link to {file.links[own]}, but --checkpoints makes it lead to the job's "
            f"checkpoint folder. To keep it, add --env {CHECKPOINT_DIR}={file.links[own]}"
        )
    return None


def describe_gang(fleet: FleetInfo, nodes: int, usd_per_node_hour: float | None) -> str:
    gpus = count(nodes * fleet.gpus, "GPU") if fleet.gpus else "no GPUs"
    facts = [f"{count(nodes, 'node')} of {fleet.instance_type}", gpus]
    facts.append("EFA" if fleet.efas else "TCP")
    if fleet.reservation:
        facts.append("reserved capacity")
    if usd_per_node_hour is not None:
        facts.append(f"${nodes * usd_per_node_hour:,.2f} per hour on demand")
    return f"fleet {fleet.name}: {', '.join(facts)}"


def describe_spares(size: GangSize, usd_per_node_hour: float | None) -> str:
    share = f"{size.spares / size.wanted:.0%} more"
    if usd_per_node_hour is None:
        return f"{count(size.spares, 'spare')} will stand by, and cost {share}"
    return (
        f"{count(size.spares, 'spare')} will stand by, for ${size.spares * usd_per_node_hour:,.2f} "
        f"per hour ({share}): ${size.total * usd_per_node_hour:,.2f} in all"
    )


def describe_hold(
    nodes: int, hold_s: float, limit_s: float | None, usd_per_node_hour: float | None
) -> str:
    """`limit_s` is what --timeout and --max-cost allow the whole job."""
    held_s = min(hold_s, limit_s or hold_s)
    node_hours = nodes * held_s / 3600
    cost = f"{node_hours:.3g} node-hours"
    if usd_per_node_hour is not None:
        cost = f"${max(node_hours * usd_per_node_hour, 0.01):,.2f}"
    how_long = f"for {duration(hold_s)}" if held_s == hold_s else "until its time or money runs out"
    return f"after a failure its nodes are held {how_long}, which costs up to {cost}"


def hold_warning(cluster: Cluster, hold_s: float) -> str | None:
    if not hold_s or cluster.shell_policy:
        return None
    return (
        f"cluster {cluster.name} allows no `batchgang shell`, so --hold-on-failure may be of no "
        "use. Set shell = true under [access] in batchgang.toml, and run `cdk deploy --all`"
    )


def lost_progress_warning(cluster: Cluster, size: GangSize, own: str | None) -> str | None:
    if not size.is_flexible or (own and cluster.shared == "none"):  # which has its own warning
        return None
    if cluster.shared == "none":
        return (
            f"cluster {cluster.name} has no /shared, so a lost node's checkpoints go with it, "
            "unless the script keeps them in S3"
        )
    if not own:
        return (
            "after a lost node the script starts again. Unless it saves to "
            f"${CHECKPOINT_DIR}, /shared or S3, name its checkpoint folder with --checkpoints"
        )
    return None


def command_warnings(spec: JobSpec, listing: Listing, made: Sequence[str] = ()) -> list[str]:
    """For paths that the nodes will not find. The image may hold them, so none is an error.

    `made` are the folders that a node fills before the command starts.
    """
    warnings = []
    for_sbatch = split_flags(spec.command[1:])[1][:1] if spec.command[0] == SBATCH else ()
    for position, word in enumerate(spec.command):
        path = word.partition("=")[2] if word.startswith("-") else word
        if not re.fullmatch(r"[\w./-]{1,200}", path) or not path.strip("./"):
            continue
        is_script = word in for_sbatch or (position <= 1 and path.endswith((".py", *SUFFIXES)))
        if Path(path).is_absolute():
            if Path(path).is_relative_to(listing.root):
                warnings.append(f"{path} is a path on this machine: make it relative")
        elif position == 0 and "/" not in path:
            continue  # found on the PATH
        elif listing.leads_to_a_mount(path) or any(map(Path(path).is_relative_to, made)):
            continue
        elif (is_script or os.path.lexists(listing.root / path)) and not listing.holds(path):
            warnings.append(f"the command names {path}, which is not in the upload")
    return warnings
