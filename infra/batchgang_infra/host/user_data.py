"""A fleet's EC2 user data: our setup script, then the user's own."""

import base64
import shlex
from pathlib import Path

from batchgang_infra.model.fleet_plan import FleetPlan
from batchgang_infra.model.schema import ClusterConfig
from batchgang_infra.names import RETIRE_PATH, Names
from batchgang_runtime.model.fleet import REBOOT

NEWEST_SETUP = 2
MAX_BYTES = 15_000  # of EC2's 16,384; Batch adds a part of its own
PART_TYPES = {"#!": "text/x-shellscript", "#cloud-config": "text/cloud-config"}
_BOUNDARY = "==BATCHGANG=="
# Text that MIME, CDK or CloudFormation would act on.
_SPECIAL = (_BOUNDARY, "Token[", "{{resolve:")


def user_data(plan: FleetPlan, config: ClusterConfig, extra: str | None) -> str:
    return _whole(plan, config, setup_version(plan, config, extra), extra)


def setup_version(plan: FleetPlan, config: ClusterConfig, extra: str | None) -> int:
    """The newest, unless that would replace a compute environment or crowd out the user's part."""
    if plan.config.host_setup:
        return plan.config.host_setup
    fits = len(_whole(plan, config, NEWEST_SETUP, extra)) <= MAX_BYTES
    return NEWEST_SETUP if fits and not plan.config.capacity_block else 1


def _whole(plan: FleetPlan, config: ClusterConfig, version: int, extra: str | None) -> str:
    return _multipart(_setup_script(plan, config, version), _retire_script(plan), extra)


def _multipart(*scripts: str | None) -> str:
    """Batch accepts only MIME multipart, as it merges in its own part."""
    parts = [_part(text) for text in scripts if text]
    header = f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{_BOUNDARY}"\n'
    return f"\n--{_BOUNDARY}\n".join([header, *parts]) + f"\n--{_BOUNDARY}--\n"


def _setup_script(plan: FleetPlan, config: ClusterConfig, version: int) -> str:
    files = ["setup.sh"]
    settings = {
        "kernel_arguments": plan.kernel_arguments,
        "has_nvme": "yes" if plan.machine.nvme_gb else "",
    }
    if config.shared.type == "lustre":
        domain = "amazonaws.com.cn" if config.region.startswith("cn-") else "amazonaws.com"
        server = f"{config.shared.id}.fsx.{config.region}.{domain}"
        settings["lustre_source"] = f"{server}@tcp:/{config.shared.mount_name}"
    if version > 1:
        files.insert(0, "setup_2.sh")
        settings["region"] = config.region
        settings["description"] = Names(config.name).parameter(f"fleets/{plan.name}")
        settings["keeps_warm"] = "yes" if plan.config.keep_warm_minutes else ""
    return _script(files, settings)


def _retire_script(plan: FleetPlan) -> str | None:
    deed = "reboot" if plan.config.bad_hosts == REBOOT else "poweroff"
    settings = {"folder": RETIRE_PATH, "deed": deed}
    return _script(["retire.sh"], settings) if plan.retires_hosts else None


def _script(files: list[str], settings: dict[str, str]) -> str:
    body = "".join(Path(__file__).with_name(name).read_text("utf-8") for name in files)
    # Any change to this text replaces every idle host, so comments are left out of it.
    code = [line for line in body.splitlines() if line.strip() and line.lstrip()[0] != "#"]
    assignments = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    return "\n".join(["#!/bin/bash", *assignments, *code]) + "\n"


def _part(text: str) -> str:
    kind = next(kind for start, kind in PART_TYPES.items() if text.startswith(start))
    if text.isascii() and not any(special in text for special in _SPECIAL):
        return f'Content-Type: {kind}; charset="us-ascii"\n\n{text}'
    encoded = base64.encodebytes(text.encode()).decode()
    return f'Content-Type: {kind}; charset="utf-8"\nContent-Transfer-Encoding: base64\n\n{encoded}'
