"""The ends that a job sees coming: its cost cap, and the end of its fleet's Capacity Block."""

from collections.abc import Mapping
from dataclasses import dataclass

from batchgang_runtime.model.options import JobOptions, number, read_value

COST_CAP = "BATCHGANG_COST_CAP"  # in US dollars, for all attempts together
NODE_PRICE = "BATCHGANG_NODE_PRICE"  # in US dollars an hour, as it was at the submit
CAPACITY_BLOCK = "BATCHGANG_CAPACITY_BLOCK"  # its id

BLOCK_RECLAIM_S = 30 * 60  # EC2 begins to terminate a block's instances this long before its end
_BLOCK_UPLOAD_S = 15 * 60
_LEAST_UPLOAD_S = 60
_UPLOAD_SHARE = 0.1


@dataclass(frozen=True)
class CostCap:
    usd: float
    usd_per_hour: float  # of all the job's nodes, spares too

    @classmethod
    def of(cls, variables: Mapping[str, str], nodes: int) -> "CostCap | None":
        """Raises ConfigError."""
        if not (variables.get(COST_CAP) and variables.get(NODE_PRICE)):
            return None
        usd, price = (
            read_value(name, variables[name], number("dollars", 1e-9))
            for name in (COST_CAP, NODE_PRICE)
        )
        return cls(usd, price * nodes)

    @property
    def seconds(self) -> float:
        """For how long it pays the nodes."""
        return self.usd / self.usd_per_hour * 3600

    def working_s(self, options: JobOptions) -> float:
        """The part of that before the ranks are stopped. The rest is for saving and uploading."""
        upload_s = max(self.seconds * _UPLOAD_SHARE, _LEAST_UPLOAD_S)
        return self.seconds - _closing_s(options, upload_s)


def block_margin_s(options: JobOptions) -> float:
    """How long before a Capacity Block's end the ranks are stopped."""
    return BLOCK_RECLAIM_S + _closing_s(options, _BLOCK_UPLOAD_S)


def _closing_s(options: JobOptions, upload_s: float) -> float:
    return options.grace + min(upload_s, options.transfer_timeout)
