"""Installs a job's requirements beside the image's packages, which stay as they are."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from batchgang_runtime.model.phrases import describe_exit, shorten
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.processes.capture import capture
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.tasks import now

# An environment made from inside another does not see that one's packages unless told.
_MAKE_OVERLAY = """
import sys
sys.path[:] = filter(None, sys.path)  # the job's folder; -I would hide the user's packages too
import glob, site, venv
venv.create(sys.argv[1], symlinks=True)
[own] = glob.glob(glob.escape(sys.argv[1]) + "/lib/*/site-packages")
folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
with open(own + "/image.pth", "w") as file:
    file.writelines(f"import site; site.addsitedir({each!r})\\n" for each in folders)
"""
_SHORTEST_SECRET = 4


async def install_requirements(
    children: Children,
    python: str,
    file: str,
    overlay: Path,
    environ: Mapping[str, str],
    deadline: float,
) -> dict[str, str]:
    """Returns the variables under which the packages are found. Raises TransferError."""

    async def run(*argv: str) -> None:
        code, output = await capture(children, argv, environ, deadline - now())
        if code == 0:
            return
        how = "ran out of --transfer-timeout" if code is None else describe_exit(code)
        advice = "Mend the file, or put the packages in the image."
        evidence = shorten(_without_values(output, environ), 4000)
        raise TransferError(Problem(f"installing {file} {how}", advice, evidence))

    await run(python, "-E", "-c", _MAKE_OVERLAY, str(overlay))
    [packages] = overlay.glob("lib/*/site-packages")
    quiet = ["--quiet", "--disable-pip-version-check", "--no-input"]
    await run(str(overlay / "bin" / "python"), "-m", "pip", "install", *quiet, "-r", file)

    def prepended(name: str, folder: str) -> str:
        return os.pathsep.join(filter(None, [folder, environ.get(name)]))

    # PYTHONPATH is for scripts such as torchrun, whose #! line names the image's Python.
    return {
        "PATH": prepended("PATH", str(overlay / "bin")),
        "PYTHONPATH": prepended("PYTHONPATH", str(packages)),
    }


def _without_values(output: str, environ: Mapping[str, str]) -> str:
    """pip fills in ${NAME} and then quotes the line. Any variable of the job may be a secret."""
    added = {name: value for name, value in environ.items() if os.environ.get(name) != value}
    for name, value in sorted(added.items(), key=lambda each: -len(each[1])):
        if len(value) >= _SHORTEST_SECRET:
            for spelling in (value, quote(value), quote(value, safe="")):
                output = output.replace(spelling, f"${{{name}}}")
    return output
