"""Free TCP ports for servers that another process will open later."""

import contextlib
import random
import socket
from collections.abc import Iterator

from batchgang_runtime.model.errors import ConfigError

# Below the ephemeral ranges, so that no outgoing connection takes the port meanwhile.
_PORTS = range(20000, 29000)


@contextlib.contextmanager
def claim_port() -> Iterator[int]:
    """Holds the UDP port of the same number, which keeps other jobs on this machine off it."""
    for port in random.sample(_PORTS, 200):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                claim.bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    probe.bind(("", port))
            except OSError:
                continue
            yield port
            return
    raise ConfigError(
        f"found no free port from {_PORTS[0]} to {_PORTS[-1]}",
        "Check that the loopback interface is up.",
    )
