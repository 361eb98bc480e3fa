"""Reads a rank's NCCL log. Its wording differs between versions, so the patterns are loose."""

import re

from batchgang_runtime.diagnosis.efa_errors import brief_line, find_errors
from batchgang_runtime.protocol.check import NcclLog

_PROVIDER = re.compile(
    r"NET/OFI Selected provider is ([\w;-]+)(?:[^\n(]*\(found (\d+) nics\))?", re.IGNORECASE
)
_NETWORK = re.compile(r"Using network (.{1,40})", re.IGNORECASE)
_SOCKET_CHANNEL = re.compile(r"via NET/Socket", re.IGNORECASE)
_NETWORK_CHANNEL = re.compile(r"via NET/.*")
# Why a library could not be loaded is logged only as information.
_WARNING = re.compile(r"NCCL WARN |NET/Plugin ?: .*(\.so: |dlerror|Could not find|No plugin found)")
# Healthy ranks say that they lack these extras, or the plugin "none".
_HARMLESS = re.compile(r"\bGIN\b|GDRCopy|libnccl-net-none", re.IGNORECASE)
_MOST_WARNINGS = 5


def read_nccl_log(text: str) -> NcclLog:
    """Where a rank's communicators differ, the worst one speaks for it."""
    providers = _PROVIDER.findall(text)
    networks = [each.strip() for each in _NETWORK.findall(text)]
    provider = max((name.lower() for name, _ in providers), key="efa".__ne__, default=None)
    channels = _NETWORK_CHANNEL.findall(text)
    return NcclLog(
        provider=provider,
        nics=min((int(nics) for _, nics in providers if nics), default=None),
        network=max(networks, key=lambda name: name.lower() == "socket", default=None),
        socket_channels=bool(_SOCKET_CHANNEL.search(text)),
        errors=find_errors(text),
        gpudirect=any("/GDRDMA" in each for each in channels) if channels else None,
        warnings=_first_warnings(text),
    )


def _first_warnings(text: str) -> tuple[str, ...]:
    """The first name the cause. NCCL's exception repeats only the last."""
    lines = (brief_line(line) for line in text.splitlines() if _WARNING.search(line))
    distinct = dict.fromkeys(line for line in lines if not _HARMLESS.search(line))
    return tuple(distinct)[:_MOST_WARNINGS]
