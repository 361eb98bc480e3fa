"""Batch's events, the deployed rules that match them, the function that they call, and its mail.

The function runs from the archive that the deploy uploaded, with its own role's rights and no
library that Lambda lacks. Every event comes twice, and each node of a job has its own.
"""

import json
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from urllib.parse import parse_qsl

from moto.events.models import EventPattern
from moto.s3.models import s3_backends

from fake_aws.batch import records
from fake_aws.settings import ACCOUNT, FUNCTION_KEY, aws_variables

STATE_CHANGE, BLOCKED = "Batch Job State Change", "Batch Job Queue Blocked"
_RUNNER = Path(__file__).with_name("lambda_runner.py")
_TIMEOUT_S = 120


class Deployed:
    def __init__(self):
        self.parts = {}  # by ARN or name: its kind and its properties

    def of_kind(self, wanted):
        return {name: each for name, (kind, each) in list(self.parts.items()) if kind == wanted}

    @property
    def notifier(self):
        return next(
            each for each in self.of_kind("Function").values() if "notify" in each["Handler"]
        )


DEPLOYED = Deployed()


def emit(job, kind):
    if not job.plan.events or job.stopped_by == "abandon":
        return
    details = [records.parent(job)] * 2 + [records.node(job, node) for node in list(job.tasks)[:2]]
    events = [{"source": "aws.batch", "detail-type": kind, "detail": each} for each in details]
    allowed = {
        (each["SourceArn"], each["FunctionName"])
        for each in DEPLOYED.of_kind("Permission").values()
    }
    for arn, rule in DEPLOYED.of_kind("Rule").items():
        pattern = EventPattern.load(json.dumps(rule["EventPattern"]))
        if matching := [each for each in events if pattern.matches_event(each)]:
            for target in rule["Targets"]:
                if (arn, target["Arn"]) in allowed:
                    _invoke(job.tenant, DEPLOYED.parts[target["Arn"]][1], matching)


def publish(tenant, body):
    asked = dict(parse_qsl(body.decode()))
    assert asked["Subject"].isascii() and len(asked["Subject"]) < 100, "SNS refuses that subject"
    for subscription in DEPLOYED.of_kind("Subscription").values():
        if subscription["TopicArn"] == asked["TopicArn"]:
            to, subject, text = subscription["Endpoint"], asked["Subject"], asked["Message"]
            tenant.mail.append({"to": to, "subject": subject, "text": text})
            print(f"\nTo: {to}\nSubject: {subject}\n\n{text}", flush=True)
    return {"MessageId": str(uuid.uuid4())}


def _invoke(tenant, function, events):
    code = function["Code"]
    archive = s3_backends[ACCOUNT]["aws"].get_object(code["S3Bucket"], code["S3Key"]).value
    environ = {
        **aws_variables(tenant.server.endpoint, tenant.key + FUNCTION_KEY),
        **function["Environment"]["Variables"],
    }
    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        Path(file.name).write_bytes(archive)
        argv = [sys.executable, "-I", _RUNNER, file.name, function["Handler"]]
        subprocess.run(argv, input=json.dumps(events).encode(), env=environ, timeout=_TIMEOUT_S)
