"""What AWS asks IAM for each operation, by the Service Authorization Reference and S3's guide.

An operation that the product starts to call needs a row in `_TABLE`.
"""

import json
import uuid
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl, unquote
from xml.etree import ElementTree

from moto.s3.models import s3_backends
from moto.secretsmanager.models import secretsmanager_backends
from werkzeug import Request

from fake_aws.iam.policy import Need, NotModelledError
from fake_aws.protocol import Call
from fake_aws.settings import ACCOUNT

_KEY_HEADER = "x-amz-server-side-encryption-aws-kms-key-id"


@dataclass
class Asked:
    """A call with its parameters, and the jobs that it may be about."""

    call: Call
    request: Request
    body: bytes
    jobs: dict

    def __getitem__(self, name):
        return self.parameters[name]

    @cached_property
    def parameters(self):
        if self.request.mimetype == "application/x-www-form-urlencoded":
            return dict(parse_qsl(self.body.decode()))
        return json.loads(self.body or "{}")

    def arn(self, kind, name):
        """Most parameters take either a name or an ARN."""
        start = f"arn:aws:{self.call.service}:{self.call.region}:{ACCOUNT}"
        return name if name.startswith("arn:") else f"{start}:{kind}{name}"

    @property
    def place(self):
        """The bucket and the key of a call to S3."""
        return _split(self.request.path)


def needs_of(asked):
    if asked.call.action not in _TABLE:
        raise NotModelledError(f"tests/fake_aws/iam/needs.py has no row for {asked.call.action}")
    if asked.call.service == "s3" and not find_bucket(asked.place[0]):
        return []  # S3 tells anyone that there is no such bucket
    return list(_TABLE[asked.call.action](asked))


def find_bucket(name):
    return s3_backends[ACCOUNT]["aws"].buckets.get(name)


def _on(resources):
    """For an operation whose action has its name."""
    return lambda asked: [Need(asked.call.action, each) for each in resources(asked)]


def _tags(kind, tags):
    return {f"aws:{kind}Tag/{key}": value for key, value in tags.items()}


def _creating(asked, resources, context):
    """Tags in the request need the right to tag, on all that the call names."""
    tags = _tags("Request", asked.parameters.get("tags", {}))
    for resource in resources:
        yield Need(asked.call.action, resource, {**tags, **context})
        if tags:
            yield Need("batch:TagResource", resource, tags)


def _submit_job(asked):
    resources = [
        asked.arn("job-definition/", asked["jobDefinition"]),
        asked.arn("job-queue/", asked["jobQueue"]),
        asked.arn("job/", str(uuid.uuid4())),
    ]
    return _creating(asked, resources, {})


def _register_job_definition(asked):
    ranges = asked.parameters.get("nodeProperties", {}).get("nodeRangeProperties", [])
    containers = [each["container"] for each in ranges] or [asked["containerProperties"]]
    flags = [each["privileged"] for each in containers if "privileged" in each]
    context = {"batch:Privileged": str(any(flags)).lower()} if flags else {}
    yield from _creating(asked, [asked.arn("job-definition/", asked["jobDefinitionName"])], context)
    for container in containers:
        for role in filter(None, map(container.get, ("jobRoleArn", "executionRoleArn"))):
            yield Need("iam:PassRole", role, {"iam:PassedToService": "batch.amazonaws.com"})


def _stop_job(asked):
    job = asked.jobs.get(asked["jobId"].rpartition("/")[2])
    tags = _tags("Resource", job.submission.tags if job else {})
    yield Need(asked.call.action, asked.arn("job/", asked["jobId"]), tags)


def _log_stream(asked):
    """AWS's denials show that a call about a whole group has a stream with no name."""
    group, stream = asked["logGroupName"], asked.parameters.get("logStreamName", "")
    return [asked.arn("log-group:", f"{group}:log-stream:{stream}")]


def _parameters(asked):
    given = asked.parameters
    names = given.get("Names") or [given.get("Name") or given["Path"]]
    return [asked.arn("parameter/", name.removeprefix("/")) for name in names]


def _repository(asked):
    arn = asked.arn("repository/", asked["repositoryName"])
    return [arn.replace(ACCOUNT, asked.parameters.get("registryId", ACCOUNT), 1)]


def _cluster_and_task(asked):
    return [asked.arn("cluster/", asked["cluster"]), asked["task"]]


def _session(asked):
    cluster, task, _ = asked["Target"].removeprefix("ecs:").rsplit("_", 2)
    region = asked.call.region
    document = f"arn:aws:ssm:{region}::document/{asked['DocumentName']}"
    return [f"arn:aws:ecs:{region}:{ACCOUNT}:task/{cluster}/{task}", document]


def _stack(asked):
    name = asked.parameters.get("StackName", "*")
    return [name if name.startswith("arn:") else asked.arn("stack/", f"{name}/{uuid.uuid4()}")]


def _quota(asked):
    return [asked.arn("", f"{asked['ServiceCode']}/{asked['QuotaCode']}")]


def _get_secret_value(asked):
    secrets, wanted = secretsmanager_backends[ACCOUNT][asked.call.region].secrets, asked["SecretId"]
    secret = secrets[wanted] if wanted in secrets else None  # noqa: SIM401 - `in` knows ARNs
    yield Need(
        asked.call.action, secret.arn if secret else asked.arn("secret:", f"{wanted}-AbCdEf")
    )
    yield from _with_key(asked, secret and secret.kms_key_id, "kms:Decrypt")


def _with_key(asked, key, *actions):
    """A key of AWS's own has no id here, and admits the whole account."""
    region = asked.call.region
    if key:
        arn = key if key.startswith("arn:") else f"arn:aws:kms:{region}:{ACCOUNT}:key/{key}"
        context = {"kms:ViaService": f"{asked.call.service}.{region}.amazonaws.com"}
        yield from (Need(action, arn, context) for action in actions)


def _split(path):
    bucket, _, key = path.removeprefix("/").partition("/")
    return bucket, key


def _object(bucket, key):
    return f"arn:aws:s3:::{bucket}/{key}"


def _on_object(action):
    return lambda asked: [Need(action, _object(*asked.place))]


def _on_bucket(action):
    def needs(asked):
        prefix = asked.request.args.get("prefix")
        context = {"s3:prefix": prefix} if prefix and action == "s3:ListBucket" else {}
        return [Need(action, f"arn:aws:s3:::{asked.place[0]}", context)]

    return needs


def _read(asked, place=None):
    bucket, key = place or asked.place
    action = "s3:GetObjectVersion" if "versionId" in asked.request.args else "s3:GetObject"
    yield Need(action, _object(bucket, key))
    stored = s3_backends[ACCOUNT]["aws"].get_object(bucket, key)
    if not stored:  # only one who may list is told that a key is missing
        yield Need("s3:ListBucket", f"arn:aws:s3:::{bucket}")
    elif asked.request.method != "HEAD" or "x-amz-checksum-mode" in asked.request.headers:
        yield from _with_key(asked, stored.kms_key_id, "kms:Decrypt")


def _write(*key_actions):
    def needs(asked):
        headers, arn = asked.request.headers, _object(*asked.place)
        yield Need("s3:PutObject", arn)
        if "If-Match" in headers:
            yield Need("s3:GetObject", arn)
        if "x-amz-tagging" in headers:
            yield Need("s3:PutObjectTagging", arn)
        if "x-amz-acl" in headers:
            yield Need("s3:PutObjectAcl", arn)
        if source := headers.get("x-amz-copy-source"):
            yield from _read(asked, _split(unquote(source.partition("?")[0])))
        yield from _with_key(asked, _key_to_write_with(asked), *key_actions)

    return needs


def _key_to_write_with(asked):
    bucket = find_bucket(asked.place[0])
    if upload := bucket.multiparts.get(asked.request.args.get("uploadId")):
        named = upload.kms_key_id
    else:
        named = asked.request.headers.get(_KEY_HEADER)
    rule = (bucket.encryption or {}).get("Rule", {})
    return named or rule.get("ApplyServerSideEncryptionByDefault", {}).get("KMSMasterKeyID")


def _delete_objects(asked):
    """S3 would answer 200 and list the keys that it refused. Here the whole call is denied."""
    keys = ElementTree.fromstring(asked.body).findall("{*}Object/{*}Key")
    return [Need("s3:DeleteObject", _object(asked.place[0], key.text)) for key in keys]


_ON_THE_ACCOUNT = (
    "batch:DescribeComputeEnvironments",
    "batch:DescribeJobDefinitions",
    "batch:DescribeJobQueues",
    "batch:DescribeJobs",
    "batch:ListJobs",
    "ec2:DescribeAccountAttributes",
    "ec2:DescribeAddresses",
    "ec2:DescribeAvailabilityZones",
    "ec2:DescribeCapacityReservations",
    "ec2:DescribeInstances",
    "ec2:DescribeInstanceTypeOfferings",
    "ec2:DescribeInternetGateways",
    "ec2:DescribeNatGateways",
    "ec2:DescribeRouteTables",
    "ec2:DescribeSecurityGroups",
    "ec2:DescribeSubnets",
    "ec2:DescribeVpcEndpoints",
    "ec2:DescribeVpcs",
    "pricing:GetProducts",
)
_WRITE_WHOLE = _write("kms:GenerateDataKey")
_WRITE_IN_PARTS = _write("kms:GenerateDataKey", "kms:Decrypt")
_TABLE = {
    **dict.fromkeys(_ON_THE_ACCOUNT, _on(lambda asked: ["*"])),
    "batch:CancelJob": _stop_job,
    "batch:RegisterJobDefinition": _register_job_definition,
    "batch:SubmitJob": _submit_job,
    "batch:TerminateJob": _stop_job,
    "cloudformation:DescribeStacks": _on(_stack),
    "ecr:DescribeImages": _on(_repository),
    "ecs:DescribeTasks": _on(lambda asked: asked["tasks"]),
    "ecs:ExecuteCommand": _on(_cluster_and_task),
    "logs:DescribeLogStreams": _on(_log_stream),
    "logs:FilterLogEvents": _on(_log_stream),
    "logs:GetLogEvents": _on(_log_stream),
    "s3:AbortMultipartUpload": _on_object("s3:AbortMultipartUpload"),
    "s3:CompleteMultipartUpload": _WRITE_IN_PARTS,
    "s3:CopyObject": _WRITE_WHOLE,
    "s3:CreateMultipartUpload": _WRITE_IN_PARTS,
    "s3:DeleteObject": _on_object("s3:DeleteObject"),
    "s3:DeleteObjects": _delete_objects,
    "s3:GetObject": _read,
    "s3:HeadBucket": _on_bucket("s3:ListBucket"),
    "s3:HeadObject": _read,
    "s3:ListMultipartUploads": _on_bucket("s3:ListBucketMultipartUploads"),
    "s3:ListObjectsV2": _on_bucket("s3:ListBucket"),
    "s3:ListParts": _on_object("s3:ListMultipartUploadParts"),
    "s3:PutObject": _WRITE_WHOLE,
    "s3:UploadPart": _WRITE_IN_PARTS,
    "s3:UploadPartCopy": _WRITE_IN_PARTS,
    "secretsmanager:GetSecretValue": _get_secret_value,
    "servicequotas:GetAWSDefaultServiceQuota": _on(lambda asked: ["*"]),
    "servicequotas:GetServiceQuota": _on(_quota),
    "sns:Publish": _on(lambda asked: [asked["TopicArn"]]),
    "ssm:GetParameter": _on(_parameters),
    "ssm:GetParameters": _on(_parameters),
    "ssm:GetParametersByPath": _on(_parameters),
    "ssm:StartSession": _on(_session),
    "sts:GetCallerIdentity": lambda asked: [],  # no policy can deny it
}
OPERATIONS = tuple(_TABLE)
