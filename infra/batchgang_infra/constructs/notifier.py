"""Tells people when a job has ended or is blocked: Batch's events, a function and SNS."""

import hashlib
import tempfile
import zipfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sns as sns
from constructs import Construct

from batchgang_infra.constructs.access import notifier_rights
from batchgang_infra.constructs.storage import Stores
from batchgang_infra.image_context import read_tree
from batchgang_infra.model.schema import ClusterConfig
from batchgang_infra.names import CLUSTER_VARIABLE, TOPICS_VARIABLE

# The function is the command's own code, so that it gives the verdict that `status` gives.
_PACKAGES = ("batchgang", "batchgang_infra", "batchgang_runtime")
_HANDLER = "batchgang.notify.handler.handle"


class Notifier(Construct):
    """`queues` are ARNs. `topic` is the one that is made for the config's e-mail addresses."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        config: ClusterConfig,
        stores: Stores,
        queues: Sequence[str],
    ) -> None:
        super().__init__(scope, id)
        self.topic = self._mailing_list(config.notices.emails) if config.notices.emails else None
        own = self.topic.topic_arn if self.topic else None
        topics = list(filter(None, [own, config.notices.topic]))
        log_group = logs.LogGroup(
            self,
            "Logs",
            retention=logs.RetentionDays.ONE_MONTH,
            removal_policy=RemovalPolicy.DESTROY,
        )
        role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        log_group.grant_write(role)
        for statement in notifier_rights(config, stores, topics):
            role.add_to_principal_policy(statement)
        with tempfile.TemporaryDirectory() as scratch:
            self.function = lambda_.Function(
                self,
                "Function",
                runtime=lambda_.Runtime.PYTHON_3_13,
                handler=_HANDLER,
                code=lambda_.Code.from_asset(str(_pack_code(Path(scratch, "notifier.zip")))),
                role=role,
                log_group=log_group,
                memory_size=512,
                timeout=Duration.minutes(3),
                environment={
                    CLUSTER_VARIABLE: config.name,
                    "BATCHGANG_BUCKET": stores.bucket,
                    TOPICS_VARIABLE: " ".join(topics),
                },
            )
        self._call_on("Ended", "Batch Job State Change", queues, status=["SUCCEEDED", "FAILED"])
        self._call_on("Blocked", "Batch Job Queue Blocked", queues)

    def _mailing_list(self, emails: Sequence[str]) -> sns.Topic:
        topic = sns.Topic(self, "Topic", display_name="batchgang", enforce_ssl=True)
        for email in dict.fromkeys(each.lower() for each in emails):
            # Named for the address, so that a change to the list asks nobody else to confirm again.
            sns.CfnSubscription(
                self,
                f"Email{hashlib.sha256(email.encode()).hexdigest()[:12]}",
                topic_arn=topic.topic_arn,
                protocol="email",
                endpoint=email,
            )
        return topic

    def _call_on(self, id: str, kind: str, queues: Sequence[str], **detail: list[str]) -> None:
        pattern = {
            "source": ["aws.batch"],
            "detail-type": [kind],
            "detail": {"jobQueue": list(queues), **detail},
        }
        target = events.CfnRule.TargetProperty(id="notifier", arn=self.function.function_arn)
        rule = events.CfnRule(self, id, event_pattern=pattern, targets=[target])
        self.function.add_permission(
            id, principal=iam.ServicePrincipal("events.amazonaws.com"), source_arn=rule.attr_arn
        )


def _pack_code(file: Path) -> Path:
    """With fixed times and modes, so that only a change to the code changes the function."""
    with zipfile.ZipFile(file, "w") as archive:
        for package in _PACKAGES:
            spec = find_spec(package)
            assert spec and spec.origin
            for path, data in read_tree(Path(spec.origin).parent, package).items():
                if path.endswith(".py"):
                    member = zipfile.ZipInfo(path)
                    member.external_attr = 0o100644 << 16
                    archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return file
