"""Notices a rank that trains without its peers.

Having joined a group proves too little: accelerate can join one and then ignore it, and a script
can lack DistributedDataParallel. But DDP, FSDP and ZeRO all communicate before their first step.
"""

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType

from batchgang_runtime.in_rank.collectives import C10D
from batchgang_runtime.protocol.groups import Communicates, TrainsAlone
from batchgang_runtime.protocol.wire import Send


class StepWatch:
    def __init__(self, tell: Send, place: Callable[[], str]) -> None:
        self._tell = tell
        self._place = place
        self._was_alone = False
        self._settled = False

    def install(self, torch: ModuleType) -> None:
        is_compiling = torch.compiler.is_compiling

        # A hook cannot remove itself while torch walks the hooks, so it only falls silent.
        def before_step(*_: object) -> None:
            if not is_compiling() and not self._settled:
                with contextlib.suppress(Exception):
                    self._look()

        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(before_step)

    def _look(self) -> None:
        self._settled = True  # also if this torch hides its counts
        groups = list(sys.modules[C10D]._world.pg_map)
        backends = [pg._get_backend(device) for pg in groups for device in pg._device_types]
        if any(each._get_sequence_number_for_group() for each in backends):
            if self._was_alone:  # as in local SGD, which averages now and then
                self._tell(Communicates())
            return
        self._settled = False
        if not self._was_alone:
            self._was_alone = True
            self._tell(TrainsAlone(self._place(), in_group=bool(groups)))
