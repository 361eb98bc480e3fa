"""What stands in for a node's host and container: local processes, or nothing at all."""

import contextlib
import functools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import uuid
import venv
from pathlib import Path

import psutil
from moto.s3.models import s3_backends

from batchgang_runtime.model import tags
from batchgang_runtime.model.batch import ATTEMPT, may_be_main
from batchgang_runtime.model.job_file import JOB_URL, JobPlace
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Outcome, Verdict
from batchgang_runtime.system.network.ports import claim_port
from fake_aws.settings import ACCOUNT, NODE_KEY, aws_variables
from support.network import Network, namespaces_work

MOST_REAL_NODES = 8
_BIN = Path(sys.executable).parent
_MARK = "FAKE_AWS_CONTAINER"
_DIE_WITH_SERVER = ["setpriv", "--pdeathsig", "KILL"]
_LONGEST_EVENT_BYTES = 16 * 1024  # Docker splits longer lines
# A socket stays in the namespace where it was made, whichever process holds it.
_SEND_LISTENER = """import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=128)
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])"""


@contextlib.contextmanager
def hosts_for(job, attempt):
    with contextlib.ExitStack() as stack:
        yield SimulatedHosts(job, attempt) if job.plan.simulated else Hosts(job, attempt, stack)


def _given_variables(job):
    return {each["name"]: each["value"] for each in job.submission.container["environment"]}


class SimulatedHosts:
    def __init__(self, job, attempt):
        self._lines, self._attempt = job.plan.lines, attempt
        self._given = _given_variables(job) if job.plan.reports else {}

    def start(self, node, variables, stream):
        variables = self._given | variables
        for line in self._lines:
            stream.write(line.replace("{node}", str(node)).replace("{attempt}", variables[ATTEMPT]))
        address = f"10.{self._attempt}.{node // 250}.{node % 250 + 4}"
        return SimulatedContainer(address, functools.partial(self._end, variables, stream))

    def _end(self, variables, stream, code):
        """As a real node would, unless the test has logged a verdict or stored a report itself."""
        if JOB_URL not in variables or code == 128 + signal.SIGKILL:
            return
        if not any(event.message.startswith(tags.VERDICT) for event in stream.events):
            stream.write(f"{tags.VERDICT}The simulated node exits {code}.")
        if code == 0 and may_be_main(variables):
            place, s3 = JobPlace.from_url(variables[JOB_URL]), s3_backends[ACCOUNT]["aws"]
            where = place.bucket, place.report_key(int(variables[ATTEMPT]))
            if not s3.get_object(*where):
                report = Report(Verdict(Outcome.SUCCEEDED, 0, "the simulated nodes exited 0"))
                s3.put_object(*where, report.to_json().encode())


class SimulatedContainer:
    way_in = None

    def __init__(self, address, on_exit):
        self._on_exit = on_exit
        self.address = address
        self.exit_code = None

    def has_ended(self):
        return self.exit_code is not None

    def exit(self, code):
        if not self.has_ended():
            self._on_exit(code)
            self.exit_code = code

    def terminate(self):
        self.exit(128 + signal.SIGTERM)

    def kill(self):
        self.exit(128 + signal.SIGKILL)

    vanish = kill


class Hosts:
    """One attempt's machines. `stack` ends everything that they start."""

    def __init__(self, job, attempt, stack):
        self._job, self._attempt, self._stack = job, attempt, stack
        self._folder = job.tenant.folder / f"{job.id[:8]}-{attempt}"
        self._folder.mkdir(parents=True)
        job.tenant.shared.mkdir(exist_ok=True)
        self._network, self._port = None, {}
        if job.plan.namespaces and namespaces_work():
            self._network = stack.enter_context(Network(self._folder))
        else:
            self._port = {"BATCHGANG_PORT": str(stack.enter_context(claim_port()))}

    def start(self, node, variables, stream):
        root = self._folder / str(node)
        for name in ("work", "home", "tmp", "scratch", "retire"):
            (root / name).mkdir(parents=True)
        # ECS serves this over HTTP, at an address that only its hosts have.
        metadata = root / "metadata.json"
        metadata.write_text(json.dumps({"LogOptions": {"awslogs-stream": stream.name}}))
        environ = {**self._environment(root), **variables}
        environ["ECS_CONTAINER_METADATA_URI_V4"] = metadata.as_uri()
        # Like the container's init, `env` exits 127 if there is no such program.
        prefix, address, unplug = ["env"], "127.0.0.1", lambda: None
        if self._network:
            host = (self._attempt - 1) * MOST_REAL_NODES + node
            address = self._network.address(host)
            unplug = functools.partial(self._network.unplug, host)
            enter = self._network.add_host(host, name_resolves_to=address)
            self._serve_in(enter)
            (root / "boot_id").write_text(f"{uuid.uuid4()}\n")
            own_boot = ["mount", "--bind", root / "boot_id", "/proc/sys/kernel/random/boot_id"]
            subprocess.run([*enter, *own_boot], check=True, timeout=60)
            prefix = [*enter, *_DIE_WITH_SERVER, "env", "-C", root / "work"]
        command = [*prefix, *self._job.submission.container["command"]]
        container = Container(command, environ, root / "work", stream, address, unplug)
        container.way_in = list(map(str, prefix)), container.environ, str(root / "work")
        self._stack.callback(container.kill)
        threading.Thread(target=_agree_to_retire, args=[root, container], daemon=True).start()
        return container

    def _environment(self, root):
        job, tenant = self._job, self._job.tenant
        given = _given_variables(job)
        mounts = {"BATCHGANG_SCRATCH_DIR": root / "scratch", "BATCHGANG_SHARED_DIR": tenant.shared}
        mounts["BATCHGANG_RETIRE_DIR"] = root / "retire"
        programs = [_own_python(root / "python"), _BIN, os.environ["PATH"]]
        return {
            "PATH": os.pathsep.join(map(str, programs)),
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",  # the nodes share this machine's cores
            **aws_variables(tenant.server.endpoint, tenant.key + NODE_KEY),
            **self._port,
            **job.plan.node_env,
            **given,
            **{name: str(folder) for name, folder in mounts.items() if name in given},
        }

    def _serve_in(self, prefix):
        """Makes the stand-in's loopback address work in a node's namespace too."""
        server = self._job.tenant.server
        ours, theirs = socket.socketpair()
        with ours, theirs:
            argv = [*prefix, sys.executable, "-IS", "-c", _SEND_LISTENER, str(server.port)]
            subprocess.run(argv, stdin=theirs, check=True, timeout=60)
            _, (descriptor,), *_ = socket.recv_fds(ours, 1, 1)
        self._stack.enter_context(server.serving(socket.socket(fileno=descriptor)))


def _agree_to_retire(root, container):
    """No host is used twice, so there is nothing else to do."""
    while container.exit_code is None and root.exists():
        for request in root.glob("retire/*"):
            request.unlink()
        time.sleep(0.2)


def _own_python(folder):
    """Like a container's top layer: it has all our packages, and what pip adds stays in it."""
    venv.create(folder, symlinks=True)
    borrow = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (next(folder.glob("lib/*/site-packages")) / "image.pth").write_text(borrow)
    for name in ("batchgang-node", "pip", "pip3"):
        words = shlex.join([str(folder / "bin/python"), str(_BIN / name)])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return folder / "bin"


class Container:
    """A process and all that it starts, which end with it."""

    def __init__(self, command, environ, folder, stream, address, unplug):
        self.address = address
        self.exit_code = None
        self._unplug = unplug
        self._mark = uuid.uuid4().hex
        self.environ = {**environ, _MARK: self._mark}
        self._process = subprocess.Popen(
            command,
            env=self.environ,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._stream = stream
        self._cut_off = False
        self._logger = threading.Thread(target=self._log, daemon=True)
        self._logger.start()

    def has_ended(self):
        code = self._process.poll()
        if code is not None and self.exit_code is None:
            self.kill()
            self._logger.join(10)
            self.exit_code = code if code >= 0 else 128 - code
        return self.exit_code is not None

    def exit(self, code):
        raise ValueError("only a simulated node can be told to exit")

    def terminate(self):
        self._process.terminate()  # as Docker does: the top process alone

    def kill(self):
        if self.exit_code is not None:
            return
        self._process.kill()
        while self._signal_all(signal.SIGKILL):
            pass
        self._process.wait()

    def vanish(self):
        self._cut_off = True
        self._signal_all(signal.SIGSTOP)  # or one process would see another die, and tell
        self._unplug()
        self.kill()

    def _signal_all(self, number):
        """Returns whether there was a process. They are found by a variable that they inherit."""
        found = False
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if psutil.Process(pid).environ().get(_MARK) == self._mark:
                    os.kill(pid, number)
                    found = True
        return found

    def _log(self):
        with self._process.stdout as output:
            while line := output.readline(_LONGEST_EVENT_BYTES):
                if not self._cut_off:
                    self._stream.write(line.removesuffix(b"\n").decode(errors="replace"))
