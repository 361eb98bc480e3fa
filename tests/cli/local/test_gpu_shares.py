import pytest

from batchgang.local.flags import read_rehearsal
from batchgang.local.plan import divide_gpus, share_gpus
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.system.gpus import Gpus


@pytest.mark.parametrize(
    ("gpus", "procs", "ending"),
    [
        ("", None, "no GPU is visible"),
        ("0", None, "--share-gpu` lets nodes take turns on a GPU"),
        ("0", 2, "--share-gpu` lets nodes take turns on a GPU, with --procs 1 at most"),
    ],
)
def test_the_fall_back_to_the_cpu_names_the_flag_where_it_would_help(gpus, procs, ending):
    shares = divide_gpus(Gpus(tuple(gpus)), 2, procs)
    assert shares.by_node == [(), ()]
    assert shares.notice.startswith("they run on the CPU")
    assert shares.notice.endswith(ending)


@pytest.mark.parametrize(
    ("gpus", "procs", "expected", "take_turns"),
    [
        ("5", None, ["5", "5", "5"], True),
        ("01", None, ["0", "1", "0"], True),
        ("012", 2, ["01", "20", "12"], True),
        ("0123456", None, ["01", "23", "45"], False),
    ],
)
def test_nodes_share_gpus_evenly_and_one_nodes_ranks_never_do(gpus, procs, expected, take_turns):
    shares = share_gpus(Gpus(tuple(gpus)), 3, procs)
    assert list(map("".join, shares.by_node)) == expected
    assert ("speeds mean nothing" in shares.notice) == take_turns


@pytest.mark.parametrize(
    ("gpus", "procs", "said"),
    [
        (Gpus(fault="nvidia-smi -L failed"), None, "needs a GPU, but nvidia-smi -L failed"),
        (Gpus(("0",)), 2, "cannot give 2 ranks of one node a GPU each"),
    ],
)
def test_sharing_never_falls_back_to_the_cpu(gpus, procs, said):
    with pytest.raises(ConfigError, match=said):
        share_gpus(gpus, 2, procs)


def test_one_host_id_for_all_nodes_is_refused():
    with pytest.raises(ConfigError, match="its own NCCL_HOSTID"):
        read_rehearsal({"share_gpu": True, "env": ["NCCL_HOSTID=a"]}, {})
