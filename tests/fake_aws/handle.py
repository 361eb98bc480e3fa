"""A test's hold on the stand-in: the `aws` fixture. README.md describes each method."""

import functools
import json
import os
import subprocess
import urllib.request
import uuid
from collections import Counter
from datetime import datetime
from pathlib import Path

import boto3
from botocore.config import Config

from batchgang_infra.names import Names
from fake_aws import plugin
from fake_aws.settings import ACCOUNT, CLUSTER, CONTROL_PATH, FAULTS, REGION, TEST_KEY
from support.gang import BIN, PATIENCE_S, Run, wait_until

ENDED = ("SUCCEEDED", "FAILED")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@functools.cache
def _session():
    return boto3.Session()  # it keeps the service models, which are slow to load


class Aws:
    def __init__(self, variables, folder):
        self._key = f"AKIA{uuid.uuid4().hex[:16].upper()}"
        self._endpoint = variables["AWS_ENDPOINT_URL"]
        self._logs = folder
        self._clients = {}
        self._processes = []
        self.folder = folder / "project"
        self.folder.mkdir()
        (folder / "home").mkdir()
        self.env = {
            **variables,
            "AWS_ACCESS_KEY_ID": self._key,
            "HOME": str(folder / "home"),
            "XDG_CACHE_HOME": str(folder / "home/.cache"),
            "PATH": os.pathsep.join(
                map(str, [BIN, plugin.install(folder / "plugin"), os.environ["PATH"]])
            ),
        }
        self.shared = Path(self._control("open"))

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._control("close")

    def run(self, *words, cwd=None, env=None):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
        return subprocess.run(**self._command(words, cwd, env), **options)

    def start(self, *words, cwd=None, env=None):
        log = self._logs / f"command-{len(self._processes)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(**self._command(words, cwd, env), stdout=file, stderr=file)
        self._processes.append(process)
        return Run(process, log)

    def client(self, service):
        if service not in self._clients:
            self._clients[service] = _session().client(
                service,
                region_name=REGION,
                endpoint_url=self._endpoint,
                aws_access_key_id=self._key + TEST_KEY,
                aws_secret_access_key="testing",
                config=Config(retries={"total_max_attempts": 1}, proxies={}),
            )
        return self._clients[service]

    @property
    def cluster(self):
        return self._description("cluster")

    def fleet(self, name):
        return self._description(f"fleets/{name}")

    def submit(self, command, nodes=2, fleet="cpu", env=None, **request):
        variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
        container = {"command": [str(word) for word in command], "environment": variables}
        override = {"targetNodes": "0:", "containerOverrides": container}
        defaults = {
            "jobName": "test",
            "jobQueue": Names(CLUSTER).fleet(fleet),
            "jobDefinition": Names(CLUSTER).fleet(fleet),
            "nodeOverrides": {"numNodes": nodes, "nodePropertyOverrides": [override]},
        }
        return self.client("batch").submit_job(**{**defaults, **request})["jobId"]

    def jobs(self):
        return self._control("jobs")

    def mail(self, after=None):
        return self._control("mail", job=after)

    def wait_for_job(self):
        return wait_until(self.jobs, "a job is submitted")[0]

    def describe(self, job, node=None):
        wanted = job if node is None else f"{job}#{node}"
        return next(iter(self.client("batch").describe_jobs(jobs=[wanted])["jobs"]), None)

    def wait(self, job, *states, node=None, attempt=None):
        states = states or ENDED

        def reached():
            now = self._control("progress", job=job, node=node)
            found = now["status"] in states and attempt in (None, now["attempt"])
            assert found or not now["over"], f"never {states}: {self.describe(job, node)}"
            return found

        wait_until(reached, lambda: f"{states}: {self.describe(job, node)}")
        return self.describe(job, node)

    def lines(self, job, node, attempt=None):
        return self._control("lines", job=job, node=node, attempt=attempt)

    def plan(self, **settings):
        self._control("plan", **settings)

    def release(self, job):
        self._control("release", job=job)

    def write(self, job, node, lines, timestamp=None):
        self._control_node("write", job, node, lines=list(lines), timestamp=timestamp)

    def exit(self, job, node, code):
        self._control_node("exit", job, node, code=code)

    def lose_host(self, job, node, orderly=False):
        self._control_node("lose_host", job, node, orderly=orderly)

    def forget(self, job):
        self._control("forget", job=job)

    def encrypt(self, bucket, prefix):
        self._control("encrypt", bucket=bucket, prefix=prefix)

    def sign_in(self, role, session):
        arn = f"arn:aws:sts::{ACCOUNT}:assumed-role/{role}/{session}"
        self.reply("sts:GetCallerIdentity", {"Account": ACCOUNT, "UserId": session, "Arn": arn})

    def fail(self, action, how, times=None, skip=0, every=1, nodes=False):
        assert how in FAULTS
        counts = {"times": times, "skip": skip, "every": every}
        self._control("fail", action=action, how=how, nodes=nodes, **counts)

    def reply(self, action, response, nodes=False):
        self._control("reply", action=action, response=response, nodes=nodes)

    def heal(self):
        self._control("heal")

    def requests(self, action="*", nodes=False):
        return self._control("requests", action=action, nodes=nodes)

    def calls(self, action="*", nodes=False):
        return Counter(each["action"] for each in self.requests(action, nodes))

    def change_queue(self, fleet, **fields):
        self._control("change_queue", name=self.fleet(fleet)["queue"], fields=fields)

    def change_environment(self, fleet, **fields):
        arn = self.fleet(fleet)["compute_environment"]
        self._control("change_environment", arn=arn, fields=fields)

    def set_quota(self, code, value):
        self._control("set_quota", code=code, value=value)

    def _command(self, words, cwd, env):
        environ = {k: v for k, v in {**self.env, **(env or {})}.items() if v is not None}
        argv = [BIN / "batchgang", *map(str, words)]
        return {
            "args": argv,
            "cwd": cwd or self.folder,
            "env": environ,
            "stdin": subprocess.DEVNULL,
        }

    def _description(self, path):
        found = self.client("ssm").get_parameter(Name=Names(CLUSTER).parameter(path))
        return json.loads(found["Parameter"]["Value"])

    def _control_node(self, command, job, node, **arguments):
        self.wait(job, "RUNNING", node=node)
        self._control(command, job=job, node=node, **arguments)

    def _control(self, command, **arguments):
        url = f"{self._endpoint}{CONTROL_PATH}{self._key}/{command}"
        body = json.dumps(arguments, default=datetime.isoformat).encode()
        with _DIRECT.open(url, body, timeout=PATIENCE_S) as response:
            answer = json.load(response)
        assert "mistake" not in answer, answer["mistake"]
        return answer["result"]
