"""Unpacking a job's code from archives that `submit` would never make."""

import gzip
import io
import random
import tarfile

import pytest

from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.unpack import unpack


def member(name, kind=tarfile.REGTYPE, *, to="", mode=0o644, content=b""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode, info.size = kind, to, mode, len(content)
    return info, io.BytesIO(content)


def link(name, to):
    return member(name, tarfile.SYMTYPE, to=to)


def tar_of(*members):
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as tar:
        for each in members:
            tar.addfile(*each)
    return plain.getvalue()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "beside").write_text("untouched")
    yield tmp_path / "code"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["beside", "code"]
    assert (tmp_path / "beside").read_text() == "untouched"


def test_modes_links_and_odd_names_survive(folder):
    tar = tar_of(
        member("locked", tarfile.DIRTYPE, mode=0o555),
        member("locked/run", mode=0o4755, content=b"#!"),
        link("deep/er/run", "../../locked/run"),
        member("é \n\udcff..", content=b"odd"),
    )
    unpack(io.BytesIO(gzip.compress(tar)), folder)
    assert (folder / "locked/run").stat().st_mode & 0o7777 == 0o755
    assert (folder / "deep/er/run").read_bytes() == b"#!"
    assert (folder / "é \n\udcff..").read_bytes() == b"odd"


@pytest.mark.parametrize(
    ("members", "why"),
    [
        (lambda _: [member("../beside")], "outside the folder"),
        (lambda _: [member("a/../../new")], "outside the folder"),
        (lambda top: [member(f"{top}/new")], "outside the folder"),
        (lambda _: [link("up", ".."), member("up/new")], "both a link and"),
        (lambda _: [link("up", ".."), link("up/new", "x")], "both a link and"),
        (lambda _: [link("x", "../beside"), member("x")], "both a link and"),
        (lambda _: [link(".", "..")], "both a link and"),
        (lambda _: [link("x", "../beside")], "links outside"),
        (lambda _: [link("a/b", ".."), link("x", "a/b/..")], "links outside"),
        (lambda _: [member("x", tarfile.LNKTYPE, to="../beside")], "no file, folder or"),
        (lambda _: [member("x", tarfile.FIFOTYPE)], "no file, folder or"),
        (lambda _: [member("x"), member("x/y")], "cannot be made"),
        (lambda _: [member("x" * 300)], "cannot be made"),
    ],
)
def test_an_archive_that_reaches_out_or_contradicts_itself_is_refused(folder, members, why):
    tar = tar_of(*members(folder.parent))
    with pytest.raises(TransferError, match=why) as refused:
        unpack(io.BytesIO(gzip.compress(tar)), folder)
    assert not refused.value.problem.may_pass


def damaged_archives():
    noise = random.Random(0).randbytes(1024)
    tar = tar_of(member("first", content=noise), member("second", content=noise))
    stored = gzip.compress(tar, compresslevel=0)
    second_header = stored.index(b"second")
    return {
        "cut between two files": stored[:second_header],
        "cut in a file": stored[: second_header + 700],
        "a changed byte": stored.replace(noise[:8], b"12345678", 1),
        "not compressed": tar,
        "empty": b"",
    }


@pytest.mark.parametrize("damage", damaged_archives())
def test_a_damaged_archive_never_passes_for_the_code(folder, damage):
    with pytest.raises(TransferError, match="damaged"):
        unpack(io.BytesIO(damaged_archives()[damage]), folder)
