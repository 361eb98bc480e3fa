"""The control protocol's parser, for every kind of message that there is."""

import contextlib
import json
from dataclasses import asdict, fields, is_dataclass
from types import UnionType
from typing import get_args, get_origin

from hypothesis import given, settings
from hypothesis import strategies as st

import batchgang_runtime.node  # noqa: F401 (declares every message)
from batchgang_runtime.protocol import wire

KINDS = [kind for _, kind in sorted(wire._KINDS.items())]
PLAIN = {
    int: st.integers(-(2**53) + 1, 2**53 - 1),
    float: st.floats(0, 2**52),
    bool: st.booleans(),
    str: st.text(max_size=8),
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def values_of(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return st.none() | values_of(arguments[0])
    if origin is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(PLAIN[str], values_of(arguments[1]), max_size=2)
    if is_dataclass(kind):
        return st.builds(kind, **{each.name: values_of(each.type) for each in fields(kind)})
    return PLAIN[kind]


def fits(value, kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return value is None or fits(value, arguments[0])
    if origin in (tuple, dict):
        inner = value.values() if type(value) is dict else value
        return type(value) is origin and all(
            fits(each, arguments[origin is dict]) for each in inner
        )
    if is_dataclass(kind):
        return type(value) is kind and all(
            fits(getattr(value, f.name), f.type) for f in fields(kind)
        )
    if kind is float:
        return type(value) in (int, float) and 0 <= value < float("inf")
    return type(value) is kind


MESSAGES = st.one_of(*map(values_of, KINDS))


def parses_well_or_is_refused(body):
    with contextlib.suppress(wire.ProtocolError):
        message = wire.parse(body)
        assert fits(message, type(message))


@settings(max_examples=4 * len(KINDS))
@given(MESSAGES)
def test_every_message_survives_the_wire_on_one_line(message):
    frame = wire.encode(message)
    body = frame[wire.HEADER_BYTES :]
    assert int.from_bytes(frame[: wire.HEADER_BYTES], "big") == len(body)
    assert wire.parse(body) == message
    assert b"\n" not in body  # the probes and the check frame by lines


def test_no_message_has_a_field_that_the_envelope_uses():
    assert not {each.name for kind in KINDS for each in fields(kind)} & {"type", "generation"}


@given(MESSAGES, JSON, st.randoms(use_true_random=False))
def test_a_field_of_any_other_value_never_gets_through_mistyped(message, value, random):
    data = {"type": type(message).__name__, **asdict(message)}
    data[random.choice(sorted(data))] = value
    parses_well_or_is_refused(json.dumps(data).encode())


@given(MESSAGES, st.binary(max_size=4), st.randoms(use_true_random=False))
def test_damaged_bytes_raise_nothing_but_a_protocol_error(message, noise, random):
    body = wire.to_json(message)
    start = random.randrange(len(body))
    parses_well_or_is_refused(body[:start] + noise + body[random.randint(start, len(body)) :])
