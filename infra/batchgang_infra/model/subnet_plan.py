"""Address ranges in a new VPC. A zone's depend on its letter alone, so no other zone moves them."""

from ipaddress import IPv4Network

DEFAULT_CIDR = "10.42.0.0/16"
ZONE_LETTERS = "abcdefg"
_PRIVATE_PREFIX = 19  # eight of them: one per letter, and one to hold the public subnets
USABLE_ADDRESSES = 2 ** (32 - _PRIVATE_PREFIX) - 5  # AWS keeps five


def private_range(vpc_cidr: str, zone: str) -> str:
    return str(_blocks(vpc_cidr)[ZONE_LETTERS.index(zone[-1])])


def public_range(vpc_cidr: str, zone: str) -> str:
    return str(list(_blocks(vpc_cidr)[-1].subnets(new_prefix=24))[ZONE_LETTERS.index(zone[-1])])


def _blocks(vpc_cidr: str) -> list[IPv4Network]:
    return list(IPv4Network(vpc_cidr).subnets(new_prefix=_PRIVATE_PREFIX))
