"""Moves objects with awscrt, AWS's S3 client in C. botocore says where to, and as whom.

Importing this fails if awscrt is missing or too old.
"""

import errno
import functools
import io
import os
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from awscrt import auth, http, s3
from awscrt import io as crt_io
from awscrt.s3 import S3RetryConfig, S3RetryMode
from botocore.exceptions import ClientError
from botocore.httpsession import get_cert_path

from batchgang_runtime.workers.s3.aws import ResponseError, explain
from batchgang_runtime.workers.s3.engine import (
    PART_BYTES,
    Body,
    Done,
    Listed,
    OnBytes,
    part_bytes,
)
from batchgang_runtime.workers.s3.snapshot import FileFaultError

_MIB = 2**20
_SMALL_BYTES = _MIB  # a larger download reserves a whole part's memory, and goes straight to disk
_CLOSE_S = 3.0
_SIGNED_FOR = re.compile(r"Credential=\S+/\d+/([^/]+)/s3/aws4_request")
_CHECKSUM = s3.S3ChecksumConfig(s3.S3ChecksumAlgorithm.CRC32, s3.S3ChecksumLocation.HEADER)
# Answers of which awscrt keeps only a name.
_ANSWERS = {
    "AWS_ERROR_S3_SLOW_DOWN": (503, "SlowDown", "Please reduce your request rate."),
    "AWS_ERROR_S3_INTERNAL_ERROR": (500, "InternalError", ""),
    "AWS_ERROR_S3_OBJECT_MODIFIED": (412, "PreconditionFailed", ""),
}


class Address(NamedTuple):
    url: str  # of the bucket
    region: str


def locate(client: Any, bucket: str) -> Address | None:
    """Where botocore's requests end up, after its settings and S3's redirects to another region.

    Returns None for a bucket that needs another kind of signature, as a directory bucket does.
    """
    sent = []

    def note(request: Any, **_: object) -> None:
        sent.append(request)

    client.meta.events.register("before-send.s3.HeadBucket", note)
    try:
        client.head_bucket(Bucket=bucket)
    except ClientError as error:  # a refusal comes from the right place too
        if not sent or explain(error, "", "").problem.may_pass:
            raise
    finally:
        client.meta.events.unregister("before-send.s3.HeadBucket", note)
    signed = _SIGNED_FOR.search(os.fsdecode(sent[-1].headers.get("Authorization", "")))
    return Address(sent[-1].url, signed[1]) if signed else None


class CrtEngine:
    at_once = 64

    def __init__(self, session: Any, address: Address, largest_bytes: int, patient: bool) -> None:
        url = urlsplit(address.url)
        self._host, self._root = url.netloc, url.path.rstrip("/")
        self._credentials = _Credentials(session.get_credentials())
        self._requests: dict[object, Any] = {}  # those under way
        self._changed = threading.Condition()
        provider = auth.AwsCredentialsProvider.new_delegate(self._credentials)
        is_secure, cores = url.scheme == "https", os.cpu_count() or 1
        # A connection to S3 moves under 100 MB/s, so a larger host needs more parts under way.
        memory_bytes = min(max(256, 32 * cores), 2048) * _MIB
        self._client: Any = s3.S3Client(
            region=address.region,
            signing_config=s3.create_default_s3_signing_config(
                region=address.region, credential_provider=provider
            ),
            tls_mode=s3.S3RequestTlsMode.ENABLED if is_secure else s3.S3RequestTlsMode.DISABLED,
            tls_connection_options=_trust(session) if is_secure else None,
            part_size=PART_BYTES,
            throughput_target_gbps=min(max(10, cores), 100),
            memory_limit=max(memory_bytes, 8 * part_bytes(largest_bytes)),
            connect_timeout_ms=10_000,
            # The standard mode stops retrying once many requests fail, and one part ends a file.
            retry_config=S3RetryConfig(
                max_retries=12 if patient else 2,
                backoff_scale_factor_ms=100,
                max_backoff_secs=10,
                retry_mode=S3RetryMode.EXPONENTIAL_BACKOFF,
            ),
        )

    def get(self, listed: Listed, path: str, progress: OnBytes, done: Done) -> None:
        request = self._request("GET", listed.key, ("If-Match", f'"{listed.etag}"'))
        file = io.FileIO(path, "w")

        def write(chunk: bytes, **_: object) -> None:
            left = memoryview(chunk)
            while left:
                left = left[file.write(left) :]
            progress(len(chunk))

        def close(error: Exception | None) -> None:
            try:
                file.close()
            except OSError as late:
                error = error or late
            done(error)

        how: dict[str, object]
        if listed.size <= _SMALL_BYTES:
            how = {"type": s3.S3RequestType.DEFAULT, "operation_name": "GetObject"}
            how["on_body"] = write
        else:
            # By descriptor, as awscrt takes only paths that are UTF-8.
            how = {"type": s3.S3RequestType.GET_OBJECT, "on_progress": progress}
            how["recv_filepath"] = f"/dev/fd/{file.fileno()}"
        self._start(close, request=request, **how)

    def put(self, key: str, body: Body, progress: OnBytes, done: Done) -> None:
        request = self._request("PUT", key, ("Content-Length", str(body.size)))
        stream = request.body_stream = _Stream(body)
        part, is_small = part_bytes(body.size), body.size <= _SMALL_BYTES

        def end(error: Exception | None) -> None:
            if is_small and not error:  # each further call from awscrt would wait for the GIL
                progress(body.size)
            done(stream.fault or error)

        self._start(
            end,
            type=s3.S3RequestType.PUT_OBJECT,
            request=request,
            part_size=part,
            multipart_upload_threshold=part,
            checksum_config=_CHECKSUM,
            on_progress=None if is_small else progress,
        )

    def delete(self, key: str, done: Done) -> None:
        how = {"type": s3.S3RequestType.DEFAULT, "operation_name": "DeleteObject"}
        self._start(done, request=self._request("DELETE", key), **how)

    def close(self) -> None:
        """A cancelled upload is aborted in S3, so that its parts are not billed."""
        for request in filter(None, self._requests.copy().values()):
            request.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not self._requests, _CLOSE_S)
        self._client = None

    def _request(self, method: str, key: str, *headers: tuple[str, str]) -> Any:
        all_headers = http.HttpHeaders([("Host", self._host), *headers])
        return http.HttpRequest(method, f"{self._root}/{quote(key)}", all_headers)

    def _start(self, done: Done, **how: object) -> None:
        def on_done(error: Exception | None, **_: object) -> None:
            with self._changed:
                del self._requests[on_done]
                self._changed.notify()
            done(error and (self._credentials.fault or _translated(error)))

        self._requests[on_done] = None
        try:
            request = self._client.make_request(on_done=on_done, **how)
        except Exception as error:
            on_done(error)
            return
        with self._changed:
            if on_done in self._requests:
                self._requests[on_done] = request


class _Credentials:
    """awscrt asks before each request, and botocore renews them when they are about to expire."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._latest = _converted(source.get_frozen_credentials())
        self.fault: Exception | None = None  # why they could not be renewed

    def __call__(self) -> Any:
        try:
            self._latest, self.fault = _converted(self._source.get_frozen_credentials()), None
        except Exception as error:  # awscrt would print a traceback
            self.fault = error
        return self._latest


@functools.lru_cache(maxsize=1)
def _converted(frozen: Any) -> Any:
    return auth.AwsCredentials(frozen.access_key, frozen.secret_key, frozen.token or None)


class _Stream:
    """A fault ends it early, which fails the upload. awscrt would print an exception."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self.read = body.read  # awscrt wants it there, and uses the other
        self.fault: Exception | None = None

    def readinto(self, buffer: memoryview) -> int:
        try:
            return 0 if self.fault else self._body.readinto(buffer)
        except (FileFaultError, ValueError) as fault:  # the second, once it has been closed
            self.fault = fault
            return 0


def _trust(session: Any) -> Any:
    """The authorities that boto3 trusts. An image may have no list of its own."""
    named = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    bundle, options = str(named or get_cert_path(True)), crt_io.TlsContextOptions()
    where = (bundle, None) if Path(bundle).is_dir() else (None, bundle)
    options.override_default_trust_store_from_path(*where)
    return crt_io.ClientTlsContext(options).new_connection_options()


def _translated(error: Exception) -> Exception:
    if isinstance(error, s3.S3ResponseError):
        said = dict(re.findall(r"<(Code|Message)>([^<]*)<", os.fsdecode(error.body or b"")))
        status: Any = error.status_code
        return ResponseError(status, said.get("Code", str(status)), said.get("Message", ""))
    name = getattr(error, "name", "")
    if name in _ANSWERS:
        return ResponseError(*_ANSWERS[name])
    if name == "AWS_ERROR_NO_SPACE":
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return error
