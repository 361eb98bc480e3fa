"""Which failures are put down to a GPU or a host, and so are retried."""

import signal

import pytest

from batchgang_runtime.protocol.training import GpusRead, Xid

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
FAULT = "GPU 3 has uncorrected ECC errors (2)"
OWN, EITHER = ("KeyError: 1", ""), ("CUDA error: unspecified launch failure", "gpu-or-kernel")


def crash(job, rank, error, known_error, **more):
    job.exit(rank, 1, error, known_error=known_error, **more)


def test_an_error_that_only_hardware_causes_is_retried_and_not_restarted(in_memory):
    job = in_memory(3, restarts=2).start().until_training()
    crash(job, 0, "NCCL error: unhandled cuda error", "")
    crash(job, 2, ECC, "gpu-fault", after_s=0.2)
    assert job.wait() == [75] * 3
    assert (job.blame, job.cause) == (("bad_node", 75, [(2, None)]), "gpu_fault")
    assert job.report.restarts == 0 and ECC in job.report.verdict.summary


def test_it_is_found_in_a_clean_up_that_is_stuck(in_memory):
    job = in_memory(2).start().until_training()
    job.wait_in_collective(0)
    job.begin(1, handling=f"{ECC} at train.py:9")
    assert job.wait() == [75, 75]
    assert job.blame == ("bad_node", 75, [(1, None)])


@pytest.mark.parametrize(
    ("error", "node", "news", "blamed", "said"),
    [
        (EITHER, 1, GpusRead(), None, "NVML shows no fault in the GPUs of node 1"),
        (EITHER, 1, GpusRead(error="no answer"), None, "could not be asked: no answer"),
        (EITHER, 1, GpusRead((FAULT,)), 1, FAULT),
        (EITHER, 1, GpusRead((), (FAULT,)), 1, FAULT),
        (EITHER, 0, GpusRead((FAULT,)), 0, FAULT),
        (EITHER, 1, Xid(3, 79), 1, "GPU 3 reported Xid 79"),
        (EITHER, 1, Xid(3, 31), None, "either a faulty kernel or faulty hardware"),
        (EITHER, 1, Xid(3, 109), None, "either a faulty kernel or faulty hardware"),
        (OWN, 1, GpusRead((FAULT,)), 1, "KeyError"),
        (OWN, 1, GpusRead((), (FAULT,)), None, "KeyError"),
        (OWN, 0, GpusRead((FAULT,)), None, f"Also, on node 0, {FAULT}"),
    ],
)
def test_any_other_error_needs_the_device_to_agree(in_memory, error, node, news, blamed, said):
    job = in_memory(2).start().until_training()
    job.nodes[node].ranks.last_words.append(news)
    crash(job, 1, *error)
    job.wait()
    expected = ("failed", 1, [(1, 1)]) if blamed is None else ("bad_node", 75, [(blamed, None)])
    assert job.blame == expected
    assert said in job.main.verdict


def test_a_hang_beside_a_lost_gpu_is_that_nodes_fault(in_memory):
    job = in_memory(2).start().until_training()
    job.tell(1, Xid(0, 79))
    job.wait_in_collective(0, 1)
    assert job.wait() == [75, 75]
    assert job.blame == ("bad_node", 75, [(1, None)])


def test_an_xid_does_not_undo_a_success(in_memory):
    job = in_memory(2).start().until_training()
    job.tell(1, Xid(0, 63))
    assert job.finish() == [0, 0]
    assert job.report.warnings == ("on node 1, GPU 0 reported Xid 63: it may be failing",)
    assert "Also, on node 1, GPU 0 reported Xid 63." in job.main.verdict


@pytest.mark.parametrize(
    ("lost", "restarts", "blame"),
    [
        (1, 0, ("bad_node", 75, [(1, None)])),
        (1, 3, ("bad_node", 75, [(1, None)])),
        (2, 3, ("bad_node", 75, [(2, None)])),
        (2, 0, ("failed", 7, [(1, 1)])),
    ],
)
def test_a_crash_that_is_followed_by_the_loss_of_a_node(in_memory, lost, restarts, blame):
    job = in_memory(3, restarts=restarts).start().until_training()
    job.main.behaviour.sigterm_s = 10
    job.exit(1, 7, "KeyError: 1")
    job.advance(5)
    job.nodes[lost].kill()
    job.wait()
    assert job.blame == blame
    assert job.report.verdict.summary.startswith("rank 1 (node 1) exited with code 7: KeyError")


def test_a_cancel_after_a_crash_is_no_reason_to_retry(in_memory):
    job = in_memory(2, restarts=3).start().until_training()
    job.main.behaviour.sigterm_s = 10
    job.exit(1, 7)
    job.nodes[1].signal(signal.SIGTERM, after_s=2)
    job.main.signal(signal.SIGTERM, after_s=2.5)
    assert job.wait() == [7, 7]


@pytest.mark.parametrize("nodes", [2, 4])
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_node_that_froze_knows_it(in_memory, nodes, frozen):
    job = in_memory(nodes).start().until_training()
    job.nodes[frozen].freeze()
    job.advance(45)
    job.nodes[frozen].thaw()
    assert job.wait() == [75] * nodes
    for node in (job.main, job.nodes[frozen]):
        assert [each.node for each in node.report.verdict.culprits] == [frozen]


@pytest.mark.parametrize("seed", range(7))
def test_a_main_node_whose_network_comes_back_too_late_blames_itself(in_memory, seed):
    job = in_memory(4, seed=seed, most_delay_s=0.4, grace=0).start().until_training()
    job.advance(seed * 0.3)
    job.main.cut_off()
    job.advance(32)
    job.main.host.reconnect()
    job.wait()
    assert job.blame == ("bad_node", 75, [(0, None)])
