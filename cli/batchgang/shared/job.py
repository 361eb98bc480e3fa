"""The one-node job that does a task on /shared. However the command ends, the job does not go on.

It runs `on_node.py` and uses only what the first release's runtime and IAM policies have.
"""

import json
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.resources import files
from typing import Any

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.aws.errors import BOTO_ERRORS, error_code
from batchgang.aws.pricing import hourly_price
from batchgang.aws.queues import read_queue
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.shared.cost import cheapest, describe_cost
from batchgang.shared.on_node import ANSWER, REQUEST
from batchgang.submit.arguments import parse_duration_s
from batchgang.submit.plan import Plan, plan_job
from batchgang.submit.send import send_job
from batchgang.submit.spec import JobSpec
from batchgang.watch import api
from batchgang.watch.explain.waiting import explain_unfinished
from batchgang.watch.jobs.fetch import load_job, poll_interval_s
from batchgang.watch.jobs.patience import Patience
from batchgang.watch.jobs.record import SHARED_JOB, Job, now_ms
from batchgang.watch.jobs.surroundings import look_around
from batchgang.watch.outputs.summary import some_of, visible
from batchgang.watch.terminal import Terminal, harmless
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.options import VARIABLES
from batchgang_runtime.model.phrases import duration
from batchgang_runtime.model.verdict import render

START_LIMIT_S = 1800
_STOP_LIMIT_S = 300  # from the job's time limit until Batch lists it as ended
_LONGEST_S = 7 * 24 * 3600
_PATIENCE = Patience(120)


def read_timeout(text: str) -> int:
    seconds = parse_duration_s(text)
    if not 60 <= seconds <= _LONGEST_S:
        raise ConfigError(f"--timeout is {text[:80]!r}, but must be from 1m to 7d")
    return seconds


class SharedJob:
    """Call `plan`, `send_request` and `run`. The node waits for a request that is not yet there."""

    def __init__(self, aws: Aws, cluster: Cluster, fleet: str | None, timeout_s: int) -> None:
        if cluster.shared == "none":
            raise ConfigError(
                f"cluster {cluster.name} has no /shared",
                "Add a file system under [shared] in batchgang.toml, and run `cdk deploy --all`.",
            )
        self.aws, self.cluster = aws, cluster
        self._fleet, self._timeout_s = fleet, timeout_s
        self._where = f"--cluster {cluster.name} --region {cluster.region}"
        self._terminal = Terminal()
        self.has_answered = False
        self._plan: Plan
        self._ended: Job

    @property
    def place(self) -> JobPlace:
        return self._plan.place

    @property
    def outputs_prefix(self) -> str:
        return self.place.node_outputs_prefix(attempt=1, node=0)

    def plan(self, task: str) -> None:
        """Says what the job will cost, and spends nothing."""
        aws, cluster = self.aws, self.cluster
        if self._fleet is None and cluster.fleets:
            fleet = cheapest({each: hourly_price(aws, each) for each in cluster.fleets.values()})
        else:
            fleet = cluster.fleet(self._fleet)
        program = files("batchgang.shared").joinpath("on_node.py").read_text(encoding="utf-8")
        options = {"check": "off", "procs": "1", "transfer_timeout": str(self._timeout_s)}
        options["idle_timeout"] = "0"  # it may wait for the user's answer, and has its own limit
        spec = JobSpec(
            ["python", "-c", program, task, cluster.region],
            fleet=fleet.name,
            name=SHARED_JOB + task,
            variables={VARIABLES[name]: value for name, value in options.items()},
            timeout_s=self._timeout_s,
            retries=0,
        )
        # The planner's notices are about users' own scripts, so they are silenced here.
        self._plan = plan_job(aws, cluster, spec, Notices(logging.Logger("quiet", logging.ERROR)))
        price = hourly_price(aws, fleet)
        self._terminal.say(describe_cost(fleet, price, self._timeout_s, self._keep_warm(fleet)))

    def send_request(self, request: Mapping[str, Any]) -> None:
        key, body = self.place.prefix + REQUEST, json.dumps(request).encode()
        self.aws.s3.put_object(Bucket=self.place.bucket, Key=key, Body=body)

    def run(self, when_running: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Returns the node's answer, or raises its refusal."""
        job_id = send_job(self.aws, self._plan, Notices())
        try:
            self._terminal.say(f"submitted as job {job_id}; Ctrl-C cancels it")
            job = self._until(job_id, lambda job: job.status == "RUNNING", START_LIMIT_S, "start")
            if not job.has_ended:
                when_running()
            self._ended = self._until(
                job_id, lambda _: False, self._timeout_s + _STOP_LIMIT_S, "end"
            )
        except BaseException:
            self._cancel(job_id)
            raise
        answer = _PATIENCE.call(self._answer)
        if answer is None:
            raise self.failure("the job did not finish, and may have done a part of its task")
        self.has_answered = True
        if "error" in answer:
            lines = (some_of(answer["names"], 20), answer["advice"])
            raise ConfigError(visible(answer["error"]), "\n".join(filter(None, lines)))
        return answer

    def failure(self, what: str) -> ConfigError:
        """Returns the error for a job that has ended without doing all of its task."""
        job, verdict = self._ended, _PATIENCE.call(api.ending, self.aws, self._ended).verdict
        return ConfigError(
            what,
            f"{harmless(render(verdict))}\nIts log: batchgang logs {job.id} {self._where}",
        )

    def _keep_warm(self, fleet: FleetInfo) -> int | None:
        resources: Any = {}
        with suppress(*BOTO_ERRORS, LookupError):
            resources = read_queue(self.aws, fleet).environments[0]["computeResources"]
        return resources.get("scalingPolicy", {}).get("minScaleDownDelayMinutes")  # type: ignore[no-any-return]

    def _until(self, job_id: str, reached: Callable[[Job], bool], limit_s: int, verb: str) -> Job:
        """Returns the job once it has `reached` the state or has ended."""
        began, state = time.monotonic(), None
        while True:
            job = _PATIENCE.call(load_job, self.aws, job_id)
            if job.has_ended or reached(job):
                return job
            if state != (state := (job.status, job.reason)):
                self._explain(job)
            if (waited_s := time.monotonic() - began) >= limit_s:
                raise ConfigError(
                    f"job {job.short_id} did not {verb} within {duration(limit_s)}",
                    "Try again later, or on another fleet with --fleet.",
                )
            time.sleep(poll_interval_s(job, waited_s))

    def _explain(self, job: Job) -> None:
        around = None
        with suppress(*BOTO_ERRORS):
            around = look_around(self.aws, self.cluster, job)
        self._terminal.say(f"{job.status}: " + "\n".join(explain_unfinished(job, around, now_ms())))

    def _cancel(self, job_id: str) -> None:
        try:
            cancelled = api.cancel(self.aws, job_id)
        except (ConfigError, KeyboardInterrupt):
            self._terminal.warn(
                f"the job was not cancelled, and may bill for up to {duration(self._timeout_s)}\n"
                f"Cancel it: batchgang cancel {job_id} {self._where}"
            )
        else:
            ending = "cancelled job" if cancelled else "it was too late to cancel job"
            self._terminal.say(f"{ending} {job_id}; what it has already done stays done")

    def _answer(self) -> dict[str, Any] | None:
        try:
            key = self.outputs_prefix + ANSWER
            return dict(
                json.load(self.aws.s3.get_object(Bucket=self.place.bucket, Key=key)["Body"])
            )
        except ClientError as error:
            if error_code(error) == "NoSuchKey":
                return None
            raise
