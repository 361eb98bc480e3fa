"""Evaluates IAM identity policies. It knows the grammar that ours use, and refuses any other."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_STATEMENT_FIELDS = {"Sid", "Effect", "Action", "Resource", "Condition"}
# Those that needs.py fills in. IAM ignores the case of a key.
_KEYS = (
    "aws:RequestTag/?*",
    "aws:ResourceTag/?*",
    "batch:Privileged",
    "iam:PassedToService",
    "kms:ViaService",
    "s3:prefix",
)


class NotModelledError(Exception):
    """A guess could let through what AWS would deny, so none is made."""


@dataclass(frozen=True)
class Need:
    """One question to IAM. A call may ask several."""

    action: str
    resource: str = "*"
    context: Mapping[str, str] = field(default_factory=dict)  # by condition key


class Policy:
    def __init__(self, statements):
        self._statements = list(statements)
        for statement in self._statements:
            _check(statement)

    def allows(self, need):
        effects = {each["Effect"] for each in self._statements if _applies(each, need)}
        return effects == {"Allow"}


def listed(value):
    return value if isinstance(value, list) else [value]


def _applies(statement, need):
    context = {key.lower(): value for key, value in need.context.items()}
    return (
        any(_is_like(need.action.lower(), each.lower()) for each in listed(statement["Action"]))
        and any(_is_like(need.resource, each) for each in listed(statement["Resource"]))
        and all(
            _holds(operator, context.get(key.lower()), listed(wanted))
            for operator, key, wanted in _conditions(statement)
        )
    )


def _holds(operator, value, wanted):
    if value is None:
        return operator.endswith("IfExists")
    return any(_OPERATORS[operator.removesuffix("IfExists")](value, each) for each in wanted)


def _conditions(statement):
    for operator, tests in statement.get("Condition", {}).items():
        for key, wanted in tests.items():
            yield operator, key, wanted


def _check(statement):
    if unknown := statement.keys() - _STATEMENT_FIELDS:
        raise NotModelledError(f"The evaluator does not know {', '.join(sorted(unknown))}")
    if "${" in str(statement):
        raise NotModelledError(f"The evaluator does not know policy variables: {statement}")
    for operator, key, _ in _conditions(statement):
        if operator.removesuffix("IfExists") not in _OPERATORS:
            raise NotModelledError(f"The evaluator does not know the operator {operator}")
        if not any(_is_like(key.lower(), each.lower()) for each in _KEYS):
            raise NotModelledError(f"The evaluator does not know the condition key {key}")


def _is_like(text, pattern):
    return _compiled(pattern).fullmatch(text) is not None


@functools.cache
def _compiled(pattern):
    """Unlike in a shell, brackets are plain characters."""
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)


_OPERATORS = {
    "Bool": lambda value, wanted: value == str(wanted).lower(),
    "StringEquals": lambda value, wanted: value == wanted,
    "StringLike": _is_like,
}
