"""What the main node says while a job runs."""

import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.lineup import Recovery
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.phrases import count, duration, numbered
from batchgang_runtime.model.verdict import Outcome, Verdict, render, render_evidence
from batchgang_runtime.protocol.control import Hello

_LISTED_NODES = 16


def waiting(missing: Sequence[int], nodes: int, left_s: float) -> str:
    return (
        f"waiting for {numbered('node', missing)} "
        f"({nodes - len(missing)} of {nodes} joined, {left_s:.0f} s left)"
    )


def gang(own: Hello, layout: Layout, address_of: Callable[[int], str]) -> str:
    layout = replace(layout, procs=own.procs)  # a launcher's workers are the ranks
    devices = f"{count(own.gpus, 'GPU')} per node" if own.gpus else "on the CPU"
    lines = [
        f"{count(layout.node_count, 'node')} x {count(layout.procs, 'process')} "
        f"= {count(layout.world_size, 'rank')}, {devices}"
    ]
    if own.nodes == 1:
        return lines[0]
    for node in layout.nodes[:_LISTED_NODES]:
        role = " (main)" if node == layout.main_node else ""
        ranks = numbered("rank", layout.ranks(node))
        lines.append(f"  {f'node {node}{role}':<15}{address_of(node):<17}{ranks}")
    if layout.node_count > _LISTED_NODES:
        lines.append(f"  and {layout.node_count - _LISTED_NODES} more")
    return "\n".join(lines)


def option_warnings(own: Hello, options: JobOptions) -> list[str]:
    found = []
    if options.min_bandwidth and options.check == "off":
        found.append("--min-bandwidth has no effect with --check off")
    elif options.min_bandwidth and own.nodes == 1:
        found.append("--min-bandwidth has no effect on a single node, which uses no network")
    if 0 < own.gpus < own.procs:
        found.append(
            f"--procs {own.procs} is more than the {count(own.gpus, 'GPU')} per node, "
            "and NCCL refuses two ranks on one GPU"
        )
    return found


def uneven_end(running: Collection[int], world_size: int) -> str:
    ended = numbered("rank", (rank for rank in range(world_size) if rank not in running))
    return f"{ended} exited 0 a while ago; still waiting for {numbered('rank', running)}"


def restarting(verdict: Verdict, number: int, most: int) -> str:
    return f"{_account(verdict)}\nrestarting every rank (restart {number} of {most})"


def leaving(nodes: Collection[int], verdict: Verdict) -> str:
    return f"going on without {numbered('node', nodes)}: {_account(verdict)}"


def regrouping(recovery: Recovery, verdict: Verdict, spares_left: int | None) -> str:
    """`spares_left` is None for a job that asked for none."""
    what = f"going on with {count(recovery.nodes, 'node')}"
    if recovery.came:
        what = (
            f"swapping in {numbered('node', recovery.came)} for {numbered('node', recovery.left)}"
        )
    left = "" if spares_left is None else f"; {count(spares_left, 'spare')} left"
    return f"{_account(verdict)}\n{what}{left}"


def standing_by(spares: Collection[int], main_node: int | None) -> str:
    """`main_node` is given if it does not train."""
    parts = [f"standing by: {numbered('node', spares)}" if spares else "no spare stands by"]
    if main_node is not None:
        parts.append(
            f"the main node (node {main_node}) does not train, but its loss would end the attempt"
        )
    return "; ".join(parts)


def stopping(first_view: Verdict, only_echoes: bool, grace_s: float) -> str:
    # From echoes alone, who is to blame can change until every rank has been heard.
    why = "ranks have lost a peer" if only_echoes else first_view.summary
    text = f"{why}\nstopping every rank: SIGTERM now, SIGKILL in {grace_s:g} s"
    if first_view.outcome is Outcome.STOPPED and first_view.exit_code == 128 + signal.SIGINT:
        text += " or at the next Ctrl-C"
    return text


def holding(verdict: Verdict, job_id: str, nodes: int, hold_s: float, is_submitted: bool) -> str:
    node = verdict.culprits[0].node if verdict.culprits else 0
    how_to_end = f"batchgang cancel {job_id}" if is_submitted else "Ctrl-C"
    cost = f", which bills up to {nodes * hold_s / 3600:.3g} node-hours" * is_submitted
    return (
        f"{render(verdict)}\n"
        f"holding {count(nodes, 'node')} for {duration(hold_s)}{cost}\n"
        f"  look around: batchgang shell {job_id} --node {node}\n"
        f"  end it now:  {how_to_end}"
    )


def _account(verdict: Verdict) -> str:
    return "\n".join([verdict.summary, *render_evidence(verdict.evidence)])
