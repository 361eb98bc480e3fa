"""Who this node is, from the variables that AWS Batch sets."""

import ipaddress
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import Parser, read_value, whole_number

NUM_NODES = "AWS_BATCH_JOB_NUM_NODES"
NODE_INDEX = "AWS_BATCH_JOB_NODE_INDEX"
MAIN_NODE_INDEX = "AWS_BATCH_JOB_MAIN_NODE_INDEX"
MAIN_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"
JOB_ID = "AWS_BATCH_JOB_ID"
ATTEMPT = "AWS_BATCH_JOB_ATTEMPT"
TOKEN = "BATCHGANG_TOKEN"
MULTI_NODE_VARIABLES = (NUM_NODES, NODE_INDEX, MAIN_NODE_INDEX, MAIN_ADDRESS)

_METAFLOW = ("MF_PARALLEL_NUM_NODES", "MF_PARALLEL_NODE_INDEX", "MF_PARALLEL_MAIN_IP")
_MAX_NODES = 100_000  # Batch's quota is 1,000 unless raised
_MAX_TEXT = 256
_ADVICE = (
    "AWS Batch sets these variables in a multi-node parallel job. By hand, set "
    f"{NUM_NODES}, {NODE_INDEX}, {MAIN_NODE_INDEX} and, except on the main node, "
    f"{MAIN_ADDRESS}; or set none of them to run as a single node."
)


@dataclass(frozen=True)
class Identity:
    nodes: int = 1
    node: int = 0
    main_node: int = 0
    main_address: str | None = None  # Batch tells only the children
    job_id: str = ""
    attempt: int = 1
    token: str = ""

    @property
    def is_main(self) -> bool:
        return self.node == self.main_node


def is_multi_node_job(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in MULTI_NODE_VARIABLES)


def may_be_main(environ: Mapping[str, str]) -> bool:
    """Whether to write the report when the variables may be too broken to be sure."""
    own, main = (environ.get(name, "").strip() for name in (NODE_INDEX, MAIN_NODE_INDEX))
    return not (own.isdigit() and main.isdigit()) or own.lstrip("0") == main.lstrip("0")


def read_identity(environ: Mapping[str, str]) -> Identity:
    def required(name: str, parse: Parser) -> Any:
        if name not in environ:
            raise ConfigError(f"{name} is not set, but other multi-node variables are", _ADVICE)
        return read_value(name, environ[name], parse, _ADVICE)

    job_id = _bounded(environ, JOB_ID).partition("#")[0]
    token = _bounded(environ, TOKEN)
    attempt = read_value(ATTEMPT, environ.get(ATTEMPT) or "1", whole_number(1, 1_000_000))
    if not is_multi_node_job(environ):
        return Identity(job_id=job_id, attempt=attempt, token=token)

    # A guessed node count or index would let a broken gang train alone.
    missing = [name for name in (NUM_NODES, NODE_INDEX, MAIN_NODE_INDEX) if name not in environ]
    if len(missing) > 1:
        names = " and ".join(missing)
        raise ConfigError(f"{names} are not set, but other multi-node variables are", _ADVICE)
    nodes = required(NUM_NODES, whole_number(1, _MAX_NODES))
    node = required(NODE_INDEX, whole_number(0, nodes - 1))
    main_node = required(MAIN_NODE_INDEX, whole_number(0, nodes - 1))
    has_address = node != main_node or environ.get(MAIN_ADDRESS)
    address = required(MAIN_ADDRESS, _ipv4) if has_address else None
    return Identity(nodes, node, main_node, address, job_id, attempt, token)


def batch_variables(identity: Identity) -> dict[str, str]:
    """What Batch would set on this node: the inverse of `read_identity`."""
    variables = {
        NUM_NODES: str(identity.nodes),
        NODE_INDEX: str(identity.node),
        MAIN_NODE_INDEX: str(identity.main_node),
        JOB_ID: f"{identity.job_id}#{identity.node}",
        ATTEMPT: str(identity.attempt),
        TOKEN: identity.token,
    }
    if identity.main_address and not identity.is_main:
        variables[MAIN_ADDRESS] = identity.main_address
    return variables


def from_metaflow(environ: Mapping[str, str]) -> dict[str, str]:
    """Batch's variables for a task of a `@parallel` step, unless Batch has set its own."""
    if is_multi_node_job(environ) or not any(name in environ for name in _METAFLOW):
        return {}
    if missing := [name for name in _METAFLOW if name not in environ]:
        raise ConfigError(
            f"{missing[0]} is not set, but other MF_PARALLEL_* variables are",
            "Call launch() in the body of a @parallel step.",
        )
    count, index, address = _METAFLOW
    nodes = read_value(count, environ[count], whole_number(1, _MAX_NODES))
    node = read_value(index, environ[index], whole_number(0, nodes - 1))
    main_address = read_value(address, environ[address], _ipv4) if node else None
    # No run's id is in the variables. With this one, two flows on one port at least rarely mix.
    job_id = "metaflow-" + environ.get("MF_PARALLEL_CONTROL_TASK_ID", "task")
    token = environ.get(TOKEN, "")
    return batch_variables(Identity(nodes, node, 0, main_address, job_id, 1, token))


def new_job_id(prefix: str) -> str:
    """For a job that Batch did not start. Ids sort by time."""
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _bounded(environ: Mapping[str, str], name: str) -> str:
    text = environ.get(name, "")
    if len(text) > _MAX_TEXT:
        raise ConfigError(f"{name} has {len(text)} characters, but may have {_MAX_TEXT} at most")
    return text


def _ipv4(text: str) -> str:
    try:
        address = ipaddress.IPv4Address(text.strip())
    except ValueError:
        address = None
    if address is None or address.is_unspecified or address.is_multicast:
        raise ValueError("the main node's IPv4 address")
    return str(address)
