"""Rules about the tree as a whole."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def libraries_loaded_by(*modules):
    code = f"import sys; known = set(sys.modules); import {', '.join(modules)}"
    code += "; print(*sys.modules.keys() - known)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return {name.split(".")[0] for name in done.stdout.split()} - sys.stdlib_module_names


def test_the_supervisor_needs_only_the_standard_library():
    modules = ("batchgang_runtime.node", "batchgang_runtime.coordinator.coordinator")
    assert libraries_loaded_by(*modules) == {"batchgang_runtime"}


def test_the_command_and_the_config_start_without_the_heavy_libraries():
    loaded = libraries_loaded_by("batchgang.main", "batchgang_infra.config.load")
    assert not loaded & {"aws_cdk", "boto3", "torch"}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
