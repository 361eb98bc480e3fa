"""Free TCP ports for servers that another process will open later."""

import contextlib
import random
import socket
from collections.abc import Iterator

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.protocol.control import STORE_PORTS

# Below the ephemeral ranges, so that no outgoing connection takes the port meanwhile.
_PORTS = range(20000, 29000)


@contextlib.contextmanager
def claim_port() -> Iterator[int]:
    """Yields the first of STORE_PORTS in a row.

    It holds the UDP port of the same number, which keeps other jobs on this machine off them.
    """
    for port in random.sample(_PORTS[::STORE_PORTS], 200):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                claim.bind(("127.0.0.1", port))
                for each in range(port, port + STORE_PORTS):
                    with socket.socket() as probe:
                        probe.bind(("", each))
            except OSError:
                continue
            yield port
            return
    raise ConfigError(
        f"found no free port from {_PORTS[0]} to {_PORTS[-1]}",
        "Check that the loopback interface is up.",
    )
