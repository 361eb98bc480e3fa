"""Findings about single nodes, from what each says of itself."""

import statistics
from collections.abc import Iterator, Mapping

from batchgang_runtime.diagnosis import efa_errors
from batchgang_runtime.diagnosis.check.findings import Names, grouped
from batchgang_runtime.model.check_summary import BAD_NODE, MISCONFIGURED, WARNING, Finding
from batchgang_runtime.model.fleet import Fleet
from batchgang_runtime.model.phrases import numbered, size
from batchgang_runtime.model.variables import CPU_ADVICE
from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.check import CheckProcessFailed, GpuHealth, NodeFacts

_GIB = 1024**3
_SMALLEST_SHM_BYTES = {"nccl": _GIB, "gloo": _GIB // 8}
# Of the median. Cores differ more than GPUs do, as they share caches with other work.
_STRAGGLER_SHARE = {"nccl": 0.75, "gloo": 0.33}
_IOMMU_ARGUMENTS = {"passthrough": {"iommu=pt"}, "off": {"intel_iommu=off", "amd_iommu=off"}}
_MOST_FINDINGS = 4


def failed_processes(
    failures: Mapping[int, CheckProcessFailed], backend: str, names: Names
) -> Finding:
    first = min(failures.values(), key=lambda each: each.kind != check.BAD_TORCH)
    nodes = tuple(sorted(node for node, each in failures.items() if each.kind == first.kind))
    if first.kind == check.CRASHED:
        summary = f"the check's process on {names.briefly(nodes)} {first.reason}"
        advice = "Check that this Python can import torch, or name another with --check-python."
        return Finding("crash", names.severity(nodes), summary, nodes, advice, first.evidence)
    if backend == "nccl":
        advice = f"Install a CUDA build of torch (pip install torch). {CPU_ADVICE}"
    else:
        advice = (
            "Install torch (pip install torch), or name a Python that has it with "
            "--check-python. For a job without torch, use --check off."
        )
    summary = f"the check failed on {numbered('node', nodes)}: {first.reason}"
    return Finding("torch", MISCONFIGURED, summary, nodes, advice)


def judge_facts(
    facts: Mapping[int, NodeFacts], fleet: Fleet, backend: str, names: Names
) -> Iterator[Finding]:
    def each(kind: str, stops: bool, advice: str, texts: Mapping[int, str]) -> Iterator[Finding]:
        for text, nodes in list(grouped(texts).items())[:_MOST_FINDINGS]:
            severity = names.severity(texts) if stops else WARNING
            yield Finding(kind, severity, f"{names.briefly(nodes)}: {text}", nodes, advice)

    on_efa = {node: each for node, each in facts.items() if each.expected_efas}
    lacking = {
        node: f"{each.efas} of {each.expected_efas} EFA devices are visible"
        for node, each in on_efa.items()
        if each.efas < each.expected_efas
    }
    yield from each("efa-devices", True, efa_errors.DEVICES_FIX, lacking)
    unopenable = {
        node: f"{', '.join(each.unopenable_devices)} cannot be opened, which can turn all EFAs off"
        for node, each in on_efa.items()
        if each.unopenable_devices and node not in lacking
    }
    yield from each("efa-devices", False, efa_errors.DEVICES_FIX, unopenable)
    locked = {
        node: f"memlock is limited to {size(each.memlock_bytes)}, and EFA needs it unlimited"
        for node, each in on_efa.items()
        if each.memlock_bytes is not None
    }
    yield from each("memlock", False, efa_errors.MEMLOCK_FIX, locked)
    small = {
        node: f"/dev/shm holds only {size(each.shm_bytes)}, and DataLoader workers need more"
        for node, each in facts.items()
        if each.shm_bytes and each.shm_bytes < _SMALLEST_SHM_BYTES[backend]
    }
    yield from each("shm", False, "Raise sharedMemorySize in the job definition.", small)
    wanted = _IOMMU_ARGUMENTS.get(fleet.iommu or "")
    translating = {
        node: f'the IOMMU is on, and the kernel\'s arguments do not say "{fleet.iommu}"'
        for node, each in facts.items()
        if wanted and each.has_iommu and not wanted & set(each.kernel_arguments)
    }
    yield from each("iommu", False, "See the host's cloud-init log for its reboot.", translating)
    yield from _versions(facts)


def _versions(facts: Mapping[int, NodeFacts]) -> Iterator[Finding]:
    parts: dict[str, Mapping[int, str | None]] = {
        "torch": {node: each.torch for node, each in facts.items()},
        "NCCL": {node: each.nccl for node, each in facts.items()},
        "the NVIDIA driver": {n: each.health.driver for n, each in facts.items() if each.health},
    }
    for part, versions in parts.items():
        groups = grouped({node: version for node, version in versions.items() if version})
        if len(groups) > 1:
            _, *rarer = by_size = sorted(groups, key=lambda each: -len(groups[each]))
            listed = (f"{each} on {numbered('node', groups[each])}" for each in by_size[:3])
            summary = f"nodes differ in {part}: {'; '.join(listed)}"
            nodes = tuple(sorted(node for each in rarer for node in groups[each]))
            yield Finding("versions", WARNING, summary, nodes, "Use one image and one AMI.")


def judge_health(health: Mapping[int, GpuHealth], names: Names) -> Iterator[Finding]:
    if faulty := tuple(sorted(node for node, each in health.items() if each.faults)):
        summary = f"{names.of(faulty[:1])}: {'; '.join(health[faulty[0]].faults[:3])}"
        if faulty[1:]:
            summary += f" ({numbered('node', faulty[1:])} too)"
        yield Finding("gpu-health", BAD_NODE, summary, faulty, "Do not train on that GPU.")
    doubts = {node: "; ".join(each.doubts[:3]) for node, each in health.items() if each.doubts}
    for text, nodes in list(grouped(doubts).items())[:_MOST_FINDINGS]:
        summary, advice = f"{names.briefly(nodes)}: {text}", "It will set every rank's pace."
        yield Finding("gpu-health", WARNING, summary, nodes, advice)
    unread = {node: each.error for node, each in health.items() if each.error or not each.driver}
    for error, nodes in list(grouped(unread).items())[:_MOST_FINDINGS]:
        summary = f"the GPUs' health was not checked on {names.briefly(nodes)}"
        advice = "Install nvidia-ml-py beside torch."
        if error:
            summary += f": {error}"
            advice = "Run nvidia-smi on the host, and look for Xid in its kernel log."
        yield Finding("gpu-health", WARNING, summary, nodes, advice)


def both_readings(earlier: GpuHealth | None, later: GpuHealth) -> GpuHealth:
    """Each rank reads all its node's GPUs while it loads its own. What any of them saw counts."""
    if earlier is None:
        return later
    return GpuHealth(
        tuple(dict.fromkeys(earlier.faults + later.faults)),
        tuple(dict.fromkeys(earlier.doubts + later.doubts)),
        earlier.driver or later.driver,
        earlier.error or later.error,
    )


def judge_speeds(
    gflop_s: Mapping[tuple[int, int], float], backend: str, names: Names
) -> Iterator[Finding]:
    """By node and local rank."""
    if not gflop_s:
        return
    usual = statistics.median_high(gflop_s.values())
    slow = sorted(
        (each, who) for who, each in gflop_s.items() if each < _STRAGGLER_SHARE[backend] * usual
    )
    if slow:
        speed, (node, local_rank) = slow[0]
        part = f"GPU {local_rank}" if backend == "nccl" else "the CPU"
        summary = (
            f"{part} of {names.of([node])} multiplies at {speed / usual:.0%} of the others' speed"
        )
        nodes = tuple(sorted({node for _, (node, _) in slow}))
        if len(nodes) > 1:
            summary += f"; {numbered('node', nodes)} all have a straggler"
        yield Finding("straggler", WARNING, summary, nodes, "Every step will wait for it.")
