"""`batchgang download`."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from batchgang.aws.cluster import Cluster
from batchgang.aws.limits import MOST_ATTEMPTS
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.watch.jobs.find import find_job
from batchgang.watch.logs.events import Selection
from batchgang.watch.outputs.plan import Placed, Stored, plan_download
from batchgang.watch.outputs.transfer import Done, Result, Transfer, stored_under
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.variables import RUNS

_MOST_NAMED = 10


@dataclass(frozen=True)
class _Source:
    place: JobPlace
    name: str
    attempt: int
    is_last_attempt: bool
    main_node: int = 0
    caveat: str = ""


def download(
    aws: Aws,
    cluster: Cluster,
    wanted: str | None,
    *,
    folder: Path | None,
    attempt: int | None,
    overwrite: bool,
) -> int:
    """Returns the exit code: 0 only if the folder now holds every file."""
    terminal = Terminal()
    if wanted and wanted.startswith("s3://"):
        source = _source_at(aws, wanted, attempt)
    else:
        source = _source_of_job(aws, cluster, wanted, attempt)
    prefix = source.place.outputs_prefix(source.attempt)
    objects = stored_under(aws, source.place.bucket, prefix)
    files = plan_download(objects, prefix, source.main_node, ignore_case=sys.platform != "linux")
    if source.caveat:
        terminal.warn(source.caveat)
    if not files:
        raise _nothing_there(aws, source)
    leaf = "output" if source.is_last_attempt else f"attempt-{source.attempt}"
    folder = folder or Path(RUNS, source.name, leaf)
    with Notices().progress("downloading", _size(files)) as advance:
        done = Transfer(aws, source.place.bucket, _make(folder), overwrite, advance).run(files)
    return _summarise(terminal, done, folder)


def _source_of_job(aws: Aws, cluster: Cluster, wanted: str | None, attempt: int | None) -> _Source:
    job = find_job(aws, cluster, wanted)
    if job.place is None:
        raise ConfigError(
            f"job {job.short_id} was not submitted by batchgang, so it has no outputs in S3"
        )
    Selection(attempt=attempt).check(job)
    attempt = attempt or job.attempt
    caveat = ""
    if not job.attempt_has_ended(attempt):
        caveat = f"job {job.short_id} is {job.status}: there may be more outputs later"
    elif job.status != "SUCCEEDED" or attempt < job.attempt:
        caveat = f"attempt {attempt} of job {job.short_id} failed: its outputs may be incomplete"
    return _Source(job.place, job.id, attempt, attempt == job.attempt, job.main_node, caveat)


def _source_at(aws: Aws, url: str, attempt: int | None) -> _Source:
    """For a job that Batch has forgotten."""
    try:
        place = JobPlace.from_url(url)
    except ValueError as expected:
        raise ConfigError(f"{url!r} is not a job's folder, {expected}") from None
    last = max(_attempts_with_outputs(aws, place), default=1)
    name = re.sub(r"[^\w-]", "_", place.prefix.split("/")[-2])
    return _Source(place, name, attempt or last, attempt in (None, last))


def _attempts_with_outputs(aws: Aws, place: JobPlace) -> list[int]:
    def first_of(attempt: int) -> Stored | None:
        return next(stored_under(aws, place.bucket, place.outputs_prefix(attempt)), None)

    return list(filter(first_of, range(1, MOST_ATTEMPTS + 1)))


def _nothing_there(aws: Aws, source: _Source) -> ConfigError:
    advice = "A job's outputs are what its ranks write under $BATCHGANG_OUTPUT_DIR."
    if others := _attempts_with_outputs(aws, source.place):
        advice = f"There are some of {numbered('attempt', others)}: pass --attempt {others[-1]}."
    return ConfigError(f"attempt {source.attempt} has no outputs in {source.place.url}", advice)


def _make(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return folder.resolve(strict=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the folder {folder}: {error.strerror}", "Name another with --to."
        ) from None


def _summarise(terminal: Terminal, done: list[Done], folder: Path) -> int:
    def files(result: Result) -> list[Placed]:
        return [each.file for each in done if each.result is result]

    if renamed := [each.file for each in done if each.file.instead_of]:
        terminal.say("nodes wrote different files under one name, so these have their node's too:")
        _name(terminal, map(_path, renamed))
    new, old = files(Result.DOWNLOADED), files(Result.ALREADY_THERE)
    also = f"; {len(old)} already there" if old else ""
    terminal.out(f"Downloaded {count(len(new), 'file')} ({decimal(_size(new))}) to {folder}{also}")
    if differing := files(Result.DIFFERS):
        terminal.error(f"error: kept your own, different {count(len(differing), 'file')}:")
        _name(terminal, map(_path, differing))
        terminal.error("Pass --overwrite to take the job's, or name another folder with --to.")
    if failed := [each for each in done if each.result is Result.FAILED]:
        terminal.error(f"error: {count(len(failed), 'file')} could not be written:")
        _name(terminal, (f"{_path(each.file)}: {each.why}" for each in failed))
    return 1 if differing or failed else 0


def _name(terminal: Terminal, names: Iterable[str]) -> None:
    listed = sorted(names)
    more = [f"and {len(listed) - _MOST_NAMED} more"] if len(listed) > _MOST_NAMED else []
    for name in (*listed[:_MOST_NAMED], *more):
        terminal.error(f"  {name}")


def _path(file: Placed) -> str:
    return "/".join(file.parts)


def _size(files: Iterable[Placed]) -> int:
    return sum(file.source.size for file in files)
