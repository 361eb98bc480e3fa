"""Installs a job's requirements beside the image's packages, which stay as they are."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from batchgang_runtime.diagnosis.pip_errors import is_a_network_fault
from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.model.phrases import describe_exit, shorten
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.blocking import run_with_timeout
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


async def install_requirements(
    children: Children,
    python: str,
    file: str,
    overlay: Path,
    environ: Mapping[str, str],
    deadline: float,
) -> dict[str, str]:
    """Returns the variables under which the packages are found. Raises TransferError."""
    log = overlay / "pip.log"  # only there does pip say why it passed over an index

    def read_log() -> str:
        with log.open(encoding="utf-8", errors="replace") as lines:
            return "".join(line for line in lines if "Could not fetch URL" in line)

    async def run(*argv: str) -> None:
        code, output = await capture(children, argv, environ, deadline - now())
        if code == 0:
            return
        passed_over = ""
        with contextlib.suppress(OSError):
            passed_over = await run_with_timeout(read_log)
        if code is None:
            how, may_pass = "ran out of --transfer-timeout", True
            advice = "If it is only slow, raise that, or put the packages in the image."
        elif may_pass := is_a_network_fault(output, passed_over):
            how = "failed, as pip could not reach a server"
            advice = "Check the index's address and the node's route to it."
        else:
            how, advice = describe_exit(code), "Mend the file, or put the packages in the image."
        # pip fills in ${NAME} and then quotes the line.
        evidence = shorten(without_secrets(output, environ, os.environ), 4000)
        raise TransferError(Problem(f"installing {file} {how}", advice, evidence, may_pass))

    await run(python, "-E", "-c", _MAKE_OVERLAY, str(overlay))
    [packages] = overlay.glob("lib/*/site-packages")
    quiet = ["--quiet", "--disable-pip-version-check", "--no-input", "--log", str(log)]
    await run(str(overlay / "bin" / "python"), "-m", "pip", "install", *quiet, "-r", file)

    def prepended(name: str, folder: str) -> str:
        return os.pathsep.join(filter(None, [folder, environ.get(name)]))

    # PYTHONPATH is for scripts such as torchrun, whose #! line names the image's Python.
    return {
        "PATH": prepended("PATH", str(overlay / "bin")),
        "PYTHONPATH": prepended("PYTHONPATH", str(packages)),
    }
