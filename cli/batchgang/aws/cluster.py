"""Finds a deployed cluster by the description that its stacks publish in SSM."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import boto3
from botocore.exceptions import ClientError

from batchgang.aws.errors import AwsError, aws_errors, explain, is_denied
from batchgang.aws.session import Aws
from batchgang_infra.config.load import FILE_NAME, Project, find_config, load_config
from batchgang_infra.model.schema import ClusterConfig
from batchgang_infra.names import (
    CLUSTER_VARIABLE,
    CODE_PREFIX,
    DESCRIPTION_VERSION,
    JOBS_PREFIX,
    Names,
)
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.fleet import KEEP

_PARAMETERS_PER_CALL = 10


class NotDeployedError(ConfigError):
    """The account has no such cluster in this region."""


@dataclass(frozen=True)
class FleetInfo:
    name: str
    queue: str
    job_definition: str
    compute_environment: str  # its ARN
    image: str
    instance_type: str
    max_nodes: int
    vcpus: int  # per node, as are the next three
    gpus: int
    efas: int
    network_gbit_s: float
    zone: str
    subnet: str
    reservation: str | None = None
    # The first release described none of these.
    # Its image's: some of FEATURES, or UNKNOWN_FEATURES. From JSON it is a list, which has no hash.
    features: Sequence[str] | str = field(default=(), hash=False)
    disk_bytes: int | None = None
    has_nvme: bool = False
    environment_kind: str | None = None
    hosts: str | None = None  # a fingerprint of their settings
    bad_hosts: str = KEEP
    torch: str | None = None  # its image's version, if batchgang chose that
    timeout_s: int | None = None  # of a job that names none
    max_timeout_s: int | None = None


@dataclass(frozen=True)
class Cluster:
    name: str
    region: str
    fleets: Mapping[str, FleetInfo]
    bucket: str
    log_group: str
    shared: str
    vpc: str
    security_group: str
    job_role: str
    submitter_policy: str
    file_system: str | None = None
    default_security_group: str | None = None
    access_pages: int | None = None  # how many parameters list [access]; None if none does
    lists_secrets: bool = False  # on those pages
    given: Sequence[str] = field(default=(), hash=False)  # the fields that the config named
    nat_zone: str | None = None
    shell_policy: str | None = None  # None if it allows no shell
    notifies: bool = False

    @property
    def queues(self) -> list[str]:
        return [fleet.queue for fleet in self.fleets.values()]

    def fleet(self, name: str | None) -> FleetInfo:
        """A cluster's only fleet needs no name."""
        if name is None and len(self.fleets) == 1:
            return next(iter(self.fleets.values()))
        if name is None or name not in self.fleets:
            problem = "needs --fleet" if name is None else f"has no fleet {name!r}"
            listed = ", ".join(f"{f.name} ({f.instance_type})" for f in self.fleets.values())
            raise ConfigError(f"cluster {self.name} {problem}: its fleets are {listed}")
        return self.fleets[name]


@dataclass(frozen=True)
class Target:
    """The cluster that a command is about, deployed or not."""

    name: str
    region: str
    project: Project | None  # the local config, where it describes this cluster
    config_error: ConfigError | None  # why the local config was passed over

    @property
    def config(self) -> ClusterConfig | None:
        return self.project.config if self.project else None


Described = TypeVar("Described", Cluster, FleetInfo)


@aws_errors()
def open_cluster(
    name: str | None = None, region: str | None = None, session: boto3.Session | None = None
) -> tuple[Aws, Cluster]:
    session = session or boto3.Session()
    target = find_target(name, region, session)
    aws = Aws(target.region, session)
    try:
        return aws, read_cluster(aws, target.name)
    except ClientError as error:
        if not is_denied(error):
            raise
        # A submitter's policy covers one cluster, so to them a mistyped name is a denial.
        or_else = f"or correct --cluster and --region: this is {target.name} in {target.region}"
        raise AwsError(f"{explain(error)}, {or_else}") from error


def find_target(name: str | None, region: str | None, session: boto3.Session) -> Target:
    """Flags win over BATCHGANG_CLUSTER, that over the config, and that over AWS's own region."""
    name = (name or os.environ.get(CLUSTER_VARIABLE, "")).strip().lower()
    project, config_error = _local_config(name)
    config = project.config if project else None
    name = name or (config.name if config else "")
    if not re.fullmatch("[a-z0-9-]{1,32}", name):
        raise ConfigError(f"{name[:80]!r} is not a cluster's name: up to 32 letters, digits and -")
    region = region or (config.region if config else os.environ.get("AWS_REGION"))
    region = (region or session.region_name or "").strip().lower()
    if not region:
        raise ConfigError("no AWS region is set: pass --region, or set AWS_REGION")
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        raise ConfigError(f"{region[:80]!r} is not a region like us-east-1")
    return Target(name, region, project, config_error)


def _local_config(wanted: str) -> tuple[Project | None, ConfigError | None]:
    if not (path := find_config()).exists():
        if wanted:
            return None, None
        raise ConfigError(
            f"no cluster is named, as there is no {path}: pass --cluster, "
            f"set {CLUSTER_VARIABLE}, or make a {FILE_NAME} with `batchgang init`"
        )
    try:
        project = load_config(path)
    except ConfigError as error:
        if wanted:  # a config that is being edited must not keep anyone from cancelling a job
            return None, error
        raise
    return project if wanted in ("", project.config.name) else None, None


def read_cluster(aws: Aws, name: str) -> Cluster:
    names = Names(name)
    found = _read_parameters(aws, [names.parameter("cluster")])
    if not found:
        raise NotDeployedError(
            f"no cluster {name} is deployed in {aws.region} in this account: "
            "run `cdk deploy --all`, or pass --cluster and --region"
        )
    facts = found[names.parameter("cluster")]
    paths = {fleet: names.parameter(f"fleets/{fleet}") for fleet in facts.get("fleets", [])}
    found = _read_parameters(aws, list(paths.values()))
    fleets = {
        fleet: _described(FleetInfo, {**found[path], "name": fleet})
        for fleet, path in paths.items()
        if path in found  # a deploy may just be removing it
    }
    return _described(Cluster, {**facts, "fleets": fleets})


def readable_locations(aws: Aws, cluster: Cluster) -> list[str] | None:
    """Each `bucket` or `bucket/prefix` that jobs may read. None if the description does not say."""
    listed = _access_list(aws, cluster, "readable")
    own = [f"{cluster.bucket}/{prefix}".rstrip("/") for prefix in (CODE_PREFIX, JOBS_PREFIX)]
    return None if listed is None else [*own, *listed]


def readable_secrets(aws: Aws, cluster: Cluster) -> list[str] | None:
    """The names and ARNs under [access]. None if the description does not say."""
    return _access_list(aws, cluster, "secrets") if cluster.lists_secrets else None


def _access_list(aws: Aws, cluster: Cluster, key: str) -> list[str] | None:
    if cluster.access_pages is None:
        return None
    paths = [Names(cluster.name).parameter(f"access/{n}") for n in range(cluster.access_pages)]
    pages = _read_parameters(aws, paths).values()
    if len(pages) < len(paths):  # a deploy is changing them
        return None
    return [entry for page in pages for entry in page.get(key, [])]


def _read_parameters(aws: Aws, paths: list[str]) -> dict[str, dict[str, Any]]:
    found = {}
    for start in range(0, len(paths), _PARAMETERS_PER_CALL):
        answer = aws.ssm.get_parameters(Names=paths[start : start + _PARAMETERS_PER_CALL])
        for parameter in answer["Parameters"]:
            found[parameter["Name"]] = _parse(parameter["Name"], parameter["Value"])
    return found


def _parse(path: str, text: str) -> dict[str, Any]:
    try:
        facts = dict(json.loads(text))
        version = int(facts["version"])
    except (ValueError, TypeError, KeyError):
        raise ConfigError(f"the SSM parameter {path} is not a cluster's description") from None
    if version != DESCRIPTION_VERSION:
        fix = "upgrade batchgang" if version > DESCRIPTION_VERSION else "run `cdk deploy --all`"
        raise ConfigError(
            f"the cluster's description is version {version}, "
            f"and this batchgang reads {DESCRIPTION_VERSION}: {fix}"
        )
    return facts


def _described(kind: type[Described], facts: Mapping[str, Any]) -> Described:
    """Facts that a later batchgang adds are passed over."""
    try:
        return kind(**{each.name: facts[each.name] for each in fields(kind) if each.name in facts})
    except TypeError:
        raise ConfigError(
            "the cluster's description in SSM is incomplete: run `cdk deploy --all`"
        ) from None
