"""`srun`, `scontrol` and `uv` for a script on a node. Usage: script_tools.py NAME ARGUMENT...

It is started by path in an isolated Python, so no probe runs in it.
"""

import os
import sys
from pathlib import Path


def uv(real_uv: str, *arguments: str) -> int:
    """The node has installed what `uv run` asks for, beside the image's torch."""
    from batchgang_runtime.launchers.uv_run import without_uv_run

    program, *rest = without_uv_run(["uv", *arguments])
    try:
        os.execvp(real_uv if program == "uv" else program, [program, *rest])
    except OSError as error:
        print(f"uv run: {program}: {error.strerror}", file=sys.stderr)
        return 127


def main(name: str, *arguments: str) -> int:
    sys.path.append(str(Path(__file__).parents[2]))
    if name == "uv":
        return uv(*arguments)
    from batchgang_runtime.in_rank.slurm import scontrol, srun

    return {"srun": srun, "scontrol": scontrol}[name](list(arguments))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
