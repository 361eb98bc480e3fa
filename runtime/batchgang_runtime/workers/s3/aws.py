"""boto3 for the S3 worker: clients with deadlines, failures in words, and progress."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from batchgang_runtime.model.phrases import shorten, size
from batchgang_runtime.protocol.files import Problem, TransferError

_PROGRESS_INTERVAL_S = 10.0
_PASSING = re.compile(r"\((Throttl\w*|RequestTimeout\w*|TooManyRequests\w*|429)\)")


def client(service: Any, region: str | None = None, *, patient: bool = True) -> Any:
    """A patient one outlasts about a minute of throttling, as when 1,000 nodes call at once."""
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        advice = f"Add it to the image: {sys.executable} -m pip install boto3"
        raise TransferError(Problem("this image lacks boto3", advice)) from None
    config = Config(
        connect_timeout=10,
        read_timeout=60,
        retries={"mode": "standard", "total_max_attempts": 10 if patient else 3},
        max_pool_connections=32,
    )
    return boto3.client(service, region, config=config)


@contextlib.contextmanager
def explained(doing: str, advice_if_refused: str) -> Iterator[None]:
    """Turns whatever boto3 or the disk raises into a TransferError."""
    try:
        yield
    except TransferError:
        raise
    except Exception as error:
        response = getattr(error, "response", None) or getattr(error.__context__, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if response else 0
        refused = 400 <= status < 500 and not _PASSING.search(str(error))
        summary = f"{doing} failed: {shorten(' '.join(str(error).split()), 400)}"
        advice = advice_if_refused if refused else "Check the node's disk and its route to AWS."
        if type(error).__name__ == "NoCredentialsError":
            advice = "Check that the job definition names a job role."
        raise TransferError(Problem(summary, advice, may_pass=not refused)) from None


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """A callback for boto3's transfers, which call it from several threads."""

    def __init__(self, doing: str, total_bytes: int) -> None:
        self._doing, self._total_bytes = doing, total_bytes
        self._done_bytes = 0
        self._shown_at = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self, more_bytes: int) -> None:
        with self._lock:
            self._done_bytes += more_bytes
            if time.monotonic() - self._shown_at >= _PROGRESS_INTERVAL_S:
                self._shown_at = time.monotonic()
                notice(f"{self._doing}: {size(self._done_bytes)} of {size(self._total_bytes)}")
