"""Outlasts throttling and outages that are longer than boto3's own retries."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import ParamSpec, TypeVar

from batchgang.aws.errors import BOTO_ERRORS, diagnose, is_transient

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_PAUSE_S = 15


@dataclass(frozen=True)
class Patience:
    seconds: float  # for each call
    tell: Callable[[str], None] | None = None  # hears of each fault once

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + self.seconds
        failures = count()
        while True:
            try:
                return function(*args, **kwargs)
            except BOTO_ERRORS as error:
                failure = next(failures)
                pause_s = min(2**failure, _LONGEST_PAUSE_S)
                if not is_transient(error) or time.monotonic() + pause_s > deadline:
                    raise
                if self.tell and not failure:
                    self.tell(diagnose(error)[0])
            time.sleep(pause_s)


BRIEF_S = 30  # for a command that should answer and end
LONG_S = 900  # for following a job
