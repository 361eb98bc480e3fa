"""What the job of `batchgang shared` runs, as `python -c THIS TASK REGION`.

The image may hold any release of the runtime, so this imports none of it: only the standard library
and botocore, which every image has. It reads its request from the job's folder in S3, and leaves
its answer among the job's outputs. Files travel under numbers, so no name is spoiled on the way.
"""

import json
import os
import shutil
import signal
import stat
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

REQUEST, ANSWER = "request.json", "answer.json"
FILES = "files/"  # in the job's folder for `put`, and among its outputs for `get`
FILE, FOLDER, LINK, OTHER = "file", "folder", "link", "other"

_REQUEST_WAIT_S = 300
_MEASURING_S = 60  # for all folders' sizes together
_FILES_AT_ONCE = 16
_PER_ROUND = 1000  # also the most keys that DeleteObjects takes
_TRIES = 5

Data = dict[str, Any]


class RefusalError(Exception):
    """The task is refused. The command prints the error, then the names, then the advice."""

    def __init__(self, error: str, advice: str = "", names: list[str] | None = None) -> None:
        self.answer = {"error": error, "advice": advice, "names": names or []}


class Bucket:
    """The job's folder in S3."""

    def __init__(self, url: str, region: str) -> None:
        import botocore.session
        from botocore.config import Config

        self._name, _, self._prefix = url.removeprefix("s3://").partition("/")
        config = Config(retries={"mode": "standard", "max_attempts": 10}, max_pool_connections=32)
        self._s3: Any = botocore.session.get_session().create_client("s3", region, config=config)

    def request(self) -> Data:
        deadline = time.monotonic() + _REQUEST_WAIT_S
        while time.monotonic() < deadline:
            with suppress(self._s3.exceptions.NoSuchKey):
                return dict(json.load(self._open(REQUEST)))
            time.sleep(1)
        raise RefusalError("the command did not tell the job to go ahead", "Nothing was changed.")

    def fetch(self, number: int, path: Path) -> None:
        from botocore.exceptions import BotoCoreError

        for tries_left in reversed(range(_TRIES)):
            try:
                with closing(self._open(f"{FILES}{number}")) as body, path.open("wb") as file:
                    shutil.copyfileobj(body, file, 1024 * 1024)
                    file.flush()
                    os.fsync(file.fileno())
                return
            except BotoCoreError:
                if not tries_left:
                    raise

    def delete(self, numbers: list[int]) -> None:
        for start in range(0, len(numbers), _PER_ROUND):
            some = numbers[start : start + _PER_ROUND]
            keys = [{"Key": f"{self._prefix}{FILES}{number}"} for number in some]
            self._s3.delete_objects(Bucket=self._name, Delete={"Objects": keys, "Quiet": True})

    def _open(self, name: str) -> Any:
        return self._s3.get_object(Bucket=self._name, Key=self._prefix + name)["Body"]


def kind_of(mode: int) -> str:
    return {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}.get(
        stat.S_IFMT(mode), OTHER
    )


def walk(top: Path, recursive: bool = True) -> Iterator[Data]:
    """Describes `top` as ".", and then what is in it, each folder before its content.

    It follows no link.
    """
    waiting = [Path()]
    while waiting:
        name = waiting.pop()
        with suppress(FileNotFoundError):  # a running job has just removed it
            facts = (top / name).lstat()
            kind = kind_of(facts.st_mode)
            target = os.readlink(top / name) if kind == LINK else None  # noqa: PTH115 (as written)
            yield {
                "path": name.as_posix(),
                "kind": kind,
                "size": facts.st_size if kind == FILE else 0,
                "modified": facts.st_mtime,
                "mode": facts.st_mode & 0o777,
                "target": target,
            }
            if kind == FOLDER and (recursive or not name.parts):
                waiting += sorted(
                    (name / each.name for each in (top / name).iterdir()), reverse=True
                )


class Tasks:
    """Does a request on the file system at `root`, and never outside it."""

    def __init__(self, root: Path, output: Path, bucket: Bucket) -> None:
        self._root, self._output, self._bucket = root.resolve(), output, bucket
        self._drafts: set[Path] = set()

    def ls(self, path: str, recursive: bool) -> Data:
        top = self._existing(path)
        if self._is_inside(top) and top.is_dir():
            top = top.resolve()
        entries = list(walk(top, recursive))
        if entries[0]["kind"] != FOLDER:
            return {"entries": [{**entries[0], "path": top.name, "size_is_whole": True}]}
        deadline = time.monotonic() + _MEASURING_S
        for entry in entries[1:]:
            entry["size_is_whole"] = True
            for inner in walk(top / entry["path"]) if entry["kind"] == FOLDER else ():
                if time.monotonic() > deadline:
                    entry["size_is_whole"] = False
                    break
                entry["size"] += inner["size"]
        return {"entries": entries[1:]}

    def get(self, path: str) -> Data:
        """The runtime uploads the file that a link among the outputs leads to: none is copied."""
        top = self._inside(self._existing(path))
        if not top.exists():
            raise RefusalError(f"{self._shown(top)}, which that link leads to, does not exist")
        entries = list(walk(top))
        (self._output / FILES).mkdir()
        for number, entry in enumerate(entries):
            source, output = top / entry["path"], self._output / FILES / str(number)
            if entry["kind"] == LINK and source.is_file() and self._is_inside(source):
                # As in a snapshot of Hugging Face's cache: the link alone would bring no data.
                entry["kind"] = LINK if source.resolve().is_relative_to(top) else FILE
            if entry["kind"] == FILE:
                output.symlink_to(source)
            elif entry["kind"] == LINK:
                output.write_bytes(os.fsencode(_portable(source, entry["target"], top)))
        return {"entries": entries}

    def put(self, path: str, name: str, entries: list[Data], overwrite: bool) -> Data:
        try:
            top = self._locate(path)
            if top.is_dir():
                top = self._inside(top)
                top = top if entries[0]["kind"] == FOLDER else top / name
            self._refuse_what_is_in_the_way(top, entries, overwrite)
            top.parent.mkdir(parents=True, exist_ok=True)
            for entry in entries:
                if entry["kind"] == FOLDER:
                    (top / entry["path"]).mkdir(exist_ok=True)
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                for kind in (FILE, LINK):
                    numbers = [n for n, entry in enumerate(entries) if entry["kind"] == kind]
                    for start in range(0, len(numbers), _PER_ROUND):
                        some = numbers[start : start + _PER_ROUND]
                        list(pool.map(lambda n: self._write(top, n, entries[n], overwrite), some))
        finally:
            self._bucket.delete([n for n, entry in enumerate(entries) if entry["kind"] == FILE])
        return {"path": str(top.relative_to(self._root))}

    def rm(self, paths: list[str], recursive: bool, in_use: dict[str, str]) -> Data:
        """Removes nothing unless it may remove all. `in_use` has the job that uses each folder."""
        found = [self._existing(path) for path in paths]
        for path in found:
            if path == self._root:
                raise RefusalError("/shared itself cannot be removed")
            for folder, job in in_use.items():
                if self._is_needed_for(path, self._root / folder):
                    raise RefusalError(
                        f"{self._shown(path)} is needed for the checkpoints of job {job}",
                        f"Wait for it to end, or run `batchgang cancel {job}`.",
                    )
            if _is_folder(path) and not recursive:
                raise RefusalError(f"{self._shown(path)} is a folder", "Pass -r to remove it.")
        for path in found:
            if _is_folder(path):
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)  # it may have been in an earlier one
        return {}

    def stop(self, *_: object) -> None:
        for draft in list(self._drafts):
            draft.unlink(missing_ok=True)
        os._exit(128 + signal.SIGTERM)

    def _refuse_what_is_in_the_way(self, top: Path, entries: list[Data], overwrite: bool) -> None:
        """A link to a folder counts as no folder here, so nothing is written through a link."""
        taken = [(top / each["path"], each["kind"] == FOLDER) for each in entries]
        taken = [(path, for_folder) for path, for_folder in taken if os.path.lexists(path)]
        if odd := [self._shown(p) for p, for_folder in taken if for_folder != _is_folder(p)]:
            error = "nothing was copied, as these are folders on only one side:"
            raise RefusalError(error, "Remove them, or name another place.", odd)
        if not overwrite and (there := [self._shown(p) for p, folder in taken if not folder]):
            advice = "Pass --overwrite to replace them, or name another place."
            raise RefusalError("nothing was copied, as these are already there:", advice, there)

    def _write(self, top: Path, number: int, entry: Data, overwrite: bool) -> None:
        path = top / entry["path"]
        draft = path.with_name(f".batchgang-{os.urandom(6).hex()}")
        self._drafts.add(draft)
        try:
            if entry["kind"] == LINK:
                draft.symlink_to(entry["target"])
            else:
                self._bucket.fetch(number, draft)
                draft.chmod(entry["mode"])
                os.utime(draft, (entry["modified"],) * 2)
            if not overwrite and os.path.lexists(path):
                raise RefusalError(f"{self._shown(path)} appeared during the copy, and was kept")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
            self._drafts.discard(draft)

    def _is_needed_for(self, path: Path, folder: Path) -> bool:
        """Whether it is in the folder, or is a folder or link on the way to it."""
        way = (Path(os.path.realpath(each.parent), each.name) for each in (folder, *folder.parents))
        real = Path(os.path.realpath(folder))
        return path.is_relative_to(real) or any(each.is_relative_to(path) for each in (real, *way))

    def _locate(self, path: str) -> Path:
        """Follows the links on the way, but not the last name."""
        named = self._root / path
        if ".." in named.parts:
            raise RefusalError(f"{path} leads out of /shared")
        return named if named == self._root else self._inside(named.parent) / named.name

    def _existing(self, path: str) -> Path:
        found = self._locate(path)
        if os.path.lexists(found):
            return found
        nearest = next(each for each in found.parents if each.is_dir())
        names = [each.name + "/" * each.is_dir() for each in nearest.iterdir()]
        holds = "has:" if names else "is empty"
        error = f"{self._shown(found)} does not exist; {self._shown(nearest)} {holds}"
        raise RefusalError(error, names=names)

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._root)

    def _inside(self, path: Path) -> Path:
        if not self._is_inside(path):
            raise RefusalError(f"{self._shown(path)} leads out of /shared, through a link")
        return Path(os.path.realpath(path))

    def _shown(self, path: Path | str) -> str:
        return str(path).replace(str(self._root), "/shared", 1)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _portable(link: Path, target: str, top: Path) -> str:
    """Returns a target that also works in a copy of `top`, if the link leads into `top`."""
    real = Path(os.path.realpath(link))
    if not real.is_relative_to(top):
        return target
    written = Path(os.path.normpath(link.parent / target))
    is_as_it_looks = written.is_relative_to(top) and Path(os.path.realpath(written)) == real
    return os.path.relpath(written if is_as_it_looks else real, link.parent)


def main(task: str, region: str) -> str | None:
    """Returns the error text, or None if the task was done."""
    output = Path(os.environ["BATCHGANG_OUTPUT_DIR"])
    try:
        if not (root := os.environ.get("BATCHGANG_SHARED_DIR")):
            raise RefusalError("this fleet's nodes have no /shared", "Run `cdk deploy --all`.")
        with suppress(OSError):  # the runtime made it for this job, and it would be litter
            Path(root, "checkpoints", os.environ["AWS_BATCH_JOB_ID"].partition("#")[0]).rmdir()
        bucket = Bucket(os.environ["BATCHGANG_JOB_URL"], region)
        tasks = Tasks(Path(root), output, bucket)
        signal.signal(signal.SIGTERM, tasks.stop)
        answer = getattr(tasks, task)(**bucket.request())
    except RefusalError as refusal:
        answer = refusal.answer
    except OSError as error:
        where = error.filename2 or error.filename or "/shared"
        advice = "What was done until then stays done." if task in ("put", "rm") else ""
        answer = RefusalError(f"{task} stopped at {where}: {error.strerror}", advice).answer
    draft = output.with_name(ANSWER)  # the runtime may upload the outputs at any moment
    draft.write_text(json.dumps(answer))
    draft.replace(output / ANSWER)
    return ascii(answer["error"]) if "error" in answer else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
