"""Builds and installs the package as users get it. Nothing here needs a package index."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from pathspec import GitIgnoreSpec

ROOT = Path(__file__).parents[2]


def run(*argv, cwd=None):
    subprocess.run(argv, cwd=cwd, check=True, timeout=200)


def copy_of_project(folder):
    """What a clone would hold if everything were committed."""
    rules = GitIgnoreSpec.from_lines([".git", *(ROOT / ".gitignore").read_text().splitlines()])

    def ignored(parent, names):
        # The slash lets rules for folders match before they are entered.
        return [n for n in names if rules.match_file(f"{Path(parent, n).relative_to(ROOT)}/")]

    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


def wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, copy_of_project(folder))
    return next(folder.glob("*.whl"))


def git_url(folder):
    source = copy_of_project(folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Add all"]):
        run(*git, *words, cwd=source)
    return f"git+{source.as_uri()}"


def borrowing_python(folder, *, without=()):
    """The Python of a new environment that borrows this one's libraries, but not its batchgang."""
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in ("batchgang", *without)):
            (borrowed / entry.name).symlink_to(entry)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (next(folder.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    return folder / "venv/bin/python"


def install(folder, requirement, *, without=()):
    python = borrowing_python(folder, without=without)
    flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    run(python, "-m", "pip", "install", *flags, requirement)
    return folder / "venv/bin/batchgang"
