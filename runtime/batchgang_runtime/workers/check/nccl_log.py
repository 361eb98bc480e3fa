"""Reads a rank's NCCL log. Its wording differs between versions, so the patterns are loose."""

import re

from batchgang_runtime.diagnosis.efa_errors import EFA_ERRORS, WHILE_SEARCHING
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.check import NcclLog

_PROVIDER = re.compile(
    r"NET/OFI Selected provider is ([\w;-]+)(?:[^\n(]*\(found (\d+) nics\))?", re.IGNORECASE
)
_NETWORK = re.compile(r"Using network (.{1,40})", re.IGNORECASE)
_SOCKET_CHANNEL = re.compile(r"via NET/Socket", re.IGNORECASE)
_NETWORK_CHANNEL = re.compile(r"via NET/.*")


def read_nccl_log(text: str) -> NcclLog:
    """Where a rank's communicators differ, the worst one speaks for it."""
    providers = _PROVIDER.findall(text)
    networks = [each.strip() for each in _NETWORK.findall(text)]
    provider = max((name.lower() for name, _ in providers), key="efa".__ne__, default=None)
    channels = _NETWORK_CHANNEL.findall(text)
    errors = {}
    for kind, error in EFA_ERRORS.items():
        if provider == "efa" and kind in WHILE_SEARCHING:
            continue
        if found := re.search(error.pattern, text, re.IGNORECASE):
            start = text.rfind("\n", 0, found.start()) + 1
            errors[kind] = shorten(text[start : found.end() + 300].split("\n")[0].strip(), 300)
    return NcclLog(
        provider=provider,
        nics=min((int(nics) for _, nics in providers if nics), default=None),
        network=max(networks, key=lambda name: name.lower() == "socket", default=None),
        socket_channels=bool(_SOCKET_CHANNEL.search(text)),
        errors=errors,
        gpudirect=any("/GDRDMA" in each for each in channels) if channels else None,
    )
