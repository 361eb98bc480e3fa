import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.model import batch
from batchgang_runtime.model.batch import Identity, read_identity
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.system.gpus import interpret_gpus
from batchgang_runtime.system.network.interfaces import (
    Interface,
    interface_holding,
    interface_variables,
    ipv4_of_sockaddr,
)

CHILD = {
    batch.NUM_NODES: "4",
    batch.NODE_INDEX: "0",
    batch.MAIN_NODE_INDEX: "2",
    batch.MAIN_ADDRESS: "127.0.0.5",
    batch.JOB_ID: "abc#0",
    batch.ATTEMPT: "2",
}
TWO_GPUS = (
    0,
    "GPU 0: A100 (UUID: GPU-aa)\n  MIG 1g Device 0: (UUID: MIG-x)\nGPU 1: A100 (UUID: GPU-bb)",
)


def test_a_child_reads_its_identity():
    assert read_identity(CHILD) == Identity(4, 0, 2, "127.0.0.5", "abc", 2)


@pytest.mark.parametrize("name", batch.MULTI_NODE_VARIABLES)
def test_a_missing_variable_is_named(name):
    with pytest.raises(ConfigError, match=f"^{name} is not set"):
        read_identity({key: value for key, value in CHILD.items() if key != name})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (batch.NUM_NODES, ["", "0", "-1", "two", "2.0", "1_0", "\u0664", "9" * 5000]),
        (batch.NODE_INDEX, ["4", "-1", ""]),
        (batch.MAIN_NODE_INDEX, ["4", "x"]),
        (batch.MAIN_ADDRESS, ["", "localhost", "127.0.0", "::1", "0.0.0.0", "127.0.0.1:80"]),
        (batch.ATTEMPT, ["first"]),
        (batch.TOKEN, ["x" * 5000]),
    ],
)
def test_a_malformed_variable_is_named(name, values):
    for value in values:
        with pytest.raises(ConfigError, match=f"^{name} "):
            read_identity({**CHILD, name: value})


@given(st.integers(1, 12), st.integers(0, 11), st.integers(1, 8))
def test_every_rank_has_one_node_and_main_has_rank_0(nodes, main, procs):
    layout = Layout.main_first(nodes, main % nodes, procs)
    order = sorted(range(nodes), key=lambda node: node != layout.main_node)
    assert [rank for node in order for rank in layout.ranks(node)] == list(range(nodes * procs))
    assert all(layout.node_of(rank) == node for node in order for rank in layout.ranks(node))


@pytest.mark.parametrize(
    ("listing", "device_files", "environ", "ids"),
    [
        (None, 0, {"NVIDIA_VISIBLE_DEVICES": "all"}, ()),
        (None, 0, {"CUDA_VISIBLE_DEVICES": "0,1"}, ()),
        (None, 2, {}, ("0", "1")),
        ((6, "No devices were found"), 0, {}, ()),
        (TWO_GPUS, 8, {}, ("0", "1")),
        (TWO_GPUS, 2, {"CUDA_VISIBLE_DEVICES": "1, 5,0"}, ("1",)),
        (TWO_GPUS, 2, {"CUDA_VISIBLE_DEVICES": "0,-1,1"}, ("0",)),
        (TWO_GPUS, 2, {"CUDA_VISIBLE_DEVICES": "GPU-bb"}, ("GPU-bb",)),
    ],
)
def test_visible_gpus(listing, device_files, environ, ids):
    gpus = interpret_gpus(listing, device_files, environ)
    assert (gpus.ids, gpus.fault) == (ids, "")


@pytest.mark.parametrize(
    ("listing", "device_files", "environ", "said"),
    [
        ((None, ""), 0, {}, "no answer"),
        ((6, "No devices were found"), 1, {}, "No devices were found"),
        (None, 0, {"NVIDIA_VISIBLE_DEVICES": "GPU-aa"}, "none is present"),
    ],
)
def test_gpus_that_should_be_there_are_a_fault(listing, device_files, environ, said):
    assert said in interpret_gpus(listing, device_files, environ).fault


def test_the_interface_is_the_one_that_holds_our_address():
    known = [Interface("lo", "127.0.0.1"), Interface("ecs-eth0", "169.254.172.2")]
    known.append(Interface("eth0", "192.0.2.5"))
    assert interface_holding("127.0.0.7", known).name == "lo"
    assert interface_holding("192.0.2.6", known) is None
    pins = interface_variables(interface_holding("192.0.2.5", known), {"GLOO_SOCKET_IFNAME": ""})
    assert pins == {"NCCL_SOCKET_IFNAME": "=eth0", "GLOO_SOCKET_IFNAME": "eth0"}


def test_macos_socket_addresses_start_with_a_length():
    assert ipv4_of_sockaddr(bytes([16, 2, 0, 0, 127, 0, 0, 1]), "darwin") == "127.0.0.1"
    assert ipv4_of_sockaddr(bytes([28, 30, 0, 0, 0, 0, 0, 0]), "darwin") is None


@pytest.mark.parametrize("mask", ["7", "all", "0;1"])
def test_a_mask_that_hides_every_gpu_by_mistake_is_refused(mask):
    with pytest.raises(ConfigError, match="selects none of the 2 GPUs"):
        interpret_gpus(TWO_GPUS, 2, {"CUDA_VISIBLE_DEVICES": mask})
