"""What exit codes do not show: a loss that was NaN, and processes that had to be killed."""

from collections.abc import Mapping
from dataclasses import replace

from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.verdict import (
    KILLED_AT_THE_END,
    NAN_LOSS,
    Cause,
    Culprit,
    Note,
    Outcome,
    Verdict,
    failed,
)
from batchgang_runtime.protocol.training import Leftovers, NanLoss

_WAIT = "Run it in the foreground, or end the shell script with `wait $!`."


def nan_warning(loss: NanLoss) -> str:
    return f"rank {loss.rank} prints its loss as NaN, and the job goes on: {loss.line}"


def leftovers_warning(by_node: Mapping[int, Leftovers]) -> str:
    total = sum(each.total for each in by_node.values())
    commands = list(dict.fromkeys(name for each in by_node.values() for name in each.commands))
    named = "; ".join(commands[:5]) + "; and more" * (len(commands) > 5)
    return f"killed {count(total, 'process')} left running on {numbered('node', by_node)}: {named}"


def with_nan_losses(verdict: Verdict, by_rank: Mapping[int, NanLoss]) -> Verdict:
    if not (ranks := [rank for rank, each in by_rank.items() if each.times]):
        return verdict
    if verdict.outcome is Outcome.SUCCEEDED:
        verdict = replace(verdict, summary=f"{verdict.summary}, but the loss was NaN")
    text = (
        f"WARNING: the loss that {numbered('rank', ranks)} printed was NaN from this line to the "
        f"end, so the model may be of no use: {by_rank[min(ranks)].line}"
    )
    return verdict.with_notes(Note(NAN_LOSS, text))


def with_leftovers(verdict: Verdict, by_node: Mapping[int, Leftovers]) -> Verdict:
    killed = {node: each for node, each in by_node.items() if each.total}
    text = f"batchgang {leftovers_warning(killed)}" if killed else ""
    culprits = [Culprit(node, rank) for node in sorted(by_node) for rank in by_node[node].trainers]
    if culprits and verdict.outcome is Outcome.SUCCEEDED:
        ranks = numbered("rank", (each.rank or 0 for each in culprits))
        summary = (
            f"the command of {ranks} ({numbered('node', (each.node for each in culprits))}) "
            "exited 0, but left its trainer in the background, where it did not finish"
        )
        verdict = failed(Cause.LEFT_IN_BACKGROUND, summary, _WAIT, text)
        return replace(verdict, culprits=tuple(culprits))
    if not killed:
        return verdict
    text += "\nA file that one of them was writing is incomplete: have the script wait for it."
    return verdict.with_notes(Note(KILLED_AT_THE_END, text))
