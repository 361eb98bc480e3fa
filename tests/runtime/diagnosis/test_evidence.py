import pytest

from batchgang_runtime.diagnosis.exits.evidence import examine
from batchgang_runtime.diagnosis.exits.tracebacks import Tail

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3', "    f()", error]
    return "".join(f"{prefix}{line}\n" for line in "\n".join(lines).split("\n"))


def examined(stderr, code=1, stdout="", seconds_later=1):
    tails = Tail(), Tail()
    for tail, text in zip(tails, (stdout, stderr), strict=True):
        for line in text.splitlines(keepends=True):
            tail.add(line.encode(), 0)
    return examine(code, *tails, "", seconds_later)


@pytest.mark.parametrize(
    ("error", "echo"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer", True),
        ("RuntimeError: [pair.cc:534] Read error [127.0.0.1]:9: Connection reset by peer", True),
        ("RuntimeError: Timed out waiting 1800000ms for recv operation to complete", True),
        ("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.", True),
        ("torch.distributed.DistBackendError: NCCL error\nncclRemoteError: A call failed", True),
        ("RuntimeError: NCCL operation timed out", True),
        ("RuntimeError: Connection closed by peer [10.0.0.2]:4711", True),
        ("ConnectionError: sftp://data-host: Connection closed by peer", False),
        ("paramiko.SSHException: Connection closed by remote peer", False),
        ("ray.RayError: the remote process exited", False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("torch.distributed.DistNetworkError: The server socket has failed to listen", False),
        ("OSError: could not write the checkpoint: [Errno 104] Connection reset by peer", False),
        ("torch.OutOfMemoryError: CUDA out of memory", False),
    ],
)
def test_an_echo_is_told_from_a_cause(error, echo):
    assert examined(traceback(error, "[rank3]: ")).echo == echo


def test_an_echo_stays_one_when_the_script_wraps_it():
    chained = "\nThe above exception was the direct cause of the following exception:\n\n"
    found = examined(traceback(LOST) + chained + traceback("E: x"))
    assert (found.echo, found.error) == (True, "E: x")


def test_only_the_last_of_unrelated_tracebacks_counts():
    found = examined(traceback(LOST) + traceback("KeyError: 1"))
    assert (found.echo, found.error) == (False, "KeyError: 1")


def test_a_traceback_outlasts_pages_of_noise():
    found = examined(traceback("KeyError: 1", "[rank0]: ") + "a warning\n" * 50_000)
    assert found.text == traceback("KeyError: 1").strip()


def test_a_data_loader_workers_error_is_kept():
    inner = "KeyError: Caught KeyError in worker 0.\nOriginal " + traceback("KeyError: 'label'")
    found = examined(traceback(inner))
    assert found.error == "KeyError: 'label' (in worker 0)"
    assert found.text.endswith("KeyError: 'label'")


def test_a_traceback_on_standard_output_is_found():
    assert examined("", stdout=traceback("KeyError: 1")).error == "KeyError: 1"


def test_an_old_traceback_is_labelled_and_not_given_as_the_error():
    found = examined(traceback("KeyError: 1"), code=7, seconds_later=3600)
    assert (found.error, found.traceback_age_s) == ("", None)
    assert "3600 s before it ended" in found.text


def test_a_killed_rank_is_never_an_echo():
    assert not examined(f"{LOST}\n", code=-9).echo
    assert examined(f"  what():  {LOST}\n", code=-6).echo


@pytest.mark.parametrize(
    ("reason", "echo"),
    [
        ("timeout - timeout watchdog detected operation timeout", True),
        ("timeout - collective operation timed out", True),
        ("error - nccl hit async error: remote process exited or there was a network error", True),
        ("error - nccl hit async error: unhandled cuda error", False),
    ],
)
def test_the_aborts_of_the_nccl_backend_of_torch_2_15(reason, echo):
    said = f"[E1229 05:40:16.1 ProcessGroupNCCL.cpp:1] Aborting process on rank 3 due to {reason}\n"
    assert examined(said + "[E1229] FlightRecorderHook: dumping trace\n", code=-6).echo == echo


def test_warnings_about_a_closed_store_do_not_make_an_echo():
    warning = "[rank1]:[W1225 07:40:16.1 ProcessGroupNCCL.cpp:1] Failed to recv, got 0 bytes\n"
    assert not examined(warning + "no such data set\n", code=3).echo


def test_a_rank_that_was_killed_is_not_given_an_error_that_it_had_handled():
    assert examined(traceback("OSError: a bad sample"), code=-9).error == ""


@pytest.mark.parametrize("prefix", ["", "[rank3]: "])
def test_a_launchers_own_error_does_not_hide_its_workers(prefix):
    cause, echo = (
        traceback("KeyError: 1", prefix),
        traceback(LOST, prefix),
    )
    launcher = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")
    found = examined(cause + echo + launcher)
    assert (found.error, found.echo) == ("KeyError: 1", False)
    assert examined(echo + echo + launcher).echo
