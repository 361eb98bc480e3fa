"""Tells a network fault from a bad requirement, by what a failed pip or uv has said."""

import re
from collections.abc import Mapping

_PASSING = re.compile(
    r"connection error|timed out|Max retries exceeded|too many 5\d\d error"
    r"|\b(?:5\d\d Server|429 Client) Error|HTTP error (?:5\d\d|429)"
    r"|Connection (?:broken|reset|refused)|IncompleteRead|incomplete-download"
    r"|Could not resolve host|Failed to connect to"  # git's words
    r"|Request failed after|error sending request"  # uv's, as is the next
    r"|HTTP status (?:server error|client error \(429)"
)
_BAD_CERTIFICATE = re.compile("CERTIFICATE_VERIFY_FAILED|invalid peer certificate")
_CONFLICT = re.compile("No solution found|ResolutionImpossible")
_NOT_FOUND = "No matching distribution found"
_RETRY = "Retrying (Retry("
_LAST_RETRY = "Retrying (Retry(total=0"


def is_a_network_fault(output: str, passed_over: str) -> bool:
    """`passed_over` has the lines of pip's log about index pages that it could not fetch.

    pip takes an index that it cannot reach for one that lacks the package.
    """
    if _BAD_CERTIFICATE.search(output):
        return False
    if _NOT_FOUND in output:
        # The pip that installs a build's own requirements keeps no log.
        return bool(_PASSING.search(passed_over)) or _LAST_RETRY in output
    return any(_PASSING.search(line) for line in output.splitlines() if _RETRY not in line)


def is_about_held_packages(output: str, held: Mapping[str, str]) -> bool:
    """Whether it could not meet a requirement without replacing one of them."""
    is_named = any(f"{name}=={version}" in output for name, version in held.items())
    has_two_nccls = "<0.0.0a0" in output
    return bool(_CONFLICT.search(output)) and (is_named or has_two_nccls)
