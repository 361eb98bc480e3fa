"""How the check's findings name nodes, and the verdict that a finding gives."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from batchgang_runtime.model.check_summary import (
    BAD_NODE,
    MISCONFIGURED,
    Finding,
    NodeName,
)
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import Cause, Verdict, bad_node, misconfigured
from batchgang_runtime.protocol.check import TrialEnded

CORRUPTION_ADVICE = "Data is being corrupted: do not train on these hosts."
_NAMED_IN_FULL = 4
_MOST_WARNINGS = 6

Endings = Mapping[int, TrialEnded]  # by node


@dataclass(frozen=True)
class Names:
    """Every node of the check, in the order of their indexes."""

    nodes: Sequence[NodeName]
    others_have_passed: bool = False  # other nodes of the job, in an earlier check

    @cached_property
    def _by_index(self) -> dict[int, NodeName]:
        return {each.node: each for each in self.nodes}

    def of(self, nodes: Collection[int]) -> str:
        """`node 3 (10.0.0.5, i-0abc)`; a longer list has indexes only."""
        if len(nodes) > _NAMED_IN_FULL:
            return numbered("node", nodes)
        names = (self._by_index[node] for node in sorted(nodes))
        return " and ".join(
            f"node {each.node} ({', '.join(filter(None, [each.address, each.instance_id]))})"
            for each in names
        )

    def briefly(self, nodes: Collection[int]) -> str:
        return "every node" if self.are_all(nodes) and len(nodes) > 1 else self.of(nodes)

    def are_all(self, nodes: Collection[int]) -> bool:
        return len(nodes) == len(self.nodes)

    def severity(self, nodes: Collection[int]) -> str:
        """What is wrong on every node would be wrong on other hosts too."""
        return MISCONFIGURED if self.are_all(nodes) and not self.others_have_passed else BAD_NODE

    def retirement(self, nodes: Iterable[int]) -> str:
        ids = [instance for node in nodes if (instance := self._by_index[node].instance_id)]
        if not ids:
            return ""
        return (
            "Take it out of service, and Batch starts another: "
            f"aws ec2 terminate-instances --instance-ids {' '.join(ids[:16])}"
        )


def grouped(by_node: Mapping[int, str]) -> dict[str, tuple[int, ...]]:
    """The nodes of which each thing is said, so that a thousand alike make one finding."""
    groups = defaultdict(list)
    for node, text in sorted(by_node.items()):
        groups[text].append(node)
    return {text: tuple(nodes) for text, nodes in groups.items()}


def with_warnings(finding: Finding, endings: Endings) -> Finding:
    """Ends its evidence with NCCL's first warnings, those of the nodes that it names first."""
    nodes_of: dict[str, set[int]] = defaultdict(set)
    blamed = set(finding.nodes)
    for node in sorted(endings, key=lambda node: (node not in blamed, node)):
        for log in endings[node].logs:
            for warning in log.warnings:
                nodes_of[warning].add(node)
    shown = list(nodes_of)[:_MOST_WARNINGS]
    lines = [f"{numbered('node', nodes_of[warning])}: {warning}" for warning in shown]
    own = [finding.evidence] if finding.evidence not in ("", *shown) else []
    return replace(finding, evidence="\n".join([*own, *lines]))


def verdict_of(finding: Finding, names: Names) -> Verdict:
    nodes, advice = list(finding.nodes), finding.advice
    if finding.severity == MISCONFIGURED:
        return misconfigured(Cause.CHECK_FAILED, finding.summary, nodes, advice, finding.evidence)
    advice = "\n".join(filter(None, [advice, names.retirement(nodes)]))
    return bad_node(Cause.CHECK_FAILED, finding.summary, nodes, advice, finding.evidence)
