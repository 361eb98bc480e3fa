"""Messages as bytes: a four-byte length and that much JSON, with every field's type checked.

A message is a frozen dataclass. Its fields are int, float (finite, not negative), bool, str,
other such dataclasses, and `tuple[X, ...]`, `dict[str, X]` or `X | None` of those.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

HEADER_BYTES = 4
MAX_GREETING_BYTES = 16 * 1024
MAX_MESSAGE_BYTES = 256 * 1024

T = TypeVar("T")
_KINDS: dict[str, type["Message"]] = {}
# `asdict` would copy every field first, and a main node sends hundreds of messages a second.
_ENCODER = json.JSONEncoder(default=vars)
_INT_LIMIT = 2**53
_FLOAT_LIMIT = float(_INT_LIMIT)  # comparing a float with so large an int is slow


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
    return _ENCODER.encode({"type": type(message).__name__, **more, **vars(message)}).encode()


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
    generation = _reader(int, "generation")(data.get("generation", 0))
    return Envelope(generation, read_record(_KINDS[name], data))


def read_record(kind: type[T], data: Any) -> T:
    """Builds a dataclass from parsed JSON. A field with a default may be absent."""
    any_kind: Any = kind
    record: T = _reader(any_kind, kind.__name__)(data)
    return record


@cache  # a main node reads thousands of messages at a stroke
def _reader(kind: Any, where: str) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        read_one = _reader(arguments[0], where)
        return lambda value: None if value is None else read_one(value)
    if origin is tuple:
        read_item, whole = _reader(arguments[0], where), _reader(list, where)
        return lambda value: tuple(map(read_item, whole(value)))
    if origin is dict:
        read_item, whole = _reader(arguments[1], where), _reader(dict, where)
        return lambda value: {key: read_item(each) for key, each in whole(value).items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return _record_reader(kind, where)
    return _plain_reader(kind, where)


def _record_reader(kind: Any, where: str) -> Callable[[Any], Any]:
    whole = _reader(dict, where)
    kinds: dict[str, Any] = {each.name: each.type for each in fields(kind)}
    readers = {name: _reader(its, f"{where}.{name}") for name, its in kinds.items()}

    def read(value: Any) -> Any:
        values = {key: readers[key](each) for key, each in whole(value).items() if key in readers}
        try:
            return kind(**values)
        except TypeError:
            raise ProtocolError(f"{where} lacks a field") from None

    return read


def _plain_reader(kind: object, where: str) -> Callable[[Any], Any]:
    """Each kind has a function of its own, because one sample holds hundreds of numbers."""

    def read_int(value: Any) -> Any:
        if type(value) is int and abs(value) < _INT_LIMIT:
            return value
        raise ProtocolError(f"bad {where}")

    def read_float(value: Any) -> Any:
        if (type(value) is float or type(value) is int) and 0.0 <= value < _FLOAT_LIMIT:
            return value
        raise ProtocolError(f"bad {where}")

    def read_other(value: Any) -> Any:
        if type(value) is kind:
            return value
        raise ProtocolError(f"bad {where}")

    return read_int if kind is int else read_float if kind is float else read_other
