"""Bytes received and sent on TCP connections, which /proc/PID/io does not count."""

import contextlib
import os
import socket
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from batchgang_runtime.diagnosis.hangs.activity import Traffic

# From linux/sock_diag.h, linux/inet_diag.h and linux/tcp.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INFO, _ESTABLISHED = 2, 1 << 1
_HEADER, _SOCKET_BYTES, _INODE_AT = struct.Struct("IHHII"), 72, 68
_BYTES_ACKED_AT, _BUSY_TIME_AT = 120, 168  # followed by bytes_received, and by rwnd_limited


def read_traffic(pids: Collection[int], except_port: int) -> Traffic:
    """On these processes' open connections; none where the kernel does not tell."""
    moved = {
        inode: sum(_figures(record, _BYTES_ACKED_AT))
        for inode, ports, record in _owned(pids)
        if except_port not in ports
    }
    return Traffic(sum(moved.values()), frozenset(moved))


def read_backlogs(pids: Collection[int]) -> dict[int, float]:
    """By connection, the seconds in which it had data to send and the receiver had room for it.

    Only of those that carry the bulk: a small message counts until its delayed acknowledgement.
    """
    records = {inode: record for inode, _, record in _owned(pids)}
    sent = {inode: sum(_figures(each, _BYTES_ACKED_AT)[:1]) for inode, each in records.items()}
    bulk = max(sent.values(), default=0) / 2
    times_us = {i: _figures(each, _BUSY_TIME_AT) for i, each in records.items() if sent[i] >= bulk}
    return {inode: (us[0] - us[1]) / 1e6 for inode, us in times_us.items() if us}


def is_connected_to(pids: Collection[int], port: int) -> bool:
    return any(port in ports for _, ports, _ in _owned(pids))


def _owned(pids: Collection[int]) -> Iterator[tuple[int, tuple[int, ...], bytes]]:
    """Each connection's inode, its two ports and the kernel's record of it."""
    owned = {inode for pid in pids for inode in _socket_inodes(pid)}
    for family in (socket.AF_INET, socket.AF_INET6) if owned else ():
        with contextlib.suppress(OSError, struct.error):
            for record in _connections(family):
                [inode] = struct.unpack_from("I", record, _INODE_AT)
                if inode in owned:
                    yield inode, struct.unpack_from("!HH", record, 4), record


def _socket_inodes(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := os.fspath(link.readlink())).startswith("socket:["):
                    yield int(target[8:-1])


def _connections(family: int) -> Iterator[bytes]:
    query = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INFO - 1, _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(
            _HEADER.pack(_HEADER.size + len(query), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + query
        )
        while True:
            data, at = kernel.recv(65536), 0
            while at < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, at)
                if kind != _BY_FAMILY:
                    return
                yield data[at + _HEADER.size : at + length]
                at += _aligned(length)


def _figures(record: bytes, offset: int) -> tuple[int, ...]:
    """Two neighbours in its tcp_info, or none if the kernel lacks them."""
    at = _SOCKET_BYTES
    while at < len(record):
        length, kind = struct.unpack_from("HH", record, at)
        if kind == _INFO and length >= 4 + offset + 16:
            return struct.unpack_from("QQ", record, at + 4 + offset)
        at += _aligned(length)
    return ()


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)
