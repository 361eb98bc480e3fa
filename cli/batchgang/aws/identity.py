"""The tags that say whose a job is and where it keeps its files."""

import getpass
import re
from contextlib import suppress
from dataclasses import dataclass

from batchgang.aws.session import Aws

USER_TAG = "batchgang:user"
URL_TAG = "batchgang:url"  # its folder in S3, which no other job has

# The SDKs make up such a name at every sign-in, so it would tell a user from themselves.
_MADE_UP_SESSION = r"/(botocore-session-|AWS-CLI-session-|aws-sdk-[a-z]+-|aws-go-sdk-)?\d{10,}$"


@dataclass(frozen=True)
class Caller:
    name: str  # the value of USER_TAG on their jobs
    role: str  # what the first release wrote there, which all who share the role have too

    def may_own(self, tag: str | None) -> bool:
        return tag in (self.name, self.role)


def caller(aws: Aws) -> Caller:
    arn, login = aws.sts.get_caller_identity()["Arn"], ""
    with suppress(OSError, KeyError):  # a container's user may have no name
        login = getpass.getuser()
    return Caller(name_in_arn(arn, login), name_in_arn(arn))


def caller_name(aws: Aws) -> str:
    return caller(aws).name


def name_in_arn(arn: str, login: str = "") -> str:
    """`user/ci`, or `assumed-role/Research/name@example.com`. `login` replaces a made-up name."""
    name = arn.split(":", 5)[-1]
    if name.startswith("assumed-role/"):
        name = re.sub(_MADE_UP_SESSION, lambda _: login and f"/{login}", name)
    return re.sub(r"[^\w .:/=+@-]", "_", name)[-256:]  # what a tag may hold
