"""Jobs to watch: as plain data, and in the stand-in for AWS."""

import json
import uuid

from batchgang.aws.identity import USER_TAG, name_in_arn
from batchgang.watch.jobs.record import Job
from batchgang_infra.names import CLUSTER_TAG
from batchgang_runtime.model.job_file import JOB_URL, JobPlace
from batchgang_runtime.model.report import Report

PLACE = JobPlace("bucket", "jobs/one/")


def a_job(status="RUNNING", **changes):
    usual = {"id": "0a1b2c3d-job", "name": "train", "queue": "queue", "created_ms": 1000}
    return Job(status=status, **{**usual, "nodes": 4, "place": PLACE, **changes})


def submit_with_place(aws, nodes=2, fleet="cpu", command=("true",), **request):
    """A job that is marked as `batchgang submit` marks its own. Returns its id and its place."""
    place = JobPlace(aws.cluster["bucket"], f"jobs/{uuid.uuid4()}/")
    tags = {USER_TAG: name_in_arn(aws.client("sts").get_caller_identity()["Arn"])}
    tags[CLUSTER_TAG] = aws.cluster["name"]
    return aws.submit(command, nodes, fleet, {JOB_URL: place.url}, tags=tags, **request), place


def store_report(aws, place, verdict, attempt=1):
    """With a field that only a later batchgang knows. Returns the text."""
    text = json.dumps({**json.loads(Report(verdict).to_json()), "later": "é"}, ensure_ascii=False)
    aws.client("s3").put_object(Bucket=place.bucket, Key=place.report_key(attempt), Body=text)
    return text
