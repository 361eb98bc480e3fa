"""Starts real nodes with the variables that Batch documents, and watches what they leave."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from batchgang_runtime.system.network.ports import claim_port

BIN = Path(sys.executable).parent
SCRIPTS = Path(__file__).parents[1] / "scripts"
PATIENCE_S = 120  # only a hang should reach it
NO_CHECK = ("--check", "off")


def python(code, *arguments):
    return [sys.executable, "-c", "import os, signal, sys, time\n" + code, *arguments]


def script(name, *arguments):
    return [sys.executable, str(SCRIPTS / name), *map(str, arguments)]


SLEEP = python("print('up'); time.sleep(600)")
NOTHING = [shutil.which("true")]
TRAIN = python("print('training')")
PRINT_ENVIRONMENT = python("import json; print('env', json.dumps(dict(os.environ)))")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never happened: {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


class Run:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_bytes().decode()  # strict: it must always be UTF-8

    @property
    def verdict(self):
        lines = self.output.splitlines()
        assert lines[-1].startswith("[verdict] "), self.output
        return "\n".join(line for line in lines if line.startswith("[verdict] "))

    @property
    def environments(self):
        """What each rank of PRINT_ENVIRONMENT saw, in rank order."""
        found = [line.partition("] env ")[2] for line in self.output.splitlines()]
        return sorted((json.loads(each) for each in found if each), key=lambda e: int(e["RANK"]))

    def wait(self):
        wait_until(lambda: self.process.poll() is not None, lambda: f"exit\n{self.output}")
        return self.process.returncode

    def wait_for(self, text, times=1):
        def shown():
            ended = self.process.poll() is not None
            found = self._log.read_bytes().count(text.encode()) >= times
            assert found or not ended, f"ended without {text!r}:\n{self.output}"
            return found

        wait_until(shown, lambda: f"{text!r} in\n{self.output}")

    def signal(self, number):
        self.process.send_signal(number)


class Gang:
    node_program = (BIN / "batchgang-node",)

    def __init__(self, folder):
        self.folder = folder
        self.report_file = folder / "report.json"
        self._id = uuid.uuid4().hex
        self._runs = []
        self._stack = contextlib.ExitStack()
        self.port = self._stack.enter_context(claim_port())
        kept = {name: os.environ[name] for name in ("HOME", "LANG") if name in os.environ}
        self.environ = {
            **kept,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(folder),
            "CUDA_VISIBLE_DEVICES": "",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "TEST_GANG": self._id,
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        unfinished = [run for run in self._runs if run.process.poll() is None]
        left = self.leftovers()
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for run in unfinished:
            run.process.kill()
            run.process.wait()
        self._stack.close()
        assert not left, "processes were left behind"

    @property
    def report(self):
        return json.loads(self.report_file.read_text())

    @property
    def blame(self):
        """The report's outcome, exit code and culprits as (node, rank)."""
        report = self.report
        culprits = [(each["node"], each["rank"]) for each in report["culprits"]]
        return report["outcome"], report["exit_code"], culprits

    def leftovers(self):
        """Command lines by pid."""
        return {each.pid: each.info["cmdline"] for each in self.processes()}

    def processes(self):
        import psutil  # tests/gpu runs without it

        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_GANG") == self._id
        ]

    def start(self, argv, env=None, **popen):
        """A variable that is None in `env` is unset."""
        log = self.folder / f"log-{len(self._runs)}"
        environ = {k: v for k, v in {**self.environ, **(env or {})}.items() if v is not None}
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **popen}
            process = subprocess.Popen(argv, env=environ, cwd=self.folder, **streams)
        self._runs.append(Run(process, log))
        return self._runs[-1]

    def single(self, command, *options, env=None, prefix=(), **popen):
        flags = ["--port", str(self.port), "--report", str(self.report_file), *options]
        return self.start([*prefix, *self.node_program, *flags, "--", *command], env, **popen)

    def node(self, index, count, command, *options, main=0, address="127.0.0.1", env=None, **more):
        variables = {
            "AWS_BATCH_JOB_NUM_NODES": str(count),
            "AWS_BATCH_JOB_NODE_INDEX": str(index),
            "AWS_BATCH_JOB_MAIN_NODE_INDEX": str(main),
            "AWS_BATCH_JOB_ID": f"job-1#{index}",
            "AWS_BATCH_JOB_ATTEMPT": "1",
        }
        if index != main:
            variables["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = address
        return self.single(command, *options, env={**variables, **(env or {})}, **more)

    def nodes(self, count, command, *options, **more):
        return [self.node(index, count, command, *options, **more) for index in range(count)]

    def local(self, count, command, *options, env=None, **popen):
        flags = ["--nodes", str(count), "--report", str(self.report_file), *options]
        return self.start([BIN / "batchgang", "local", *flags, "--", *command], env, **popen)

    def program(self, name, shell_text):
        """Puts a stand-in program first on the PATH."""
        folder = self.folder / "bin"
        if not folder.exists():
            folder.mkdir()
            self.environ["PATH"] = f"{folder}{os.pathsep}{self.environ['PATH']}"
        (folder / name).write_text(f"#!/bin/sh\n{shell_text}\n")
        (folder / name).chmod(0o755)
        return str(folder / name)

    def pretend_gpus(self, count):
        lines = (f"echo 'GPU {i}: NVIDIA A10G (UUID: GPU-{i:08x})'" for i in range(count))
        self.program("nvidia-smi", "\n".join(lines))
        del self.environ["CUDA_VISIBLE_DEVICES"]

    def sabotage_check(self, code):
        """Variables under which every process of the check runs `code` first."""
        folder = self.folder / f"site-{uuid.uuid4().hex}"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(
            f"import os, sys, time\nif sys.argv[0].endswith('worker.py'):\n    exec({code!r})\n"
        )
        return {"PYTHONPATH": str(folder)}


def exit_codes(runs):
    return [run.wait() for run in runs]
