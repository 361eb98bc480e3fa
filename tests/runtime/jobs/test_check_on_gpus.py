"""The check's course on GPU fleets, with everything but the GPU and NCCL real."""

from support import fake_gpus as lines
from support.fake_gpus import P4D, failed_request, gpu_node, logged
from support.gang import NO_CHECK, PRINT_ENVIRONMENT, exit_codes, python

# Its GPU is throttled only after several rounds of work, and then only while the work goes on.
HEAT_UP = """
import pynvml, threading
from batchgang_runtime.workers.check import device
rounds = threading.Semaphore(0)
def ask(gpu, rounds=rounds):
    while rounds.acquire(blocking=False): pass
    return 0x20 * all(rounds.acquire(timeout=30) for _ in range(3))
pynvml.nvmlDeviceGetCurrentClocksEventReasons = ask
device.Device._matmuls = lambda _, rounds=rounds: (lambda: rounds.release() or time.sleep(0.01), 1)
"""


def test_efa_is_proved_on_every_gpu_and_training_inherits_it(gang):
    gang.pretend_gpus(2)
    env = {**P4D, "FI_EFA_USE_DEVICE_RDMA": "1", "NCCL_PROTO": "simple", "NCCL_DEBUG": "WARN"}
    hosts = [{}, {"instance": "i-0123456789abcdef0", "gpus": [{}], "on_open": HEAT_UP}]
    words = PRINT_ENVIRONMENT, "--per-node", "--procs", "1"
    runs = [gang.node(n, 2, *words, env=env | gpu_node(gang, n, **hosts[n])) for n in range(2)]
    assert exit_codes(runs) == [0, 0], runs[0].output
    check = gang.report["check"]
    assert (check["status"], check["transport"], check["ranks"]) == ("passed", "efa", 4)
    assert "nccl over EFA" in runs[0].output
    assert "25 GB/s: 50% of p4d.24xlarge's line rate of 400 Gbit/s" in runs[0].output
    assert "under the expected 25 GB/s" in runs[0].output  # which only warns
    assert "NCCL_PROTO=simple limits the choice of AWS's tuner" in runs[0].output
    assert "node 1 (127.0.0.1, i-0123456789abcdef0): GPU 0 is throttled" in runs[0].output
    [seen] = runs[1].environments
    assert (seen["NCCL_NET"], seen["FI_PROVIDER"]) == ("Libfabric", "efa")
    assert "NCCL_DEBUG_FILE" not in seen
    assert "NCCL INFO" not in runs[0].output
    assert not list(gang.folder.rglob("batchgang-check"))


def test_a_node_reads_its_own_devices_and_gpus(gang):
    gang.pretend_gpus(1)
    host = gpu_node(gang, 0, efas=0, gpus=[{"ecc": 2}], torch=False)
    runs = gang.nodes(2, PRINT_ENVIRONMENT, env=P4D | host)
    assert exit_codes(runs) == [78, 78]
    assert "0 of 4 EFA devices are visible" in runs[0].verdict
    assert "GPU 0 has uncorrected ECC errors" in runs[0].output


def test_a_failed_check_leaves_its_whole_logs_in_the_outputs(gang):
    gang.pretend_gpus(2)
    log = logged(lines.LOADED, lines.NO_CUDA, lines.NO_GIN, lines.NO_NETWORK)
    host = gpu_node(gang, 0, log=log, on_open="raise RuntimeError('invalid usage')", torch=False)
    run = gang.local(2, PRINT_ENVIRONMENT, env=host)
    assert run.wait() == 78
    assert f"NCCL {lines.NO_CUDA}" in run.verdict
    assert "batchgang-check/" in run.verdict
    [kept] = gang.folder.glob("batchgang-runs/*/output/batchgang-check")
    assert str(kept.parent.relative_to(gang.folder)) in run.output
    for node in range(2):  # a slow one fails only in the second trial, alone
        *_, nccl, output = sorted(kept.glob(f"node-{node}/trial-?-gang-local-rank-0.*.log"))
        assert nccl.read_text() == log
        assert "RuntimeError: invalid usage" in output.read_text()


def test_a_rank_whose_log_alone_tells_of_a_silent_peer_is_not_blamed(gang):
    log = failed_request(lines.WAS_CONNECTED)
    code = f"print({log!r}, flush=True); raise RuntimeError('NCCL error: ncclSystemError')"
    run = gang.single(python(code), *NO_CHECK)
    assert run.wait() == 75
    assert (gang.blame, gang.report["cause"]) == (("bad_node", 75, []), "peer_lost")


def test_a_fleet_without_efa_turns_the_images_plugin_off(gang):
    gang.pretend_gpus(1)
    env = {"BATCHGANG_EXPECTED_EFAS": "0", "NCCL_NET_PLUGIN": "ofi"}
    run = gang.single(PRINT_ENVIRONMENT, *NO_CHECK, env=env)
    assert run.wait() == 0
    assert run.environments[0]["NCCL_NET_PLUGIN"] == "none"


def test_an_older_plugin_is_left_for_nccl_to_find(gang):
    gang.pretend_gpus(1)
    (gang.folder / "libnccl-net.so").touch()
    env = {**P4D, "LD_LIBRARY_PATH": str(gang.folder)}
    runs = gang.nodes(2, PRINT_ENVIRONMENT, *NO_CHECK, env=env)
    assert exit_codes(runs) == [0, 0]
    [seen] = runs[1].environments
    assert (seen["NCCL_NET"], seen.get("NCCL_NET_PLUGIN")) == ("Libfabric", None)


def test_a_node_that_lacks_a_gpu_of_its_type_is_a_bad_node(gang):
    gang.pretend_gpus(7)
    run = gang.single(PRINT_ENVIRONMENT, env={"BATCHGANG_EXPECTED_GPUS": "8"})
    assert run.wait() == 75
    assert "7 of the 8 GPUs" in run.verdict
