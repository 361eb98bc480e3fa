"""Looks into the job of the step `inside` as a user would: `top`, `exec` and `forward`."""

import contextlib
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from batchgang.acceptance.steps import FAILURE_CODE, Claims, Gang
from batchgang.acceptance.workload import GREETING
from batchgang.aws.errors import aws_errors
from batchgang.inside.remote_command import run_remotely
from batchgang.inside.sessions import BatchNodes
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.live import Snapshot
from batchgang_runtime.protocol.samples import NodeSample
from batchgang_runtime.system.network.ports import claim_port

_PORT = 6006
_FORWARD_S = 60.0
_SAY_WHERE = f'echo "$NODE_RANK" *.py; exit {FAILURE_CODE}'


def live_claims(snapshots: Sequence[Snapshot], gang: Gang) -> Claims:
    def ever(holds: Callable[[NodeSample], object]) -> bool:
        return any(all(n.use and holds(n.use) for n in each.nodes) for each in snapshots)

    claims = {
        "top got every node's CPU, memory, disk and network": ever(
            lambda use: None not in (use.cpu, use.memory, use.scratch, use.sent_bytes_s)
        ),
        "top got every rank's pace and waiting": ever(
            lambda use: use.ranks and all(r.per_s and r.waiting is not None for r in use.ranks)
        ),
    }
    if gpus := gang.fleet.gpus:
        claims["top got every GPU's use"] = ever(
            lambda use: sum(bool(g.busy) for g in use.gpus) == gpus
        )
    if gang.fleet.efas:
        claims["top got EFA's faults"] = ever(lambda use: use.efa_faults is not None)
    is_held = any(each.hold_s is not None for each in snapshots)
    return {**claims, "the nodes were held after the failure": is_held}


def shell_claims(
    reach: Callable[[], BatchNodes], gang: Gang, warn: Callable[[str], None]
) -> Claims:
    tries = {
        "exec ran on every node, in the job's folder, and gave its exit code": _runs_everywhere,
        "forward reached a node's port": _forwards,
    }
    claims = dict.fromkeys(tries, False)
    for claim, attempt in tries.items():
        try:
            with aws_errors():
                claims[claim] = attempt(reach(), gang)
        except ConfigError as error:
            warn(error.full_text)
    return claims


def _runs_everywhere(nodes: BatchNodes, gang: Gang) -> bool:
    outputs: list[bytes] = []
    codes = {
        run_remotely(nodes.enter(n, ["sh", "-c", _SAY_WHERE]), n, lambda _, b: outputs.append(b))
        for n in nodes.running()
    }
    said = sorted(b"".join(outputs).decode(errors="replace").splitlines())
    return codes == {FAILURE_CODE} and said == sorted(f"{n} workload.py" for n in range(gang.nodes))


def _forwards(nodes: BatchNodes, gang: Gang) -> bool:
    node, stop = gang.nodes - 1, threading.Event()
    server = nodes.enter(node, ["python", "workload.py", "serve", str(_PORT)])

    def serve() -> None:
        with contextlib.suppress(ConfigError):  # how it ends once it is stopped
            run_remotely(server, node, lambda *_: None, stop)

    with contextlib.ExitStack() as afterwards:
        (thread := threading.Thread(target=serve)).start()
        afterwards.callback(thread.join)
        afterwards.callback(stop.set)
        local_port = afterwards.enter_context(claim_port())
        tunnel, nothing = nodes.forward(node, _PORT, local_port), subprocess.DEVNULL
        plugin = subprocess.Popen(tunnel.argv, env=tunnel.environ, stdin=nothing, stdout=nothing)
        afterwards.callback(plugin.wait)
        afterwards.callback(plugin.kill)
        return _is_greeted_at(local_port)


def _is_greeted_at(port: int) -> bool:
    deadline = time.monotonic() + _FORWARD_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("localhost", port), 5) as peer:
            peer.sendall(b"\n")  # the plugin opens the far end at the first byte
            if peer.makefile("rb").readline().strip() == GREETING.encode():
                return True
        time.sleep(0.5)
    return False
