"""Which of a node's files are outputs."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.model.output_keys import key_of, read_key
from batchgang_runtime.model.output_plan import OutputPlan, Source, WorkingFolder
from batchgang_runtime.workers.s3.scan import scan_outputs, write_baseline


def write(folder, names, text="x"):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def work(tmp_path):
    write(tmp_path / "code", "train.py conf/a.yaml conf/b.yaml from_setup/tool .env")
    return tmp_path / "code"


def started(work, *sources, limit=1000, **more):
    folder = WorkingFolder(str(work), str(work.parent / "baseline"), limit, (str(work / "hf"),))
    plan = OutputPlan(sources, folder, **more)
    write_baseline(plan.to_json())
    return plan


def behind(scan):
    return {each.reason: each.largest for each in scan.left_behind}


def test_only_what_the_job_made_or_changed_comes_back(work):
    plan = started(work)
    write(work, "out/model.pt conf/a.yaml env/own_package.py", "new")
    (work / "train.py").read_text()
    os.link(work / "from_setup/tool", work.parent / "another job's link")
    scan = scan_outputs(plan)
    assert set(scan.files) == {"out/model.pt", "conf/a.yaml", "env/own_package.py"}
    assert (scan.left_behind, scan.faults, scan.is_whole) == ([], {}, True)


def test_caches_and_environments_stay_in_silence_and_credentials_by_name(work):
    plan = started(work, skipped=(str(work / "staged"),))
    write(work, "__pycache__/a.pyc .cache/x hf/hub/y c/models--a--b/z t/CACHEDIR.TAG t/u .git/HEAD")
    write(work, "env/pyvenv.cfg env/bin/python staged/part-0 out/id_rsa .aws/credentials out/log")
    scan = scan_outputs(plan)
    assert set(scan.files) == {"out/log"}
    assert behind(scan) == {"credentials": (".aws", "out/id_rsa")}


def test_over_the_limit_the_newest_files_come_first_and_the_rest_are_named(work):
    plan = started(work, limit=25)
    for age, name in enumerate(["final", "step-3", "step-2", "step-1"]):
        write(work, name, "x" * 10)
        os.utime(work / name, (100 - age, 100 - age))
    scan = scan_outputs(plan)
    assert set(scan.files) == {"final", "step-3"}
    [left] = scan.left_behind
    assert (left.reason, left.files, left.size_bytes) == ("over-the-limit", 2, 20)


def test_what_is_named_has_no_limit_and_no_exceptions(work):
    plan = started(
        work, Source(str(work / "out"), "out"), Source(str(work / "a.key"), "a.key"), limit=1
    )
    write(work, "out/.cache/x out/rng.key a.key", "more than the limit")
    scan = scan_outputs(plan)
    assert set(scan.files) == {"out/.cache/x", "out/rng.key", "a.key"}
    assert all(each.was_asked_for for each in scan.files.values()) and not scan.left_behind


def test_the_output_folder_keeps_its_names_and_hides_no_other_file(work):
    plan = started(work, Source(str(work / "results"), ""))
    write(work, "results/model.pt model.pt")
    paths = {name: Path(each.path) for name, each in scan_outputs(plan).files.items()}
    assert paths == {
        "model.pt": work / "results/model.pt",
        "working-folder/model.pt": work / "model.pt",
    }


@pytest.mark.parametrize("named", [True, False])
def test_links_are_kept_as_links_unless_they_lead_elsewhere(work, named):
    plan = started(work, *[Source(str(work / "out"), "out")] * named)
    write(work, "out/step-2/w")
    links = {"latest": "step-2", "best": work / "out/step-2", "next": "step-3", "far": work.parent}
    for name, target in links.items():
        (work / "out" / name).symlink_to(target)
    scan = scan_outputs(plan)
    assert scan.links == {"out/latest": "step-2", "out/best": "step-2", "out/next": "step-3"}
    assert (set(scan.files), behind(scan)) == ({"out/step-2/w"}, {"outer-link": ("out/far",)})


def test_a_source_that_is_a_link_is_followed_and_its_inner_links_stay_relative(work):
    write(work.parent, "shared/step-2/w")
    (work / "out").symlink_to(work.parent / "shared")
    (work / "out/latest").symlink_to(work.parent / "shared/step-2")
    scan = scan_outputs(started(work, Source(str(work / "out"), "out")))
    assert (set(scan.files), scan.links) == ({"out/step-2/w"}, {"out/latest": "step-2"})


def test_a_pipe_is_no_output_and_a_lost_baseline_loses_no_file(work):
    plan = started(work)
    os.mkfifo(work / "pipe")
    (work.parent / "baseline").unlink()
    assert set(scan_outputs(plan).files) == {
        "train.py",
        "conf/a.yaml",
        "conf/b.yaml",
        "from_setup/tool",
    }


PIECES = [
    b"a",
    b"\xe9",
    b"\\xe9",
    b"%E9",
    b"\n",
    b"\xc3\xa9",
    b".batchgang-name",
    b".batchgang-link",
]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map(b"".join).map(os.fsdecode)


@given(st.lists(NAMES, min_size=1, max_size=3), st.booleans())
def test_every_path_has_a_printable_key_of_its_own(names, is_link):
    key = key_of("/".join(names), is_link=is_link)
    assert key.isprintable() and read_key(key) == (names, is_link)


def test_an_ordinary_path_is_its_own_key():
    assert key_of("out/café 50%+1.pt") == "out/café 50%+1.pt"
