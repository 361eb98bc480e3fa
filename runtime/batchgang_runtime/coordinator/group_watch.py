"""The main node's watch for ranks that do not train as one gang."""

from dataclasses import replace

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.group_joins import GroupJoins
from batchgang_runtime.model.verdict import Outcome, Verdict, misconfigured
from batchgang_runtime.protocol.groups import (
    AFTERWARDS,
    Communicates,
    GroupWarning,
    Joining,
    Present,
    Refusal,
    TrainsAlone,
)
from batchgang_runtime.protocol.wire import Message

_USE_OUR_GROUP = (
    "batchgang starts every rank and sets MASTER_ADDR, RANK and WORLD_SIZE: leave them alone, and "
    "call init_process_group with no rank, world_size or init_method. A command that starts its "
    "own workers needs --per-node, and one group for all nodes' workers."
)
_ON_PURPOSE = "If the groups are separate on purpose, pass --no-framework-defaults."
_HOW_TO_JOIN = (
    "A torch script needs init_process_group, and DistributedDataParallel or FSDP. With "
    "Lightning, leave devices= and num_nodes= out of the Trainer. With accelerate or Transformers "
    "on the CPU, keep ACCELERATE_USE_CPU=true."
)


class GroupWatch:
    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._roll = GroupJoins(gang.own.nodes)
        self._expects_a_group = False
        self._group_is_unused = False
        self._doubts: dict[str, str] = {}
        self._refused: Verdict | None = None

    def on_message(self, node: int, message: Message) -> None:
        match message:
            case Refusal():
                self._refuse(message)
            case Present():
                self._expects_a_group = True
            case GroupWarning(topic, text) if topic == AFTERWARDS or not self._roll.is_whole:
                self._warn(topic, text)
            case TrainsAlone(place, in_group) if in_group or not self._roll.is_whole:
                self._expects_a_group = True
                self._group_is_unused |= in_group
                how = "without a word to its peers" if in_group else "outside any process group"
                alone = f"{place} on node {node} is training {how}"
                self._warn("alone", f"{alone}: the ranks are UNRELATED COPIES.\n{_HOW_TO_JOIN}")
            case Communicates():
                self._group_is_unused = False
            case Joining() if flaw := self._roll.enter(node, message):
                self._expects_a_group = True
                if message.certain and not self._gang.options.no_framework_defaults:
                    advice = f"{_USE_OUR_GROUP}\n{_ON_PURPOSE}"
                    self._refuse(Refusal(flaw, advice, message.evidence))
                else:
                    self._warn("group", f"{flaw}.\n{_USE_OUR_GROUP}")

    def amend(self, verdict: Verdict) -> Verdict:
        """A refusal outranks the failures that it explains, which can come a moment sooner."""
        if verdict.outcome in (Outcome.STOPPED, Outcome.BAD_NODE):
            return verdict
        if self._refused:
            return self._refused
        if self._roll.is_whole and not self._group_is_unused:
            return verdict
        if verdict.outcome is not Outcome.SUCCEEDED:
            notes = [f"Earlier: {text}" for text in self._doubts.values()]
            return replace(verdict, advice="\n".join([verdict.advice, *notes]).strip())
        if not self._expects_a_group:
            return verdict
        flaw = "trained without using their" if self._roll.is_whole else "never joined one"
        return replace(
            verdict,
            summary=f"{verdict.summary}, but they {flaw} process group",
            advice="WARNING: as far as torch knows they were UNRELATED COPIES, which shared no "
            f"gradients.\n{_HOW_TO_JOIN}",
        )

    def _refuse(self, refusal: Refusal) -> None:
        if self._refused is None:
            # Every node runs the same command, so the one that spoke first is no culprit.
            self._refused = misconfigured(refusal.summary, [], refusal.advice, refusal.evidence)
            self._gang.fail(self._refused)

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._doubts:
            self._doubts[topic] = text
            self._gang.console.warn(text)
