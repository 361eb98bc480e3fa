"""The server's side of the controls that `handle.py` offers to tests."""

import uuid
from datetime import timedelta
from fnmatch import fnmatchcase

from moto.s3.models import s3_backends

from fake_aws.batch.resources import RESOURCES
from fake_aws.settings import ACCOUNT, Plan
from fake_aws.tenant import Fault

_PATIENCE_S = 60


def control(tenant, command, arguments):
    try:
        return {"result": getattr(Controls(tenant), command)(**arguments)}
    except (LookupError, TypeError, ValueError) as mistake:
        return {"mistake": repr(mistake)}


def _objects(bucket, prefix):
    backend = s3_backends[ACCOUNT]["aws"]
    names = [name for name in list(backend.buckets[bucket].keys) if name.startswith(prefix)]
    return filter(None, (backend.get_object(bucket, name) for name in names))


class Controls:
    def __init__(self, tenant):
        self._tenant = tenant

    def open(self):
        self._tenant.shared.mkdir(parents=True, exist_ok=True)
        return str(self._tenant.shared)

    def close(self):
        self._tenant.server.forget(self._tenant)

    def plan(self, **settings):
        self._tenant.plan = Plan(**settings)

    def fail(self, **fault):
        self._tenant.faults.append(Fault(**fault))

    def reply(self, action, response, nodes):
        self._tenant.replies[action, nodes] = response

    def heal(self):
        self._tenant.faults.clear()
        self._tenant.replies.clear()

    def requests(self, action, nodes):
        every = list(self._tenant.requests)
        return [
            one for one in every if one["nodes"] == nodes and fnmatchcase(one["action"], action)
        ]

    def change_queue(self, name, fields):
        self._tenant.changes[RESOURCES.queues[name]["jobQueueArn"]].update(fields)

    def change_environment(self, arn, fields):
        self._tenant.changes[arn].update(fields)

    def set_quota(self, code, value):
        self._tenant.quotas[code] = value

    def mail(self, job):
        """Once that job's events have been handled, if one is named."""
        if job:
            self._tenant.jobs[job].thread.join(_PATIENCE_S)
        return list(self._tenant.mail)

    def jobs(self):
        return list(self._tenant.jobs)

    def progress(self, job, node):
        """A node that does not exist yet has no status."""
        job = self._tenant.jobs[job]
        over = not job.thread.is_alive()  # read first: what follows is then final
        with job.lock:
            tasks = job.tasks.get(job.submission.main_node if node is None else node)
            task = tasks[-1] if tasks else None
            status = job.status if node is None else task and task.status
            return {"over": over, "status": status, "attempt": task and task.attempt}

    def release(self, job):
        self._tenant.jobs[job].release()

    def lines(self, job, node, attempt):
        tasks = self._tenant.jobs[job].tasks.get(node, [])
        tasks = [task for task in tasks if task.stream and attempt in (None, task.attempt)]
        return [event.message for event in tasks[-1].stream.events] if tasks else []

    def write(self, job, node, lines, timestamp):
        stream = self._running(job, node).stream
        for line in lines:
            stream.write(line, timestamp)

    def exit(self, job, node, code):
        task = self._running(job, node)
        task.container.exit(code)
        task.ended.wait(_PATIENCE_S)

    def lose_host(self, job, node, orderly):
        task = self._running(job, node)
        task.lose_host(orderly)
        task.ended.wait(_PATIENCE_S)

    def forget(self, job):
        """As if eight days had passed since its end."""
        self._tenant.jobs[job].thread.join(_PATIENCE_S)
        del self._tenant.jobs[job]
        for bucket in list(s3_backends[ACCOUNT]["aws"].buckets.values()):
            for stored in _objects(bucket.name, ""):
                if job in stored.name or (stored.size == len(job) and stored.value == job.encode()):
                    stored.last_modified -= timedelta(days=8)

    def encrypt(self, bucket, prefix):
        """Under SSE-KMS an ETag is no digest of the content."""
        for stored in _objects(bucket, prefix):
            stored._etag = uuid.uuid4().hex + "".join(stored.etag.strip('"').partition("-")[1:])
            stored.encryption = "aws:kms"

    def _running(self, job, node):
        task = self._tenant.jobs[job].tasks[node][-1]
        if task.status != "RUNNING":
            raise ValueError(f"node {node} is {task.status}")
        return task
