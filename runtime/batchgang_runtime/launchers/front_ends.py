"""Commands that start a launcher themselves, and what each needs in order to do so. No I/O."""

from collections.abc import Sequence

from batchgang_runtime.launchers.command_words import find_program

_TRL_TRAINERS = ("sft", "dpo", "grpo", "kto", "reward", "rloo", "distillation")
_LLAMA_FACTORY = ("llamafactory-cli", "lmf")
_TRAINING_COMMANDS = {
    "trl": _TRL_TRAINERS,
    "trl.cli": _TRL_TRAINERS,
    "axolotl": ("train",),
    **dict.fromkeys(_LLAMA_FACTORY, ("train",)),
}
PROGRAMS = tuple(name for name in _TRAINING_COMMANDS if "." not in name)


def front_end_in(command: Sequence[str]) -> str | None:
    """Such as `trl sft`."""
    program = find_program(command)
    task = "".join(command[program.arguments_at :][:1])
    return f"{program.name} {task}" if task in _TRAINING_COMMANDS.get(program.name, ()) else None


def front_end_variables(front_end: str, procs: int) -> dict[str, str]:
    """With one GPU a node or none, LLaMA-Factory would train without its launcher."""
    if front_end.partition(" ")[0] in _LLAMA_FACTORY:
        return {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": str(procs)}
    return {}


def is_started_without_a_launcher(script: str) -> bool:
    """With one GPU a node or none, TRL runs its trainer as a plain script."""
    return script.endswith(tuple(f"/trl/scripts/{each}.py" for each in _TRL_TRAINERS))
