from hypothesis import given
from hypothesis import strategies as st

from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.system.output.lines import LineSplitter


def split(chunks, limit=16):
    splitter = LineSplitter(limit)
    return b"".join(map(splitter.feed, chunks)) + splitter.finish()


@given(st.text("ab\né😀", max_size=120), st.integers(1, 40))
def test_text_survives_any_chunking_in_bounded_lines(text, size):
    raw = text.encode()
    out = split(raw[at : at + size] for at in range(0, len(raw), size))
    assert out.decode().replace("\n", "") == text.replace("\n", "")
    assert max(map(len, out.split(b"\n"))) <= 16
    assert out == split([raw])


@given(st.lists(st.binary(max_size=40)))
def test_any_bytes_give_whole_lines_of_utf8(chunks):
    out = split(chunks).decode()
    assert "\r" not in out
    assert out == "" or out.endswith("\n")


def test_windows_line_ends_are_not_progress_bars():
    assert split([b"one\r\ntwo\r", b"\n\r\nthree"]) == b"one\ntwo\n\nthree\n"


def test_a_redrawn_line_keeps_its_last_drawing():
    assert split([b"10%\r", b"50%\r", b"100%\r"]) == b"100%\n"
    assert split([b"\r10%\r50", b"%\nnext\n"]) == b"50%\nnext\n"


def test_lists_of_nodes_stay_short():
    assert numbered("node", [7, 1, 2, 3, 9, 10]) == "nodes 1-3, 7, 9, 10"
    assert numbered("rank", range(0, 8000, 2)).endswith("20, 22 and 3988 more")
