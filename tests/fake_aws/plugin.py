"""A stand-in for session-manager-plugin and the agent at its other end, with their bad habits.

It exits 0 whatever happens, gives up when its input ends, runs the command in a terminal with no
shell, and drops the output that has not been read when the command ends.
"""

import contextlib
import json
import os
import pty
import select
import shlex
import socket
import subprocess
import sys
import termios
import threading
import time
import tty
from pathlib import Path

_LATENCY_S = 0.02
_RELAY = """import os, select, socket, sys
ends = socket.socket(fileno=0), socket.create_connection(("127.0.0.1", int(sys.argv[1])))
while data := (ready := select.select(ends, [], [])[0][0]).recv(65536):
    ends[ready is ends[0]].sendall(data)"""


def install(folder):
    """Returns the folder, for the PATH."""
    folder.mkdir(parents=True, exist_ok=True)
    words = shlex.join([sys.executable, "-I", str(Path(__file__).resolve())])
    (folder / "session-manager-plugin").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    (folder / "session-manager-plugin").chmod(0o755)
    return folder


def main(response, region, operation, profile, request, endpoint):
    session = json.loads(os.environ.pop(response, response))
    token, name = json.loads(session["TokenValue"]), session["SessionId"]
    print(f"\nStarting session with SessionId: {name}", flush=True)
    if operation != "StartSession" or json.loads(request)["Target"] != token["target"]:
        print("Cannot perform start session: invalid request")
    elif not token["way_in"]:
        print(f"\n\nSessionId: {name} : Unable to start command: the node is simulated\n")
    elif "command" not in token:
        forward(token, name)
    elif run(token):
        print(f"\n\nExiting session with sessionId: {name}.\n")
    else:
        print("Cannot perform start session: EOF")


def run(token):
    """Returns False if the input ended first."""
    prefix, environ, folder = token["way_in"]
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(folder)
        argv = [*prefix, *shlex.split(token["command"])]
        os.execvpe(argv[0], argv, {**environ, "TERM": "xterm-256color"})
    if os.isatty(0):
        tty.setraw(0, termios.TCSANOW)  # and it is never put back
    while not os.waitpid(pid, os.WNOHANG)[0]:
        for ready in select.select([0, terminal], [], [], 0.05)[0]:
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(ready, 65536)
            if ready == 0 and not data:
                return False
            (sys.stdout.buffer.write(data), sys.stdout.flush()) if ready else os.write(
                terminal, data
            )
        time.sleep(_LATENCY_S)
    return True


def forward(token, name):
    prefix, environ, folder = token["way_in"]
    listener = socket.create_server(("127.0.0.1", token["localPortNumber"]))
    print(f"Port {token['localPortNumber']} opened for sessionId {name}.", flush=True)

    def relay(connection):
        argv = [*prefix, sys.executable, "-IS", "-c", _RELAY, str(token["portNumber"])]
        with connection:
            quiet = {"stderr": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            if subprocess.run(argv, stdin=connection, env=environ, cwd=folder, **quiet).returncode:
                print("\nConnection to destination port failed, check SSM Agent logs.", flush=True)

    with contextlib.suppress(KeyboardInterrupt):
        while True:
            threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()
    print("Terminate signal received, exiting.")


if __name__ == "__main__":
    main(*sys.argv[1:])
