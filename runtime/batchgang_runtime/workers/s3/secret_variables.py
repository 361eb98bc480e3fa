"""Reads the value of a --secret. No message quotes the secret, or a key that is found in it."""

import json

from batchgang_runtime.model.secret_reference import SecretReference
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.workers.s3.aws import client, explained, notice


def read_secret(name: str, given: str) -> str:
    """`name` is the variable's, and `given` what followed its =."""
    wanted = SecretReference.parse(given)
    versions = {"VersionStage": wanted.version_stage, "VersionId": wanted.version_id}
    advice = "Check the id, and that it is among [access] secrets in batchgang.toml."
    with explained(f"reading the secret {wanted.secret_id} for {name}", advice):
        answer = client("secretsmanager", wanted.region).get_secret_value(
            SecretId=wanted.secret_id, **{field: each for field, each in versions.items() if each}
        )
    value = answer.get("SecretString")
    if isinstance(value, str) and wanted.key:
        value = _entry(name, wanted, value)
    elif isinstance(value, str):
        _warn_of_an_object(name, wanted, value)
    if not isinstance(value, str) or "\0" in value:
        summary = f"the secret {wanted.secret_id} is not text, so it cannot be the variable {name}"
        raise TransferError(Problem(summary, "Store it as a string."))
    return value


def _entry(name: str, wanted: SecretReference, text: str) -> str:
    entries, secret = _as_object(text), f"the secret {wanted.secret_id}"
    if entries is None:
        advice = f"For all of it, pass --secret {name}={wanted.secret_id}"
        raise TransferError(Problem(f"{secret} is not a JSON object, so it has no keys", advice))
    if wanted.key not in entries:
        advice = "Look up its keys in Secrets Manager. Case matters."
        raise TransferError(Problem(f"{secret} has no key {wanted.key!r} for {name}", advice))
    entry = entries[wanted.key]
    return entry if isinstance(entry, str) else json.dumps(entry)


def _warn_of_an_object(name: str, wanted: SecretReference, text: str) -> None:
    """It is passed whole even so, since the script may parse it."""
    entries = _as_object(text) or {}
    if name in entries or len(entries) == 1:
        form = f"{wanted.secret_id}:{name if name in entries else 'KEY'}::"
        notice(
            f"warning: {name} is a whole JSON object, as AWS's console stores secrets. "
            f"For one key's value, pass --secret {name}={form}"
        )


def _as_object(text: str) -> dict[str, object] | None:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
