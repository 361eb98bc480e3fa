"""One region's AWS clients, each made when it is first used."""

from __future__ import annotations

import threading
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import boto3
from botocore.auth import AUTH_TYPE_MAPS, S3SigV4Auth, SigV4Auth
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError, NoCredentialsError

from batchgang_runtime.model.errors import ConfigError

if TYPE_CHECKING:
    from mypy_boto3_batch import BatchClient
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ecr import ECRClient
    from mypy_boto3_ecs import ECSClient
    from mypy_boto3_logs import CloudWatchLogsClient
    from mypy_boto3_pricing import PricingClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_service_quotas import ServiceQuotasClient
    from mypy_boto3_sns import SNSClient
    from mypy_boto3_ssm import SSMClient
    from mypy_boto3_sts import STSClient

# With awscrt installed, botocore signs in C code that calls back into Python. A Ctrl-C that lands
# in such a call is swallowed, and comes out as "AWS_ERROR_UNKNOWN". These sign alike, in Python.
AUTH_TYPE_MAPS.update({"v4": SigV4Auth, "s3v4": S3SigV4Auth})

_USUAL = Config(
    connect_timeout=5,
    read_timeout=30,
    retries={"mode": "adaptive", "total_max_attempts": 5},
    max_pool_connections=32,
)
_ONCE = Config(retries={"mode": "standard", "total_max_attempts": 1})
_BRIEF = _ONCE.merge(Config(connect_timeout=3, read_timeout=8))


class Aws:
    """`session` holds the credentials; by default they are found as the AWS CLI finds them."""

    def __init__(self, region: str, session: boto3.Session | None = None) -> None:
        self.region = region
        self.known_jobs: set[str] = set()  # ids of jobs that exist, even if Batch leaves them out
        self._session = session or boto3.Session()
        self._lock = threading.Lock()  # clients are thread-safe, but their session is not

    def in_region(self, region: str) -> Aws:
        return self if region == self.region else Aws(region, self._session)

    @cached_property
    def batch(self) -> BatchClient:
        return self._client("batch")  # type: ignore[no-any-return]

    @cached_property
    def batch_without_retries(self) -> BatchClient:
        """For SubmitJob, which has no idempotency token: a blind retry can make a second job."""
        return self._client("batch", _ONCE)  # type: ignore[no-any-return]

    @cached_property
    def s3(self) -> S3Client:
        return self._client("s3")  # type: ignore[no-any-return]

    @cached_property
    def logs(self) -> CloudWatchLogsClient:
        return self._client("logs")  # type: ignore[no-any-return]

    @cached_property
    def ssm(self) -> SSMClient:
        return self._client("ssm")  # type: ignore[no-any-return]

    @cached_property
    def sns(self) -> SNSClient:
        return self._client("sns")  # type: ignore[no-any-return]

    @cached_property
    def sts(self) -> STSClient:
        return self._client("sts")  # type: ignore[no-any-return]

    @cached_property
    def ec2(self) -> EC2Client:
        return self._client("ec2")  # type: ignore[no-any-return]

    @cached_property
    def ecr(self) -> ECRClient:
        return self._client("ecr")  # type: ignore[no-any-return]

    @cached_property
    def ecs(self) -> ECSClient:
        return self._client("ecs")  # type: ignore[no-any-return]

    @cached_property
    def quotas(self) -> ServiceQuotasClient:
        return self._client("service-quotas")  # type: ignore[no-any-return]

    @cached_property
    def pricing(self) -> PricingClient:
        """Served from one region for all. It gives up early, as nothing should wait for a price."""
        return self._client("pricing", _BRIEF, "us-east-1")  # type: ignore[no-any-return]

    def _client(self, service: Any, changes: Config | None = None, region: str = "") -> Any:
        config = _USUAL.merge(changes or Config())
        with self._lock:
            credentials = self._session.get_credentials()
            if credentials is None:
                raise NoCredentialsError
            try:
                client = self._session.client(service, region or self.region, config=config)
            except ValueError as error:
                raise ConfigError(f"cannot use your AWS settings: {error}") from None
        client.meta.events.register("before-sign", partial(_refuse_expired, credentials))
        return client


def _refuse_expired(credentials: Credentials, operation_name: str, **_: object) -> None:
    """botocore raises a bare RuntimeError for credentials that it cannot renew."""
    try:
        credentials.get_frozen_credentials()
    except RuntimeError as error:
        refusal: Any = {"Error": {"Code": "ExpiredToken", "Message": str(error)}}
        raise ClientError(refusal, operation_name) from None
