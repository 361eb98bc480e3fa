"""A fleet's EC2 user data: our setup script, then the user's own."""

import base64
import shlex
from pathlib import Path

from batchgang_infra.model.fleet_plan import FleetPlan
from batchgang_infra.model.schema import ClusterConfig

MAX_BYTES = 15_000  # of EC2's 16,384; Batch adds a part of its own
PART_TYPES = {"#!": "text/x-shellscript", "#cloud-config": "text/cloud-config"}
_BOUNDARY = "==BATCHGANG=="
# Text that MIME, CDK or CloudFormation would act on.
_SPECIAL = (_BOUNDARY, "Token[", "{{resolve:")


def user_data(plan: FleetPlan, config: ClusterConfig, extra: str | None) -> str:
    """Batch accepts only MIME multipart, as it merges in its own part."""
    parts = [_part(text) for text in (_setup_script(plan, config), extra) if text]
    header = f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{_BOUNDARY}"\n'
    return f"\n--{_BOUNDARY}\n".join([header, *parts]) + f"\n--{_BOUNDARY}--\n"


def _setup_script(plan: FleetPlan, config: ClusterConfig) -> str:
    settings = {
        "kernel_arguments": plan.kernel_arguments,
        "has_nvme": "yes" if plan.machine.nvme_gb else "",
    }
    if config.shared.type == "lustre":
        domain = "amazonaws.com.cn" if config.region.startswith("cn-") else "amazonaws.com"
        server = f"{config.shared.id}.fsx.{config.region}.{domain}"
        settings["lustre_source"] = f"{server}@tcp:/{config.shared.mount_name}"
    shebang, *body = Path(__file__).with_name("setup.sh").read_text("utf-8").splitlines()
    # Any change to this text replaces every idle host, so comments are left out of it.
    code = [line for line in body if line.strip() and not line.lstrip().startswith("#")]
    assignments = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    return "\n".join([shebang, *assignments, *code]) + "\n"


def _part(text: str) -> str:
    kind = next(kind for start, kind in PART_TYPES.items() if text.startswith(start))
    if text.isascii() and not any(special in text for special in _SPECIAL):
        return f'Content-Type: {kind}; charset="us-ascii"\n\n{text}'
    encoded = base64.encodebytes(text.encode()).decode()
    return f'Content-Type: {kind}; charset="utf-8"\nContent-Transfer-Encoding: base64\n\n{encoded}'
