"""Makes an environment that also sees this Python's packages. Usage: overlay.py FOLDER [PROGRAM...]

It runs in the job's Python, and prints what an installer must know as JSON.

uv looks only at an environment's own folder. So until it is done, that holds a stub of each
package's metadata, which lists no file but its own: replacing one harms nothing.
"""

import json
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

_HELD = re.compile(r"torch|nvidia-nccl(-cu\d+)?")
_FIELDS = ("Name", "Version", "Requires-Python", "Provides-Extra")
_STUB = "batchgang-stub"  # as its INSTALLER, by which the node finds it


def write_stubs(folder: Path) -> dict[str, str]:
    """Returns the packages' versions."""
    versions: dict[str, str] = {}
    for each in metadata.distributions():
        facts = each.metadata
        name = re.sub(r"[-_.]+", "-", facts["Name"] or "").lower() if facts else ""
        if not name or not facts["Version"] or name in versions:
            continue
        versions[name] = facts["Version"]
        lines = [f"{field}: {value}" for field in _FIELDS for value in facts.get_all(field) or ()]
        lines += (
            f"Requires-Dist: {need}"
            for need in facts.get_all("Requires-Dist") or each.requires or ()
        )
        stub = folder / f"{name.replace('-', '_')}-{versions[name]}.dist-info"
        stub.mkdir()
        (stub / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines, ""]), "utf-8")
        (stub / "INSTALLER").write_text(_STUB)
        own = (f"{stub.name}/{file},,\n" for file in ("METADATA", "INSTALLER", "RECORD"))
        (stub / "RECORD").write_text("".join(own))
    return versions


def adopt(program: str, folder: Path) -> None:
    """A launcher's #! line names the image's Python, and its workers would miss new packages."""
    if (found := shutil.which(program)) and re.match(
        rb"#!.*python", Path(found).read_bytes()[:300]
    ):
        words = shlex.join([str(folder / "python"), found])
        (folder / program).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / program).chmod(0o755)


def main(overlay: str, *programs: str) -> None:
    pip = subprocess.Popen(
        [sys.executable, "-E", "-m", "pip", "config", "list"],
        cwd="/",
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    venv.create(overlay, symlinks=True)
    [own] = Path(overlay).glob("lib/*/site-packages")
    # An environment made from inside another does not see that one's packages unless told.
    folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    (own / "image.pth").write_text(
        "".join(f"import site; site.addsitedir({each!r})\n" for each in folders)
    )
    held = {name: version for name, version in write_stubs(own).items() if _HELD.fullmatch(name)}
    for program in programs:
        adopt(program, Path(overlay, "bin"))
    settings = pip.communicate()[0]
    print("\n" + json.dumps({"held": held, "pip": settings, "has_pip": pip.returncode == 0}))


if __name__ == "__main__":
    sys.path[:] = [each for each in sys.path if each != str(Path(__file__).resolve().parent)]
    main(*sys.argv[1:])
