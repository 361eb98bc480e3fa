"""The main node's record of what the nodes say about GPUs, losses and leftover processes."""

from batchgang_runtime.diagnosis import remarks
from batchgang_runtime.diagnosis.exits.gpu_errors import DISPUTED_XIDS, SERIOUS_XIDS
from batchgang_runtime.diagnosis.hardware import GpuRecord, describe_xid
from batchgang_runtime.protocol.training import GpusRead, Leftovers, NanLoss, TrainingNews, Xid
from batchgang_runtime.system.output.console import Console


class TrainingWatch:
    """One for each start of the ranks. It warns, and stops nothing."""

    def __init__(self, console: Console) -> None:
        self.gpus = GpuRecord()
        self.losses: dict[int, NanLoss] = {}  # by rank, the latest
        self.leftovers: dict[int, Leftovers] = {}  # by node
        self._console = console

    def on_news(self, node: int, news: TrainingNews) -> None:
        match news:
            case Xid(code=code) if code in SERIOUS_XIDS or code in DISPUTED_XIDS:
                self.gpus.add_xid(node, news)
                self._console.warn(f"on node {node}, {describe_xid(news)}: it may be failing")
            case GpusRead():
                self.gpus.readings[node] = news
            case NanLoss():
                if not self.losses:
                    self._console.warn(remarks.nan_warning(news))
                self.losses[news.rank] = news
            case Leftovers():
                self.leftovers[node] = news

    def warn_of_leftovers(self) -> None:
        """Once for all nodes, when they have stopped."""
        if killed := {node: each for node, each in self.leftovers.items() if each.total}:
            self._console.warn(remarks.leftovers_warning(killed))
