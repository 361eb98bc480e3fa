"""What the nodes' samples say about why one of them may be slow."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median_low

from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.protocol.samples import NodeSample

Samples = Mapping[int, NodeSample]  # by node

STARVED = 0.1  # of a rank's time, spent waiting for a core
_BACKLOG, _BACKLOG_TIMES_USUAL = 0.3, 3.0


def evidence_by_node(samples: Samples) -> dict[int, list[str]]:
    """Of the hardware, for the nodes that have any."""
    backlogs = [each.sending for each in samples.values() if each.sending is not None]
    usual = median_low(backlogs) if backlogs else 0.0
    found = {}
    for node, sample in samples.items():
        evidence = throttling(sample)
        if sample.efa_faults:
            evidence.append(f"a bad link: its EFAs count {count(sample.efa_faults, 'fault')}")
        if (sample.sending or 0) >= max(_BACKLOG, _BACKLOG_TIMES_USUAL * usual):
            evidence.append(
                f"a slow link, its own or its receiver's: its data waits {sample.sending:.0%} of "
                f"the time, other nodes' {usual:.0%}"
            )
        if evidence:
            found[node] = evidence
    return found


def throttling(sample: NodeSample) -> list[str]:
    by_cause = defaultdict(list)
    for each in sample.gpus:
        if each.throttled:
            by_cause[", ".join(each.throttled)].append(each.gpu)
    return [f"{numbered('GPU', gpus)} throttled ({why})" for why, gpus in by_cause.items()]


def starvation(share: float | None) -> list[str]:
    if (share or 0) < STARVED:
        return []
    return [f"a starved CPU: it waits for a core {share:.0%} of the time"]
