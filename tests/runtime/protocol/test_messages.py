import json
from dataclasses import asdict, replace

import pytest

from batchgang_runtime.diagnosis.admission import disagreement
from batchgang_runtime.diagnosis.exits.evidence import examine
from batchgang_runtime.diagnosis.exits.tracebacks import Tail
from batchgang_runtime.protocol import control, wire
from batchgang_runtime.protocol.control import Exited, Hello
from batchgang_runtime.protocol.wire import ProtocolError, encode, parse

HELLO = Hello(control.PROTOCOL, "job", 1, "token", 0, 2, 0, 1, False, 0, "", 30.0, 20.0)


def test_a_message_survives_the_wire_with_its_generation():
    assert wire.open_envelope(encode(HELLO, 3)[wire.HEADER_BYTES :]) == wire.Envelope(3, HELLO)


def test_a_node_of_the_first_protocol_can_still_be_told_why_it_is_refused():
    greeting = parse(json.dumps({"type": "Hello", **asdict(HELLO), "protocol": 1}).encode())
    assert "protocol version" in disagreement(greeting, HELLO)


def test_two_messages_cannot_have_one_name():
    with pytest.raises(TypeError, match="already has a message named Hello"):
        type("Hello", (wire.Message,), {})
    assert parse(wire.to_json(HELLO)) == HELLO


@pytest.mark.parametrize(
    "change",
    [
        {"node": "1"},
        {"node": True},
        {"node": 10**400},
        {"grace_s": float("nan")},
        {"grace_s": -1},
        {"token": None},
        {"generation": "1"},
        {"type": ["Hello"]},
        {"type": "Message"},
    ],
)
def test_a_field_of_the_wrong_kind_is_refused(change):
    with pytest.raises(ProtocolError):
        parse(json.dumps({"type": "Hello", **asdict(HELLO), **change}).encode())


def test_the_worst_evidence_fits_in_a_message():
    tail = Tail()
    tail.add(("Traceback (most recent call last):\n" + ("😀" * 2000 + "\n") * 60).encode(), 0)
    found = examine(1, Tail(), tail, "", 0)
    assert len(found.text) > 5000
    message = Exited(0, 1, False, False, found.error, found.text, True, True, 0)
    assert len(encode(message)) < wire.MAX_MESSAGE_BYTES


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"protocol": 99}, "protocol version"),
        ({"main_node": 1}, "MAIN_NODE_INDEX"),
        ({"gpus": 7}, "number of GPUs"),
        ({"node": 2}, "outside"),
    ],
)
def test_disagreements_are_named(change, said):
    assert said in disagreement(replace(HELLO, **{"node": 1, **change}), HELLO)
