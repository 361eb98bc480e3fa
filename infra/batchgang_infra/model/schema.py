"""What `batchgang.toml` may hold. `config/rules.py` checks the keys against each other."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from batchgang_infra.model.catalog import InstanceType, catalog
from batchgang_infra.model.fields import Section, Time, Word, aws_id, shaped
from batchgang_infra.names import TAG_TEXT
from batchgang_runtime.model.options import MOST_NODES

# The only periods that CloudWatch Logs accepts.
LogRetentionDays = Literal[
    1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922,
    3288, 3653,
]  # fmt: skip

_ARN = r"arn:aws[a-z-]*:{service}:[a-z0-9-]*:(\d{{12}}|aws):{resource}"
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
S3_PREFIX = r"[\w./=+@ -]+"

ClusterName = Annotated[
    str,
    Word,
    shaped(
        r"[a-z]([a-z0-9]|-(?=[a-z0-9])){0,31}",
        "a name like team-2: up to 32 of a-z, 0-9 and single inner hyphens, with a letter first",
    ),
]
FleetName = Annotated[
    str, shaped(r"[A-Za-z0-9][\w-]{0,31}", "a name like gpu_2: up to 32 of A-Z, a-z, 0-9, - and _")
]
TypeName = Annotated[str, Word, shaped(r"[a-z0-9. -]{1,40}", "an instance type like p5.48xlarge")]
Place = Annotated[str, Word]
SecurityGroupId = Annotated[str, aws_id("sg")]
ImageUri = Annotated[
    str, shaped(r"[a-zA-Z0-9][\w./:@-]{0,254}", "an image name like registry/repository:tag")
]
S3Location = Annotated[
    str,
    AfterValidator(lambda text: text.removeprefix("s3://").rstrip("/")),
    shaped(rf"{_BUCKET}(/{S3_PREFIX})?", "a bucket or bucket/prefix"),
]


class FleetConfig(Section):
    instance_type: TypeName
    max_nodes: int = Field(ge=1, le=MOST_NODES)
    zone: Place | None = None
    efa: bool | None = None  # None: wherever the type has it
    min_bandwidth: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    idle_timeout: Annotated[float, Time] | None = None
    timeout: Annotated[float, Time] | None = Field(default=None, ge=60)  # Batch's least
    max_timeout: Annotated[float, Time] | None = Field(default=None, ge=60)
    bad_hosts: Annotated[Literal["terminate", "reboot", "keep"], Word] = "keep"
    iommu: Annotated[Literal["host", "passthrough", "off"], Word] = "host"
    keep_warm_minutes: int | None = Field(default=None, ge=0, le=10080)
    capacity_wait_minutes: int = Field(default=240, ge=10, le=1440)
    root_disk_gib: int = Field(default=300, ge=30, le=16384)
    ami: Annotated[str, aws_id("ami")] | None = None
    user_data: str | None = None
    host_setup: int | None = Field(default=None, ge=1, le=2)
    capacity_block: Annotated[str, aws_id("cr")] | None = None
    capacity_reservation: (
        Annotated[
            str,
            shaped(
                r"cr-[0-9a-f]{8,40}|"
                + _ARN.format(service="resource-groups", resource=r"group/[\w./-]+"),
                "an id like cr-0123456789abcdef0, or a resource group's ARN",
            ),
        ]
        | None
    ) = None
    placement_group: Annotated[str, shaped(r"[\w .-]{1,255}", "a group's name")] | None = None


class NetworkConfig(Section):
    cidr: (
        Annotated[
            str,
            shaped(
                r"(10\.(1?[1-9]?\d|10\d|2[0-4]\d|25[0-5])|172\.(1[689]|2\d|3[01])|192\.168)\.0\.0/16",
                "a private /16 like 10.42.0.0/16 (172.17 is Docker's)",
            ),
        ]
        | None
    ) = None
    vpc_id: Annotated[str, aws_id("vpc")] | None = None
    subnets: dict[Place, Annotated[str, aws_id("subnet")]] = Field(default_factory=dict)
    default_security_group: SecurityGroupId | None = None


class StorageConfig(Section):
    bucket: Annotated[str, shaped(_BUCKET, "a bucket's name")] | None = None
    log_retention_days: LogRetentionDays = 90


class SharedConfig(Section):
    type: Annotated[Literal["efs", "lustre", "none"], Word] = "efs"
    id: Annotated[str, aws_id("fs")] | None = None
    mount_name: Annotated[str, shaped(r"[\w-]{1,8}", "a mount name like abcd1234")] | None = None
    security_group: SecurityGroupId | None = None
    create_mount_targets: bool | None = None


class AccessConfig(Section):
    read_buckets: list[S3Location] = Field(default_factory=list)
    write_buckets: list[S3Location] = Field(default_factory=list)
    secrets: list[
        Annotated[
            str,
            shaped(
                r"[\w/+=.@!-]{1,512}|"  # AWS's own have a !, as in rds!db-1
                + _ARN.format(service="secretsmanager", resource=r"secret:[\w/+=.@!-]+"),
                "a secret's name or ARN",
            ),
        ]
    ] = Field(default_factory=list)
    kms_keys: list[
        Annotated[str, shaped(_ARN.format(service="kms", resource=r"key/[\w-]+"), "a key's ARN")]
    ] = Field(default_factory=list)
    shell: bool = False
    host_shell: bool = False
    permissions_boundary: (
        Annotated[
            str,
            shaped(
                r"[\w+=,.@/-]+|" + _ARN.format(service="iam", resource=r"policy/[\w+=,.@/-]+"),
                "a managed policy's name or ARN",
            ),
        ]
        | None
    ) = None

    @property
    def readable(self) -> list[str]:
        return list(dict.fromkeys([*self.read_buckets, *self.write_buckets]))


class NoticesConfig(Section):
    emails: list[
        Annotated[str, shaped(r"[\w.+'-]{1,64}@[\w-]+(\.[\w-]+)+", "one e-mail address")]
    ] = Field(default_factory=list, max_length=50)
    topic: (
        Annotated[
            str,
            shaped(_ARN.format(service="sns", resource=r"[\w-]{1,256}"), "a standard topic's ARN"),
        ]
        | None
    ) = None


class ImageConfig(Section):
    requirements: str | None = None
    apt: list[
        Annotated[str, shaped(r"[a-z0-9][a-z0-9+.-]+(=[\w+.:~-]+)?", "one apt package's name")]
    ] = Field(default_factory=list)
    base: ImageUri | None = None
    nvcc: bool = False
    uri: ImageUri | None = None


class ImagesConfig(Section):
    gpu: ImageConfig = ImageConfig()
    cpu: ImageConfig = ImageConfig()


class ClusterConfig(Section):
    """Make one with `load_config` or `parse_config`, which also apply the rules."""

    name: ClusterName
    region: Place
    zone: Place
    fleets: dict[FleetName, FleetConfig] = Field(min_length=1)
    network: NetworkConfig = NetworkConfig()
    storage: StorageConfig = StorageConfig()
    shared: SharedConfig = SharedConfig()
    access: AccessConfig = AccessConfig()
    notices: NoticesConfig = NoticesConfig()
    images: ImagesConfig = ImagesConfig()
    instance_types: dict[TypeName, InstanceType] = Field(default_factory=dict)
    tags: dict[
        Annotated[
            str,
            shaped(
                rf"(?i)(?!aws:|batchgang:){TAG_TEXT}{{1,128}}",
                "a tag key of letters, digits, spaces and _.:/=+@- outside aws: and batchgang:",
            ),
        ],
        Annotated[str, shaped(rf"{TAG_TEXT}{{1,256}}", "text of letters, digits and _ .:/=+@-")],
    ] = Field(default_factory=dict, max_length=30)

    @property
    def known_types(self) -> dict[str, InstanceType]:
        return {**catalog(), **self.instance_types}
