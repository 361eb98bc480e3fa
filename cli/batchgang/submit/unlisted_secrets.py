"""Finds a `--secret` that the nodes will be denied, before they are paid to find it. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence

from batchgang.aws.cluster import Cluster
from batchgang_runtime.model.secret_reference import SecretReference


def unlisted_secrets(
    secrets: Mapping[str, str], listed: Sequence[str], cluster: Cluster
) -> Iterator[str]:
    """Yields a warning for each. None is refused, as a secret's own policy can admit the jobs."""
    known = {name for each in listed for name in _possible_names(each, cluster)}
    for variable, given in secrets.items():
        secret_id = SecretReference.parse(given).secret_id
        if known.isdisjoint(_possible_names(secret_id, cluster)):
            yield (
                f"the cluster's config does not list the secret of --secret {variable}. Unless its "
                "jobs have been let in some other way, this one will fail once its hosts are up. "
                f'Add "{secret_id}" to secrets under [access] in batchgang.toml, and run '
                "`cdk deploy --all`"
            )


def _possible_names(secret_id: str, cluster: Cluster) -> set[tuple[str, ...]]:
    """Each after its region and account. Only a whole ARN ends with six random characters."""
    if not secret_id.startswith("arn:"):
        return {(cluster.region, *cluster.job_role.split(":")[4:5], secret_id)}
    fields = secret_id.split(":")
    return {(*fields[3:5], name) for name in (fields[-1], re.sub(r"-\w{6}$", "", fields[-1]))}
