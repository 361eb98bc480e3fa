"""`accelerate launch`. Its flags win over its config file, which therefore needs no edit."""

import contextlib
import json
import os.path
import re
from collections.abc import Mapping

from batchgang_runtime.launchers.claims import Claim, Claims, claim_of
from batchgang_runtime.launchers.command_words import local_rank_flag
from batchgang_runtime.launchers.launcher import (
    Fitted,
    Launcher,
    Surroundings,
    elastic_script_flags,
)
from batchgang_runtime.launchers.line import Grammar, Line
from batchgang_runtime.launchers.topology import Topology
from batchgang_runtime.model.errors import ConfigError

_REPLACED = (
    "num_machines",
    "num_processes",
    "machine_rank",
    "main_process_ip",
    "main_process_port",
    "rdzv_backend",
    "gpu_ids",
    "deepspeed_multinode_launcher",
)
# Without one of these, as a flag or as the config's type, it starts a single process.
_ENGINES = {"use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "use_megatron_lm": "MEGATRON_LM"}
_GRAMMAR = Grammar(
    switches=(
        *_ENGINES,
        *("cpu", "multi_gpu", "tpu", "module", "no_python", "quiet", "debug", "same_network"),
        *("enable_cpu_affinity", "use_parallelism_config", "downcast_bf16"),
        *("dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"),
        *("tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "fp8_use_autocast_during_eval"),
    ),
    known_values=(*_REPLACED, "config_file", "max_restarts"),
    aliases={"m": "module", "q": "quiet"},
    abbreviations=False,
)
_YAML_SCALAR = re.compile(r"""^["']?(\w+)["']?[ \t]*:[ \t]+["']?([^\s#'"]+)""", re.MULTILINE)


def default_config_file(environ: Mapping[str, str]) -> str:
    cache = environ.get("XDG_CACHE_HOME", "~/.cache")
    path = environ.get("HF_HOME", f"{cache}/huggingface") + "/accelerate/default_config.yaml"
    if path.startswith("~/") and "HOME" in environ:
        return environ["HOME"] + path[1:]
    return os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)


def _settings(line: Line, surroundings: Surroundings) -> dict[str, Claim]:
    """The config file's top-level values, and the flags over them."""
    named = line.flag("config_file")
    path = named.value if named else default_config_file(surroundings.environ)
    text = surroundings.read(path) if named or not line.flag("cpu") else None
    settings = {
        key: Claim(f"{key}={value[:80]} in {path}", value)
        for key, value in _top_level_values(text or "").items()
        if value.lower() not in ("null", "none", "~", "", "-1")
    }
    return settings | {each.name: claim for each in line.flags if (claim := claim_of(each))}


def _top_level_values(text: str) -> dict[str, str]:
    # The runtime has no YAML library, and `accelerate config` writes one plain value a line.
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        return {key: str(value) for key, value in json.loads(text).items()}
    return dict(_YAML_SCALAR.findall(text))


def _value(settings: Mapping[str, Claim], key: str) -> str:
    return settings[key].value.upper() if key in settings else ""


def _claims(line: Line, surroundings: Surroundings) -> Claims:
    settings = _settings(line, surroundings)
    for key, elsewhere in (
        ("tpu", ""),
        ("distributed_type", "XLA"),
        ("compute_environment", "AMAZON_SAGEMAKER"),
    ):
        if key in settings and _value(settings, key) == elsewhere:
            raise ConfigError(
                f"{settings[key].source} would not train on this job's nodes", "Remove it."
            )
    remarks = []
    if _value(settings, "gpu_ids") not in ("", "ALL"):
        remarks.append(f"{settings['gpu_ids'].source}: CUDA_VISIBLE_DEVICES picks the GPUs here")
    return Claims(
        nodes=settings.get("num_machines"),
        node_rank=settings.get("machine_rank"),
        address=settings.get("main_process_ip"),
        total=settings.get("num_processes"),
        remarks=tuple(remarks),
        restarts=settings.get("max_restarts"),
    )


def _fit(line: Line, topology: Topology, surroundings: Surroundings) -> Fitted:
    settings = _settings(line, surroundings)
    flags = [
        f"--num_machines={topology.nodes}",
        f"--num_processes={topology.world_size}",
        f"--machine_rank={topology.node_rank}",
        f"--main_process_ip={topology.master_address}",
        f"--main_process_port={topology.master_port}",
        "--rdzv_backend=static",
        "--gpu_ids=all",
        "--deepspeed_multinode_launcher=standard",  # the default needs ssh
    ]
    if topology.world_size == 1:  # it may then start the script without torch's agent
        style = topology.local_rank_arg
        zero = [local_rank_flag(style, 0)] if style else []
        return Fitted(line.rebuilt(drop=(*_REPLACED, "multi_gpu"), add=flags, script_flags=zero))

    # --cpu starts one process whatever else is said; --multi_gpu starts all, on the CPU too.
    kind = _value(settings, "distributed_type")
    on_cpu = "cpu" in settings or kind == "MULTI_CPU" or _value(settings, "use_cpu") == "TRUE"
    has_engine = any(flag in settings or kind == name for flag, name in _ENGINES.items())
    if not has_engine and kind != "MULTI_GPU" and "multi_gpu" not in settings:
        flags.append("--multi_gpu")
    script_flags = elastic_script_flags(topology)
    argv = line.rebuilt(drop=(*_REPLACED, "cpu"), add=flags, script_flags=script_flags)
    return Fitted(argv, {"ACCELERATE_USE_CPU": "true"} if on_cpu else {})


ACCELERATE = Launcher(
    "accelerate launch",
    _GRAMMAR,
    _claims,
    _fit,
    "--num_machines=$GROUP_WORLD_SIZE --machine_rank=$NODE_RANK --main_process_ip=$MASTER_ADDR, "
    "and all nodes' processes as --num_processes",
)
