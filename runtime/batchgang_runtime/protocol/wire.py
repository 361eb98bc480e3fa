"""Messages as bytes: a four-byte length and that much JSON, with every field's type checked.

A message is a frozen dataclass. Its fields are int, float (finite, not negative), bool, str,
other such dataclasses, and `tuple[X, ...]`, `dict[str, X]` or `X | None` of those.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

HEADER_BYTES = 4
MAX_GREETING_BYTES = 16 * 1024
MAX_MESSAGE_BYTES = 256 * 1024

T = TypeVar("T")
_KINDS: dict[str, type["Message"]] = {}


class ProtocolError(ValueError):
    pass


@dataclass(frozen=True)
class Message:
    """On the wire, a message's type is the name of its class."""

    def __init_subclass__(cls) -> None:
        if (taken := _KINDS.setdefault(cls.__name__, cls)) is not cls:
            raise TypeError(f"{taken.__module__} already has a message named {cls.__name__}")


Send = Callable[[Message], None]


@dataclass(frozen=True)
class Envelope:
    """A message between nodes, and the start of the ranks that it belongs to."""

    generation: int  # 0 until the first restart
    message: Message


def to_json(message: Message, **more: object) -> bytes:
    return json.dumps({"type": type(message).__name__, **more, **asdict(message)}).encode()


def encode(message: Message, generation: int = 0) -> bytes:
    body = to_json(message, generation=generation)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def parse(body: bytes) -> Message:
    """For a node's own processes, which live no longer than one generation."""
    return open_envelope(body).message


def open_envelope(body: bytes) -> Envelope:
    """Unknown fields are ignored, so that a later version can still be told why it is refused."""
    try:
        data = json.loads(body)
    except (ValueError, RecursionError):
        raise ProtocolError("not JSON") from None
    name = data.get("type") if isinstance(data, dict) else None
    if not isinstance(name, str) or name not in _KINDS:
        raise ProtocolError("not a known message")
    generation = _read(int, data.get("generation", 0), "generation")
    return Envelope(generation, read_record(_KINDS[name], data))


def read_record(kind: type[T], data: Any) -> T:
    """Builds a dataclass from parsed JSON. A field with a default may be absent."""
    record: T = _read(kind, data, kind.__name__)
    return record


def _read(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _read(arguments[0], value, where)
    if origin is tuple and type(value) is list:
        return tuple(_read(arguments[0], each, where) for each in value)
    if origin is dict and type(value) is dict:
        return {key: _read(arguments[1], each, where) for key, each in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and type(value) is dict:
        given = [each for each in fields(kind) if each.name in value]
        values = {f.name: _read(f.type, value[f.name], f"{where}.{f.name}") for f in given}
        try:
            return kind(**values)
        except TypeError:
            raise ProtocolError(f"{where} lacks a field") from None
    if _is_valid(value, kind):
        return value
    raise ProtocolError(f"bad {where}")


def _is_valid(value: Any, kind: object) -> bool:
    if kind is float and type(value) in (int, float):
        return bool(0 <= value < 2**53)
    if kind is int and type(value) is int:
        return abs(value) < 2**53
    return type(value) is kind
