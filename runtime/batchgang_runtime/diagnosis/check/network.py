"""Findings about the network: blocked paths, slow nodes and too little bandwidth."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from batchgang_runtime.diagnosis.check.findings import Names
from batchgang_runtime.diagnosis.check.pairing import Standings
from batchgang_runtime.model.check_summary import (
    BAD_NODE,
    MISCONFIGURED,
    WARNING,
    Finding,
    PairRate,
)
from batchgang_runtime.model.fleet import Fleet
from batchgang_runtime.model.phrases import count, gb_s, numbered

_ONE_WAY_SHARE = 0.6
_UNCHANGED_SHARE = 0.8
_PORTS_ADVICE = "must let the nodes reach each other on every TCP port."


@dataclass(frozen=True)
class Expectation:
    gb_s: float
    source: str


def expected_bandwidth(fleet: Fleet) -> Expectation | None:
    """Shares from published nccl-tests runs. Without GPUDirect, PCIe or the CPU is the limit."""
    if not fleet.line_rate_gb_s:
        return None
    share = 0.5 if fleet.efas and (fleet.instance_type or "").startswith("p") else 0.3
    whose = f"{fleet.instance_type}'s" if fleet.instance_type else "the fleet's"
    source = f"{share:.0%} of {whose} line rate of {fleet.line_rate_gb_s * 8:g} Gbit/s"
    return Expectation(share * fleet.line_rate_gb_s, source)


def blocked_paths(unreachable: Mapping[int, Collection[int]], names: Names) -> Finding | None:
    """By the node that tried to connect."""
    tries = [
        (node, peer) for node in sorted(unreachable) for peer in unreachable[node] if peer != node
    ]
    paths = {frozenset(each) for each in tries}
    if not paths:
        return None
    total = len(names.nodes)
    if len(paths) == total * (total - 1) // 2:
        summary = "no two nodes can reach each other over TCP, but for the main node's port"
        return Finding("blocked", MISCONFIGURED, summary, (), f"The security group {_PORTS_ADVICE}")
    advice = f"Security groups, network ACLs and firewalls {_PORTS_ADVICE}"
    ends = Counter(node for path in paths for node in path)
    most = max(ends.values())
    hubs = {node for node in ends if ends[node] == most}
    if len(hubs) < len(ends) and all(path & hubs for path in paths):
        summary = f"TCP is blocked between {names.of(hubs)} and {numbered('node', {*ends} - hubs)}"
        return Finding("blocked", BAD_NODE, summary, tuple(sorted(hubs)), advice)
    source, target = tries[0]
    summary = f"TCP is blocked from {names.of([source])} to {names.of([target])}"
    if (target, source) in tries:
        summary = f"TCP is blocked between {names.of([source, target])}"
    if len(paths) > 1:
        summary += f", and on {len(paths) - 1} more of the paths between nodes"
    # Where a third node is involved, the ends include innocent ones.
    nodes = tuple(sorted(ends)) if len(paths) == 1 else ()
    return Finding("blocked", BAD_NODE, summary, nodes, advice)


def failed_pairs(rates: Sequence[PairRate], names: Names) -> Iterator[Finding]:
    """The gang's ring uses few of the paths between nodes, and training may use any."""
    if failed := sorted({(each.a, each.b) for each in rates if not each.gb_s}):
        summary = f"the gang works, but {names.of(failed[0])} hung or failed as a pair"
        if failed[1:]:
            summary += f", as did {count(len(failed) - 1, 'other pair')}"
        advice = "batchgang bench --all-pairs tries every path."
        yield Finding("failed-pair", WARNING, summary, failed[0], advice)


def outliers(standings: Standings, names: Names, over_loopback: bool) -> Finding | None:
    if not (slow := tuple(standings.slow_nodes())):
        return None
    rates = [each.gb_s for node in slow for each in standings.rates_of(node)]
    usual, they = gb_s(standings.usual_gb_s), "it" if len(slow) == 1 else "they"
    if max(rates) == 0:
        summary = (
            f"every pair with {names.of(slow)} hangs or fails, while other pairs reach {usual}"
        )
    else:
        summary = (
            f"{names.of(slow)} {'is' if len(slow) == 1 else 'are'} slow: beside good nodes {they} "
            f"reached {gb_s(max(rates))} at best in {len(rates)} tries, against {usual} for others"
        )
    if rest := set(standings.suspects) - set(slow):
        summary += f"; {numbered('node', rest)} may be slow too"
    evidence = "\n".join(filter(None, (_slow_direction(standings, node) for node in slow[:8])))
    if over_loopback:
        advice = "The nodes share this machine, so this does not stop the job."
        return Finding("slow-node", WARNING, summary, slow, advice, evidence)
    return Finding(
        "slow-node", BAD_NODE, summary, slow, "It would set every rank's pace.", evidence
    )


def _slow_direction(standings: Standings, node: int) -> str | None:
    ways = [
        (each.a_to_b_gb_s, each.b_to_a_gb_s)[:: 1 if each.a == node else -1]
        for each in standings.rates_of(node)
    ]
    known = [(out, back) for out, back in ways if out and back]
    if not known:
        return None
    sends, receives = (statistics.median(each) for each in zip(*known, strict=True))
    text = f"node {node} sends at {gb_s(sends)} and receives at {gb_s(receives)}"
    if min(sends, receives) < _ONE_WAY_SHARE * max(sends, receives):
        text += f": only {'sending' if sends < receives else 'receiving'} is slow"
    return text


def is_as_fast_as_before(network_gb_s: float, proved_gb_s: float | None) -> bool:
    """A ring runs at its slowest node's pace. So no node, old or new, can have become slow."""
    return proved_gb_s is not None and network_gb_s >= _UNCHANGED_SHARE * proved_gb_s


def why_no_culprit(nodes: int, standings: Standings | None) -> str:
    if standings is None:
        return "With two nodes, the check cannot single one out." if nodes == 2 else ""
    if not standings.good:
        return "Every pair of nodes fails too, so the check cannot single one out."
    if standings.suspects:
        doubtful = numbered("node", standings.suspects)
        return f"Pairs with {doubtful} were slower, but not steadily enough to single one out."
    return "Every node does about as well in pairs, so the check cannot single one out."


def judge_bandwidth(
    network_gb_s: float, least_gb_s: float | None, expected: Expectation | None, no_culprit: str
) -> Iterator[Finding]:
    measured = f"the check measured a network bandwidth of {gb_s(network_gb_s)} per node"
    if least_gb_s and network_gb_s < least_gb_s:
        summary = f"{measured}, under --min-bandwidth {least_gb_s:g}"
        advice = f"{no_culprit} Run the job again on other hosts, or lower --min-bandwidth."
        yield Finding("bandwidth", BAD_NODE, summary, (), advice.strip())
    elif expected and network_gb_s < expected.gb_s:
        summary = f"{measured}, under the expected {gb_s(expected.gb_s)} ({expected.source})"
        advice = (
            f"{no_culprit} That figure is an estimate; --min-bandwidth sets one that stops jobs."
        )
        yield Finding("bandwidth", WARNING, summary, (), advice.strip())
