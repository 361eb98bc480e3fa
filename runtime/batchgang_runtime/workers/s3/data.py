"""Puts an S3 prefix on this node's own disk: first in the cache, then in the job's folder."""

import contextlib
import itertools
import json
import os
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchgang_runtime.model.data_sets import DataSet, StageOrder, disk_problem, files_among
from batchgang_runtime.model.phrases import count, size
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.workers.s3.aws import Progress, notice
from batchgang_runtime.workers.s3.data_cache import CachedSet, DataFile, bytes_on_disk
from batchgang_runtime.workers.s3.data_folder import DataFolder, Record, describe
from batchgang_runtime.workers.s3.job_outputs import list_outputs
from batchgang_runtime.workers.s3.store import Listed, Store

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 20.0
_TIME_TO_ANSWER_S = 1.0
_MOST_FAULTS = 100  # in one round; in an outage, trying every other object is no use


def stage_data(order_json: str) -> None:
    """A task of the worker's. Raises TransferError."""
    order = StageOrder(**json.loads(order_json))
    with _disk_errors_explained():
        _Stage(order, Store(DataSet.parse(order.option).bucket)).run()


def unstage_data(name: str, record_file: str, changed_go_to: str) -> None:
    """A task of the worker's: takes the data out of a user's folder, and leaves the job's files."""
    folder, file = DataFolder(name), Path(record_file)
    with _disk_errors_explained():
        if record := Record.read(file):
            folder.clear(record, Path(changed_go_to) if changed_go_to else None)
            if folder.path.is_dir() and any(folder.path.iterdir()):
                Record(made=record.made).write(file)
            else:
                file.unlink()


class _Stage:
    def __init__(self, order: StageOrder, store: Store) -> None:
        self._order = order
        self._store = store
        self._data = DataSet.parse(order.option)
        self._folder = DataFolder(self._data.folder)
        self._cache = CachedSet(Path(order.cache))
        self._deadline = time.monotonic() + order.timeout_s - _TIME_TO_ANSWER_S
        self._record: Record | None = None
        self._fetched_files = self._fetched_bytes = 0

    def run(self) -> None:
        order, folder = self._order, self._folder
        self._record = Record.read(Path(order.record)) if order.record else None
        if order.folder_is_shared and self._record and self._record.job == order.job:
            notice(f"{folder.name} is ready: another node on this host has filled it")
            return
        folder.refuse_unless_a_folder()
        if not order.is_a_copy and not self._record:
            folder.refuse_unless_empty()
        if not order.cache_is_shared:
            self._cache.drop_old_links()
        files = self._keep_trying()
        whole = f"{count(len(files), 'file')}, {size(sum(each.listed.size for each in files))}"
        fetched = f"fetched {count(self._fetched_files, 'file')}, {size(self._fetched_bytes)}"
        how = fetched if self._fetched_files else "this host had it all"
        notice(f"{folder.name} is ready: {whole} ({how})")

    def _keep_trying(self) -> list[DataFile]:
        """Each round lists again, and keeps what the earlier ones fetched."""
        pause_s, refused_listing = _FIRST_PAUSE_S, None
        while True:
            listing, fetched_before = None, self._fetched_files
            try:
                files = self._list()
                listing = hash(tuple(each.digest for each in files))
                fault = self._share(files) if self._order.folder_is_shared else self._bring(files)
                if not fault:
                    return files
            except TransferError as error:
                if not error.problem.may_pass:
                    raise
                fault = error.problem
            if not fault.may_pass:
                # An object may have been replaced or deleted since the listing. The next will tell.
                if listing == refused_listing:
                    raise TransferError(fault)
                refused_listing = listing
            if self._fetched_files > fetched_before:
                pause_s = _FIRST_PAUSE_S
            if time.monotonic() + pause_s > self._deadline:
                raise TransferError(fault)
            if fault.may_pass:
                notice(f"warning: {self._data.url} will be tried again, as {fault.summary}")
            time.sleep(pause_s * random.uniform(0.5, 1))  # or all nodes come back at once
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _list(self) -> list[DataFile]:
        data, prefix = self._data, self._data.prefix
        if data.outputs:
            outputs = list_outputs(self._store, *data.outputs)
            return [DataFile.of(name, listed) for name, listed in outputs.items()]
        found = {each.key: each for each in self._store.list(prefix)}
        keys = files_among({key: each.size for key, each in found.items()}, prefix)
        if not keys and data.path != prefix:
            # A key sorts before all others that start with it.
            first = itertools.islice(self._store.list(data.path), 1)
            found = {each.key: each for each in first if each.key == data.path}
            prefix = data.path[: data.path.rfind("/") + 1]
            keys = files_among({key: each.size for key, each in found.items()}, prefix)
        if not keys:
            advice = f"Check the name with: aws s3 ls s3://{data.bucket}/"
            raise TransferError(Problem("there are no objects there", advice))
        return [DataFile.of(key.removeprefix(prefix), found[key]) for key in keys]

    def _share(self, files: Sequence[DataFile]) -> Problem | None:
        if self._record and self._folder.holds(files, self._record):
            return None
        summary = f"a job that is still running has other data in {self._folder.name}"
        raise TransferError(Problem(summary, "Wait for that job, or give --data another folder."))

    def _bring(self, files: Sequence[DataFile]) -> Problem | None:
        """Returns why a download failed, or None once the folder is filled."""
        order, folder, cache = self._order, self._folder, self._cache
        if self._record:
            folder.clear(self._record)  # what a killed job or an earlier round left
        if not order.is_a_copy:
            folder.refuse_clashes(files)
        lacking = cache.keep_only(files, is_in_use=order.cache_is_shared)
        # A write through a link would reach whoever else has one.
        must_copy = order.cache_is_shared or not self._can_link()
        self._make_room(bytes_on_disk(lacking), bytes_on_disk(files) if must_copy else 0)
        if lacking and (fault := self._download(lacking)):
            return fault
        if order.is_a_copy:
            folder.remove_clashes(files)
        if order.record:
            made = folder.missing_folders() or (self._record.made if self._record else [])
            self._record = Record(order.job, made, describe(files))
            self._record.write(Path(order.record))
        elif not must_copy:
            cache.note_links_at(folder.path.absolute())
        copying = Progress(f"copying to {folder.name}", sum(each.listed.size for each in files))
        folder.fill(files, cache, copying if must_copy else None)
        return None

    def _can_link(self) -> bool:
        """Only a trial tells: two mounts of one file system have the same device, and no links."""
        source = self._cache.folder / "link-trial"
        target = self._folder.nearest_folder() / f".batchgang-{self._cache.folder.name}"
        source.touch()
        try:
            target.unlink(missing_ok=True)
            os.link(source, target)
            target.unlink()
        except OSError:
            return False
        finally:
            source.unlink()
        return True

    def _make_room(self, fetched_bytes: int, copied_bytes: int) -> None:
        place = self._folder.nearest_folder()
        if place.stat().st_dev == self._cache.folder.stat().st_dev:
            fetched_bytes += copied_bytes
        elif (free := shutil.disk_usage(place).free) < copied_bytes:
            summary = f"it needs {size(copied_bytes)}, but {place.absolute()} has {size(free)}"
            raise TransferError(Problem(summary, "Free some room, or work on a larger disk."))
        self._cache.make_room(fetched_bytes)

    def _download(self, files: Sequence[DataFile]) -> Problem | None:
        """Returns the worst fault, if there was any."""
        total_bytes, url = sum(each.listed.size for each in files), self._data.url
        notice(f"fetching {count(len(files), 'file')}, {size(total_bytes)}, from {url}")
        by_key = {each.listed.key: each for each in files}
        faults: list[Problem] = []

        def wanted() -> Iterator[tuple[Listed, str]]:
            for each in files:
                if len(faults) < _MOST_FAULTS:
                    yield each.listed, self._cache.path_of(each)

        progress = Progress(f"fetching {url}", total_bytes)
        for listed, error in self._store.download(wanted(), progress):
            if error:
                faults.append(error.problem)
            else:
                self._cache.mark_whole(by_key[listed.key])
                self._fetched_files += 1
                self._fetched_bytes += listed.size
        return min(faults, key=lambda each: each.may_pass, default=None)


@contextlib.contextmanager
def _disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(disk_problem(error)) from None
