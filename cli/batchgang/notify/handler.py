"""The Lambda function that Batch's events call. It may import no library but boto3."""

import os
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code, is_denied
from batchgang.aws.session import Aws
from batchgang.notify.message import Message, of_a_blockage, of_an_end
from batchgang.watch.api import ending
from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.explain.request import secrets_of
from batchgang.watch.explain.secrets import hiding
from batchgang.watch.jobs.fetch import load_job
from batchgang.watch.jobs.record import SHARED_JOB, Job, read_job
from batchgang.watch.jobs.stored import stored_job_file, stored_submission
from batchgang_infra.names import CLUSTER_VARIABLE, NOTICES_PREFIX, TOPICS_VARIABLE
from batchgang_runtime.model.verdict import Verdict

SENT = b"sent"
_BLOCKED = "Batch Job Queue Blocked"


def handle(event: Mapping[str, Any], context: Any) -> None:
    """Whatever it raises makes Lambda call it again, twice, with the same request id."""
    job = read_job(event["detail"])
    if "#" in job.id or job.name.startswith(SHARED_JOB):  # one node, or someone's `shared ls`
        return
    aws, cluster = Aws(os.environ["AWS_REGION"]), os.environ[CLUSTER_VARIABLE]
    if event["detail-type"] == _BLOCKED:
        kind, message = "blocked", of_a_blockage(job, cluster, aws.region)
    else:
        described = load_job(aws, job.id)  # with its nodes, but it may lag behind the event
        job = described if described.has_ended else job
        verdict = _verdict(aws, job).reworded(hiding(_secrets(aws, job)))
        kind, message = "end", of_an_end(job, verdict, cluster, aws.region)
    for number, topic in enumerate(os.environ[TOPICS_VARIABLE].split()):
        _send_once(aws, topic, message, marker_key(job.id, kind, number), context.aws_request_id)


def marker_key(job_id: str, kind: str, topic_number: int) -> str:
    return f"{NOTICES_PREFIX}{job_id}/{kind}-{topic_number}"


def _verdict(aws: Aws, job: Job) -> Verdict:
    try:
        return ending(aws, job).verdict
    except ClientError as error:
        if not is_denied(error):
            raise
        return attempt_verdict(job, job.attempt, None)


def _secrets(aws: Aws, job: Job) -> set[str]:
    try:
        return secrets_of(stored_job_file(aws, job), stored_submission(aws, job))
    except (ClientError, ValueError):  # the message matters more
        return set()


def _send_once(aws: Aws, topic: str, message: Message, key: str, request_id: str) -> None:
    """Batch may send an event twice. The call that makes the marker sends, as may its retries."""
    marker: Any = {"Bucket": os.environ["BATCHGANG_BUCKET"], "Key": key}
    try:
        aws.s3.put_object(**marker, Body=request_id.encode(), IfNoneMatch="*")
    except ClientError as error:
        if error_code(error) != "PreconditionFailed":
            raise
        if aws.s3.get_object(**marker)["Body"].read() != request_id.encode():
            return
    aws.in_region(topic.split(":")[3]).sns.publish(
        TopicArn=topic,
        Subject=message.subject,
        Message=message.text,
        MessageAttributes={
            name: {"DataType": "String", "StringValue": value}
            for name, value in message.attributes.items()
        },
    )
    aws.s3.put_object(**marker, Body=SENT)
