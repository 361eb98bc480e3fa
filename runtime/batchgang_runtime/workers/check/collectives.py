"""The collectives, each with its buffers and the result that it must give.

Small whole numbers sum exactly in float32. They differ by rank, place and turn, so that a rank
left out, a misplaced piece and a stale buffer all show.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from batchgang_runtime.workers.check.device import Device

BUFFERS = 5  # the most that one collective holds at once, in messages
_PERIOD = 251


@dataclass(frozen=True)
class Team:
    """A process group. Members are global ranks."""

    group: Any
    members: list[int]
    device: Device

    @property
    def place(self) -> int:
        return self.members.index(dist.get_rank())


@dataclass(frozen=True)
class Operation:
    run: Callable[[], object]
    result: torch.Tensor
    expected: Callable[[], torch.Tensor]

    def count_wrong(self) -> int:
        return int(torch.count_nonzero(self.result != self.expected()))


def prepare(collective: str, team: Team, elements: int, turn: int) -> Operation:
    """`elements` is nccl-tests' whole message, which the ranks divide where they hold a part."""
    group, ranks, place = team.group, len(team.members), team.place
    shares = [1 + (member + turn) % 61 for member in team.members]
    part = elements // ranks
    own_part = slice(place * part, (place + 1) * part)

    def pattern(length: int, share: int, start: int = 0) -> torch.Tensor:
        period = torch.arange(share, share + _PERIOD, dtype=torch.float32, device=team.device.name)
        return period.roll(-(start % _PERIOD)).repeat(length // _PERIOD + 1)[:length]

    def sums() -> torch.Tensor:
        return pattern(elements, 0).mul_(ranks).add_(sum(shares))

    sent = pattern(part if collective == "all_gather" else elements, shares[place])
    if collective == "all_reduce":
        return Operation(lambda: dist.all_reduce(sent, group=group), sent, sums)
    if collective == "broadcast":
        return Operation(
            lambda: dist.broadcast(sent, team.members[0], group=group),
            sent,
            lambda: pattern(elements, shares[0]),
        )
    received = sent.new_zeros(part if collective == "reduce_scatter" else elements)
    if collective == "all_gather":
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return Operation(
            lambda: gather(received, sent, group=group),
            received,
            lambda: torch.cat([pattern(part, share) for share in shares]),
        )
    if collective == "reduce_scatter":
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return Operation(
            lambda: scatter(received, sent, group=group), received, lambda: sums()[own_part]
        )
    if collective == "alltoall":
        return Operation(
            lambda: dist.all_to_all_single(received, sent, group=group),
            received,
            lambda: torch.cat([pattern(part, share, own_part.start) for share in shares]),
        )

    def send_and_receive() -> None:
        after, before = team.members[(place + 1) % ranks], team.members[place - 1]
        both = [
            dist.P2POp(dist.irecv, received, before, group),
            dist.P2POp(dist.isend, sent, after, group),
        ]
        for work in dist.batch_isend_irecv(both):
            work.wait()

    return Operation(send_and_receive, received, lambda: pattern(elements, shares[place - 1]))
