"""`batchgang doctor`: runs the checks and prints what they find."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import boto3
import typer

from batchgang.aws.cluster import Cluster, NotDeployedError, Target, find_target, read_cluster
from batchgang.aws.errors import BOTO_ERRORS, BotoError, aws_errors, diagnose
from batchgang.aws.queues import REDEPLOY
from batchgang.aws.session import Aws
from batchgang.doctor import account, capacity, deployment, network
from batchgang.doctor.finding import Finding, Status, ok, problem, unknown, warning
from batchgang.doctor.needs import Needs, fleet_needs
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count

# Each gives None where it does not apply, such as to what the deploy has yet to make.
_FLEET_CHECKS: dict[str, Callable[[Aws, Needs], Finding | None]] = {
    "quota": capacity.check_quota,
    "zone": capacity.check_zone,
    "reservation": capacity.check_reservation,
    "subnet": network.check_subnet,
    "route": network.check_route,
    "security groups": network.check_groups,
    "compute environment": deployment.check_batch,
    "image": deployment.check_image,
}
_FIRST_DEPLOY_CHECKS = {
    "VPC quota": account.check_vpcs,
    "address quota": account.check_addresses,
}
_COLOURS = {Status.OK: "green", Status.PROBLEM: "red"}


@dataclass(frozen=True)
class Result:
    check: str
    finding: Finding
    needs: Needs | None = None


@aws_errors()
def run_doctor(name: str | None, region: str | None, fleet: str | None, as_json: bool) -> int:
    """Returns 1 if there is a problem."""
    session = boto3.Session()
    target = find_target(name, region, session)
    results: list[Result] = []
    for result in examine(Aws(target.region, session), target, fleet):
        if not as_json:
            _print(result, results[-1].needs if results else None)
        results.append(result)
    tally = Counter(result.finding.status for result in results)
    if as_json:
        findings = [_as_data(result) for result in results]
        print(
            json.dumps(
                {"cluster": target.name, "region": target.region, "findings": findings}, indent=2
            )
        )
    else:
        problems, warnings = (count(tally[s], s.value) for s in (Status.PROBLEM, Status.WARNING))
        print(f"\n{problems}, {warnings}, {tally[Status.UNKNOWN]} unknown, {tally[Status.OK]} ok")
    return int(Status.PROBLEM in tally)


def examine(aws: Aws, target: Target, only_fleet: str | None) -> Iterator[Result]:
    if broken := target.config_error:
        yield Result("config", problem(str(broken), broken.advice or "Correct the file."))
    try:
        caller = aws.sts.get_caller_identity()
    except BOTO_ERRORS as error:
        yield Result("credentials", problem(*_cause_and_fix(error)))
        return
    yield Result("credentials", ok(caller["Arn"]))
    cluster, found = _find_cluster(aws, target)
    bootstrap = partial(deployment.check_bootstrap, aws, caller["Account"], cluster is not None)
    yield from _attempt("bootstrap", bootstrap)
    if config := target.config:
        yield from _attempt(
            "build quota", partial(account.check_builds, aws, config, bool(cluster))
        )
    if config and not cluster:
        yield Result("Node.js", account.check_node())
        for name, of_account in _FIRST_DEPLOY_CHECKS.items():
            yield from _attempt(name, partial(of_account, aws, config))
    fleets = fleet_needs(target.config, cluster)
    if cluster and (changed := [each.fleet for each in fleets if not each.deployed]):
        found = warning(f"the config differs from what is deployed: {', '.join(changed)}", REDEPLOY)
    yield Result("cluster", found)
    for needs in _chosen(fleets, only_fleet):
        for name, check in _FLEET_CHECKS.items():
            yield from _attempt(name, partial(check, aws, needs), needs)
        if cluster and target.project:
            edits = partial(deployment.check_edits, aws, target.project, cluster, needs)
            yield from _attempt("next deploy", edits, needs)


def _find_cluster(aws: Aws, target: Target) -> tuple[Cluster | None, Finding]:
    try:
        return read_cluster(aws, target.name), ok(f"{target.name} is deployed in {aws.region}")
    except NotDeployedError:
        detail = f"{target.name} is not deployed in {aws.region}"
        if target.config:
            return None, warning(detail, "Once no problem is left, run `cdk deploy --all`.")
        fix = "Check --cluster and --region, or run this beside its batchgang.toml."
        return None, problem(detail, fix)
    except ConfigError as error:
        return None, problem(str(error), error.advice or REDEPLOY)
    except BOTO_ERRORS as error:
        return None, unknown(*_cause_and_fix(error))


def _chosen(fleets: Sequence[Needs], name: str | None) -> Sequence[Needs]:
    chosen = [each for each in fleets if name in (None, each.fleet)]
    if fleets and not chosen:
        names = ", ".join(dict.fromkeys(each.fleet for each in fleets))
        raise ConfigError(f"there is no fleet {name!r}: the fleets are {names}")
    return chosen


def _attempt(
    name: str, check: Callable[[], Finding | None], needs: Needs | None = None
) -> Iterator[Result]:
    try:
        finding = check()
    except BOTO_ERRORS as error:
        finding = unknown(*_cause_and_fix(error))
    if finding:
        yield Result(name, finding, needs)


def _cause_and_fix(error: BotoError) -> tuple[str, str]:
    cause, fix = diagnose(error)
    return cause, f"{fix[0].upper()}{fix[1:]}." if fix else "Run `batchgang doctor` again."


def _as_data(result: Result) -> dict[str, object]:
    needs = result.needs
    about = {"fleet": needs and needs.fleet, "deployed": needs and needs.deployed is not None}
    return {"check": result.check, **about, **asdict(result.finding)}


def _print(result: Result, last: Needs | None) -> None:
    needs, finding = result.needs, result.finding
    if needs and needs is not last:
        shape = f"up to {count(needs.max_nodes, 'node')} of {needs.instance_type}"
        print(f"\nfleet {needs.fleet}: {shape}" + ("" if needs.deployed else ", not yet deployed"))
    status = typer.style(f"{finding.status.value:8}", fg=_COLOURS.get(finding.status, "yellow"))
    typer.echo(f"{status} {result.check}: {finding.detail}")
    for line in finding.fix.splitlines():
        print(f"{'':8} fix: {line}")
