"""`batchgang shell`, `exec` and `forward`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import termios
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from batchgang.aws.errors import aws_errors
from batchgang.inside.jobs import LocalJob, open_job
from batchgang.inside.remote_command import run_remotely
from batchgang.inside.sessions import BatchNodes, LocalNodes, Session
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import EXIT_INTERRUPTED, EXIT_MISCONFIGURED, as_shell
from batchgang_runtime.protocol import entry

_AT_ONCE = 32
_LONGEST_LINE = 65536


@aws_errors()
def run_shell(wanted: str | None, cluster: str | None, region: str | None, node: int | None) -> int:
    title, nodes = _open(wanted, cluster, region)
    node, terminal = nodes.main_node if node is None else node, Terminal()
    session = nodes.enter(node, [])
    terminal.say(f"a shell on node {node} of {title}; `exit` leaves the job as it is")
    if session.is_remote and not (sys.stdin and sys.stdin.isatty()):
        terminal.warn("without a terminal the session may end at once: use `batchgang exec`")
    return _hand_over(session)


@aws_errors()
def run_exec(
    wanted: str | None,
    cluster: str | None,
    region: str | None,
    node: int | None,
    everywhere: bool,
    command: Sequence[str],
) -> int:
    _, nodes = _open(wanted, cluster, region)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        if everywhere:
            return _exec_everywhere(nodes, command)
        node = nodes.main_node if node is None else node
        return run_remotely(nodes.enter(node, command), node, _write)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


@aws_errors()
def run_forward(
    wanted: str | None,
    cluster: str | None,
    region: str | None,
    node: int | None,
    port: int,
    local_port: int | None,
) -> int:
    job = open_job(wanted, cluster, region)
    if isinstance(job, LocalJob):
        raise ConfigError(f"{job.id} runs on this machine, so its port is localhost:{port} already")
    nodes, local_port = BatchNodes(job), local_port or port
    try:
        socket.create_server(("127.0.0.1", local_port)).close()
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise ConfigError(
            f"cannot listen at localhost:{local_port} ({why}): give --local-port"
        ) from None
    node = nodes.main_node if node is None else node
    session = nodes.forward(node, port, local_port)
    Terminal().say(f"localhost:{local_port} leads to port {port} of node {node}; Ctrl-C ends that")
    return _hand_over(session)


def _open(
    wanted: str | None, cluster: str | None, region: str | None
) -> tuple[str, BatchNodes | LocalNodes]:
    job = open_job(wanted, cluster, region)
    if isinstance(job, LocalJob):
        return job.title, LocalNodes(job)
    nodes = BatchNodes(job)
    job.require("shell", "way in for a shell")
    return job.title, nodes


def _hand_over(session: Session) -> int:
    """Runs the session on our terminal, where it alone acts on Ctrl-C. Returns its exit code."""
    with contextlib.ExitStack() as afterwards:
        if sys.stdin and sys.stdin.isatty():
            afterwards.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        try:
            process = subprocess.Popen(session.argv, env=session.environ, cwd="/")
        except OSError as error:
            raise ConfigError(f"cannot run {session.argv[0]}: {error.strerror}") from None
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        code = process.wait()
    return as_shell(code)


def _write(kind: str, data: bytes) -> None:
    stream = sys.stdout if kind == entry.STDOUT else sys.stderr
    stream.buffer.write(data)
    stream.buffer.flush()


def _exec_everywhere(nodes: BatchNodes | LocalNodes, command: Sequence[str]) -> int:
    """Returns the code of the first node on which it was not 0."""
    numbers, terminal = nodes.running(), Terminal()
    if not numbers:
        raise ConfigError("none of the job's nodes is running")
    writing, stop = threading.Lock(), threading.Event()

    @aws_errors()
    def run(node: int) -> int:
        rests = {entry.STDOUT: b"", entry.STDERR: b""}

        def write_lines(kind: str, data: bytes) -> None:
            *lines, rests[kind] = (rests[kind] + data).split(b"\n")
            if len(rests[kind]) > _LONGEST_LINE:
                lines, rests[kind] = [*lines, rests[kind]], b""
            with writing:
                _write(kind, b"".join(b"[node %d] %s\n" % (node, line) for line in lines))

        try:
            return run_remotely(nodes.enter(node, command), node, write_lines, stop)
        finally:
            for kind in [kind for kind, rest in rests.items() if rest]:
                write_lines(kind, b"\n")

    codes, problems = {}, {}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            for node, outcome in [(each, pool.submit(run, each)) for each in numbers]:
                try:
                    codes[node] = outcome.result()
                except ConfigError as error:
                    codes[node], problems[node] = EXIT_MISCONFIGURED, error.full_text
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    for code in sorted(set(codes.values()) - {0}):
        if failed := [node for node in numbers if codes[node] == code and node not in problems]:
            terminal.say(f"it exited with code {code} on {numbered('node', failed)}")
    if problems:
        terminal.say(f"no result from {numbered('node', problems)}: {problems[min(problems)]}")
    return next(filter(None, codes.values()), 0)
