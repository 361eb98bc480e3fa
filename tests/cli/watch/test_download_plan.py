import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang.watch.outputs.plan import Stored, plan_download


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
