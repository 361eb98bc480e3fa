"""A multi-node job's life, as the Batch user guide tells it. Each job has a thread."""

import random
import threading
import time
import traceback
import uuid

from moto.ecr.models import ecr_backends

from fake_aws import events
from fake_aws.batch import resources, rules
from fake_aws.batch.containers import MOST_REAL_NODES, hosts_for
from fake_aws.batch.task import Task
from fake_aws.logs import Stream, now_ms
from fake_aws.settings import ACCOUNT

_TICK_S = 0.03
_NO_CAPACITY = "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"
_TOO_LARGE = "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE"
_TIMED_OUT = "Job attempt duration exceeded timeout"
_BEFORE_STARTING = ("SUBMITTED", "PENDING", "RUNNABLE")


def _is_missing_in_ecr(image, region):
    """An image of any other registry is taken to exist."""
    name, _, tag = image.partition("/")[2].partition(":")
    repository = ecr_backends[ACCOUNT][region].repositories.get(name)
    return repository and not any(tag in each.image_tags for each in repository.images)


class Job:
    def __init__(self, tenant, region, submission):
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.tenant, self.region, self.submission = tenant, region, submission
        self.plan = tenant.plan
        self.id = str(uuid.uuid4())
        self.arn = resources.arn(region, f"job/{self.id}")
        self.lock = threading.RLock()  # a record shows one moment
        self.status, self.status_reason = "SUBMITTED", None
        self.created_at, self.started_at, self.stopped_at = now_ms(), None, None
        self.tasks = {}  # by node, one for each attempt that reached it
        self.stopped_by = None  # cancel, terminate, timeout or abandon: none is retried
        self._stop_reason = None
        self._hold = "RUNNABLE" if self.plan.reason else self.plan.hold

    @property
    def environment(self):
        return resources.environment_of(self.tenant, self.region, self.submission.queue)

    @property
    def ecs_cluster(self):
        return self.environment["ecsClusterArn"].rpartition("/")[2]

    @property
    def is_visible(self):
        return now_ms() >= self.created_at + self.plan.unseen_s * 1000

    @property
    def is_indexed(self):
        return now_ms() >= self.created_at + self.plan.unfiltered_s * 1000

    def release(self):
        self._hold = None

    def cancel(self, reason):
        with self.lock:
            if self.status in _BEFORE_STARTING:
                self._stop("cancel", reason)

    def terminate(self, reason):
        self._stop("terminate", reason)

    def abandon(self):
        """Its processes are killed with no grace."""
        self.stopped_by = "abandon"

    def _run(self):
        try:
            self._stay_in("SUBMITTED")
            if self._hold == "PENDING":
                self._stay_in("PENDING")
            if not self._earlier_jobs_succeed() and not self.stopped_by:
                self._finish("FAILED", "Dependent Job failed")
                return
            attempt = 1
            while self._wait_for_hosts() and self._run_attempt(attempt):
                attempt += 1
            self._finish("FAILED", self._stop_reason)
        except Exception as error:  # a test must not wait for a job whose thread is gone
            traceback.print_exc()
            self._finish("FAILED", f"The stand-in broke: {error!r}")
        finally:
            events.emit(self, events.STATE_CHANGE)

    def _earlier_jobs_succeed(self):
        """Even a cancelled job stays PENDING until they have ended."""
        earlier = [self.tenant.jobs[each["jobId"]] for each in self.submission.depends_on]
        while self.stopped_by != "abandon" and not all(job.stopped_at for job in earlier):
            self.status = "PENDING"
            time.sleep(_TICK_S)
        return all(job.status == "SUCCEEDED" for job in earlier)

    def _stop(self, by, reason):
        with self.lock:
            if not self.stopped_by and not self.stopped_at:
                is_queued = by == "terminate" and self.status == "PENDING"
                self.stopped_by, self._stop_reason = "cancel" if is_queued else by, reason

    def _finish(self, status, reason):
        with self.lock:
            if not self.stopped_at:
                self.status, self.status_reason, self.stopped_at = status, reason, now_ms()

    def _stay_in(self, status):
        self.status = status
        until = time.monotonic() + self.plan.state_s
        while not self.stopped_by and (self._hold == status or time.monotonic() < until):
            time.sleep(_TICK_S)

    def _wait_for_hosts(self):
        """Whether the job got them."""
        since, has_told = time.monotonic(), False
        while not self.stopped_by:
            blocked, code = self._obstacle()
            waited = time.monotonic() - since
            with self.lock:
                self.status = "RUNNABLE"
                self.status_reason = code and f"{code} - The stand-in cannot place the job."
                for limit in self.submission.queue.get("jobStateTimeLimitActions", []):
                    overdue = waited > limit["maxTimeSeconds"] * self.plan.time_scale
                    if overdue and limit["reason"] == code:
                        self.cancel(f"Canceled by JobStateTimeLimit action due to reason: {code}")
                if not blocked and not self.stopped_by and waited >= self.plan.state_s:
                    if self.submission.oversized:
                        self._finish("FAILED", rules.OVERSIZED)
                        return False
                    self.status = "STARTING"
                    return True
            if code and not has_told:
                has_told = True
                events.emit(self, events.BLOCKED)
            time.sleep(_TICK_S)
        return False

    def _obstacle(self):
        """Whether the job must wait, and the code that Batch gives, if any."""
        asked, environment = self.submission, self.environment
        if self._hold == "RUNNABLE":
            return True, self.plan.reason
        if environment["status"] == "INVALID":
            return True, "ACTION_REQUIRED"
        if asked.nodes * asked.needs("VCPU") > environment["computeResources"]["maxvCpus"]:
            return True, _TOO_LARGE
        if not self.plan.simulated and (asked.nodes > MOST_REAL_NODES or asked.needs("GPU")):
            return True, _NO_CAPACITY
        return environment["state"] != "ENABLED", None

    def _run_attempt(self, attempt):
        """Whether another is due."""
        main = self._add_task(self.submission.main_node, attempt)
        tasks = [main]
        with hosts_for(self, attempt) as hosts:
            self._stay_in("STARTING")
            if not self.stopped_by:
                self._launch(main, hosts, main)
            if main.status == "RUNNING":
                others = [node for node in range(self.submission.nodes) if node != main.node]
                tasks += [self._add_task(node, attempt) for node in others]
                self._run_gang(main, tasks[1:], hosts)
            for task in tasks[1:]:
                if task.starts_after_main:
                    time.sleep(_TICK_S)
                    self._launch(task, hosts, main)
            if self.stopped_by:
                self._stop_tasks(tasks)
            again = self._conclude(main)
            self._stop_tasks(tasks)  # children outlive the job's result by a moment
        return again

    def _add_task(self, node, attempt):
        task = Task(node, attempt, self.plan)
        with self.lock:
            self.tasks.setdefault(node, []).append(task)
        return task

    def _launch(self, task, hosts, main):
        asked = self.submission
        if task.loses_host:
            with self.lock:
                task.lose_host()
            return
        if task.pull_fails or _is_missing_in_ecr(asked.container["image"], self.region):
            with self.lock:
                task.fail_pull(asked.container["image"])
            return
        options = asked.container.get("logConfiguration", {}).get("options", {})
        stream = Stream(f"{asked.definition['jobDefinitionName']}/default/{task.id}", self.plan)
        self.tenant.streams[options.get("awslogs-group", "/aws/batch/job"), stream.name] = stream
        variables = {
            "AWS_BATCH_JOB_NUM_NODES": str(asked.nodes),
            "AWS_BATCH_JOB_NODE_INDEX": str(task.node),
            "AWS_BATCH_JOB_MAIN_NODE_INDEX": str(main.node),
            "AWS_BATCH_JOB_ID": f"{self.id}#{task.node}",
            "AWS_BATCH_JOB_ATTEMPT": str(self._attempt_as_told(task)),
            "AWS_BATCH_JQ_NAME": asked.queue["jobQueueName"],
            "AWS_BATCH_CE_NAME": self.environment["computeEnvironmentName"],
        }
        if task is not main:
            variables["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = main.address
        container = hosts.start(task.node, variables, stream)
        with self.lock:
            task.begin(container, stream)
            if task is main:
                self.status, self.started_at = "RUNNING", task.started_at

    def _attempt_as_told(self, task):
        """AWS does not say whether a node counts an attempt in which it never started."""
        launches = 1 + sum(bool(each.started_at) for each in self.tasks[task.node])
        return launches if self.plan.own_attempts else task.attempt

    def _run_gang(self, main, children, hosts):
        """Returns when the main node has ended, or the job is to be stopped."""
        began = time.monotonic()
        limit_s = (self.submission.timeout or {}).get("attemptDurationSeconds", float("inf"))
        waiting = random.sample(children, len(children))
        codes = self.plan.exit_codes[main.attempt - 1 : main.attempt]
        while not main.stopped_at and not self.stopped_by:
            elapsed = time.monotonic() - began
            if elapsed > limit_s * self.plan.time_scale:
                self._stop("timeout", _TIMED_OUT)
            for task in [task for task in waiting if elapsed >= task.delay_s]:
                waiting.remove(task)
                self._launch(task, hosts, main)
            if codes and all(task.starts_after_main for task in waiting):
                for task in (main, *children):
                    if task.status == "RUNNING":
                        task.container.exit(codes[0])
            self._watch([*children, main])

    def _watch(self, tasks):
        time.sleep(_TICK_S)
        for task in tasks:
            if task.status == "RUNNING" and task.container.has_ended():
                with self.lock:
                    task.end(self._stop_reason)

    def _stop_tasks(self, tasks):
        for task in tasks:
            if task.status == "RUNNING":
                task.container.terminate()
            elif not task.stopped_at:
                with self.lock:
                    task.end(self._stop_reason or "The main node exited")
        deadline = time.monotonic() + self.plan.grace_s
        while running := [task for task in tasks if task.status == "RUNNING"]:
            if time.monotonic() > deadline or self.stopped_by == "abandon":
                for task in running:
                    task.container.kill()
            self._watch(running)

    def _conclude(self, main):
        """The main node alone decides. Returns whether to retry."""
        ending = (main.attempt, main.exit_code, main.reason, main.status_reason)
        with self.lock:
            if self.stopped_by:
                self._finish("FAILED", self._stop_reason)
            elif main.status == "FAILED" and rules.should_retry(self.submission.retry, *ending):
                self.status = "RUNNABLE"
            else:
                self._finish(main.status, main.status_reason)
            return not self.stopped_at
