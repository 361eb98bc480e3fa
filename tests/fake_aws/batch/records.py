"""Jobs and their nodes as DescribeJobs and ListJobs show them."""

from fake_aws.protocol import present
from fake_aws.settings import ACCOUNT

_SUMMARY_FIELDS = (
    *("jobArn", "jobId", "jobName", "jobDefinition", "status", "statusReason"),
    *("createdAt", "startedAt", "stoppedAt", "isCancelled", "isTerminated"),
)


def parent(job):
    """It has no `container`, and its attempts are the main node's."""
    asked = job.submission
    node_range = {"targetNodes": asked.target_nodes, "container": asked.container}
    with job.lock:
        return present(
            **_common(job, "", job, job.tasks.get(asked.main_node, [])),
            nodeProperties={
                "numNodes": asked.nodes,
                "mainNode": asked.main_node,
                "nodeRangeProperties": [node_range],
            },
            retryStrategy=asked.retry,
            tags=asked.tags,
            dependsOn=asked.depends_on,
            isCancelled=job.stopped_by == "cancel" or None,
            isTerminated=job.stopped_by in ("terminate", "timeout") or None,
        )


def node(job, index):
    """It is a job of its own, made when it is launched."""
    with job.lock:
        task = job.tasks[index][-1]
        container = {**job.submission.container, **_container(job, task)}
        return present(
            **_common(job, f"#{index}", task, job.tasks[index]),
            nodeDetails={"nodeIndex": index, "isMainNode": index == job.submission.main_node},
            container=container,
        )


def summary(record):
    fields = {name: record[name] for name in _SUMMARY_FIELDS if name in record}
    if "nodeProperties" in record:
        return {**fields, "nodeProperties": {"numNodes": record["nodeProperties"]["numNodes"]}}
    ending = present(**{name: record["container"].get(name) for name in ("exitCode", "reason")})
    return {**fields, "nodeProperties": record["nodeDetails"], "container": ending}


def _common(job, suffix, state, tasks):
    asked = job.submission
    return {
        "jobArn": job.arn + suffix,
        "jobId": job.id + suffix,
        "jobName": asked.name,
        "jobQueue": asked.queue["jobQueueArn"],
        "jobDefinition": asked.definition["jobDefinitionArn"],
        "status": state.status,
        "statusReason": state.status_reason,
        "createdAt": state.created_at,
        "startedAt": state.started_at,
        "stoppedAt": state.stopped_at,
        "attempts": [_attempt(job, task) for task in tasks if task.stopped_at and task.placed],
        "timeout": asked.timeout,
    }


def _attempt(job, task):
    container = _container(job, task)
    if job.plan.task_properties:
        where = {
            "taskProperties": [{"taskArn": container.pop("taskArn"), "containers": [container]}]
        }
    else:
        where = {"container": container}
    times = present(startedAt=task.started_at, stoppedAt=task.stopped_at)
    return {**where, **times, "statusReason": task.status_reason}


def _container(job, task):
    return present(
        taskArn=f"arn:aws:ecs:{job.region}:{ACCOUNT}:task/{job.ecs_cluster}/{task.id}"
        if task.placed
        else None,
        exitCode=task.exit_code,
        reason=task.reason,
        logStreamName=task.stream and task.stream.name,
        networkInterfaces=[{"privateIpv4Address": task.address}] if task.address else [],
    )
