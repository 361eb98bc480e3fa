"""The main node's watch for ranks that do not train as one gang."""

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.group_joins import HOW_TO_JOIN, GroupJoins
from batchgang_runtime.model.verdict import Cause, misconfigured
from batchgang_runtime.protocol.groups import (
    AFTERWARDS,
    Communicates,
    GroupNews,
    GroupWarning,
    Joining,
    Present,
    Refusal,
    TrainsAlone,
)

_USE_OUR_GROUP = (
    "batchgang starts every rank and sets MASTER_ADDR, RANK and WORLD_SIZE: leave them alone, and "
    "call init_process_group with no rank, world_size or init_method. A command that starts its "
    "own workers needs --per-node, and one group for all nodes' workers."
)
_ON_PURPOSE = "If the groups are separate on purpose, pass --no-framework-defaults."
_WITH_SPARES = (
    "With --spares or --min-nodes, Batch's variables do not describe the gang: in a shell script, "
    "use $GROUP_WORLD_SIZE, $NODE_RANK and $MASTER_ADDR."
)


class GroupWatch:
    """One for each start of the ranks. It warns or refuses, and keeps `joins` for the verdict."""

    def __init__(self, gang: Gang) -> None:
        self.joins = GroupJoins(gang.layout.node_count)
        self._gang = gang
        self._has_refused = False

    def on_news(self, node: int, news: GroupNews) -> None:
        joins = self.joins
        match news:
            case Refusal():
                self._refuse(news)
            case Present():
                joins.is_expected = True
            case GroupWarning(topic, text) if topic == AFTERWARDS or not joins.is_whole:
                self._warn(topic, text)
            case TrainsAlone(place, in_group) if in_group or not joins.is_whole:
                joins.is_expected = True
                joins.is_unused |= in_group
                how = "without a word to its peers" if in_group else "outside any process group"
                alone = f"{place} on node {node} is training {how}"
                self._warn("alone", f"{alone}: the ranks are UNRELATED COPIES.\n{HOW_TO_JOIN}")
            case Communicates():
                joins.is_unused = False
            case Joining() if flaw := joins.enter(node, news):
                joins.is_expected = True
                if news.certain and not self._gang.options.no_framework_defaults:
                    self._refuse(Refusal(flaw, f"{_USE_OUR_GROUP}\n{_ON_PURPOSE}", news.evidence))
                else:
                    self._warn("group", f"{flaw}.\n{_USE_OUR_GROUP}")

    def _refuse(self, refusal: Refusal) -> None:
        if not self._has_refused:
            self._has_refused = True
            # Every node runs the same command, so the one that spoke first is no culprit.
            summary, advice, evidence = refusal.summary, refusal.advice, refusal.evidence
            if self._gang.size.is_flexible:
                advice = f"{advice}\n{_WITH_SPARES}".strip()
            self._gang.fail(misconfigured(Cause.WRONG_LAUNCH, summary, [], advice, evidence))

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self.joins.warnings:
            self.joins.warnings[topic] = text
            self._gang.console.warn(text)
