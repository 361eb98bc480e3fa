"""What a node writes to S3: a mirror of its outputs, and single files."""

import contextlib
import io
import math
import os
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from batchgang_runtime.model.output_keys import key_of
from batchgang_runtime.model.output_plan import OutputPlan
from batchgang_runtime.model.phrases import count, shorten
from batchgang_runtime.protocol.files import Problem, TransferError, Uploaded
from batchgang_runtime.workers.s3.aws import Progress, client, explain, explained, notice
from batchgang_runtime.workers.s3.engine import Body
from batchgang_runtime.workers.s3.ledger import IN_DOUBT, Ledger, Stamp
from batchgang_runtime.workers.s3.scan import Scan, scan_outputs
from batchgang_runtime.workers.s3.snapshot import FileFaultError, Snapshot
from batchgang_runtime.workers.s3.store import Store

_ADVICE = "Check that the job's role may write to the bucket."
_MOST_KEY_BYTES = 1024
_TRIES_IF_REFUSED = 3  # also for a file that changes as it is read
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 15.0
_PATIENT_FROM_S = 300.0  # with less time left, an error should come back while it can be told
_OUTAGE_ERRORS = 64  # in a row: while the job runs, the next round is soon enough for the rest
_READ_BYTES = 2**20


def put_file(bucket: str, key: str, size: str) -> None:
    """Writes standard input to that key, unless the node died before it had sent all."""
    with explained(f"writing s3://{bucket}/{key}", _ADVICE):
        if len(body := sys.stdin.buffer.read()) != int(size):
            raise EOFError("its content was cut short")
        client("s3", patient=False).put_object(Bucket=bucket, Key=key, Body=body)


def keep_copying(file: str, bucket: str, key: str, interval_s: str) -> None:
    """Until it is killed. A copy that fails is dropped, as the next will be newer."""
    s3, copied = client("s3", patient=False), None
    while True:
        with contextlib.suppress(Exception):
            if (body := Path(file).read_bytes()) != copied:
                s3.put_object(Bucket=bucket, Key=key, Body=body)
                copied = body
        time.sleep(float(interval_s))


def mirror(
    plan: str, bucket: str, prefix: str, ledger_file: str, last_round_s: str
) -> dict[str, object]:
    """Makes the prefix hold the plan's outputs, as far as it can.

    `last_round_s` is 0 while the job runs. At its end it is the time there is to keep trying.
    Returns the number of `files` there, what was `left_behind`, and the `problem` if there was one.
    """
    deadline = time.monotonic() + (float(last_round_s) or math.inf)
    scan = scan_outputs(OutputPlan.from_json(plan))
    with contextlib.closing(Ledger(Path(ledger_file))) as ledger:
        try:
            problem = _Round(bucket, prefix, scan, ledger, deadline).run()
        except TransferError as error:
            problem = error.problem
    if scan.faults and not problem:
        name, why = min(scan.faults.items())
        summary = f"{len(scan.faults)} of the outputs stayed behind; {shorten(name, 200)!r}: {why}"
        problem = Problem(summary, "The other outputs were uploaded.")
    files = sum(stamp != IN_DOUBT for stamp in ledger.stamps.values())
    return {"files": files, **asdict(Uploaded(problem, tuple(scan.left_behind)))}


class _OpenError(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


class _Text(io.BytesIO):
    def __init__(self, text: str) -> None:
        super().__init__(data := os.fsencode(text))
        self.size = len(data)


@dataclass(slots=True)
class _Change:
    """One object, and what it should hold: a file, a link's target, or with neither, nothing."""

    ledger: Ledger
    key: str
    name: str = ""
    path: str = ""
    size: int = 0
    changed_ns: int = 0
    target: str = ""
    refusals: int = 0
    snapshot: Snapshot | None = None

    def is_known(self) -> bool:
        """Whether S3 has it, as far as can be told without reading it."""
        known = self.ledger.stamps.get(self.key, IN_DOUBT)
        return known[:2] == ([self.size, self.changed_ns] if self.path else [self.target])

    def begin(self) -> Body | None:
        if self.path:
            try:
                self.snapshot = Snapshot(self.path)
            except OSError as error:  # mostly a temporary file, renamed since the scan
                raise _OpenError(error) from None
        self.ledger.note(self.key, IN_DOUBT)
        return self.snapshot or (_Text(self.target) if self.target else None)

    def end(self) -> Stamp | None:
        """Returns what the ledger should say, if it went well."""
        if snapshot := self.snapshot:
            snapshot.close()
            self.snapshot = None
            return [self.size, self.changed_ns, snapshot.checksum]
        return [self.target] if self.target else None


class _Round:
    def __init__(
        self, bucket: str, prefix: str, scan: Scan, ledger: Ledger, deadline: float
    ) -> None:
        self._bucket, self._prefix, self._scan, self._ledger = bucket, prefix, scan, ledger
        self._deadline, self._is_last = deadline, deadline < math.inf
        self._doing = f"uploading the outputs to s3://{bucket}/{prefix}"
        self._has_gaps = False  # something on the disk is not in S3
        self._problem: Problem | None = None

    def run(self) -> Problem | None:
        """Most rounds find nothing to do, and never import boto3."""
        was_killed = IN_DOUBT in self._ledger.stamps.values()
        wanted = self._wanted()
        known = [each for each in wanted if each.path and each.is_known()]
        self._apply([each for each in wanted if not each.is_known()])
        if self._is_last:
            self._apply(self._changed_by_checksum(known))
        # Only now, so that an old checkpoint outlives a failed upload of the one that replaced it.
        if self._scan.is_whole and not self._scan.faults and not self._has_gaps:
            gone = self._ledger.stamps.keys() - (each.key for each in wanted)
            # A script may be between `rm -r out` and `mv new out`, and S3 has the only copy.
            spared = tuple(f"{self._prefix}{key_of(name)}/" for name in self._scan.missing)
            self._delete({key for key in gone if not f"{key}/".startswith(spared)})
        if self._is_last and was_killed and not self._problem:
            Store(self._bucket).abort_uploads(self._prefix)
        return self._problem

    def _wanted(self) -> list[_Change]:
        """The small files first, as Batch's SIGKILL may leave no time for all."""
        ledger, prefix, wanted = self._ledger, self._prefix, []
        for name, file in self._scan.files.items():
            key = prefix + key_of(name)
            wanted.append(_Change(ledger, key, name, file.path, file.size, file.changed_ns))
        for name, target in self._scan.links.items():
            wanted.append(_Change(ledger, prefix + key_of(name, is_link=True), name, target=target))
        return sorted(filter(self._can_be_named, wanted), key=lambda each: each.size)

    def _can_be_named(self, change: _Change) -> bool:
        if len(change.key.encode()) > _MOST_KEY_BYTES:
            self._note_fault(change, f"its path is too long for S3's {_MOST_KEY_BYTES:,} bytes")
            return False
        return True

    def _changed_by_checksum(self, files: Sequence[_Change]) -> list[_Change]:
        """A write through a memory map moves neither size nor time, so only the content tells."""
        changed, buffer = [], memoryview(bytearray(_READ_BYTES))
        progress = Progress("comparing the outputs with S3", sum(each.size for each in files))
        for done, each in enumerate(files):
            try:
                with Snapshot(each.path) as snapshot:
                    while self._left_s > 0 and (got := snapshot.readinto(buffer)):
                        progress(got)
            except (OSError, FileFaultError):
                changed.append(each)  # its upload will say what is wrong
                continue
            if self._left_s <= 0:
                notice(
                    f"warning: there was no time to compare {count(len(files) - done, 'output')} "
                    "with S3, which may lack writes through a memory map: raise --transfer-timeout"
                )
                break
            if [snapshot.checksum] != self._ledger.stamps[each.key][2:]:
                changed.append(each)
        return changed

    def _delete(self, keys: set[str]) -> None:
        # A ledger that missed a deletion would vouch for the file, were its folder to come back.
        noted = [key for key in sorted(keys) if self._ledger.note(key, IN_DOUBT) or self._is_last]
        self._apply([_Change(self._ledger, key) for key in noted])

    def _apply(self, changes: list[_Change]) -> None:
        """In the last round the node has the only copy, so it keeps trying."""
        pause_s, latest = _FIRST_PAUSE_S, None
        while changes:
            changes, problem = self._try(changes)
            if problem and not latest and self._is_last:
                notice(f"warning: trying again for up to {self._left_s:.0f} s: {problem.summary}")
            latest = problem or latest
            if not changes or not self._is_last or self._left_s <= 0:
                break
            time.sleep(min(pause_s * random.uniform(0.5, 1), self._left_s / 2))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        if changes:
            summary = f"{self._doing} ran out of time, with {count(len(changes), 'file')} to go"
            advice = "If it is only slow, raise --transfer-timeout."
            self._give_up(latest or Problem(summary, advice, may_pass=True))

    def _try(self, changes: list[_Change]) -> tuple[list[_Change], Problem | None]:
        """Returns those that are worth another try, and the latest error of S3's among them."""
        left, problem, errors_in_a_row = {each.key: each for each in changes}, None, 0
        progress = Progress("uploading the outputs", sum(each.size for each in changes))
        # A new one each time, as boto3 stops retrying after many failures.
        store = Store(self._bucket, patient=self._left_s > _PATIENT_FROM_S)
        for change, error in store.apply(changes, progress, self._deadline):
            stamp = change.end()
            if error is None:
                self._ledger.note(change.key, stamp)
                errors_in_a_row = 0
            elif isinstance(error, _OpenError):
                self._scan.note_error(change.name, error.error, self._was_asked_for(change))
            elif isinstance(error, FileFaultError):
                if self._has_tries_left(change):
                    continue
                self._note_fault(change, str(error))
            else:
                found = explain(error, self._doing, _ADVICE).problem
                if found.may_pass or self._has_tries_left(change):
                    problem, errors_in_a_row = found, errors_in_a_row + 1
                    if errors_in_a_row >= _OUTAGE_ERRORS and not self._is_last:
                        break
                    continue
                self._give_up(found)
            del left[change.key]
        return list(left.values()), problem

    @property
    def _left_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _has_tries_left(self, change: _Change) -> bool:
        change.refusals += 1
        return self._is_last and change.refusals < _TRIES_IF_REFUSED

    def _give_up(self, problem: Problem) -> None:
        self._has_gaps, self._problem = True, self._problem or problem

    def _note_fault(self, change: _Change, why: str) -> None:
        self._has_gaps = True
        self._scan.note_fault(change.name, why, self._was_asked_for(change))

    def _was_asked_for(self, change: _Change) -> bool:
        """A link holds no work, so its loss fails no job."""
        return bool(change.path) and self._scan.files[change.name].was_asked_for
