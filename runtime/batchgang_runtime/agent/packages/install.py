"""Installs a job's packages beside the image's, which stay as they are."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from batchgang_runtime.agent.packages import uv_arguments
from batchgang_runtime.diagnosis.pip_errors import is_a_network_fault, is_about_held_packages
from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.launchers.front_ends import PROGRAMS
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import LAUNCHER_PROGRAMS
from batchgang_runtime.launchers.uv_run import LOCK, PYPROJECT, Packages
from batchgang_runtime.model.held_packages import UV_CACHE, other_torch_advice
from batchgang_runtime.model.phrases import describe_exit, shorten
from batchgang_runtime.model.variables import SCRATCH_DIR
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.processes.capture import capture
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.scripts import OVERLAY_WORKER, SCRIPT_TOOLS
from batchgang_runtime.system.tasks import now

RETRY_PAUSES_S = (5.0, 20.0)  # beyond the installers' own quick retries
_STUB = "batchgang-stub"
_MEND = "Mend the file, or put the packages in the image."


async def install_packages(
    children: Children,
    python: str,
    packages: Packages,
    overlay: Path,
    environ: Mapping[str, str],
    deadline: float,
    say: Callable[[str], None],
) -> dict[str, str]:
    """Returns the variables under which the packages are found. Raises TransferError."""
    installation = _Installation(children, packages, overlay, environ, deadline)
    await installation.make_overlay(python)
    for pause_s in (*RETRY_PAUSES_S, None):
        try:
            await installation.install()
            break
        except TransferError as error:
            if not error.problem.may_pass or pause_s is None or now() + pause_s >= deadline:
                raise
            say(f"{error}; trying again in {pause_s:g} s")
            await asyncio.sleep(pause_s)
    return await installation.finish()


class _Installation:
    """Owns the overlay: an environment that sees the image's packages, and takes the job's."""

    def __init__(
        self,
        children: Children,
        packages: Packages,
        overlay: Path,
        environ: Mapping[str, str],
        deadline: float,
    ) -> None:
        self._children, self._packages, self._overlay = children, packages, overlay.absolute()
        self._environ, self._deadline = environ, deadline
        self._python = str(self._overlay / "bin/python")
        self._constraints, self._pip_log = self._overlay / "held.txt", self._overlay / "pip.log"
        self._held: dict[str, str] = {}
        self._pip_config, self._has_pip = "", False
        self._has_stubs = True  # without them, uv cannot see the image's packages
        places = [environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
        self._uv = shutil.which("uv", path=os.pathsep.join(places))

    async def make_overlay(self, python: str) -> None:
        programs = *LAUNCHER_PROGRAMS, *PROGRAMS
        output = await self._run(python, "-E", OVERLAY_WORKER, str(self._overlay), *programs)
        facts = json.loads(next(each for each in output.splitlines() if each.startswith('{"held"')))
        self._held, self._pip_config, self._has_pip = facts["held"], facts["pip"], facts["has_pip"]
        self._constraints.write_text("\n".join(uv_arguments.constraints_for(self._held)))

    async def install(self) -> None:
        """Tries uv and then pip, which reads more kinds of file and skips an index that is down.

        It may be called again after a failure. Once pip has taken over, uv is not tried again.
        """
        packages = self._packages
        if not self._uv and packages.needs_uv:
            await self._with_pip("uv")
            self._uv = str(self._overlay / "bin/uv")
        if self._uv and self._has_stubs:
            try:
                await self._with_uv(self._uv)
                return
            except TransferError as error:
                is_final = is_about_held_packages(error.problem.evidence, self._held)
                if packages.needs_uv or not self._has_pip or is_final or now() >= self._deadline:
                    raise
        await self._remove_stubs()
        await self._with_pip("--requirement", packages.file or "")

    async def finish(self) -> dict[str, str]:
        await self._remove_stubs()
        [folder] = self._overlay.glob("lib/*/site-packages")
        # A constraint lets another build of the same version through, as from a URL.
        names = (
            each.name.partition("-")[0].replace("_", "-") for each in folder.glob("*.dist-info")
        )
        if brought := [name for name in names if name in self._held]:
            summary = f"{self._packages} would replace the image's {' and '.join(brought)}"
            raise TransferError(Problem(summary, other_torch_advice(self._held)))

        def prepended(name: str, first: Path) -> str:
            return os.pathsep.join(filter(None, [str(first), self._environ.get(name)]))

        # PYTHONPATH is for other programs whose #! line names the image's Python.
        variables = {
            "PATH": prepended("PATH", self._overlay / "bin"),
            "PYTHONPATH": prepended("PYTHONPATH", folder),
        }
        if self._uv:
            await run_with_timeout(partial(self._offer_uv, self._uv))
        return variables

    def _offer_uv(self, uv: str) -> None:
        """A script's `uv run` must not build an environment with a torch of its own."""
        own, words = self._overlay / "bin/uv", [uv]
        if own.exists():  # pip has put it there
            words = [str(own.rename(own.with_name("real-uv")))]
        if self._packages.for_later_uv_runs:
            words = [sys.executable, "-I", "-S", SCRIPT_TOOLS, "uv", *words]
        own.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        own.chmod(0o755)

    async def _with_uv(self, uv: str) -> None:
        packages, here = self._packages, Surroundings(self._environ)
        pyproject = (packages.project and here.read(f"{packages.project}/{PYPROJECT}")) or ""
        wishes = "\n".join([pyproject, here.read(packages.file or "") or "", *packages.index_flags])
        install = ["pip", "install", "--quiet", "--python", self._python, *packages.index_flags]
        install += ["--constraints", str(self._constraints)]
        install += uv_arguments.like_pip(self._pip_config, wishes, self._environ)
        if not packages.project and "--index-strategy" not in wishes:
            install.append("--index-strategy=unsafe-best-match")  # as pip chooses
        if packages.project:
            in_project = uv, "--directory", packages.project
            own = uv_arguments.project_arguments(packages, pyproject)
            if Path(packages.project, LOCK).exists():
                export = *in_project, *uv_arguments.export_flags(packages)
                whole, locked = (self._overlay / name for name in ("whole.txt", "locked.txt"))
                await self._run(*export, "--output-file", str(whole))
                await self._run(*export, "--prune", "torch", "--output-file", str(locked))
                own += [
                    "--requirements",
                    str(locked),
                    *uv_arguments.locked_torch(whole.read_text()),
                ]
                own += ["--index-strategy=unsafe-first-match"] * ("--index-strategy" not in wishes)
            await self._run(*in_project, *install, *own)
        if others := [
            *(["--requirements", packages.file] if packages.file else []),
            *packages.added,
        ]:
            await self._run(uv, *install, *others)

    async def _with_pip(self, *arguments: str) -> None:
        if not self._has_pip:
            advice = "Add one of them to that Python, as with: python -m ensurepip"
            raise TransferError(Problem(f"installing {self._packages} needs uv or pip", advice))
        quiet = [
            "--quiet",
            "--disable-pip-version-check",
            "--no-input",
            "--log",
            str(self._pip_log),
        ]
        held = "--constraint", str(self._constraints)
        # pip appends to its log, and an earlier try's outage must not explain this one's failure.
        await run_with_timeout(partial(self._pip_log.unlink, missing_ok=True))
        await self._run(self._python, "-m", "pip", "install", *quiet, *held, *arguments)

    async def _remove_stubs(self) -> None:
        def remove() -> None:
            for installer in self._overlay.glob("lib/*/site-packages/*.dist-info/INSTALLER"):
                if installer.read_text() == _STUB:
                    shutil.rmtree(installer.parent)

        self._has_stubs = False
        await run_with_timeout(remove)

    async def _run(self, *argv: str) -> str:
        environ = {"UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1", **self._environ}
        if scratch := environ.get(SCRATCH_DIR):
            environ.setdefault("UV_CACHE_DIR", f"{scratch}/{UV_CACHE}")
        code, output = await capture(self._children, argv, environ, self._deadline - now())
        if code != 0:
            raise TransferError(await self._problem(code, output))
        return output

    async def _problem(self, code: int | None, output: str) -> Problem:
        def read_log() -> str:  # only there does pip say why it passed over an index
            with self._pip_log.open(encoding="utf-8", errors="replace") as lines:
                return "".join(line for line in lines if "Could not fetch URL" in line)

        passed_over, may_pass = "", False
        with contextlib.suppress(OSError):
            passed_over = await run_with_timeout(read_log)
        if code is None:
            how, may_pass = "ran out of --transfer-timeout", True
            advice = "If it is only slow, raise that, or put the packages in the image."
        elif may_pass := is_a_network_fault(output, passed_over):
            how = "failed, as a server could not be reached"
            advice = "Check the index's address and the node's route to it."
        elif is_about_held_packages(output, self._held):
            kept = " and ".join(f"{name} {version}" for name, version in self._held.items())
            how, advice = f"would replace the image's {kept}", other_torch_advice(self._held)
        else:
            how, advice = describe_exit(code), _MEND
        # An installer fills in ${NAME} and then quotes the line.
        evidence = shorten(without_secrets(output, self._environ, os.environ), 4000)
        return Problem(f"installing {self._packages} {how}", advice, evidence, may_pass)
