"""The check's course on GPU fleets, with everything but the GPU and NCCL real."""

import pytest

from support.fake_gpus import EFA_LOG, P4D, SOCKET_LOG, gpu_node
from support.gang import PRINT_ENVIRONMENT, exit_codes


def run_two(gang, *options, gpus=1, both=None, second=None, env=P4D):
    gang.pretend_gpus(gpus)
    nodes = [both or {}, {"instance": "i-0123456789abcdef0", **(both or {}), **(second or {})}]
    return [
        gang.node(n, 2, PRINT_ENVIRONMENT, *options, env={**env, **gpu_node(gang, n, **nodes[n])})
        for n in range(2)
    ]


def test_efa_is_proved_on_every_gpu_and_training_inherits_it(gang):
    env = {**P4D, "FI_EFA_USE_DEVICE_RDMA": "1", "NCCL_PROTO": "simple", "NCCL_DEBUG": "WARN"}
    runs = run_two(gang, "--per-node", "--procs", "1", gpus=2, env=env)
    assert exit_codes(runs) == [0, 0], runs[0].output
    check = gang.report["check"]
    assert (check["status"], check["transport"], check["ranks"]) == ("passed", "efa", 4)
    assert "nccl over EFA" in runs[0].output
    assert "25 GB/s: 50% of p4d.24xlarge's line rate of 400 Gbit/s" in runs[0].output
    assert "under the expected 25 GB/s" in runs[0].output  # which only warns
    assert "NCCL_PROTO=simple turns AWS's tuner off" in runs[0].output
    [seen] = runs[1].environments
    assert (seen["NCCL_NET"], seen["FI_PROVIDER"]) == ("Libfabric", "efa")
    assert "NCCL_DEBUG_FILE" not in seen
    assert "NCCL INFO" not in runs[0].output


def test_no_evidence_is_unproved_and_never_passed(gang):
    runs = run_two(gang, second={"log": ""})
    assert exit_codes(runs) == [0, 0]
    check = gang.report["check"]
    assert (check["passed"], check["status"], check["transport"]) == (False, "unproved", "unproved")
    assert "warning: EFA is unproved" in runs[0].output
    assert "passed" not in runs[0].output


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({"log": SOCKET_LOG}, "Install it in the image, not the AMI"),
        ({"log": EFA_LOG.replace("4 nics", "1 nics")}, "NCCL uses 1 of 4 EFAs"),
        ({"efas": 0}, "0 of 4 EFA devices are visible"),
        ({"gpus": [{"ecc": 2}]}, "GPU 0 has uncorrected ECC errors"),
    ],
    ids=["tcp", "one card", "no devices", "ecc"],
)
def test_one_bad_node_is_named_with_the_way_to_retire_it(gang, second, said):
    runs = run_two(gang, second=second)
    assert exit_codes(runs) == [75, 75]
    assert gang.blame == ("bad_node", 75, [(1, None)])
    assert said in runs[0].verdict
    assert "node 1 (127.0.0.1, i-0123456789abcdef0)" in runs[0].verdict
    assert "terminate-instances --instance-ids i-0123456789abcdef0" in runs[0].verdict
    assert not runs[0].environments


def test_efa_that_fails_to_start_everywhere_is_not_retried_though_one_node_is_first(gang):
    log = "NCCL WARN NET/OFI Failed to find CUDA Runtime library: libcudart.so\n"
    fail = "raise RuntimeError('ncclInvalidUsage')"
    late = (
        "os.environ['WORLD_SIZE'] == '1' or time.sleep(600)\n"
        f"pathlib.Path(os.environ['NCCL_DEBUG_FILE']).write_text({log!r})\n{fail}"
    )
    runs = run_two(gang, both={"log": log, "on_open": fail}, second={"log": "", "on_open": late})
    assert exit_codes(runs) == [78, 78]
    assert "cannot load libcudart.so" in runs[0].verdict


def test_the_node_that_complains_of_a_deaf_peer_is_not_blamed(gang):
    gang.pretend_gpus(1)
    deaf = "raise RuntimeError('ncclSystemError: socketStartConnect: Connection refused')"
    runs = []
    for n in range(3):
        log = EFA_LOG + ("NET/OFI Request completed. Unresponsive receiver" if n == 0 else "")
        env = gpu_node(gang, n, log=log, on_open=deaf if n == 2 else "")
        runs.append(gang.node(n, 3, PRINT_ENVIRONMENT, env={**P4D, **env}))
    assert exit_codes(runs) == [75] * 3
    assert gang.blame == ("bad_node", 75, [(2, None)])
    assert "as seen from node 0" in runs[0].verdict


def test_a_node_that_lacks_a_gpu_of_its_type_is_a_bad_node(gang):
    gang.pretend_gpus(7)
    run = gang.single(PRINT_ENVIRONMENT, env={"BATCHGANG_EXPECTED_GPUS": "8"})
    assert run.wait() == 75
    assert "7 of the 8 GPUs" in run.verdict
