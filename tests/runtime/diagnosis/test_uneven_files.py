import pytest

from batchgang_runtime.diagnosis.blame import decide
from batchgang_runtime.diagnosis.events import RankExit
from batchgang_runtime.diagnosis.uneven_files import paths_in_error, uneven_files_note
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import Cause, Culprit, Outcome, Verdict
from batchgang_runtime.protocol.control import Exited
from batchgang_runtime.system.file_survey import look_at_files


def nodes_with(tmp_path, paths, *trees):
    seen = {}
    for node, names in enumerate(trees):
        (folder := tmp_path / str(node)).mkdir()
        for name in names.split():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        seen[node] = look_at_files(folder, paths, since=0)
    return seen


LACKS = "Node 1 does not have {}, which node 0 has."


@pytest.mark.parametrize(
    ("error", "trees", "said"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ckpt'", ("ckpt", ""),
         LACKS.format("ckpt")),
        ("cat: ckpt: No such file or directory", ("ckpt", ""), LACKS.format("ckpt")),
        ("OSError: cannot open /run/1/out/a.pt.", ("out/a.pt", ""), LACKS.format("out/a.pt")),
        ("OSError: no config.json in ./final", ("final/config.json", ""), LACKS.format("final")),
        (
            "ValueError: Can't find a valid checkpoint at out/checkpoint-2",
            ("out/checkpoint-2/model out/checkpoint-2/rng_0", "out/checkpoint-2/rng_1"),
            "Node 1 has only a part of out/checkpoint-2, which node 0 has.",
        ),
        ("FileNotFoundError: 'data.bin'", ("out/a", ""), None),  # no node has it
        ("TimeoutError: timed out", ("out/a", ""), None),
        ("PermissionError: 'ckpt'", ("ckpt", "ckpt"), None),
    ],
)  # fmt: skip
def test_a_rank_that_lacks_what_its_error_names(tmp_path, error, trees, said):
    events = [RankExit(1, 1, 1, Exited(0, 1, False, False, "", error, False, False, 0))]
    verdict = decide(events, Layout.main_first(2, 0, 1))
    paths = paths_in_error(verdict, events, {1: "/run/1"})
    note = uneven_files_note(verdict, nodes_with(tmp_path, paths, *trees))
    assert (note and note.text.partition(" Each node")[0]) == said


@pytest.mark.parametrize(
    ("culprits", "trees", "said"),
    [
        ([1, 2], ("checkpoints/1/shard", "", ""), "wrote checkpoints only on node 0"),
        ([0], ("ready", "", ""), "wrote ready only on node 0"),
        ([1, 2], ("out/rng_0 out/meta", "out/rng_1", "out/rng_2"), "--checkpoints out,"),
        ([2], ("out/model", "", ""), None),  # node 1 lacks it too, and is in step
        ([1, 2], ("train.log wandb/run/x lightning_logs/y", "", ""), None),
        ([2], ("shard-0", "shard-1", "shard-2"), None),
        ([], ("out/model", "", ""), None),
    ],
)
def test_a_hang_between_the_nodes_that_have_a_file_and_those_that_lack_it(
    tmp_path, culprits, trees, said
):
    blamed = tuple(Culprit(node, node) for node in culprits)
    verdict = Verdict(Outcome.HUNG, 124, "", blamed, cause=Cause.HANG)
    note = uneven_files_note(verdict, nodes_with(tmp_path, (), *trees))
    assert said in note.text if said else note is None


def test_a_node_with_too_many_files_to_list_is_not_said_to_lack_one(tmp_path):
    many = " ".join(f"a{'b' * n}" for n in range(101))
    verdict = Verdict(Outcome.HUNG, 124, "", (Culprit(1, 1),), cause=Cause.HANG)
    assert uneven_files_note(verdict, nodes_with(tmp_path, (), many, many)) is None
