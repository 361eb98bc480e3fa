"""The main node's watch for ranks that do not train as one gang."""

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.events import Fault
from batchgang_runtime.diagnosis.group_joins import HOW_TO_JOIN, GroupJoins
from batchgang_runtime.model.verdict import Cause, misconfigured
from batchgang_runtime.protocol.groups import (
    AFTERWARDS,
    Communicates,
    GroupNews,
    GroupWarning,
    Joining,
    LaunchDoubt,
    Launching,
    LaunchNotice,
    Present,
    Refusal,
    TrainsAlone,
)
from batchgang_runtime.system.tasks import now

_USE_OUR_GROUP = (
    "batchgang starts every rank and sets MASTER_ADDR, RANK and WORLD_SIZE: leave them alone, and "
    "call init_process_group with no rank, world_size or init_method. A command that starts its "
    "own workers needs --per-node, and one group for all nodes' workers."
)
_ON_PURPOSE = "If the groups are separate on purpose, pass --no-framework-defaults."
_SAME_LAUNCHES = (
    "Every node runs the script and must make the same launches, one at a time, and wait for each. "
    "A test for a file can differ between nodes, as each has its own disk."
)
_MOST_NOTICES, _MOST_DOUBTS = 100, 4
_WITH_SPARES = (
    "With --spares or --min-nodes, Batch's variables do not describe the gang: in a shell script, "
    "use $GROUP_WORLD_SIZE, $NODE_RANK and $MASTER_ADDR."
)


class GroupWatch:
    """One for each start of the ranks. It warns or refuses, and keeps `joins` for the verdict."""

    def __init__(self, gang: Gang) -> None:
        self.joins = GroupJoins(gang.layout.node_count)
        self._gang = gang
        self._has_refused = self._launches_differ = False
        self._noticed: set[str] = set()
        self._launches: dict[int, int] = {}  # by node
        self._latest_launch: tuple[int, Launching] | None = None  # with its node
        self._first_to_end: tuple[int, int] | None = None  # the fewest launches, and their node

    def on_news(self, node: int, news: GroupNews) -> None:
        joins = self.joins
        match news:
            case Refusal():
                self._refuse(news)
            case LaunchNotice(text, is_a_warning) if len(self._noticed) < _MOST_NOTICES:
                if text not in self._noticed:
                    self._noticed.add(text)
                    (self._gang.console.warn if is_a_warning else self._gang.console.say)(text)
            case LaunchDoubt(text) if text not in joins.doubts and len(joins.doubts) < _MOST_DOUBTS:
                joins.doubts.append(text)
                self._gang.console.warn(text)
            case Launching(number):
                self._launches[node] = number
                if not self._latest_launch or number > self._latest_launch[1].number:
                    self._latest_launch = node, news
                    self._refuse_missed_launch()
                self._refuse_another_launch(node, news, *self._latest_launch)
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
            case Joining() if self._launches_differ:
                pass  # whatever is wrong with their group follows from that
            case Joining() if flaw := joins.enter(node, news):
                joins.is_expected = True
                if news.certain and not self._gang.options.no_framework_defaults:
                    self._refuse(Refusal(flaw, f"{_USE_OUR_GROUP}\n{_ON_PURPOSE}", news.evidence))
                else:
                    self._warn("group", f"{flaw}.\n{_USE_OUR_GROUP}")

    def on_clean_exit(self, node: int) -> None:
        ended = self._launches.get(node, 0), node
        self._first_to_end = min(ended, self._first_to_end or ended)
        self._refuse_missed_launch()

    def _refuse_another_launch(
        self, node: int, launch: Launching, first_node: int, first: Launching
    ) -> None:
        differ = launch.number == first.number and launch.what != first.what
        if differ and not self._launches_differ:
            self._launches_differ = True
            summary = f"node {first_node} launches {first.what}, but node {node} {launch.what}"
            # Of two launches side by side either may begin first, and only the second can tell.
            self._record(Refusal(summary, _SAME_LAUNCHES), may_be_a_symptom=True)

    def _refuse_missed_launch(self) -> None:
        """Refuses a launch that a node has ended without, as it would wait for many minutes."""
        if self._latest_launch and self._first_to_end and not self._gang.troubled:
            (node, launch), (launches, ended) = self._latest_launch, self._first_to_end
            if launches < launch.number:
                missed = f"the command of node {ended} has ended without that"
                summary = f"node {node} launches {launch.what}, but {missed}"
                self._refuse(Refusal(summary, _SAME_LAUNCHES))

    def _refuse(self, refusal: Refusal) -> None:
        if not self._has_refused:
            self._has_refused = True
            self._record(refusal, may_be_a_symptom=False)

    def _record(self, refusal: Refusal, *, may_be_a_symptom: bool) -> None:
        # Every node runs the same command, so the one that spoke first is no culprit.
        summary, advice, evidence = refusal.summary, refusal.advice, refusal.evidence
        if self._gang.size.is_flexible:
            advice = f"{advice}\n{_WITH_SPARES}".strip()
        verdict = misconfigured(Cause.WRONG_LAUNCH, summary, [], advice, evidence)
        self._gang.record(Fault(now(), verdict, may_be_a_symptom))

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self.joins.warnings:
            self.joins.warnings[topic] = text
            self._gang.console.warn(text)
