import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang.watch.outputs.picks import overview, picked
from batchgang_runtime.model.output_keys import key_of
from batchgang_runtime.model.output_tree import Stored, plan_download, stays_inside


def plan(contents, **options):
    objects = [Stored(f"out/{key}", len(text), text) for key, text in contents.items()]
    placed = plan_download(objects, "out/", **options)
    tree = {"/".join(each.parts): each.source.etag for each in placed}
    assert len(tree) == len(placed)
    return tree


def test_nodes_merge_into_one_tree_and_equal_copies_become_one():
    stored = {"node-0/a/0.pt": "x", "node-1/a/1.pt": "y", "node-0/c": "z", "node-1/c": "z"}
    assert plan({**stored, "node-1/empty-folder/": ""}) == {"a/0.pt": "x", "a/1.pt": "y", "c": "z"}


def test_the_main_nodes_file_keeps_a_contested_name():
    stored = {f"node-{node}/m.tar.gz": str(node) for node in (0, 2, 10)}
    assert plan(stored, main_node=2) == {
        "m.tar.gz": "2",
        "m.node-0.tar.gz": "0",
        "m.node-10.tar.gz": "10",
    }


def test_a_made_up_name_never_takes_a_real_one():
    stored = {"node-0/.log": "a", "node-1/.log": "b", "node-2/.log.node-1": "c"}
    assert plan(stored) == {".log": "a", ".log.node-1": "c", ".log.node-1-2": "b"}


def test_a_file_gives_way_to_a_folder_of_its_name():
    assert plan({"node-0/a": "x", "node-1/a/b": "y"}) == {"a.node-0": "x", "a/b": "y"}


def test_names_that_a_file_system_takes_for_one_are_kept_apart():
    stored = {"node-0/Log": "x", "node-0/log": "y"}
    assert plan(stored) == {"Log": "x", "log": "y"}
    assert plan(stored, ignore_case=True) == {"Log": "x", "log.node-0": "y"}


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("node-0/../../x", "%2E./%2E./x"),
        ("node-0//etc/./x", "etc/%2E/x"),
        ("node-0/..\\x\x1b", "..%5Cx%1B"),
        ("node-0/" + "é" * 200, "é" * 127),
        ("loose.txt", "loose.txt"),
    ],
)
def test_any_key_becomes_a_path_inside_the_folder(key, path):
    assert plan({key: "x"}) == {path: "x"}


NAMES = st.sampled_from(["a", "a.node-1", "A", "..", ".", "", "%2E", "n" * 255, "n" * 256])
KEYS = st.builds("node-{}/{}".format, st.integers(0, 2), st.lists(NAMES, max_size=3).map("/".join))


@given(st.lists(KEYS, unique=True, max_size=12), st.booleans())
def test_no_file_is_lost_and_none_is_in_anothers_way(keys, ignore_case):
    tree = plan({key: str(n) for n, key in enumerate(keys)}, ignore_case=ignore_case)
    assert len(tree) == len(keys)
    for path in tree:
        assert all(name not in ("", ".", "..") and len(name) < 256 for name in path.split("/"))
        assert not any(other.startswith(f"{path}/") for other in tree)


ODD = ["new\nline", "back\\slash", "caf\udce9", "\x1b[31m", "a.batchgang-link", "100%41"]


def test_odd_names_come_back_as_far_as_the_file_system_allows():
    stored = {f"node-0/{key_of(f'{name}/{name}')}": name for name in ODD}
    assert plan(stored) == {f"{name}/{name}": name for name in ODD}
    assert plan(stored, platform="darwin")["caf%E9/caf%E9"] == "caf\udce9"
    assert plan(stored, platform="darwin")["new\nline/new\nline"] == "new\nline"
    assert "back%5Cslash/back%5Cslash" in plan(stored, platform="win32")


@pytest.mark.parametrize(
    ("name", "path"), [("..", "%2E."), ("%2E", "%2E"), ("..%2Fx", "..%2Fx"), ("a%00", "a%00")]
)
def test_an_encoded_name_stays_one_name(name, path):
    assert plan({f"node-0/{name}.batchgang-name/x": "x"}) == {f"{path}/x": "x"}


def test_a_link_gives_way_to_a_folder_and_differs_from_a_file_of_its_bytes():
    stored = {"node-0/a.batchgang-link": "x", "node-1/a/b": "y", "node-2/a": "x"}
    assert plan(stored) == {"a.node-0": "x", "a/b": "y", "a.node-2": "x"}


@pytest.mark.parametrize("target", ["c", "./c/", "../c", "..", "."])
def test_a_link_may_lead_anywhere_in_the_tree(target):
    assert stays_inside(("a", "link"), target)


@pytest.mark.parametrize("target", ["", "/etc", "../..", "../../a", "other/..", "c\0"])
def test_a_link_that_could_lead_out_is_refused(target):
    assert not stays_inside(("a", "link"), target)


PATHS = ["log.json", "out/a.json", "out/final/model.pt", "output.txt", "run[1]/x"]
FILES = plan_download([Stored(f"node-0/{path}", 1, "") for path in PATHS], "")


@pytest.mark.parametrize(
    ("pick", "paths"),
    [
        ("out", PATHS[1:3]),
        ("./out/", PATHS[1:3]),
        ("out/final/model.pt", PATHS[2:3]),
        ("*.json", PATHS[:2]),
        ("**/*.json", PATHS[:2]),
        ("out/fin*", PATHS[2:3]),
        ("run[1]", PATHS[4:]),
        (".", PATHS),
        ("model.pt", []),
        ("", []),
    ],
)
def test_a_pick_is_a_path_a_folder_or_a_glob(pick, paths):
    assert [file.path for file in picked(FILES, [pick])] == paths


def test_a_pick_that_misses_is_shown_the_nearest_folder():
    assert overview(FILES, "out/finl/x") == [("out/a.json", 0), ("out/final/", 1)]
    assert overview(FILES, "/nope")[:2] == [("log.json", 0), ("out/", 2)]
