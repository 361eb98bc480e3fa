"""The instance types that batchgang knows, with the facts from EC2's DescribeInstanceTypes."""

import csv
import functools
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator

from batchgang_infra.model.fields import Section, Word


class InstanceType(Section):
    """Also the schema of an `[instance_types."name"]` table in the config."""

    vcpus: int = Field(ge=1)
    memory_gib: float = Field(ge=2, allow_inf_nan=False)
    gpus: int = Field(default=0, ge=0)
    gpu_model: str = ""
    network_gbit_s: float = Field(gt=0, allow_inf_nan=False)  # sustained, never the burst rate
    network_cards: int = Field(default=1, ge=1, le=64)
    efas: int = Field(default=0, ge=0)
    nvme_gb: int = Field(default=0, ge=0)
    cpu_vendor: Annotated[Literal["intel", "amd"], Word]

    @model_validator(mode="after")
    def _one_efa_per_card(self) -> "InstanceType":
        if self.efas > self.network_cards:
            raise ValueError(f"a card holds one EFA, so network_cards must be at least {self.efas}")
        return self


@functools.cache
def catalog() -> dict[str, InstanceType]:
    with Path(__file__).with_name("instance_types.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {row.pop("name"): InstanceType.model_validate(row, strict=False) for row in rows}


def exposes_iommu(name: str) -> bool:
    """Only bare metal has an IOMMU. On other types its kernel arguments change nothing."""
    return ".metal" in name
