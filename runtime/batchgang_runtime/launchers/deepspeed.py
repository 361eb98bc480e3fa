"""`deepspeed`. With --no_ssh it starts only its own node's workers, and host names are labels."""

import re

from batchgang_runtime.launchers.claims import Claim, Claims, claim_of
from batchgang_runtime.launchers.launcher import Fitted, Launcher, Surroundings
from batchgang_runtime.launchers.line import Grammar, Line
from batchgang_runtime.launchers.topology import Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import VISIBLE_DEVICES

_REPLACED = (
    "hostfile",
    "include",
    "num_nodes",
    "num_gpus",
    "node_rank",
    "master_addr",
    "master_port",
)
_GRAMMAR = Grammar(
    switches=(
        *("module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi"),
        *("save_pid", "bind_cores_to_rank", "quiet"),
    ),
    known_values=(*_REPLACED, "exclude", "autotuning"),
    aliases={
        "H": "hostfile",
        "i": "include",
        "e": "exclude",
        "q": "quiet",
        "num_accelerators": "num_gpus",
    },
)
_HOST = re.compile(r"^[ \t]*[^#\s]\S*\s+slots=(\d+)", re.MULTILINE)


def _claims(line: Line, surroundings: Surroundings) -> Claims:
    if flag := line.flag("exclude"):
        raise ConfigError(
            f"{flag} names hosts, but the job's nodes are not known in advance",
            "Remove it. --nodes and --procs set the job's size.",
        )
    if flag := line.flag("autotuning"):
        raise ConfigError(f"{flag} reaches its hosts by ssh", "Tune first, then submit the result.")

    hosts = slots = None
    remarks = []
    if flag := line.flag("hostfile"):
        remarks.append(f"{flag}: a list of the job's own nodes is used")
        if listed := _HOST.findall(surroundings.read(flag.value) or ""):
            hosts = Claim(f"{flag} ({count(len(listed), 'host')})", str(len(listed)))
            slots = Claim(f"{flag} (slots={listed[0]})", listed[0])
    if (flag := line.flag("include")) and flag.value:
        remarks.append(f"{flag}: only its counts are used; {VISIBLE_DEVICES} picks the GPUs")
        picks = [each.partition(":")[2] for each in flag.value.split("@")]
        hosts = Claim(str(flag), str(len(picks)))
        slots = Claim(str(flag), str(len(picks[0].split(",")))) if picks[0] else slots
    return Claims(
        nodes=_stated(line, "num_nodes") or hosts,
        node_rank=_stated(line, "node_rank"),
        address=_stated(line, "master_addr"),
        procs=_stated(line, "num_gpus") or slots,
        remarks=tuple(remarks),
    )


def _stated(line: Line, name: str) -> Claim | None:
    claim = claim_of(line.flag(name))
    return claim if claim and claim.value != "-1" else None  # its way to say "not given"


def _fit(line: Line, topology: Topology, surroundings: Surroundings) -> Fitted:
    if topology.local_rank_arg == "dash":
        raise ConfigError(
            "deepspeed cannot pass --local-rank, only --local_rank",
            "Leave deepspeed out: `--local-rank-arg dash -- python SCRIPT` starts the same ranks.",
        )
    hosts = [f"node{rank}" for rank in range(topology.nodes)]
    hostfile = f"{topology.scratch}/hostfile"
    flags = [
        f"--hostfile={hostfile}",
        "--no_ssh",
        f"--node_rank={topology.node_rank}",
        f"--master_addr={topology.master_address}",
        f"--master_port={topology.master_port}",
    ]
    # It overwrites CUDA_VISIBLE_DEVICES with its slots' numbers, so those must be our GPUs'.
    slots = topology.procs
    visible = surroundings.environ.get(VISIBLE_DEVICES, "").replace(" ", "").split(",")[:slots]
    if len(visible) == slots and all(re.fullmatch("[0-9]{1,3}", each) for each in visible):
        slots = max(map(int, visible)) + 1
        flags.append("--include=" + "@".join(f"{host}:{','.join(visible)}" for host in hosts))
    drop = [*_REPLACED, "no_ssh", *(["no_local_rank"] if topology.local_rank_arg else [])]
    return Fitted(
        line.rebuilt(drop=drop, add=flags),
        {"LOCAL_WORLD_SIZE": str(topology.procs)},  # it sets the other ranks' variables itself
        {hostfile: "".join(f"{host} slots={slots}\n" for host in hosts)},
    )


DEEPSPEED = Launcher(
    "deepspeed",
    _GRAMMAR,
    _claims,
    _fit,
    "--num_nodes=$GROUP_WORLD_SIZE --node_rank=$NODE_RANK --master_addr=$MASTER_ADDR",
)
