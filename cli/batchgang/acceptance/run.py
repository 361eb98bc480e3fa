"""`batchgang accept`: plans the jobs, asks, runs them in turn, and writes the result."""

import json
import logging
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from batchgang.acceptance import workload
from batchgang.acceptance.cost import describe_cost, user_agrees
from batchgang.acceptance.result import build_result, judge
from batchgang.acceptance.steps import Evidence, Gang, Step, steps_for
from batchgang.acceptance.trial import Trial
from batchgang.aws.cluster import open_cluster
from batchgang.aws.errors import aws_errors
from batchgang.aws.pricing import hourly_price
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.reports.bench import bench_variables
from batchgang.submit.plan import plan_job
from batchgang.submit.spec import JobSpec, option_variables
from batchgang.watch.explain.words import usage
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import gb_s
from batchgang_runtime.model.verdict import EXIT_INTERRUPTED

# Routine notices would repeat for every job, and a plan's warnings are about users' own scripts.
_QUIET = Notices(logging.getLogger("batchgang"))
_SILENT = Notices(logging.Logger("", logging.CRITICAL))
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")


@aws_errors()
def run_acceptance(
    cluster_name: str | None,
    region: str | None,
    fleet: str | None,
    nodes: int,
    *,
    yes: bool,
    out: Path | None,
    retire_host: bool = False,
) -> int:
    """Returns the exit code."""
    if nodes < 2:
        raise ConfigError(f"--nodes is {nodes}, but a test of the network needs at least 2")
    aws, cluster = open_cluster(cluster_name, region)
    gang, terminal, now = Gang(cluster.fleet(fleet), nodes), Terminal(), datetime.now(timezone.utc)
    steps = steps_for(gang.fleet, retire_host=retire_host)
    out = out or Path(f"acceptance-{gang.fleet.instance_type}-{now:%Y%m%d-%H%M%S}.json")
    _check_writable(out)
    evidence: dict[str, Evidence] = {}
    with tempfile.TemporaryDirectory(prefix="batchgang-") as folder:
        script = Path(shutil.copy(workload.__file__, folder))
        plans = [plan_job(aws, cluster, _spec(step, gang, script), _SILENT) for step in steps]
        price = hourly_price(aws, gang.fleet)
        terminal.say(describe_cost(gang, steps, price))
        if not any(step.loses_a_node for step in steps):
            terminal.say("No node is lost on purpose, as the fleet's image may not know --spares.")
        if not yes and not user_agrees():
            terminal.say("nothing was started")
            return 1
        try:
            with _every_stop_as_ctrl_c():
                for step, plan in zip(steps, plans, strict=True):
                    if step.after:
                        plan.request["dependsOn"] = [{"jobId": evidence[step.after].job.id}]
                    trial = Trial(aws, cluster, gang, step, plan)
                    found = evidence[step.name] = trial.run(_QUIET)
                    claims = judge(step, found, gang)
                    _show(terminal, step, found, claims, trial.log_command)
                    if found.reported is None and not all(claims.values()) and not step.after:
                        terminal.say("that job left no report, so no other is paid for")
                        break
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
        finally:
            result = build_result(
                gang,
                evidence,
                region=cluster.region,
                on_aws=_is_aws(aws),
                day=now.date(),
                batchgang_version=version("batchgang"),
                planned=steps,
            )
            _write(terminal, out, json.dumps(result, indent=2))
    terminal.say(usage(result["node_hours"], price))
    terminal.out("PASSED" if result["passed"] else "FAILED")
    return 0 if result["passed"] else 1


def _spec(step: Step, gang: Gang, script: Path) -> JobSpec:
    """The shell's BATCHGANG_ variables are passed over, so that results can be compared."""
    is_bench = not step.arguments
    variables = option_variables(step.options, {})
    if is_bench:
        variables |= bench_variables({"collectives": "all_reduce"}, {})
    elif not gang.fleet.gpus:  # on GPUs it stays, as NCCL may need the settings that it finds
        variables |= option_variables({"check": "off"}, {})
    spares = gang.spares if step.loses_a_node else 0
    if step.loses_a_node:
        variables |= option_variables({"spares" if spares else "min_nodes": "1"}, {})
    return JobSpec(
        [] if is_bench else ["python", script.name, *step.arguments],
        nodes=gang.nodes - spares,
        fleet=gang.fleet.name,
        name=f"accept-{step.name}",
        folder=None if is_bench else script.parent,
        variables=variables,
        image=_missing_image(gang.fleet.image) if step.lacks_image else None,
        timeout_s=step.timeout_s,
        retries=step.attempts - 1,
    )


def _missing_image(image: str) -> str:
    """A tag that the fleet's own repository lacks."""
    return re.sub(r"(:[^/@]*)?(@.*)?$", ":batchgang-accept-missing", image, count=1)


def _show(
    terminal: Terminal, step: Step, evidence: Evidence, claims: dict[str, bool], log_command: str
) -> None:
    reported, passed, figure = evidence.reported, all(claims.values()), ""
    if reported and (check := reported.check) and check.network_gb_s:
        figure = f" ({gb_s(check.network_gb_s)} per node, {check.backend} over {check.transport})"
    terminal.out(f"{step.name}: {'passed' if passed else 'FAILED'}{figure}")
    for claim, held in claims.items():
        terminal.out(f"  {'yes' if held else 'NO ':3}  {claim}")
    if not passed:
        if evidence.verdict:
            terminal.verdict(evidence.verdict)
        terminal.say(f"Read its log: {log_command}")
    terminal.flush()


def _check_writable(out: Path) -> None:
    try:
        existed = os.path.lexists(out)
        out.open("a").close()
        if not existed:
            out.unlink()
    except OSError as error:
        advice = "Name a file in a folder that exists, with --out."
        raise ConfigError(f"cannot write {out}: {error.strerror}", advice) from None


def _write(terminal: Terminal, out: Path, text: str) -> None:
    try:
        out.write_text(text + "\n")
    except OSError as error:  # it has been paid for
        terminal.warn(f"cannot write {out}: {error.strerror}. The result is:")
        terminal.out(text)
    else:
        terminal.say(f"wrote {out}, which holds no account details")


def _is_aws(aws: Aws) -> bool:
    return (urlsplit(aws.batch.meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS)


@contextmanager
def _every_stop_as_ctrl_c() -> Iterator[None]:
    """A CI runner stops a command with SIGTERM, and a closed terminal with SIGHUP."""
    stops = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    fatal = [each for each in stops if signal.getsignal(each) == signal.SIG_DFL]  # not under nohup
    for each in fatal:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)
