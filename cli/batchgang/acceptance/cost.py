"""What the test can cost, and the user's consent to that."""

import sys
from collections.abc import Sequence

from batchgang.acceptance.steps import BAD_HOST, JOB_TIMEOUT_S, START_LIMIT_S, Gang, Step
from batchgang.submit.describe import describe_gang
from batchgang.watch.explain.words import dollars
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.fleet import REBOOT
from batchgang_runtime.model.phrases import duration

STOP_LIMIT_S = 300  # from Batch's SIGTERM until it lists the job as ended


def describe_cost(gang: Gang, steps: Sequence[Step], usd_per_node_hour: float | None) -> str:
    most_s = sum(step.attempts * (START_LIMIT_S + step.timeout_s + STOP_LIMIT_S) for step in steps)
    node_hours = gang.nodes * most_s / 3600
    most = f"{node_hours:,.1f} node-hours"
    if usd_per_node_hour is not None:
        most = f"{dollars(node_hours * usd_per_node_hour)} ({most})"
    elif not gang.fleet.reservation:
        most += ", at a price that AWS did not tell"
    fate = "rebooted" if gang.fleet.bad_hosts == REBOOT else "terminated"
    return "\n".join(
        [
            describe_gang(gang.fleet, gang.nodes, usd_per_node_hour),
            f"{len(steps)} jobs run in turn: {', '.join(step.name for step in steps)}.",
            *[f"The last has one host {fate}."] * (BAD_HOST in steps),
            f"Each attempt gets {duration(START_LIMIT_S)} to start and up to "
            f"{duration(JOB_TIMEOUT_S)} to run.",
            f"If every job reaches those limits, the instances cost at most {most}.",
            "They also bill while they idle after the last job, until Batch ends them.",
        ]
    )


def user_agrees() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError(
            "the test costs money, and there is no terminal to ask on", "Pass --yes to accept that."
        )
    print("Start the test? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
