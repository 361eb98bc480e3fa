"""The wording of the verdict on each kind of ending: first those of ranks, then of whole nodes."""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from batchgang_runtime.diagnosis.efa_errors import is_the_set_up
from batchgang_runtime.diagnosis.events import NodeLost, NodeSignalled, RankExit
from batchgang_runtime.diagnosis.exits.known_errors import OF_A_SILENT_PEER, advice_for
from batchgang_runtime.model.batch import NODE_INDEX
from batchgang_runtime.model.bench import BenchResult, describe_peak
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.phrases import count, describe_exit, numbered, shorten, signal_name
from batchgang_runtime.model.variables import CPU_ADVICE
from batchgang_runtime.model.verdict import (
    EXIT_BAD_NODE,
    EXIT_INTERRUPTED,
    NOT_SAVED,
    Cause,
    Culprit,
    Note,
    Outcome,
    Verdict,
    as_shell,
    bad_node,
    failed,
    misconfigured,
    stopped,
    succeeded,
)
from batchgang_runtime.protocol.control import Worker
from batchgang_runtime.protocol.files import Problem

_ADVICE_BY_CODE = {
    126: "Check that the command is executable and that a script starts with a #! line.",
    127: "Check the command's spelling, and that it is installed on every node.",
    128 + signal.SIGKILL: "batchgang did not send that signal. The kernel does when memory runs "
    "out: see the host's kernel log.",
    128 + signal.SIGSEGV: "Set PYTHONFAULTHANDLER=1 to see the Python stack of the crash.",
}
_PORT_ADVICE = "that the security group lets the nodes reach each other, port {port} included"
_STORE = " Rank 0 also hosts torch's store, so it must outlast the others' use of that."


def all_ranks_exited(layout: Layout) -> Verdict:
    ranks = "the only rank" if layout.world_size == 1 else f"all {layout.world_size} ranks"
    return succeeded(f"{ranks} on {count(layout.node_count, 'node')} exited 0")


def bench_finished(result: BenchResult) -> Verdict:
    measured = f"{count(len(result.rows), 'measurement')} on {count(result.nodes, 'node')}"
    return succeeded(f"{measured}, all verified; {describe_peak(result)}")


def with_save_failure(verdict: Verdict, what: str, advice: str = "") -> Verdict:
    """Something that the job made could not be saved, so it is no success."""
    if verdict.outcome is Outcome.SUCCEEDED:
        return failed(Cause.NOT_SAVED, f"{verdict.summary}, but {what}", advice)
    return verdict.with_notes(Note(NOT_SAVED, f"Also, {what}"))


def who_and_how(ended: RankExit) -> str:
    """`rank 3 (node 1) exited with code 7`."""
    how = describe_exit(_own_code(ended))
    if ended.report.worker and ended.report.worker.code is None:
        has_a_reason = ended.report.error or ended.report.asked
        how = "failed" if has_a_reason else f"failed, and its launcher {how}"
    return f"{_who(ended)} {how}"


def _with_its_error(ended: RankExit) -> str:
    error = ended.report.error
    return who_and_how(ended) + (f": {shorten(error, 300)}" if error else "")


def crashed(culprit: RankExit, later: Sequence[RankExit]) -> Verdict:
    """`later` are the other ranks that failed by themselves, echoes aside."""
    summary = _with_its_error(culprit)
    if later:
        summary += f" ({numbered('rank', (each.true_rank for each in later))} failed after it)"
    code = _job_exit_code(culprit)
    own = _own_code(culprit)
    advice = advice_for(culprit.report.known_error) or _ADVICE_BY_CODE.get(as_shell(own), "")
    if culprit.report.code == EXIT_BAD_NODE:
        advice = f"Code {EXIT_BAD_NODE} would make Batch retry the job, so it is not passed on."
    elif not advice and _order_may_mislead(culprit, later):
        advice = (
            f"Rank {later[0].true_rank} ended within a second too, and neither left a traceback, "
            "so the order may mislead. Let the exception out, or print it, to be sure."
        )
    return _failed(Cause.RANK_FAILED, summary, code, culprit, culprit.report.evidence, advice)


def _order_may_mislead(first: RankExit, later: Sequence[RankExit]) -> bool:
    """A script that swallows exceptions hides which rank failed and which only lost its peer."""
    return bool(later) and (
        first.report.code > 0
        and not (first.report.raised or later[0].report.raised)
        and first.report.evidence != later[0].report.evidence
        and later[0].at - first.at < 1
    )


def crashed_slowly(culprit: RankExit) -> Verdict:
    """It raised, but had not finished exiting when we stopped it."""
    summary = f"{_who(culprit)} failed and was slow to exit: {shorten(culprit.report.error, 300)}"
    if culprit.report.worker:  # only its launcher was
        summary = _with_its_error(culprit)
    killed_by_us = culprit.report.code <= 0 or culprit.report.code == 128 + signal.SIGTERM
    code = 1 if killed_by_us else _job_exit_code(culprit)
    advice = advice_for(culprit.report.known_error)
    return _failed(Cause.RANK_FAILED, summary, code, culprit, culprit.report.evidence, advice)


def left_early(culprit: RankExit, victim: RankExit) -> Verdict:
    if culprit.report.left_first is not None:
        culprit = replace(
            culprit, report=replace(culprit.report, worker=Worker(culprit.report.left_first))
        )
    return _failed(
        Cause.RANK_LEFT_EARLY,
        f"{_who(culprit)} exited with code 0 while rank {victim.true_rank} still needed it",
        _job_exit_code(victim),
        culprit,
        _as_seen_by(victim),
        "Every rank must make the same collective calls: look for an early return, or for "
        "ranks with different numbers of batches." + (_STORE if culprit.true_rank == 0 else ""),
    )


def stopped_answering(culprit: RankExit, victim: RankExit) -> Verdict:
    return _failed(
        Cause.RANK_STOPPED_ANSWERING,
        f"{_who(culprit)} stopped answering: every other rank failed while waiting for a peer",
        _job_exit_code(victim),
        culprit,
        _as_seen_by(victim),
        "It was still running. Look for where it hangs or leaves the process group.",
    )


def lost_a_peer(victim: RankExit) -> Verdict:
    return _failed(
        Cause.PEER_LOST,
        f"{_who(victim)} failed while waiting for a peer, and no rank shows a cause of its own",
        _job_exit_code(victim),
        None,
        victim.report.evidence,
        advice_for(victim.report.known_error)
        or "Look for ranks that make different collective calls, or for a network fault.",
    )


def silent_over_efa(witnesses: Sequence[RankExit], layout: Layout) -> Verdict:
    """No rank had failed, so it is a card or the network. Either end may be at fault."""
    first, key = witnesses[0], witnesses[0].report.known_error
    nodes = {each.node for each in witnesses if each.report.known_error == key}
    lasting = is_the_set_up(OF_A_SILENT_PEER[key], len(nodes) == layout.node_count)
    summary = f"ranks on {numbered('node', nodes)} got no answer from a peer over EFA"
    verdict = misconfigured if lasting else bad_node
    return verdict(Cause.PEER_LOST, summary, [], advice_for(key), _as_seen_by(first))


def _who(ended: RankExit) -> str:
    return f"rank {ended.true_rank} (node {ended.node})"


def _own_code(ended: RankExit) -> int:
    worker = ended.report.worker
    return ended.report.code if worker is None or worker.code is None else worker.code


def _as_seen_by(victim: RankExit) -> str:
    return f"As seen by {_who(victim)}:\n{victim.report.evidence}"


def _job_exit_code(ended: RankExit) -> int:
    code = as_shell(ended.report.code)
    return 1 if code == EXIT_BAD_NODE else code


def _failed(
    cause: Cause, summary: str, code: int, who: RankExit | None, evidence: str, advice: str
) -> Verdict:
    culprits = (Culprit(who.node, who.true_rank),) if who else ()
    return Verdict(Outcome.FAILED, code, summary, culprits, evidence, advice, cause)


# Whole nodes.


def missing(nodes: Sequence[int], total: int, timeout_s: float, port: int) -> Verdict:
    return bad_node(
        Cause.NODE_MISSING,
        f"{numbered('node', nodes)} did not join within {timeout_s:g} s "
        f"({total - len(nodes)} of {total} joined)",
        list(nodes),
        f"Check the missing nodes' logs, and {_PORT_ADVICE.format(port=port)}. "
        "If they are only slow to start, raise --join-timeout.",
    )


def nodes_disagree(node: int, reason: str) -> Verdict:
    advice = f"Start every node with the same image and options, and its own {NODE_INDEX}."
    return misconfigured(Cause.NODES_DISAGREE, reason, [node], advice)


def broken_gpus(node: int, fault: str) -> Verdict:
    advice = f"Check the NVIDIA driver on that host. {CPU_ADVICE}"
    return bad_node(
        Cause.GPUS_UNUSABLE, f"node {node} cannot use its GPUs: {fault}", [node], advice
    )


def lost(losses: Sequence[NodeLost], layout: Layout) -> Verdict:
    are_all = len(losses) == len({*layout.nodes} - {layout.main_node})
    are_all &= not all(loss.spares_are_heard for loss in losses)
    if are_all and sum(loss.silent for loss in losses) > 1:
        # All that were left fell silent, which says more about the main node than about them.
        losses = [loss for loss in losses if not loss.silent]
    if not losses or any(loss.amid_silence for loss in losses):
        return bad_node(
            Cause.MAIN_NODE_LOST,
            f"the main node (node {layout.main_node}) is cut off: all other nodes fell silent",
            [layout.main_node],
            "Check the main node's network.",
        )
    first, nodes = losses[0], [loss.node for loss in losses]
    summary = f"node {first.node} ({first.address}) was lost: {first.how}"
    if len(losses) > 1:
        summary += f"; {numbered('node', nodes[1:])} too"
    advice = (
        "Its network is down or its host is frozen. If it was only overloaded, "
        "raise --node-timeout."
        if first.silent
        else "Its batchgang-node was killed or its host went down: see the end of its log."
    )
    return bad_node(Cause.NODE_LOST, summary, nodes, advice)


def stood_still(node: int, main_node: int, pause_s: float) -> Verdict:
    """What a node concludes of itself."""
    is_main = node == main_node
    who = f"the main node (node {node})" if is_main else f"node {node}"
    return bad_node(
        Cause.MAIN_NODE_LOST if is_main else Cause.NODE_LOST,
        f"{who} was frozen for {pause_s:.0f} s, and was given up for lost",
        [node],
        "Its host was suspended or starved, as when memory runs short. If it was only overloaded, "
        "raise --node-timeout.",
    )


def signalled_children(signals: Sequence[NodeSignalled]) -> Verdict:
    first, nodes = signals[0], sorted({each.node for each in signals})
    who = f"node {first.node} ({first.address})" if len(nodes) == 1 else numbered("node", nodes)
    return bad_node(
        Cause.NODE_SIGNALLED,
        f"{who} got {signal_name(first.number)} and the main node did not",
        nodes,
        "That usually means a host is being taken away. Run the job again.",
    )


def stopped_by(number: int, where: str) -> Verdict:
    verdict = stopped(Cause.SIGNAL, f"the job was stopped by {signal_name(number)} on {where}")
    return replace(verdict, exit_code=EXIT_INTERRUPTED) if number == signal.SIGINT else verdict


def survived(pids_by_node: Mapping[int, Sequence[int]], after: Verdict | None = None) -> Verdict:
    """`after` is the failure that the ranks would have been restarted for."""
    node = min(pids_by_node)
    summary = f"SIGKILL has not ended {numbered('pid', pids_by_node[node])} on node {node}"
    if others := pids_by_node.keys() - {node}:
        summary += f", nor everything on {numbered('node', others)}"
    summary += ", so no ranks can start there"
    evidence = f"Before that, {after.summary}\n{after.evidence}".strip() if after else ""
    advice = "Such a process is stuck in the GPU's driver or in a file system, and keeps its GPU."
    return bad_node(Cause.PROCESS_SURVIVED, summary, pids_by_node, advice, evidence)


def not_prepared(node: int, problem: Problem) -> Verdict:
    summary = f"node {node} could not get the job ready: {problem.summary}"
    if problem.may_pass:
        return bad_node(Cause.NOT_PREPARED, summary, [node], problem.advice, problem.evidence)
    # Every node was given the same job, so the one that spoke first is no culprit.
    return misconfigured(Cause.NOT_PREPARED, summary, [], problem.advice, problem.evidence)


def not_staged(node: int, problem: Problem) -> Verdict:
    return replace(not_prepared(node, problem), cause=Cause.NOT_STAGED)


def not_prepared_in_time(nodes: Collection[int], cause: Cause = Cause.NOT_PREPARED) -> Verdict:
    summary = f"{numbered('node', nodes)} did not get ready in time"
    advice = "If that is only slow, raise --transfer-timeout."
    return bad_node(cause, summary, nodes, advice)


# What a child concludes when it gets no verdict on the job.


def main_unreachable(
    main_node: int, address: str, port: int, timeout_s: float, why: str
) -> Verdict:
    return bad_node(
        Cause.MAIN_NODE_LOST,
        f"could not join the main node (node {main_node}) at {address}:{port} "
        f"within {timeout_s:g} s: {why}",
        [main_node],
        f"Check the main node's log, and {_PORT_ADVICE.format(port=port)}.",
    )


def dismissed(node: int, why: str, cause: Cause) -> Verdict:
    return bad_node(cause, f"the job goes on without this node: {why}", [node], "")


def main_lost(main_node: int, how: str) -> Verdict:
    return bad_node(
        Cause.MAIN_NODE_LOST,
        f"the main node (node {main_node}) was lost: {how}",
        [main_node],
        "See the end of the main node's log.",
    )
