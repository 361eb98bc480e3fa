"""ECS Exec and port forwarding. A session's token tells plugin.py how to get into the container."""

import json
import uuid

from fake_aws.protocol import AwsError


def describe_tasks(tenant, region, request):
    found = {arn: _find(tenant, request["cluster"], arn) for arn in request["tasks"]}
    return {
        "tasks": [_record(arn, *each) for arn, each in found.items() if each],
        "failures": [{"arn": arn, "reason": "MISSING"} for arn, each in found.items() if not each],
    }


def execute_command(tenant, region, request):
    if not request.get("interactive"):
        raise AwsError("InvalidParameterException", "Interactive is the only mode supported.")
    job, task = _reachable(_find(tenant, request["cluster"], request["task"]))
    session = _session("ecs-execute-command", job, task, command=request["command"])
    return {"session": {key[0].lower() + key[1:]: value for key, value in session.items()}}


def start_session(tenant, region, request):
    cluster, task_id, _ = request["Target"].removeprefix("ecs:").rsplit("_", 2)
    job, task = _reachable(_find(tenant, cluster, task_id))
    if request["Target"] != _target(job, task):
        raise AwsError("TargetNotConnected", f"{request['Target']} is not connected.")
    ports = {name: int(value) for name, (value,) in request["Parameters"].items()}
    return _session("tester", job, task, **ports)


def _find(tenant, cluster, arn):
    for job in list(tenant.jobs.values()):
        for task in (task for tasks in list(job.tasks.values()) for task in tasks):
            if arn.endswith(task.id) and cluster.rpartition("/")[2] == job.ecs_cluster:
                return job, task
    return None


def _is_enabled(job):
    return bool(job.submission.container.get("enableExecuteCommand"))


def _reachable(found):
    if not found or not _is_enabled(found[0]) or found[1].status != "RUNNING":
        raise AwsError("InvalidParameterException", "The execute command agent isn't running.")
    return found


def _target(job, task):
    return f"ecs:{job.ecs_cluster}_{task.id}_{task.id[::-1]}"


def _record(arn, job, task):
    status = {"RUNNING": "RUNNING", "STARTING": "PENDING"}.get(task.status, "STOPPED")
    container = {"name": "default", "runtimeId": task.id[::-1], "lastStatus": status}
    if _is_enabled(job):
        container["managedAgents"] = [{"name": "ExecuteCommandAgent", "lastStatus": status}]
    facts = {"lastStatus": status, "enableExecuteCommand": _is_enabled(job)}
    return {"taskArn": arn, **facts, "containers": [container]}


def _session(owner, job, task, **wish):
    name = f"{owner}-{uuid.uuid4().hex[:17]}"
    token = {"target": _target(job, task), "way_in": task.container.way_in, **wish}
    return {
        "SessionId": name,
        "StreamUrl": f"wss://127.0.0.1/{name}",
        "TokenValue": json.dumps(token),
    }


HANDLERS = {
    "ecs:DescribeTasks": describe_tasks,
    "ecs:ExecuteCommand": execute_command,
    "ssm:StartSession": start_session,
}
