import json
import re
from pathlib import Path

import pytest
from sample_configs import OWN, STARTER, WHOLE_CATALOG, WITH_LUSTRE, WITH_SHELL
from synthesis import build, load_cdk, needs_cdk, synthesize

pytestmark = needs_cdk

IGNORED_BY_CFN_LINT = {
    "W3005": "CDK adds a DependsOn beside a Ref, which is redundant and harmless.",
    "W3010": "Capacity and reservations are in one zone, so the config names it.",
}

# A pattern of the construct's path, one of the finding, and why it is acceptable.
ACKNOWLEDGED = [
    ("/Bucket/", "S1", "Access logs need a second bucket, billed per request of every job."),
    ("/Vpc", "VPC7", "Flow logs are billed by volume, and do not show EFA traffic."),
    (
        "/HostRole/",
        r"IAM4.*/AmazonEC2ContainerServiceforEC2Role\]",
        "Batch documents this policy for its hosts, and jobs cannot reach the host's role.",
    ),
    (
        "/HostRole/",
        r"IAM5.*:parameter/batchgang/research/fleets/\*\]",
        "All fleets share the role, and each host reads its image's name.",
    ),
    (
        "/(JobRole|SubmitterPolicy|Notifier)/",
        r"IAM5.*:s3:::[^*]+/\*\]",
        "The objects under a named bucket or prefix are not known in advance.",
    ),
    (
        "/SubmitterPolicy/",
        r"IAM5.*:job-(queue|definition)/batchgang(-image)?_research_\*\]",
        "The prefix is this cluster's alone, and covers every fleet and revision.",
    ),
    ("/SubmitterPolicy/", r"IAM5.*:job/\*\]", "A job's ARN is random; a tag narrows these."),
    (
        "/SubmitterPolicy/",
        r"IAM5.*:(parameter/batchgang/research/|log-group:<\w+>:)\*\]",
        "Reading this cluster's own parameters and log streams.",
    ),
    ("/SubmitterPolicy/", r"IAM5\[Resource::\*\]", "Read-only calls about the whole account."),
    (
        "/ContainerImageBuild",
        r"IAM4.*PublicReadOnly\]|IAM5.*(codebuild|s3:|Resource::\*)",
        "CDK's grants for the build's own logs, its source in the assets bucket, and ECR logins.",
    ),
    (
        "/(JobRole|Notifier)/",
        r"IAM5\[Resource::\*\]",
        "DescribeCapacityReservations and DescribeJobs take no resource.",
    ),
    ("/Notifier/", r"IAM5.*/jobs/\*/(job|submission|report).json\]", "Three files of each job."),
    ("/Notifier/", "L1", "A fixed runtime, so that a deploy never moves it to an untested one."),
    ("/ContainerImageBuild", "CB4", "The project has no artifacts to encrypt."),
    (
        "/DeployTimeBuildCustomResourceHandler",
        r"IAM4.*/AWSLambdaBasicExecutionRole\]|L1",
        "The build library sets its function's logging policy and runtime.",
    ),
]


def test_cfn_lint_finds_nothing():
    from cfnlint.api import ManualArgs, lint

    config = ManualArgs(regions=["us-east-1"], ignore_checks=list(IGNORED_BY_CFN_LINT))
    templates = [
        *synthesize(STARTER).templates,
        *synthesize(OWN).templates,
        synthesize(WITH_SHELL).cluster,
    ]
    templates += [synthesize(each).cluster for each in (WITH_LUSTRE, WHOLE_CATALOG)]
    assert [
        match for each in templates for match in lint(each.file.read_text(), config=config)
    ] == []
    misspelt = templates[0].file.read_text().replace("RetentionInDays", "RetentionDays")
    assert lint(misspelt, config=config)


def with_nag(data):
    app, _ = build(data)
    from cdk_nag import AwsSolutionsChecks

    load_cdk().Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    return app


def nag_findings(data):
    app = with_nag(data)
    with pytest.raises(RuntimeError):
        app.synth()
    (report,) = json.loads(Path(app.outdir, "validation-report.json").read_bytes())["pluginReports"]
    return [
        (construct["constructPath"], violation["ruleName"])
        for violation in report["violations"]
        for construct in violation["violatingConstructs"]
    ]


def test_cdk_nag_passes_with_a_reason_for_each_acknowledgement():
    cdk, used = load_cdk(), set()
    for data in (STARTER, OWN):
        app = with_nag(data)
        for path, rule in nag_findings(data):
            construct = app
            for id in path.split("/"):
                construct = construct.node.find_child(id)
            for where, finding, reason in ACKNOWLEDGED:
                if re.search(where, path) and re.match(f"AwsSolutions-({finding})", rule):
                    acknowledgment = cdk.Acknowledgment(id=f"AwsSolutions::{rule}", reason=reason)
                    cdk.Validations.of(construct).acknowledge(acknowledgment)
                    used.add(reason)
        app.synth()  # raises at any finding that is left
    assert used == {reason for _, _, reason in ACKNOWLEDGED}
