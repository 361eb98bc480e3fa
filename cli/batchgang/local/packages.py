"""--requirements: one installation for all the nodes, which goes when the job ends."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from batchgang_runtime.agent.requirements import install_requirements
from batchgang_runtime.launchers.pythons import pythons_for
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.system.processes.capture import capture
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now

# With one of these, pip would install somewhere of the user's.
_PIP_DESTINATIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON")
_FIND_PIP = "import importlib.util, sys; sys.exit(0 if importlib.util.find_spec('pip') else 3)"


async def install(
    program: Program,
    file: str,
    *,
    command: Sequence[str],
    environ: Mapping[str, str],
    folder: Path,
    overlay: Path,
    timeout_s: float,
) -> dict[str, str]:
    """Runs pip in `folder`. Returns the variables under which the packages are found.

    Raises TransferError if pip fails.
    """
    environ = {name: value for name, value in environ.items() if name not in _PIP_DESTINATIONS}
    deadline, before = now() + timeout_s, Path.cwd()
    program.console.say(f"installing {file} beside your packages, which stay as they are")
    os.chdir(folder)
    try:
        python = pythons_for(command, environ)[0]
        code, _ = await capture(program.children, [python, "-c", _FIND_PIP], environ, timeout_s)
        if code == 3:
            raise ConfigError(
                f"--requirements needs pip, which {python} does not have",
                f"Add it with: {python} -m ensurepip",
            )
        return await install_requirements(
            program.children, python, file, overlay, environ, deadline
        )
    finally:
        os.chdir(before)
