"""What the check makes of the logs and counters of a fleet with EFA."""

import pytest

from batchgang_runtime.diagnosis.exits.known_errors import recognise
from batchgang_runtime.model.bench_options import BenchOptions
from batchgang_runtime.protocol.check import CRASHED, LOST_A_PEER, GpuHealth, Traffic
from support import fake_gpus as lines
from support.fake_gpus import EFA_LOG, P4D, SOCKET_LOG, failed_request, logged
from support.in_memory.machine import HANGS

MIB = 2**20


@pytest.fixture
def p4d(in_memory):
    """Makes jobs of healthy nodes. Keywords change the behaviour of the nodes in `sick`."""

    def make(nodes=2, sick=(1,), instance_type="p4d.24xlarge", options=None, **changes):
        env = {**P4D, "BATCHGANG_INSTANCE_TYPE": instance_type}
        job = in_memory(nodes, gpus=2, env=env, **{"check": "strict", **(options or {})})
        for node in job.nodes:
            own = changes if node.index in sick else {}
            facts = {"expected_efas": 4, "efas": 4, "instance_id": f"i-0123456{node.index}"}
            traffic = {f"efa_{card}": Traffic(8 * MIB, 0) for card in range(4)}
            vars(node.behaviour).update(
                {"nccl_log": EFA_LOG, "traffic": traffic, "gb_s": 40.0, **own},
                facts=facts | own.get("facts", {}),
            )
        return job.start()

    return make


def proof(job):
    assert job.until_training().finish() == [0, 0]
    check = job.report.check
    found = [(each.kind, each.nodes) for each in check.findings]
    return check.efa_counters_read, check.efa_sent_bytes, check.gpudirect, found


def test_the_counters_and_gpudirect_are_part_of_the_proof(p4d):
    job = p4d()
    assert proof(job) == (True, 64 * MIB, True, [])
    assert "EFA's counters show 64 MiB sent; GPUDirect RDMA is in use" in job.main.output


def test_counters_that_one_node_cannot_read_are_said_to_be_missing(p4d):
    job = p4d(traffic={})
    assert proof(job) == (False, None, True, [("efa-counters", (1,))])
    assert "EFA's counters were not read" in job.main.output


@pytest.mark.parametrize(
    ("instance_type", "needs_it"),
    [
        ("p4d.24xlarge", True),
        ("p5en.48xlarge", True),
        ("p5.4xlarge", False),
        ("g5.48xlarge", False),
    ],
)
@pytest.mark.parametrize(("gone", "seen"), [("/GDRDMA", False), ("via NET/", None)])
def test_missing_gpudirect_is_a_warning_where_the_type_needs_it(
    p4d, instance_type, needs_it, gone, seen
):
    job = p4d(instance_type=instance_type, nccl_log=EFA_LOG.replace(gone, ""))
    assert proof(job) == (True, 64 * MIB, seen, [("gpudirect", (1,))] * needs_it)
    assert "GPUDirect RDMA is in use" not in job.main.output


def test_without_efa_none_of_that_is_claimed(in_memory):
    assert proof(in_memory(2, gpus=2, check="strict").start()) == (None, None, None, [])


def always(problem):
    return lambda _: problem


def with_others(problem):
    return lambda trial: problem if trial.nodes > 1 else None


def kept_logs(job):
    found = job.folder.glob("batchgang-runs/job-1/output/batchgang-check/*/*")
    return {f"{log.parent.name}/{log.name}": log.read_text() for log in found}


def test_no_evidence_is_unproved_and_never_passed(p4d):
    job = p4d(nccl_log="").until_training()
    assert not kept_logs(job)  # some scripts refuse an output folder that holds anything
    assert job.finish() == [0, 0]
    check = job.report.check
    assert (check.passed, check.status, check.transport) == (False, "unproved", "unproved")
    assert "warning: EFA is unproved" in job.main.output
    assert "passed" not in job.main.output
    assert "the check's logs will be in batchgang-check/" in job.main.output
    assert kept_logs(job) == {"node-0/trial-1.log": EFA_LOG}


def test_a_check_that_passes_leaves_no_logs(p4d):
    job = p4d()
    assert job.until_training().finish() == [0, 0]
    assert not kept_logs(job)


@pytest.mark.parametrize(
    ("sickness", "said"),
    [
        ({"nccl_log": SOCKET_LOG}, "Install it in the image, not the AMI"),
        ({"nccl_log": EFA_LOG.replace("4 nics", "1 nics")}, "NCCL uses 1 of 4 EFAs"),
        ({"facts": {"efas": 0}}, "0 of 4 EFA devices are visible"),
        ({"facts": {"health": GpuHealth(("GPU 0 has ECC errors",))}}, "GPU 0 has ECC errors"),
        ({"health": GpuHealth(("GPU 1 is lost",)), "trial_problem": always(HANGS)}, "1 is lost"),
    ],
    ids=["tcp", "one card", "no devices", "ecc", "lost under load"],
)
def test_one_bad_node_is_named_with_the_way_to_retire_it(p4d, sickness, said):
    job = p4d(**sickness)
    assert job.wait() == [75, 75]
    assert job.blame == ("bad_node", 75, [(1, None)])
    assert said in job.main.verdict
    assert "node 1 (10.0.0.2, i-01234561)" in job.main.verdict
    assert "terminate-instances --instance-ids i-01234561" in job.main.verdict
    assert not any(node.ranks for node in job.nodes)


CHOSE_EFA = lines.CHOSE_TCP.replace("tcp;ofi_rxm", "efa")
NO_HWLOC = "INFO NET/Plugin: libnccl-net-ofi.so: libhwloc.so.15: cannot open shared object file"


@pytest.mark.parametrize(
    ("before", "cause", "said"),
    [
        ([lines.LOADED], lines.NO_CUDA, "was loaded, but failed to start"),
        ([lines.LOADED, lines.NO_PROVIDER, CHOSE_EFA], lines.NO_INTERFACE, "but failed to start"),
        ([lines.LOADED], "WARN NET/OFI Something new", "was loaded, but failed to start"),
        ([lines.LOADED, lines.NO_PROVIDER], lines.NO_PROTOCOL, "finds no EFA device"),
        ([lines.LOADED, lines.NO_PROVIDER, lines.CHOSE_TCP], lines.NO_INTERFACE, "no EFA device"),
        ([], NO_HWLOC, "cannot load the aws-ofi-nccl plugin"),
    ],
)
def test_a_plugin_that_does_not_start_gives_its_own_reason(p4d, before, cause, said):
    log = logged(*before, cause, *[lines.NO_GIN] * bool(before), lines.NO_NETWORK)
    job = p4d(sick=(0, 1), nccl_log=log, trial_problem=always(CRASHED))
    assert job.wait() == [78, 78]
    verdict = job.main.verdict
    assert said in verdict
    assert f"nodes 0, 1: NCCL {cause}" in verdict
    assert "GIN requires" not in verdict and "TCP port" not in verdict
    assert ("Install it in the image" in verdict) == (not before)
    assert [note.kind for note in job.report.verdict.notes] == ["check_logs"]
    assert kept_logs(job) == {"node-0/trial-1.log": log, "node-1/trial-1.log": log}


@pytest.mark.parametrize("problem", [CRASHED, LOST_A_PEER, HANGS])
@pytest.mark.parametrize("bench", [None, BenchOptions()], ids=["check", "bench"])
def test_a_warning_that_is_not_known_is_shown_too(p4d, problem, bench):
    job = p4d(
        options={"bench": bench},
        nccl_log=EFA_LOG + logged("WARN Something new"),
        trial_problem=lambda trial: problem if trial.sweep or not bench else None,
    )
    assert job.wait() == [75, 75]
    assert "node 1: NCCL WARN Something new" in job.main.verdict
    assert "Something new" in kept_logs(job)["node-1/trial-1.log"]


def test_efa_that_fails_to_start_everywhere_is_not_retried_though_one_node_is_first(p4d):
    log = logged("WARN NET/OFI Failed to find CUDA Runtime library: libcudart.so")
    job = p4d(sick=(0,), nccl_log=log, trial_problem=always(CRASHED))
    late = job.nodes[1].behaviour

    def fail_only_when_alone(trial):
        late.nccl_log = log * (trial.nodes == 1)
        return CRASHED if trial.nodes == 1 else HANGS

    late.trial_problem = fail_only_when_alone
    assert job.wait() == [78, 78]
    assert "cannot load libcudart.so" in job.main.verdict


GONE, BOTH = "a peer that EFA had reached has stopped", "either the security group or a dead peer"
SILENT_PEERS = pytest.mark.parametrize(
    ("text", "witnesses", "code", "said"),
    [
        (lines.WAS_CONNECTED, (0, 1), 75, GONE),
        (lines.WAS_RESPONSIVE, (0, 1), 75, GONE),
        (lines.NO_HANDSHAKE, (0, 1), 75, GONE),
        (lines.OLD_RECEIVER, (0, 1), 75, BOTH),
        (lines.OLD_REMOTE + lines.BANNER, (0, 1), 75, BOTH),
        (lines.UNREACHABLE, (0, 1), 78, "The security group of the EFA interfaces must"),
        (lines.BANNER, (0, 1), 78, "The security group of the EFA interfaces must"),
        (lines.UNREACHABLE + lines.BANNER, (1,), 75, "cover EFA. If only some nodes say this, a"),
    ],
)


@SILENT_PEERS
def test_a_silent_peer_is_told_by_its_wording_in_the_check(p4d, text, witnesses, code, said):
    log = EFA_LOG + failed_request(text)
    job = p4d(sick=witnesses, nccl_log=log, trial_problem=with_others(CRASHED))
    assert job.wait() == [code, code]
    assert said in job.main.verdict
    assert job.blame[2] == []


def lose_peer(job, rank, text):
    known = recognise("DistBackendError: NCCL error", failed_request(text))
    job.exit(rank, 1, "NCCL error", echo=True, known_error=known)


@SILENT_PEERS
def test_a_silent_peer_is_told_by_its_wording_in_training(in_memory, text, witnesses, code, said):
    job = in_memory(2, gpus=1).start().until_training()
    for rank in witnesses:
        lose_peer(job, rank, text)
    assert job.wait() == [code, code]
    assert said in job.main.verdict
    assert (job.blame[2], job.cause) == ([], "peer_lost")


@pytest.mark.parametrize(("code", "cause"), [(7, "rank_failed"), (0, "rank_left_early")])
def test_a_peer_that_is_silent_because_it_exited_is_the_culprit(in_memory, code, cause):
    job = in_memory(2, gpus=1).start().until_training()
    lose_peer(job, 0, lines.WAS_CONNECTED)
    job.exit(1, code, after_s=2)
    assert job.wait() == [code or 1] * 2
    assert (job.blame[2], job.cause) == ([(1, 1)], cause)


def test_restarts_are_tried_before_a_silent_peer_is_left_to_batch(in_memory):
    job = in_memory(2, gpus=1, restarts=1).start()
    for generation in range(2):
        lose_peer(job.until_training(generation), 0, lines.WAS_CONNECTED)
    assert job.wait() == [75, 75]


def test_a_silent_peer_never_hides_the_crash_that_silenced_it(p4d):
    job = p4d(trial_problem=with_others(CRASHED))
    witness = job.main.behaviour
    witness.nccl_log += failed_request(lines.WAS_CONNECTED)
    witness.trial_problem = with_others(CRASHED)
    assert job.wait() == [75, 75]
    assert job.blame == ("bad_node", 75, [(1, None)])
    assert "node 0: NCCL WARN NET/OFI Request" in job.main.verdict


def test_the_node_that_complains_of_a_deaf_peer_is_not_blamed(p4d):
    job = p4d(3, sick=(2,), trial_problem=always(LOST_A_PEER))
    job.main.behaviour.nccl_log += failed_request(lines.OLD_RECEIVER)
    assert job.wait() == [75] * 3
    assert job.blame == ("bad_node", 75, [(2, None)])
    assert "as seen from node 0" in job.main.verdict


@pytest.mark.parametrize(("text", "code"), [(lines.UNREACHABLE, 78), (lines.WAS_CONNECTED, 75)])
def test_where_no_pair_works_only_the_security_group_is_not_retried(p4d, text, code):
    log = EFA_LOG + failed_request(text)
    job = p4d(3, sick=range(3), nccl_log=log, trial_problem=with_others(CRASHED))
    assert job.wait() == [code] * 3
