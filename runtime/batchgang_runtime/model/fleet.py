"""What the fleet's job definition says that every node should have. All of it is optional."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgang_runtime.model.options import Parser, number, one_of, read_value, whole_number

INSTANCE_TYPE = "BATCHGANG_INSTANCE_TYPE"
EXPECTED_GPUS = "BATCHGANG_EXPECTED_GPUS"
EXPECTED_EFAS = "BATCHGANG_EXPECTED_EFAS"
LINE_RATE = "BATCHGANG_LINE_RATE_GBIT_S"
IOMMU = "BATCHGANG_IOMMU"
HOST_SYS_DIR = "BATCHGANG_HOST_SYS_DIR"
BAD_HOSTS = "BATCHGANG_BAD_HOSTS"  # what a host does when its node asks it to leave
RETIRE_DIR = "BATCHGANG_RETIRE_DIR"  # where the node asks, with a file of one of these names
RETIRE_NOW, RETIRE_AFTER_EXIT = "now", "after-exit"
TERMINATE, REBOOT, KEEP = "terminate", "reboot", "keep"


@dataclass(frozen=True)
class Fleet:
    instance_type: str | None = None
    gpus: int | None = None
    efas: int | None = None
    line_rate_gb_s: float | None = None
    iommu: str | None = None
    bad_hosts: str = KEEP


def read_fleet(environ: Mapping[str, str]) -> Fleet:
    def read(name: str, parse: Parser) -> Any:
        return read_value(name, environ[name], parse) if environ.get(name) else None

    gbit_s = read(LINE_RATE, number("Gbit/s", 0))
    return Fleet(
        instance_type=read(INSTANCE_TYPE, str),
        gpus=read(EXPECTED_GPUS, whole_number(0, 1024)),
        efas=read(EXPECTED_EFAS, whole_number(0, 1024)),
        line_rate_gb_s=gbit_s / 8 if gbit_s else None,
        iommu=read(IOMMU, str),
        bad_hosts=read(BAD_HOSTS, one_of(TERMINATE, REBOOT, KEEP)) or KEEP,
    )
