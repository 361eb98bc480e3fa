"""Unpacks a job's code, never outside its folder.

tarfile's own filters would do, but early patch releases of Python 3.10 and 3.11 lack them.
"""

import errno
import gzip
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.files import Problem, TransferError

_CHUNK_BYTES = 1024 * 1024
_AT_ODDS = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


def unpack(archive: IO[bytes], folder: Path) -> None:
    try:
        with gzip.GzipFile(fileobj=archive, mode="rb") as plain:
            _extract(plain, folder.resolve())
            # tarfile takes a cut between two files for the end. gzip's checksum comes last.
            while plain.read(_CHUNK_BYTES):
                pass
    except (gzip.BadGzipFile, zlib.error, EOFError, tarfile.TarError) as error:
        summary = f"the code's archive is damaged: {error}"
        raise TransferError(Problem(summary, "Change a file, and submit again.")) from None
    except OSError as error:
        if error.errno not in _AT_ODDS:
            raise
        name = shorten(str(error.filename), 200)
        raise _refusal(name, f"cannot be made: {error.strerror}") from None


def _extract(plain: gzip.GzipFile, folder: Path) -> None:
    links: dict[Path, str] = {}
    with tarfile.open(fileobj=plain, mode="r|") as tar:
        for member in tar:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts:
                raise _refusal(member.name, "is outside the folder")
            path = folder / name
            (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if member.issym():
                links[path] = member.linkname
            elif member.isfile():
                source = tar.extractfile(member)
                assert source
                with path.open("wb") as file:
                    shutil.copyfileobj(source, file)
                path.chmod(member.mode & 0o777)
            elif member.isdir():
                path.chmod(member.mode & 0o777 | 0o700)
            else:
                raise _refusal(member.name, "is no file, folder or symbolic link")
    # Links come last, and never in the place of a folder, so nothing is written through one.
    for path, target in links.items():
        if path.exists():
            raise _refusal(str(path.relative_to(folder)), "is both a link and something else")
        path.symlink_to(target)
    for path in links:
        if not Path(os.path.realpath(path)).is_relative_to(folder):
            raise _refusal(str(path.relative_to(folder)), "links outside the folder")


def _refusal(name: str, why: str) -> TransferError:
    return TransferError(Problem(f"the code was not unpacked: {name!r} {why}", "Submit again."))
