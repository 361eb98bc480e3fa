"""Turns what boto3 raises into one clear line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten

BotoError = boto.BotoCoreError | boto.ClientError | ResponseParserError
BOTO_ERRORS = (boto.BotoCoreError, boto.ClientError, ResponseParserError)

_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
_INVALID = {
    "AuthFailure",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_DENIED = {"403", "AccessDenied", "AccessDeniedException", "Forbidden", "UnauthorizedOperation"}
_THROTTLED = {
    "429",
    "RequestLimitExceeded",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
_NO_CONNECTION = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
_LOG_IN = "run `aws login`, with --profile if you use one"
_SIGN_IN = "sign in (`aws login`, `aws sso login` or `aws configure`), or set AWS_PROFILE"


class AwsError(ConfigError):
    """AWS refused a call or could not be reached. Its `__cause__` is what boto3 raised."""


@contextmanager
def aws_errors() -> Iterator[None]:
    """Put it around a whole command. It also works as a decorator: `@aws_errors()`."""
    try:
        yield
    except BOTO_ERRORS as error:
        raise AwsError(explain(error)) from error


def error_code(error: BotoError) -> str:
    """AWS's name for a refusal, and "" where AWS gave no answer."""
    if isinstance(error, boto.ClientError):
        return error.response.get("Error", {}).get("Code", "")
    return ""


def is_denied(error: BotoError) -> bool:
    return error_code(error) in _DENIED


def is_throttled(error: BotoError) -> bool:
    return error_code(error) in _THROTTLED or _status(error) == 429


def is_transient(error: BotoError) -> bool:
    """Whether the same call may well work later."""
    is_unanswered = isinstance(error, (*_NO_CONNECTION, ResponseParserError))
    return is_unanswered or is_throttled(error) or _status(error) >= 500


def explain(error: BotoError) -> str:
    return ": ".join(filter(None, diagnose(error)))


def diagnose(error: BotoError) -> tuple[str, str]:
    """The cause, and the fix if one is known."""
    if isinstance(error, boto.ClientError):
        return _diagnose_refusal(error)
    if isinstance(error, ResponseParserError):
        return "the answer is not one of AWS's", "check your proxy and AWS_ENDPOINT_URL"
    if isinstance(error, boto.NoCredentialsError):
        return "no AWS credentials were found", _SIGN_IN
    if isinstance(error, boto.SSOError | boto.TokenRetrievalError):
        return "your AWS SSO session has expired or is missing", "run `aws sso login`"
    if isinstance(error, boto.LoginError):
        return _diagnose_login(error)
    if isinstance(error, boto.MissingDependencyException):
        return _one_line(str(error)).rstrip("."), "install batchgang with its dependencies"
    if isinstance(error, boto.PartialCredentialsError | boto.CredentialRetrievalError):
        return f"your AWS credentials cannot be used ({_one_line(str(error))})", _SIGN_IN
    if isinstance(error, boto.ProfileNotFound):
        profile = error.kwargs.get("profile")
        return f"there is no AWS profile {profile!r}", "see `aws configure list-profiles`"
    if isinstance(error, _NO_CONNECTION):
        host = urlsplit(str(error.kwargs.get("endpoint_url") or "")).netloc
        if isinstance(error, boto.SSLError):
            return f"TLS to {host} failed", "behind a proxy that inspects it, set AWS_CA_BUNDLE"
        return f"no answer from AWS{host and f' at {host}'}", "check your network and the region"
    return _one_line(str(error)), ""


def _diagnose_login(error: boto.LoginError) -> tuple[str, str]:
    if isinstance(error, boto.LoginInsufficientPermissions):
        return (
            "AWS denied signin:CreateOAuth2Token, which renews your `aws login` session",
            "ask an administrator for it",
        )
    if isinstance(error, boto.LoginRefreshRequired):
        return "your `aws login` session has expired", _LOG_IN
    if isinstance(error, boto.LoginTokenLoadError):
        return "your `aws login` session is missing or damaged", _LOG_IN
    return "AWS would not renew your `aws login` session", _LOG_IN


def _diagnose_refusal(error: boto.ClientError) -> tuple[str, str]:
    code, call = error_code(error), error.operation_name
    message = _one_line(error.response.get("Error", {}).get("Message") or "")
    if code in _EXPIRED or "token included in the request is expired" in message:
        return "your AWS credentials have expired", _SIGN_IN
    if code in _INVALID:
        return f"AWS does not accept your credentials ({code}: {message})", _SIGN_IN
    if is_denied(error):
        named = re.search(r"perform: ([\w-]+:\w+)", message)
        why = re.search(r" (because|with an explicit deny) .*?(?=\. |\.?$)", message)
        return (
            f"AWS denied {named[1] if named else call}{why[0] if why else ''}",
            "ask an administrator for it (the cluster's SubmitterPolicy has what jobs need)",
        )
    if is_throttled(error):
        return f"AWS is throttling {call}", "try again in a minute"
    return f"{call} failed: {message or 'AWS gave no reason'} ({code})", ""


def _status(error: BotoError) -> int:
    if isinstance(error, boto.ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return 0


def _one_line(text: str) -> str:
    return shorten(" ".join(text.split()), 600)
