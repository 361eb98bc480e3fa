"""`batchgang download`."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from batchgang.aws.cluster import Cluster
from batchgang.aws.limits import MOST_ATTEMPTS
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.watch.jobs.attempt_folders import output_folders
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.lineups import last_gang
from batchgang.watch.logs.events import Selection
from batchgang.watch.outputs.copies import without_copies
from batchgang.watch.outputs.picks import overview, picked, unmatched
from batchgang.watch.outputs.summary import some_of, summarise, total_size, visible
from batchgang.watch.outputs.transfer import Transfer, stored_under
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.output_tree import Placed, plan_download
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.variables import OUTPUT_DIR, RUNS

_WHAT_COMES_BACK = f"""\
What a job makes or changes in its working folder comes back by default, when it ends.
`--output PATH` names the outputs instead and uploads them while it runs, and `--checkpoints DIR` \
brings its checkpoint folder back too.
An image from before these options returns only what is written under ${OUTPUT_DIR}: \
run `cdk deploy --all`, or rebuild your own."""


@dataclass(frozen=True)
class _Source:
    place: JobPlace
    name: str
    attempt: int
    folders: Mapping[int, int]  # the number in S3 of each attempt that may have outputs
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
    picks: Sequence[str] = (),
) -> int:
    """Returns the exit code: 0 only if the folder now holds every file."""
    source, files = _choose(aws, cluster, wanted, attempt, picks)
    leaf = "output" if source.attempt == max(source.folders) else f"attempt-{source.attempt}"
    folder = folder or Path(RUNS, source.name, leaf)
    with Notices().progress("downloading", total_size(files)) as advance:
        done = Transfer(aws, source.place.bucket, _make(folder), overwrite, advance).run(files)
    return summarise(done, folder, "Pass --overwrite, or name another folder with --to.")


def list_outputs(
    aws: Aws,
    cluster: Cluster,
    wanted: str | None,
    *,
    attempt: int | None,
    picks: Sequence[str],
    as_json: bool,
) -> None:
    source, files = _choose(aws, cluster, wanted, attempt, picks)
    files.sort(key=lambda file: file.parts)
    terminal = Terminal()
    if as_json:
        terminal.json([{"path": f.path, "size": f.source.size, "link": f.is_link} for f in files])
        return
    for file in files:
        size = "link" if file.is_link else decimal(file.source.size)
        terminal.out(f"{size:>9}  {visible(file.path)}")
    total = f"{count(len(files), 'file')}, {decimal(total_size(files))}"
    terminal.error(f"{total}, in attempt {source.attempt}")


def _choose(
    aws: Aws, cluster: Cluster, wanted: str | None, attempt: int | None, picks: Sequence[str]
) -> tuple[_Source, list[Placed]]:
    """Returns at least one file, and warns of those that only other attempts have."""
    terminal = Terminal()
    if wanted and wanted.startswith("s3://"):
        source = _source_at(aws, wanted, attempt)
    elif wanted and re.search(r"[/.*]", wanted):
        raise ConfigError(f"{wanted[:140]!r} is not a job", "To pick files, pass --only PATH.")
    else:
        source = _source_of_job(aws, cluster, wanted, attempt)
    files = _files_of(aws, source, source.attempt)
    if source.caveat:
        terminal.warn(source.caveat)
    if not files:
        raise _nothing_there(aws, source)
    for notice in _in_other_attempts(aws, source, files, picks):
        terminal.say(notice)
    if missing := unmatched(files, picks):
        rows = (
            f"{name} ({count(n, 'file')})" if n else name for name, n in overview(files, missing[0])
        )
        raise ConfigError(
            f"no output of attempt {source.attempt} matches {missing[0][:200]!r}",
            f"It has:\n{some_of(rows, 20)}\n--list shows every file.",
        )
    return source, without_copies(aws, source.place.bucket, picked(files, picks))


def _files_of(aws: Aws, source: _Source, attempt: int) -> list[Placed]:
    if attempt not in source.folders:
        return []
    prefix = source.place.outputs_prefix(source.folders[attempt])
    objects = stored_under(aws, source.place.bucket, prefix)
    gang = last_gang(aws, source.place, source.folders[attempt])
    ignore_case = sys.platform != "linux"
    return plan_download(objects, prefix, source.main_node, ignore_case, sys.platform, gang)


def _in_other_attempts(
    aws: Aws, source: _Source, files: list[Placed], picks: Sequence[str]
) -> Iterator[str]:
    here = {file.parts for file in files}
    for other in (each for each in sorted(source.folders) if each != source.attempt):
        theirs = picked(_files_of(aws, source, other), picks)
        if lacking := [each for each in theirs if (each.instead_of or each.parts) not in here]:
            yield (
                f"attempt {other} has {count(len(lacking), 'file')} "
                f"({decimal(total_size(lacking))}) that attempt {source.attempt} lacks, "
                f"such as {visible(lacking[0].path)}: pass --attempt {other}"
            )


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
        which = f"attempt {attempt} of job {job.short_id}"
        caveat = f"{which} did not succeed, so its outputs may be incomplete"
    return _Source(job.place, job.id, attempt, output_folders(aws, job), job.main_node, caveat)


def _source_at(aws: Aws, url: str, attempt: int | None) -> _Source:
    """It needs nothing of Batch, so attempts have the numbers of their folders."""
    try:
        place = JobPlace.from_url(url)
    except ValueError as expected:
        raise ConfigError(f"{url!r} is not a job's folder, {expected}") from None
    folders = {n: n for n in range(1, MOST_ATTEMPTS + 1)}
    attempts = _attempts_with_outputs(aws, place, folders) or [1]
    name = re.sub(r"[^\w-]", "_", place.prefix.split("/")[-2])
    return _Source(place, name, attempt or attempts[-1], {n: n for n in attempts})


def _attempts_with_outputs(aws: Aws, place: JobPlace, folders: Mapping[int, int]) -> list[int]:
    def has_some(attempt: int) -> bool:
        return any(stored_under(aws, place.bucket, place.outputs_prefix(folders[attempt])))

    return list(filter(has_some, sorted(folders)))


def _nothing_there(aws: Aws, source: _Source) -> ConfigError:
    advice, url = _WHAT_COMES_BACK, visible(source.place.url)
    if others := _attempts_with_outputs(aws, source.place, source.folders):
        advice = f"There are some of {numbered('attempt', others)}: pass --attempt {others[-1]}."
    return ConfigError(f"attempt {source.attempt} has no outputs in {url}", advice)


def _make(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return folder.resolve(strict=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the folder {folder}: {error.strerror}", "Name another with --to."
        ) from None
