"""Whether EFA carried the traffic. No evidence is "unproved", never a pass."""

import re
from collections.abc import Iterator

from batchgang_runtime.diagnosis import efa_errors
from batchgang_runtime.diagnosis.check.findings import Endings, Names, with_warnings
from batchgang_runtime.diagnosis.efa_errors import ABOUT_A_PEER, EFA_ERRORS, is_the_set_up
from batchgang_runtime.model.check_summary import (
    BAD_NODE,
    EFA,
    MISCONFIGURED,
    TCP,
    UNPROVED,
    WARNING,
    Finding,
)
from batchgang_runtime.model.fleet import HOST_SYS_DIR
from batchgang_runtime.model.nccl_settings import PLUGIN_NAMES
from batchgang_runtime.model.phrases import count, size
from batchgang_runtime.protocol.check import NcclLog, TrialEnded

GPUDIRECT = "gpudirect"

_IDLE_BYTES = 64 * 1024
# The GPU types for which aws-ofi-nccl itself demands devices that can do GPUDirect.
_NEEDS_GPUDIRECT = re.compile(r"(?!p5\.4xlarge)p([4-9]|\d\d).*|g7e\.(12|24|48)xlarge")


def known_error(endings: Endings, names: Names) -> Finding | None:
    """Why EFA did not work, if a log says."""
    for kind, error in EFA_ERRORS.items():
        lines = {
            node: log.errors[kind]
            for node, ended in sorted(endings.items())
            for log in ended.logs
            if kind in log.errors
        }
        if lines:
            nodes, line = tuple(lines), next(iter(lines.values()))
            where, blamed = ("as seen from", ()) if kind in ABOUT_A_PEER else ("on", nodes)
            summary = f"EFA does not work {where} {names.briefly(nodes)}: {error.cause}"
            severity = MISCONFIGURED if is_the_set_up(kind, names.are_all(nodes)) else BAD_NODE
            finding = Finding(f"efa-{kind}", severity, summary, blamed, error.fix, line)
            return with_warnings(finding, endings)
    return None


def more_telling(failure: Finding, error: Finding | None) -> Finding:
    """An error that names no node never replaces a failure that does."""
    return error if error and (error.nodes or not failure.nodes) else failure


def seen_transport(endings: Endings) -> str:
    """For a job that has no EFA to prove."""
    logs = [log for ended in endings.values() for log in ended.logs]
    return TCP if any(map(_uses_tcp, logs)) else UNPROVED


def prove_efa(
    endings: Endings, procs: int, efas: int, message_bytes: int, names: Names
) -> tuple[str, list[Finding]]:
    """The transport, and what is wrong with it, after a trial that passed."""
    logs = {node: ended.logs for node, ended in sorted(endings.items())}
    if nodes := tuple(node for node in logs if any(map(_uses_tcp, logs[node]))):
        log = next(filter(_uses_tcp, logs[nodes[0]]))
        how = f"libfabric's {log.provider} provider" if log.provider not in (None, EFA) else "TCP"
        summary = f"NCCL uses {how} instead of EFA on {names.briefly(nodes)}"
        advice = "Unset any NCCL_NET and FI_PROVIDER of your own. " + EFA_ERRORS["plugin"].fix
        tcp = Finding("tcp", names.severity(nodes), summary, nodes, advice)
        return TCP, [known_error(endings, names) or with_warnings(tcp, endings)]

    found = list(_judge_counters(endings, message_bytes, names))
    fewest = {
        node: min((log.nics for log in logs[node] if log.nics is not None), default=efas)
        for node in logs
    }
    if nodes := tuple(node for node in fewest if fewest[node] < efas):
        summary = f"NCCL uses {fewest[nodes[0]]} of {count(efas, 'EFA')} on {names.briefly(nodes)}"
        found.insert(
            0, Finding("efa-cards", names.severity(nodes), summary, nodes, efa_errors.DEVICES_FIX)
        )
    proved = (node for node in logs if sum(map(_proves_efa, logs[node])) == procs)
    if nodes := tuple(sorted({each.node for each in names.nodes} - set(proved))):
        summary = f"EFA is unproved: NCCL's log does not show it on {names.briefly(nodes)}"
        unproved = Finding("efa-unproved", WARNING, summary, nodes)
        return UNPROVED, [*found, with_warnings(unproved, endings)]
    return UNPROVED if any(each.kind == "efa-unused" for each in found) else EFA, found


def sent_bytes(endings: Endings) -> int | None:
    """What all EFAs sent together, or None if some node's counters could not be read."""
    if not all(ended.traffic for ended in endings.values()):
        return None
    return sum(each.sent_bytes for ended in endings.values() for each in ended.traffic.values())


def needs_gpudirect(instance_type: str | None) -> bool:
    return bool(_NEEDS_GPUDIRECT.fullmatch(instance_type or ""))


def uses_gpudirect(endings: Endings) -> bool | None:
    seen = set(map(_has_gpudirect, endings.values()))
    return False if False in seen else None if None in seen else True


def gaps_in_proof(endings: Endings, instance_type: str | None, names: Names) -> Iterator[Finding]:
    """Warnings of what a trial over EFA did not show."""
    if nodes := tuple(node for node in sorted(endings) if not endings[node].traffic):
        summary = f"EFA's counters cannot be read on {names.briefly(nodes)}"
        advice = (
            "So only NCCL's log shows that EFA carried the data. Mount the host's /sys read-only, "
            f"and name it in {HOST_SYS_DIR}, as batchgang's fleets do."
        )
        yield Finding("efa-counters", WARNING, summary, nodes, advice)
    lacking = tuple(node for node in sorted(endings) if not _has_gpudirect(endings[node]))
    if lacking and needs_gpudirect(instance_type):
        summary = f"NCCL's log shows no channel with GPUDirect RDMA on {names.briefly(lacking)}"
        advice = (
            f"A {instance_type} is much slower without it. Unset any NCCL_NET_GDR_LEVEL and "
            "NCCL_TOPO_FILE of your own, and use an AMI with a current EFA driver."
        )
        yield Finding(GPUDIRECT, WARNING, summary, lacking, advice)


def _has_gpudirect(ended: TrialEnded) -> bool | None:
    """One channel is enough: ranks far from a card go without it, or have no channel at all."""
    return max((log.gpudirect for log in ended.logs if log.gpudirect is not None), default=None)


def _uses_tcp(log: NcclLog) -> bool:
    return (
        log.socket_channels
        or (log.network or "").lower() == "socket"
        or log.provider not in (None, EFA)
    )


def _proves_efa(log: NcclLog) -> bool:
    uses_plugin = (log.network or "").lower() in PLUGIN_NAMES
    return uses_plugin and log.provider == EFA and log.nics is not None


def _judge_counters(endings: Endings, message_bytes: int, names: Names) -> Iterator[Finding]:
    traffic = {node: ended.traffic for node, ended in sorted(endings.items()) if ended.traffic}
    sent = {node: sum(each.sent_bytes for each in traffic[node].values()) for node in traffic}
    # A node sends at least one whole message in each all_reduce, and a trial has several.
    if unused := tuple(node for node in sent if sent[node] < message_bytes):
        summary = (
            f"the EFAs of {names.briefly(unused)} sent only {size(sent[unused[0]])} "
            f"during several all_reduces of {size(message_bytes)}"
        )
        advice = "The data took another way. NCCL's log shows which."
        yield Finding("efa-unused", names.severity(unused), summary, unused, advice)
    idle = {
        node: [name for name, each in traffic[node].items() if each.sent_bytes < _IDLE_BYTES]
        for node in traffic
        if node not in unused
    }
    if nodes := tuple(node for node in idle if idle[node]):
        summary = f"{count(len(idle[nodes[0]]), 'EFA')} stayed idle on {names.briefly(nodes)}"
        yield Finding("efa-idle", WARNING, summary, nodes, evidence=" ".join(idle[nodes[0]]))
    if nodes := tuple(node for node in traffic if any(t.faults for t in traffic[node].values())):
        summary = f"EFA counted timeouts or unresponsive peers on {names.briefly(nodes)}"
        yield Finding("efa-faults", WARNING, summary, nodes)
