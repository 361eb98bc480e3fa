"""A job's installation of a fine-tuning stack beside torch, against pip's. It uses your index.

The image is an environment with only torch, NumPy and pip, which are linked from this one.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from importlib import metadata
from pathlib import Path
from statistics import median

from results import judge, machine, spread

STACK = ("transformers", "datasets", "accelerate", "peft", "trl")
IMAGE = (
    *("pip", "setuptools", "numpy", "torch", "filelock", "fsspec", "jinja2", "markupsafe"),
    *("mpmath", "networkx", "sympy", "typing-extensions"),
)
TARGETS = {"a cold host": 0.5, "a warm host": 0.1}
INSTALL = """
import os, pathlib, sys
from batchgang_runtime.agent.packages.install import install_packages
from batchgang_runtime.launchers.uv_run import Packages
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import succeeded
from batchgang_runtime.system.program import run_program
from batchgang_runtime.system.tasks import now

async def install(program):
    where = sys.argv[1], Packages("stack.txt"), pathlib.Path(sys.argv[2]), os.environ
    await install_packages(program.children, *where, now() + 1800, print)
    return Report(succeeded("installed"))

sys.exit(run_program(install, os.environ))
"""


def make_image(folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for each in map(metadata.distribution, IMAGE):
        for top in {file.parts[0] for file in each.files or ()} - {"..", "__pycache__"}:
            (packages / top).symlink_to(str(each.locate_file(top)))
    return folder / "bin/python"


def timed(argv: list[str], folder: Path) -> float:
    began = time.monotonic()
    environ = {**os.environ, "BATCHGANG_SCRATCH_DIR": str(folder / "scratch")}
    done = subprocess.run(argv, cwd=folder, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.monotonic() - began


def one_round(folder: Path) -> dict[str, float]:
    """pip gets an environment that sees the image's packages, and has no cache, as on a node."""
    python = make_image(folder / "image")
    (folder / "stack.txt").write_text("\n".join(STACK))
    venv.create(folder / "pip", symlinks=True)
    [own], [seen] = (list(folder.glob(f"{each}/lib/*/site-packages")) for each in ("pip", "image"))
    (own / "image.pth").write_text(str(seen))
    pip = [str(folder / "pip/bin/python"), "-m", "pip", "install", "-q", "--no-cache-dir"]
    times = {"pip": timed([*pip, "-r", "stack.txt"], folder)}
    for host in TARGETS:
        times[host] = timed([sys.executable, "-c", INSTALL, str(python), "env"], folder)
        subprocess.run([folder / "env/bin/python", "-c", "import datasets, trl"], check=True)
        shutil.rmtree(folder / "env")
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, targets = [], {}
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder)))
    print(machine())
    print(f"| pip | {spread((each['pip'] for each in rounds), ' s')} |")
    for host, most in TARGETS.items():
        ratios = [each[host] / each["pip"] for each in rounds]
        seconds = spread((each[host] for each in rounds), " s")
        print(f"| {host} | {seconds} | {spread(ratios, 'x')} |")
        targets[f"{host} takes at most {most} of pip's time"] = median(ratios) <= most
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
