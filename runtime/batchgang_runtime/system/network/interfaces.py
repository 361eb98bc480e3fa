"""The network interface that reaches the peers, and the variables that pin it.

Left alone, NCCL takes the first interface, which in a Batch task is the dead-end `ecs-eth0`, and
gloo takes whatever the host name resolves to. The control connection has already shown which of
our addresses works, so the interface that holds that address is the one.
"""

import ctypes
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address

LOOPBACK = "127.0.0.1"
_IFF_UP = 1


@dataclass(frozen=True)
class Interface:
    name: str
    address: str


class _Ifaddrs(ctypes.Structure):
    # The leading fields, which Linux and macOS share.
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def list_interfaces() -> list[Interface]:
    """Every IPv4 address that is up, in the order that NCCL and gloo see them."""
    libc = ctypes.CDLL(None)
    head = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)) != 0:
        return []
    found = []
    try:
        cursor = head.value
        while cursor:
            entry = _Ifaddrs.from_address(cursor)
            if entry.address and entry.flags & _IFF_UP:
                address = ipv4_of_sockaddr(ctypes.string_at(entry.address, 8), sys.platform)
                if address:
                    found.append(Interface(entry.name.decode(errors="replace"), address))
            cursor = entry.next
    finally:
        libc.freeifaddrs(head)
    return found


def ipv4_of_sockaddr(raw: bytes, platform: str) -> str | None:
    # BSD splits Linux's two-byte family into a length and a family.
    family = int.from_bytes(raw[:2], sys.byteorder) if platform == "linux" else raw[1]
    return socket.inet_ntoa(raw[4:8]) if family == socket.AF_INET else None


def is_loopback(address: str) -> bool:
    return IPv4Address(address).is_loopback


def interface_holding(address: str, interfaces: Sequence[Interface]) -> Interface | None:
    exact = (each for each in interfaces if each.address == address)
    # All of 127/8 is local, though only one address of it is listed.
    loops = (each for each in interfaces if is_loopback(address) and is_loopback(each.address))
    return next(exact, None) or next(loops, None)


def interface_variables(interface: Interface, environ: Mapping[str, str]) -> dict[str, str]:
    """The pins that the user has not set."""
    # NCCL matches by prefix unless the name starts with `=`.
    pins = {"NCCL_SOCKET_IFNAME": f"={interface.name}", "GLOO_SOCKET_IFNAME": interface.name}
    return {name: value for name, value in pins.items() if not environ.get(name)}


def nccl_choice(setting: str, interfaces: Sequence[Interface]) -> Interface | None:
    """The interface that NCCL bootstraps on when NCCL_SOCKET_IFNAME is `setting`."""
    exclude = setting.startswith("^")
    setting = setting.removeprefix("^")
    exact = setting.startswith("=")
    names = [name for name in setting.removeprefix("=").split(",") if name]
    for each in interfaces:
        listed = any(each.name == name if exact else each.name.startswith(name) for name in names)
        if listed != exclude:
            return each
    return None


def doubtful_settings(
    right: Interface, interfaces: Sequence[Interface], environ: Mapping[str, str]
) -> list[str]:
    """A warning for each pin of the user's that leads away from the `right` interface."""
    picks = {}
    if setting := environ.get("NCCL_SOCKET_IFNAME"):
        picks["NCCL_SOCKET_IFNAME"] = nccl_choice(setting, interfaces)
    if setting := environ.get("GLOO_SOCKET_IFNAME"):
        named = [each for each in interfaces if each.name in setting.split(",")]
        picks["GLOO_SOCKET_IFNAME"] = right if right in named else next(iter(named), None)
    return [
        f"{name}={environ[name]} selects {pick.name if pick else 'no interface'}, but the other "
        f"nodes are reached through {right.name}. Unset it if ranks cannot connect."
        for name, pick in picks.items()
        if pick is None or pick.name != right.name
    ]
