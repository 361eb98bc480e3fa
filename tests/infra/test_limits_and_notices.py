"""What a fleet's time limits, its Capacity Block and [notices] put in the templates."""

import json

from sample_configs import BLOCK, OWN, STARTER, TOPIC
from synthesis import needs_cdk, synthesize

pytestmark = needs_cdk


def rights(template, under):
    [policy] = template.all("IAM::Policy", under)
    return json.dumps(policy["PolicyDocument"])


def test_the_starter_limits_every_job_and_an_older_config_none():
    starter, own = (synthesize(each).cluster for each in (STARTER, OWN))
    limits = [each["Timeout"] for each in starter.all("Batch::JobDefinition")]
    assert limits == [{"AttemptDurationSeconds": 24 * 3600}] * 2
    limited = [each["Timeout"] for each in own.all("Batch::JobDefinition") if "Timeout" in each]
    assert limited == [{"AttemptDurationSeconds": 7200}]  # the one fleet with max_timeout


def test_only_a_cluster_with_a_block_lets_its_jobs_ask_when_that_ends():
    starter, own = (synthesize(each).cluster for each in (STARTER, OWN))
    assert "DescribeCapacityReservations" in rights(own, "JobRole")
    assert "ec2:" not in rights(starter, "JobRole")
    nodes = [json.dumps(each["NodeProperties"]) for each in own.all("Batch::JobDefinition")]
    assert [BLOCK in each for each in nodes if "BATCHGANG_CAPACITY_BLOCK" in each] == [True]


def test_notices_go_to_each_address_once_and_to_the_users_topic():
    own = synthesize(OWN).cluster
    addresses = [each["Endpoint"] for each in own.all("SNS::Subscription")]
    assert sorted(addresses) == ["one@example.com", "two@example.com"]
    assert TOPIC in rights(own, "Notifier")
    for rule in own.all("Events::Rule"):
        assert len(rule["EventPattern"]["detail"]["jobQueue"]) == len(OWN["fleets"])
    assert not synthesize(STARTER).cluster.all("Lambda::Function")
