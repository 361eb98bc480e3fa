"""The error and the user's own line come through, whatever stands in front of them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.diagnosis.exits.evidence import examine
from batchgang_runtime.diagnosis.exits.known_errors import recognise
from batchgang_runtime.diagnosis.exits.tracebacks import Tail
from batchgang_runtime.model.tracebacks import abridge_text
from batchgang_runtime.model.verdict import render_evidence

OWN_LINE = '  File "/code/train.py", line 41, in step\n    loss = model(batch)\n'
CALLED = "subprocess.CalledProcessError: Command '['./run']' returned non-zero exit status 1."
BANNER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n" + "=====\n" * 30
LOST = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def library_frames(count):
    frame = '  File "/env/lib/python3.12/site-packages/torch/m{0}.py", line {0}, in f\n    g{0}()\n'
    return "".join(map(frame.format, range(count)))


def traceback(error, outer=0, inner=0):
    frames = library_frames(outer) + OWN_LINE + library_frames(inner)
    return f"Traceback (most recent call last):\n{frames}{error}\n"


def examined(*pieces, code=1):
    tail = Tail()
    for piece in pieces:
        tail.add(piece.encode(), 0)
    return examine(code, Tail(), tail, "", 1)


@given(st.integers(0, 900), st.integers(0, 12), st.integers(0, 30), st.booleans())
def test_the_users_line_and_the_error_outlast_any_number_of_frames(outer, inner, more, at_once):
    text = traceback("KeyError: 'label'" + "\nmore of the message" * more, outer, inner)
    found = examined(*([text] if at_once else text.splitlines(keepends=True)))
    shown = render_evidence(found.text)
    assert found.error == "KeyError: 'label'"
    assert len(shown) <= 12 and len(found.text) <= 8000
    assert {"  KeyError: 'label'", *(f"  {line}" for line in OWN_LINE.splitlines())} <= set(shown)


def test_the_users_line_is_kept_from_the_middle_of_a_long_traceback():
    text = abridge_text(traceback("KeyError: 1", 300, 300), 8000)
    assert OWN_LINE in text and text.endswith("KeyError: 1") and len(text) <= 8000


@pytest.mark.parametrize(
    ("before", "wrapper", "error"),
    [
        (traceback("KeyError: 1"), CALLED, "KeyError: 1"),
        (traceback("KeyError: 1") + traceback(BANNER), CALLED, "KeyError: 1"),
        ("ffmpeg: no such stream\n", CALLED, f"ffmpeg: no such stream; then {CALLED}"),
        (
            "usage: t.py\nt.py: error: bad flag\nE1225 07:40 api.py failed\n",
            BANNER,
            "t.py: error: bad flag",
        ),
        ("t.py: error: bad flag\n" + traceback(BANNER), CALLED, "t.py: error: bad flag"),
        ("", CALLED, CALLED),
        (
            traceback("ImportError: apex") + "run: no input\n",
            CALLED,
            f"run: no input; then {CALLED}",
        ),
        (traceback("ImportError: apex"), CALLED.replace("1.", "2."), CALLED.replace("1.", "2.")),
    ],
)
def test_a_wrappers_error_gives_way_to_its_childs(before, wrapper, error):
    found = examined(before, traceback(wrapper))
    assert (found.error, found.echo) == (error, False)
    assert "=====" not in found.text


def test_a_wrapper_whose_child_only_lost_a_peer_is_an_echo():
    assert examined(traceback(f"RuntimeError: {LOST}"), traceback(CALLED)).echo


def test_old_output_is_not_taken_for_the_last_words_of_a_silent_child():
    tail = Tail()
    tail.add(b"error: a sample was skipped\n", 0)
    tail.add(traceback(CALLED).encode(), 3600)
    assert examine(1, Tail(), tail, "", 3601).error == CALLED


def test_the_reason_for_an_abort_outlasts_pages_of_cpp_frames():
    reason = "watchdog thread terminated with exception: CUDA error: uncorrectable ECC error"
    frames = [f"frame #{n}: <unknown function> + 0x{n:0200x} in libtorch.so\n" for n in range(200)]
    found = examined(f"terminate called\n  what():  {reason}\n", *frames, "x\n" * 9, code=-6)
    assert found.error == reason
    assert recognise(found.text, "") == "gpu-fault"


def test_a_data_loader_workers_error_outlasts_its_frames():
    caught = "ValueError: Caught ValueError in DataLoader worker process 3.\nOriginal "
    found = examined(traceback(caught + traceback("ValueError: bad sample", 40)))
    assert found.error == "ValueError: bad sample (in DataLoader worker process 3)"


@pytest.mark.parametrize(
    ("first", "error"),
    [
        ("ValueError: bad label", "NameError: log (while handling ValueError: bad label)"),
        ("ModuleNotFoundError: apex", "NameError: log"),
    ],
)
def test_a_clean_up_that_fails_does_not_hide_the_first_error(first, error):
    assert examined(traceback(first) + HANDLING + traceback("NameError: log")).error == error


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (
            traceback("CUDA error: uncorrectable ECC error") + HANDLING + traceback("E: x"),
            "gpu-fault",
        ),
        (traceback("E: x").replace("model(batch)", "retry('uncorrectable ECC error')"), ""),
        ("Its last traceback, 3600 s before it ended:\n" + traceback("MemoryError"), ""),
        ("looked for 'Xid 79' and 'fallen off the bus': none found", ""),
        ("subprocess.CalledProcessError: Command 'grep fallen off the bus' returned", ""),
        ("NVRM: Xid (PCI:0000:10:1c): 13, Graphics Exception", ""),
        ("RuntimeError: CUDA error: device-side assert triggered", ""),
        ("unable to allocate shared memory(shm) for file </torch_1>: Too many open files", ""),
        ("psycopg.OperationalError: out of shared memory", ""),
    ],
)
def test_advice_needs_evidence(text, key):
    assert recognise(text, "") == key
