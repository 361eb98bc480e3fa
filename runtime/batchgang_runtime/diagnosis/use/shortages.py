"""Notices GPUs that sit idle, and memory or a disk that is about to run out."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import pairwise

from batchgang_runtime.diagnosis.use.evidence import Samples
from batchgang_runtime.model.phrases import duration, numbered, size
from batchgang_runtime.protocol.samples import NodeSample, Room

IDLE_GPUS = "idle GPUs"
_IDLE_BELOW = 0.05
_IDLE_S = 300.0
_LOW_SHARE, _LOW_BYTES = 0.1, 20 * 2**30  # of room left, whichever is less
_TREND_SAMPLES, _TREND_S = 7, 300.0
_ADVICE = {
    "memory": "The kernel then kills a rank. Use fewer loader workers, or look for a leak.",
    "/dev/shm": "Data loader workers then die. Lower num_workers or prefetch_factor.",
    "scratch space": "Writes then fail. Keep fewer checkpoints there, or use a larger disk.",
}


def rooms_of(sample: NodeSample) -> dict[str, Room]:
    rooms = zip(_ADVICE, (sample.memory, sample.shared_memory, sample.scratch), strict=True)
    return {name: room for name, room in rooms if room}


def is_low(room: Room) -> bool:
    return room.total - room.used < min(_LOW_SHARE * room.total, _LOW_BYTES)


def idle_in(sample: NodeSample) -> list[int]:
    return [each.gpu for each in sample.gpus if each.busy is not None and each.busy < _IDLE_BELOW]


class ShortageSearch:
    """One for each start of the ranks."""

    def __init__(self) -> None:
        self._idle_since: dict[int, dict[int, float]] = {}  # by node and GPU
        self._used: dict[tuple[int, str], deque[tuple[float, int]]] = defaultdict(
            lambda: deque(maxlen=_TREND_SAMPLES)
        )

    def note(self, node: int, sample: NodeSample, now: float) -> None:
        since = self._idle_since.get(node, {})
        self._idle_since[node] = {gpu: since.get(gpu, now) for gpu in idle_in(sample)}
        for name, room in rooms_of(sample).items():
            self._used[node, name].append((now, room.used))

    def warnings(self, samples: Samples, now: float) -> Iterator[tuple[str, str]]:
        """Each with its kind, and for all nodes at once."""
        if warning := self._idle_gpus(samples, now):
            yield IDLE_GPUS, warning
        short: dict[str, dict[int, Room]] = defaultdict(dict)
        for node, sample in samples.items():
            for name, room in rooms_of(sample).items():
                if is_low(room) or self._full_in_s(node, name, room):
                    short[name][node] = room
        for name, by_node in short.items():
            node = max(by_node, key=lambda each: by_node[each].share)
            room, left_s = by_node[node], self._full_in_s(node, name, by_node[node])
            text = f"{name} is running out on {numbered('node', by_node)}: "
            text += f"{size(max(room.total - room.used, 0))} of {size(room.total)} is left"
            text += f" on node {node}" * (len(by_node) > 1)
            text += f", which at this rate lasts {duration(left_s)}" if left_s else ""
            yield name, f"{text}\n{_ADVICE[name]}"

    def _idle_gpus(self, samples: Samples, now: float) -> str | None:
        since = {node: self._idle_since.get(node, {}) for node in samples}
        if all(now - at < _IDLE_S for each in since.values() for at in each.values()):
            return None
        # Nodes' samples come at different moments, so those that are nearly there count too.
        idle = {
            n: [g for g, at in each.items() if now - at >= _IDLE_S / 2] for n, each in since.items()
        }
        idle = {node: gpus for node, gpus in idle.items() if gpus}
        total = sum(len(each.gpus) for each in samples.values())
        which = numbered("node", idle)
        if len(idle) == 1:
            which = f"{numbered('GPU', *idle.values())} of {which}"
        return (
            f"{sum(map(len, idle.values()))} of {total} GPUs have been idle for "
            f"{duration(_IDLE_S)}, and are paid for: {which}\n"
            "`batchgang stacks` shows what the ranks do instead."
        )

    def _full_in_s(self, node: int, name: str, room: Room) -> float | None:
        """Only if it is over half full, and has grown from each sample to the next."""
        past = self._used[node, name]
        if room.share < 0.5 or len(past) < _TREND_SAMPLES:
            return None
        slowest = min((b - a) / max(t - s, 1e-3) for (s, a), (t, b) in pairwise(past))
        left = max(room.total - room.used, 1)
        return left / slowest if slowest * _TREND_S > left else None
