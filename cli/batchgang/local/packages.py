"""A job's packages: one installation for all the nodes, which goes when the job ends."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from batchgang_runtime.agent.packages.install import install_packages
from batchgang_runtime.launchers.pythons import pythons_for
from batchgang_runtime.launchers.uv_run import Packages
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now

# With one of these, pip would install somewhere of the user's.
_PIP_DESTINATIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON")


async def install(
    program: Program,
    packages: Packages,
    *,
    command: Sequence[str],
    environ: Mapping[str, str],
    folder: Path,
    overlay: Path,
    timeout_s: float,
) -> dict[str, str]:
    """Installs from `folder`. Returns the variables under which the packages are found.

    Raises TransferError if that fails.
    """
    environ = {name: value for name, value in environ.items() if name not in _PIP_DESTINATIONS}
    say = program.console.say
    say(f"installing {packages} beside your packages, which stay as they are")
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        where = pythons_for(command, environ)[0], packages, overlay, environ
        return await install_packages(program.children, *where, now() + timeout_s, say)
