"""Opens sessions on a job's nodes through ECS Exec. AWS's session-manager-plugin carries them."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import AwsError, diagnose, error_code, is_denied
from batchgang.inside.jobs import RUNNING, BatchJob, LocalJob
from batchgang.inside.screen import node_in
from batchgang.watch.jobs.fetch import describe
from batchgang_infra.names import PORT_DOCUMENT
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.live import IN_GANG, SPARE
from batchgang_runtime.protocol.entry import entry_arguments

PLUGIN = "session-manager-plugin"
_RESPONSE = "AWS_SSM_START_SESSION_RESPONSE"  # as an argument, `ps` would show the token
_INSTALL = (
    "https://docs.aws.amazon.com/systems-manager/latest/userguide/"
    "session-manager-working-with-install-plugin.html"
)
_AGENT_S, _POLL_S = 60.0, 2.0  # ECS starts its agent a moment after the container
_FIRST_SNAPSHOT_S = 10.0


@dataclass(frozen=True)
class Session:
    """How to start the process that carries a session. Start it at once: its token soon expires."""

    argv: Sequence[str]
    environ: Mapping[str, str]
    is_remote: bool = True


def why_no_shell(cluster: Cluster) -> ConfigError | None:
    if not cluster.shell_policy:
        return ConfigError(
            f"cluster {cluster.name} allows no shell: set shell = true under [access] in "
            "batchgang.toml, run `cdk deploy --all`, and submit anew"
        )
    if not shutil.which(PLUGIN):
        return ConfigError(f"AWS's {PLUGIN} is not on your PATH: install it from {_INSTALL}")
    return None


class LocalNodes:
    main_node = 0

    def __init__(self, job: LocalJob) -> None:
        if sys.platform != "linux":
            raise ConfigError("a shell into a job under `local` needs Linux")
        self._job = job

    def running(self) -> list[int]:
        deadline = time.monotonic() + _FIRST_SNAPSHOT_S
        while not (reading := self._job.look().reading):
            if time.monotonic() > deadline:
                raise ConfigError(f"{self._job.id} has not said which nodes it has", "Give --node.")
            time.sleep(0.2)
        return [each.node for each in reading.snapshot.nodes if each.part in (IN_GANG, SPARE)]

    def enter(self, node: int, command: Sequence[str]) -> Session:
        if node != self.main_node and (reading := self._job.look().reading):
            node_in(reading.snapshot, node)
        node_program = [sys.executable, "-m", "batchgang_runtime"]
        arguments = entry_arguments(self._job.id, node, command)
        return Session([*node_program, *arguments], os.environ, is_remote=False)


@dataclass(frozen=True)
class _Task:
    cluster: str  # ECS's own
    arn: str
    runtime_id: str

    @property
    def target(self) -> str:
        return f"ecs:{self.cluster}_{self.arn.rpartition('/')[2]}_{self.runtime_id}"


class BatchNodes:
    """Opens sessions on a Batch job's nodes. Making one raises ConfigError if none is reachable."""

    def __init__(self, found: BatchJob) -> None:
        self._aws, self._cluster, self._job = found.aws, found.cluster, found.job
        self.main_node = found.job.main_node
        if obstacle := why_no_shell(found.cluster):
            raise obstacle
        if (status := self._job.status) != RUNNING:
            advice = f"`batchgang status {self._job.short_id}` says why it waits."
            raise ConfigError(
                f"job {self._job.short_id} is {status}, so it has no node yet", advice
            )
        self._tasks: dict[int, str] = {}

    def running(self) -> list[int]:
        self._find_tasks(range(self._job.nodes))
        return sorted(self._tasks)

    def enter(self, node: int, command: Sequence[str]) -> Session:
        line = " ".join(["batchgang-node", *entry_arguments(self._job.id, node, command)])
        with self._explained(node):
            task = self._ready_task(node)
            answer = self._aws.ecs.execute_command(
                cluster=task.cluster, task=task.arn, command=line, interactive=True
            )
        session = {key[0].upper() + key[1:]: value for key, value in answer["session"].items()}
        return self._through_plugin(session, {"Target": task.target})

    def forward(self, node: int, port: int, local_port: int) -> Session:
        ports = {"portNumber": [str(port)], "localPortNumber": [str(local_port)]}
        with self._explained(node):
            target = self._ready_task(node).target
            request: Any = {"Target": target, "DocumentName": PORT_DOCUMENT, "Parameters": ports}
            answer: Any = self._aws.ssm.start_session(**request)
        session = {key: answer[key] for key in ("SessionId", "StreamUrl", "TokenValue")}
        return self._through_plugin(session, request)

    def _through_plugin(self, session: Mapping[str, object], request: object) -> Session:
        # It finds credentials as we did, so it needs no profile.
        where = self._aws.region, "StartSession", "", json.dumps(request)
        argv = [PLUGIN, _RESPONSE, *where, self._aws.ssm.meta.endpoint_url]
        return Session(argv, {**os.environ, _RESPONSE: json.dumps(session)})

    def _find_tasks(self, nodes: Sequence[int]) -> None:
        for record in describe(self._aws, (f"{self._job.id}#{node}" for node in nodes)):
            if record["status"] == RUNNING and (arn := record.get("container", {}).get("taskArn")):
                self._tasks[record["nodeDetails"]["nodeIndex"]] = arn

    def _ready_task(self, node: int) -> _Task:
        if node >= self._job.nodes:
            raise ConfigError(f"--node is {node}, but the job has nodes 0 to {self._job.nodes - 1}")
        if node not in self._tasks:
            self._find_tasks([node])
        deadline, arn = time.monotonic() + _AGENT_S, self._tasks.get(node, "")
        while arn:
            cluster = arn.split("/")[1]
            tasks = self._aws.ecs.describe_tasks(cluster=cluster, tasks=[arn])["tasks"]
            if not tasks or tasks[0]["lastStatus"] != RUNNING:
                break
            if not tasks[0].get("enableExecuteCommand"):
                raise ConfigError(f"node {node} was started without ECS Exec: submit the job anew")
            # Beside ours, only ECS's own container for the network could be listed.
            container = next((c for c in tasks[0]["containers"] if c.get("managedAgents")), None)
            agent = container["managedAgents"][0] if container else None
            if container and agent and agent.get("lastStatus") == RUNNING:
                return _Task(cluster, arn, container["runtimeId"])
            if time.monotonic() >= deadline:
                why = agent.get("reason") or agent.get("lastStatus") if agent else "not listed"
                raise ConfigError(f"ECS Exec's agent on node {node} has not started ({why})")
            time.sleep(_POLL_S)
        raise ConfigError(
            f"node {node} is not running: see `batchgang status {self._job.short_id}`"
        )

    @contextmanager
    def _explained(self, node: int) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            if is_denied(error):
                fix = f"ask an administrator for the policy {self._cluster.shell_policy}"
                raise AwsError(f"{diagnose(error)[0]}: {fix}") from error
            if error_code(error).startswith("TargetNotConnected"):
                raise AwsError(
                    f"node {node} is not connected to Systems Manager: try again in a minute, "
                    "or check that its subnet can reach ssmmessages"
                ) from error
            raise
