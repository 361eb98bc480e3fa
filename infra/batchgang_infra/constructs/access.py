"""Who may do what: the hosts, the jobs, the notifier, and the people who submit them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from aws_cdk import Annotations, Aws, Fn
from aws_cdk import aws_iam as iam
from constructs import Construct

from batchgang_infra.constructs.storage import Stores
from batchgang_infra.image_context import ecr_parts, repository_arn
from batchgang_infra.model.schema import ClusterConfig
from batchgang_infra.names import (
    CLUSTER_TAG,
    CODE_PREFIX,
    JOBS_PREFIX,
    NOTICES_PREFIX,
    PORT_DOCUMENT,
    Names,
)

_READ = ["s3:GetObject"]
_WRITE = ["s3:PutObject", "s3:AbortMultipartUpload", "s3:ListMultipartUploadParts"]
_EDIT = [*_READ, *_WRITE, "s3:DeleteObject"]
_USE_KEY = ["kms:Decrypt", "kms:GenerateDataKey"]
_ECS_EXEC_AGENT = [
    f"ssmmessages:{verb}{kind}Channel"
    for verb in ("Create", "Open")
    for kind in ("Control", "Data")
]
# IAM allows a policy 6,144 characters. The submitter's other statements leave this many.
_ROOM_FOR_LISTS = 2200
# Read-only calls about the whole account, which watching a job and `batchgang doctor` need.
_LOOK_AROUND = [
    "batch:DescribeComputeEnvironments",
    "batch:DescribeJobDefinitions",
    "batch:DescribeJobQueues",
    "batch:DescribeJobs",
    "batch:ListJobs",
    "ec2:DescribeCapacityReservations",
    "ec2:DescribeInstances",
    "ec2:DescribeInstanceTypeOfferings",
    "ec2:DescribeRouteTables",
    "ec2:DescribeSecurityGroups",
    "ec2:DescribeSubnets",
    "ec2:DescribeVpcEndpoints",
    "pricing:GetProducts",
    "servicequotas:GetAWSDefaultServiceQuota",
    "servicequotas:GetServiceQuota",
]


class Access(Construct):
    def __init__(self, scope: Construct, id: str, *, config: ClusterConfig, stores: Stores) -> None:
        super().__init__(scope, id)
        # With no execution role, the host pulls images and writes logs under this policy.
        policies = ["service-role/AmazonEC2ContainerServiceforEC2Role"]
        if config.access.host_shell:
            policies.append("AmazonSSMManagedInstanceCore")
        self.host_role = iam.Role(
            self,
            "HostRole",
            assumed_by=iam.ServicePrincipal("ec2.amazonaws.com"),
            managed_policies=[iam.ManagedPolicy.from_aws_managed_policy_name(n) for n in policies],
        )
        fleets = _arn("ssm", f"parameter{Names(config.name).parameter('fleets/*')}")
        self.host_role.add_to_principal_policy(_allow(["ssm:GetParameter"], [fleets]))
        self.host_profile = iam.InstanceProfile(self, "HostProfile", role=self.host_role)

        own_account = {"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
        self.job_role = iam.Role(
            self,
            "JobRole",
            assumed_by=iam.ServicePrincipal("ecs-tasks.amazonaws.com", conditions=own_account),
        )
        for statement in _job_rights(config, stores):
            self.job_role.add_to_principal_policy(statement)

        listable, left_out = _buckets_to_list(config)
        if left_out:
            Annotations.of(self).add_warning_v2(
                "batchgang:listing",
                f"The submitter policy has no room for s3:ListBucket on {', '.join(left_out)}. "
                "Without it, `submit` cannot check --data from there before the job starts.",
            )
        self.submitter_policy = iam.ManagedPolicy(
            self,
            "SubmitterPolicy",
            description="Submit, watch and cancel the jobs of one batchgang cluster",
            statements=_submitter_rights(config, stores, self.job_role.role_arn, listable),
        )


def shell_policy(scope: Construct, environments: Sequence[str]) -> iam.ManagedPolicy:
    """Apart from the submitters' policy, as a shell can read the secrets of anyone's job.

    `environments` are the ARNs of the fleets' compute environments. Batch names the ECS cluster
    of each after it, as AWSBatch-NAME-UUID or NAME_Batch_UUID.
    """
    names = [Fn.select(1, Fn.split("/", each)) for each in environments]
    clusters_and_tasks = [_arn("ecs", f"*/*{name}*") for name in names]
    document = f"arn:{Aws.PARTITION}:ssm:{Aws.REGION}::document/{PORT_DOCUMENT}"
    return iam.ManagedPolicy(
        scope,
        "ShellPolicy",
        description="Reach the running nodes of one batchgang cluster: shell, exec and forward",
        statements=[
            _allow(
                ["ecs:DescribeTasks", "ecs:ExecuteCommand", "ssm:StartSession"], clusters_and_tasks
            ),
            _allow(["ssm:StartSession"], [document]),
            _allow(["ssmmessages:OpenDataChannel"], ["*"]),  # it also takes the session's token
        ],
    )


def notifier_rights(
    config: ClusterConfig, stores: Stores, topics: Sequence[str]
) -> list[iam.PolicyStatement]:
    """For the function that tells of a job's end. It reads no outputs and no code."""
    bucket = f"arn:{Aws.PARTITION}:s3:::{stores.bucket}"
    records = "job", "submission", "report"
    rights = [
        _allow(["batch:DescribeJobs"], ["*"]),
        _allow(_READ, [f"{bucket}/{JOBS_PREFIX}*/{name}.json" for name in records]),
        _allow([*_READ, "s3:PutObject"], [f"{bucket}/{NOTICES_PREFIX}*"]),
        _allow(["s3:ListBucket"], [bucket]),
        _allow(["sns:Publish"], topics),
    ]
    if config.access.kms_keys:  # one may be the bucket's, or the topic's
        through = {"StringLike": {"kms:ViaService": ["s3.*", "sns.*"]}}
        rights.append(_allow(_USE_KEY, config.access.kms_keys, through))
    return rights


def _job_rights(config: ClusterConfig, stores: Stores) -> list[iam.PolicyStatement]:
    access = config.access
    rights = _in_s3([f"{stores.bucket}/{CODE_PREFIX}", *access.read_buckets], _READ)
    rights += _in_s3([f"{stores.bucket}/{JOBS_PREFIX}", *access.write_buckets], _EDIT)
    # To discard the parts that a killed upload has left, which bill until then.
    own_bucket = f"arn:{Aws.PARTITION}:s3:::{stores.bucket}"
    rights.append(_allow(["s3:ListBucketMultipartUploads"], [own_bucket]))
    if access.secrets:
        # Secrets Manager ends an ARN with six random characters.
        arns = [
            name if name.startswith("arn:") else _arn("secretsmanager", f"secret:{name}-??????")
            for name in access.secrets
        ]
        rights.append(_allow(["secretsmanager:GetSecretValue"], arns))
    if access.shell:  # these actions know no resources
        rights.append(_allow(_ECS_EXEC_AGENT, ["*"]))
    if any(fleet.capacity_block for fleet in config.fleets.values()):  # to learn when it ends
        rights.append(_allow(["ec2:DescribeCapacityReservations"], ["*"]))
    if access.kms_keys:
        rights.append(_allow(_USE_KEY, access.kms_keys))
    if config.shared.type == "efs":
        actions = [f"elasticfilesystem:Client{each}" for each in ("Mount", "Write", "RootAccess")]
        rights.append(
            _allow(actions, [_arn("elasticfilesystem", f"file-system/{stores.file_system}")])
        )
    return rights


def _submitter_rights(
    config: ClusterConfig, stores: Stores, job_role: str, listable: Sequence[str]
) -> list[iam.PolicyStatement]:
    names = Names(config.name)
    jobs = _arn("batch", "job/*")
    description = _arn("ssm", f"parameter{names.parameter('')}")
    own_definitions = _arn("batch", f"job-definition/{names.own_job_definition('*')}")
    fleets = [
        _arn("batch", f"{kind}/{names.fleet('*')}") for kind in ("job-queue", "job-definition")
    ]
    rights = [
        # A job's ARN does not show its queue, so a tag marks the jobs that may be cancelled.
        _allow(
            ["batch:SubmitJob", "batch:TagResource"],
            [jobs, own_definitions, *fleets],
            {"StringEquals": {f"aws:RequestTag/{CLUSTER_TAG}": config.name}},
        ),
        _allow(
            ["batch:CancelJob", "batch:TerminateJob"],
            [jobs],
            {"StringEquals": {f"aws:ResourceTag/{CLUSTER_TAG}": config.name}},
        ),
        _allow(
            ["batch:RegisterJobDefinition"],
            [own_definitions],
            {"BoolIfExists": {"batch:Privileged": "false"}},
        ),
        _allow(["iam:PassRole"], [job_role]),
        _allow(_LOOK_AROUND, ["*"]),
        _allow(
            ["ssm:GetParameter", "ssm:GetParameters", "ssm:GetParametersByPath"],
            [description.removesuffix("/"), f"{description}*"],
        ),
        _allow(
            ["logs:DescribeLogStreams", "logs:FilterLogEvents", "logs:GetLogEvents"],
            [_arn("logs", f"log-group:{stores.log_group}:*")],
        ),
        _allow(["ssm:GetParameters"], [_arn("ssm", "parameter/cdk-bootstrap/hnb659fds/version")]),
        _allow(
            ["ecr:DescribeImages"],
            [_arn("ecr", f"repository/{names.repository}"), *_prebuilt_repositories(config)],
        ),
        *_in_s3([f"{stores.bucket}/{each}" for each in (CODE_PREFIX, JOBS_PREFIX)], _READ + _WRITE),
    ]
    if config.storage.bucket and config.access.kms_keys:  # one may be that bucket's
        through_s3 = {"StringLike": {"kms:ViaService": "s3.*"}}
        rights.append(_allow(_USE_KEY, config.access.kms_keys, through_s3))
    if listable:  # to check --data; the objects themselves stay closed to submitters
        arns = [f"arn:{Aws.PARTITION}:s3:::{bucket}" for bucket in listable]
        rights.append(_allow(["s3:ListBucket"], arns))
    return rights


def _prebuilt_repositories(config: ClusterConfig) -> list[str]:
    found = (ecr_parts(image.uri or "") for _, image in config.images)
    return list(dict.fromkeys(repository_arn(Aws.PARTITION, each) for each in found if each))


def _buckets_to_list(config: ClusterConfig) -> tuple[list[str], list[str]]:
    """Those of [access] that fit in the submitter's policy, and the rest."""
    buckets = list(dict.fromkeys(each.partition("/")[0] for each in config.access.readable))
    keys = config.access.kms_keys if config.storage.bucket else []
    room = _ROOM_FOR_LISTS - sum(len(f'"{key}",') for key in keys)
    room -= sum(len(f'"{arn}",') for arn in _prebuilt_repositories(config))
    lengths = accumulate(len(f'"arn:aws-us-gov:s3:::{bucket}",') for bucket in buckets)
    fitting = sum(length <= room for length in lengths)
    return buckets[:fitting], buckets[fitting:]


def _in_s3(locations: Sequence[str], actions: Sequence[str]) -> list[iam.PolicyStatement]:
    """Each location is a bucket or bucket/prefix."""
    if not locations:
        return []
    arns = [f"arn:{Aws.PARTITION}:s3:::{each.rstrip('/')}" for each in locations]
    # Whole buckets: without the right to list one, S3 answers "denied" for a missing key.
    buckets = dict.fromkeys(arn.partition("/")[0] for arn in arns)
    return [_allow(actions, [f"{arn}/*" for arn in arns]), _allow(["s3:ListBucket"], [*buckets])]


def _allow(
    actions: Sequence[str], resources: Sequence[str], conditions: Mapping[str, Any] | None = None
) -> iam.PolicyStatement:
    return iam.PolicyStatement(actions=actions, resources=resources, conditions=conditions)


def _arn(service: str, resource: str) -> str:
    return f"arn:{Aws.PARTITION}:{service}:{Aws.REGION}:{Aws.ACCOUNT_ID}:{resource}"
