"""boto3 for the S3 worker: clients with deadlines, failures in words, and progress."""

import contextlib
import errno
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from batchgang_runtime.model.phrases import shorten, size
from batchgang_runtime.protocol.files import Problem, TransferError

_PROGRESS_INTERVAL_S = 10.0
_THROTTLED = re.compile(r"SlowDown|Throttl\w*|TooManyRequests\w*|429|503")
_THROTTLED_ADVICE = (
    "AWS is throttling these requests. Use fewer and larger files, or raise --transfer-timeout."
)
_FULL = (errno.ENOSPC, errno.EDQUOT)


class ResponseError(Exception):
    """An answer of S3's that did not come through boto3, in the shape of boto3's errors."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(f"S3 answered {code}: {message}" if message else f"S3 answered {code}")
        self.response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}


def new_session() -> Any:
    try:
        import botocore.session  # boto3's engine, which is quicker to import
    except ImportError:
        advice = f"Add it to the image: {sys.executable} -m pip install boto3"
        raise TransferError(Problem("this image lacks boto3", advice)) from None
    session = botocore.session.get_session()
    # Nothing here reads a time, and parsing them is most of the cost of a listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    return session


def client(
    service: str, region: str | None = None, *, patient: bool = True, session: Any = None
) -> Any:
    """A patient one outlasts about a minute of throttling, as when 1,000 nodes call at once."""
    session = session or new_session()
    from botocore.config import Config

    config = Config(
        connect_timeout=10,
        read_timeout=60,
        retries={"mode": "standard", "total_max_attempts": 10 if patient else 3},
        max_pool_connections=32,
    )
    return session.create_client(service, region, config=config)


@contextlib.contextmanager
def explained(doing: str, advice_if_refused: str) -> Iterator[None]:
    """Turns whatever boto3 or the disk raises into a TransferError."""
    try:
        yield
    except Exception as error:
        raise explain(error, doing, advice_if_refused) from None


def explain(error: Exception, doing: str, advice_if_refused: str) -> TransferError:
    if isinstance(error, TransferError):
        return error
    response = getattr(error, "response", None) or getattr(error.__context__, "response", None)
    response = response if isinstance(response, dict) else {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = str(response.get("Error", {}).get("Code"))
    may_pass, advice = True, "Check the node's disk and its route to AWS."
    if _THROTTLED.fullmatch(code) or status == 429:
        advice = _THROTTLED_ADVICE
    elif status >= 500:
        advice = "The fault is on AWS's side. Try again, or raise --transfer-timeout."
    elif status == 412:
        may_pass, advice = False, "It changed while it was read. Try again once it is written."
    elif code.startswith("ExpiredToken"):
        may_pass, advice = False, "Renew the AWS credentials."
    elif status >= 400 and not code.startswith(("RequestTimeout", "NoSuchUpload")):
        may_pass, advice = False, advice_if_refused
    elif type(error).__name__ == "NoCredentialsError":
        advice = "Check that the job definition names a job role."
    elif isinstance(error, OSError) and error.errno in _FULL:
        advice = "Make room on the node's disk, or use a fleet with a larger one."
    summary = f"{doing} failed: {shorten(' '.join(str(error).split()), 400)}"
    return TransferError(Problem(summary, advice, may_pass=may_pass))


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """A callback for transfers, which call it from several threads."""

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
