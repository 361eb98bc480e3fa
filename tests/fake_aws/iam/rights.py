"""Holds each caller to the policy that the deploy made for it. It runs in the server."""

import json

from moto.iam.models import iam_backends

from fake_aws.batch.resources import RESOURCES
from fake_aws.events import DEPLOYED
from fake_aws.iam.needs import find_bucket, needs_of
from fake_aws.iam.policy import NotModelledError, Policy
from fake_aws.protocol import AwsError, denial, error_response
from fake_aws.settings import ACCOUNT, FUNCTION_KEY

DEPLOYER_KEY = "AKIAFAKEAWS"
_ASSUMED_ROLE = "ASIA"  # how the keys of the CDK's own roles start


class Rights:
    """One tenant's. Its public methods but for `refusal` are the controls in handle.py."""

    def __init__(self, key):
        is_deployer = key == DEPLOYER_KEY or key.startswith(_ASSUMED_ROLE)
        self._role = "administrator" if is_deployer else "submitter"
        self._added = {False: [], True: []}  # statements, by whether for nodes
        self._denials = []

    def act_as(self, role):
        self._role = role

    def add(self, statement, nodes):
        self._added[nodes].append(statement)

    def denials(self):
        taken, self._denials = self._denials, []
        return taken

    def refusal(self, asked, from_node):
        """The answer to a call that is not allowed, or None."""
        role, call = "job" if from_node else self._role, asked.call
        if call.key.endswith(FUNCTION_KEY):
            role = "notifier"
        if role == "administrator" and not self._added[False]:
            return None
        try:
            policy = Policy([*_STATEMENTS[role](), *self._added[from_node]])
            lacking = next((need for need in needs_of(asked) if not policy.allows(need)), None)
        except NotModelledError as error:
            self._denials.append(str(error))
            return error_response(call.service, AwsError("NotImplemented", str(error)))
        if lacking is None:
            return None
        self._denials.append(f"{role}: {lacking.action} on {lacking.resource}")
        response = error_response(call.service, denial(call, lacking.action, lacking.resource))
        if call.service == "s3":  # it names the region even so
            response.headers["x-amz-bucket-region"] = find_bucket(asked.place[0]).region_name
        return response


def _submitter_statements():
    policies = list(iam_backends[ACCOUNT]["aws"].managed_policies.values())
    own = (
        each for each in policies if "SubmitterPolicy" in each.name or "ShellPolicy" in each.name
    )
    return _statements(map(_document, own))


def _job_statements():
    (nodes,) = RESOURCES.definitions[-1]["nodeProperties"]["nodeRangeProperties"]
    return _statements_of_role(nodes["container"]["jobRoleArn"])


def _statements_of_role(arn):
    role = iam_backends[ACCOUNT]["aws"].get_role_by_arn(arn)
    attached = [_document(each) for each in role.managed_policies.values()]
    return _statements([*role.policies.values(), *attached])


def _document(managed_policy):
    return next(version.document for version in managed_policy.versions if version.is_default)


def _statements(documents):
    """moto keeps some documents as text."""
    parsed = (json.loads(each) if isinstance(each, str) else each for each in documents)
    return [statement for document in parsed for statement in document["Statement"]]


_STATEMENTS = {
    "administrator": lambda: [{"Effect": "Allow", "Action": "*", "Resource": "*"}],
    "job": _job_statements,
    "notifier": lambda: _statements_of_role(DEPLOYED.notifier["Role"]),
    "submitter": _submitter_statements,
}
