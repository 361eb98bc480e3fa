"""What NCCL, its plugin and libfabric say when EFA does not work. Causes come before effects."""

import re
from typing import NamedTuple

from batchgang_runtime.model.phrases import shorten


class EfaError(NamedTuple):
    pattern: str
    cause: str
    fix: str


SECURITY_GROUP_FIX = (
    "The security group of the EFA interfaces must allow all traffic from and to the group "
    "itself; an egress rule for 0.0.0.0/0 does not cover EFA."
)
DEVICES_FIX = (
    "Attach an EFA on every network card, and list every /dev/infiniband/uverbsN under devices "
    "in the job definition; a volume does not do."
)
MEMLOCK_FIX = "Set the memlock ulimit to -1 in the job definition. This is seldom a lack of RAM."

SECURITY_GROUP, PEER_GONE, UNANSWERED = "security-group", "peer-gone", "unanswered"

# What follows "Unresponsive receiver" or "remote" where libfabric knows that the peer was reached.
_WAS_REACHED = (
    r" \((was previously responsive|connection previously established|reachable by EFA device)"
)
_NO_NETWORK = r"Failed to initialize any NET plugin|Error: network .{1,40} not found"

EFA_ERRORS = {
    "libcudart": EfaError(
        r"Failed to find CUDA Runtime library|libcudart\.so: cannot open",
        "the aws-ofi-nccl plugin cannot load libcudart.so",
        "Link libcudart.so to the image's libcudart.so.N, in a folder on the library path.",
    ),
    "libibverbs": EfaError(
        r"IBVERBS_PRIVATE_\d+' not found",
        "a second libibverbs hides the one that the EFA installer brought",
        "Remove the other libibverbs from the image or from LD_LIBRARY_PATH.",
    ),
    "memlock": EfaError(
        r"(Libfabric error|NET/OFI).{0,120}Cannot allocate memory",
        "libfabric cannot lock enough memory",
        MEMLOCK_FIX,
    ),
    "device-rdma": EfaError(
        r"FI_EFA_USE_DEVICE_RDMA=1 was set",
        "FI_EFA_USE_DEVICE_RDMA=1 is set, and this EFA has no RDMA",
        "Unset FI_EFA_USE_DEVICE_RDMA.",
    ),
    "gdr": EfaError(
        r"GDR disabled on GDR-supported instance type",
        "GPUDirect RDMA does not work, and this instance type needs it",
        "Use an AMI with a current EFA driver, and aws-ofi-nccl 1.19.2 or later.",
    ),
    "no-device": EfaError(
        r"NET/OFI.{0,200}(No data available|No eligible providers|Failed to initialize sendrecv)"
        r"|fi_getinfo: -61",
        "libfabric finds no EFA device",
        DEVICES_FIX,
    ),
    "plugin-start": EfaError(
        r"NET/OFI (Caught exception in plugin init|Failed to resolve CUDA function"
        r"|Unable to find a protocol|Failed to initialize \w+ protocol(?!:)"
        r"|Initializing plugin failed|(CUDA|aws-ofi-nccl) initialization failed)",
        "the aws-ofi-nccl plugin was loaded, but failed to start",
        "Its first warning names the cause. If that is about CUDA, see that the host's NVIDIA "
        "driver is new enough for the image.",
    ),
    "plugin": EfaError(
        rf"NET/Plugin ?:.{{0,200}}(No plugin found|Could not find)|{_NO_NETWORK}",
        "NCCL cannot load the aws-ofi-nccl plugin",
        "Install it in the image, not the AMI: batchgang's GPU image has it. If yours is under "
        "another name than libnccl-net-ofi.so or libnccl-net.so, give its path in NCCL_NET_PLUGIN.",
    ),
    # Before 2.0, libfabric had one error for both causes. It comes first, as the plugin follows
    # even that one with its banner about the security group.
    UNANSWERED: EfaError(
        rf"Unresponsive (receiver|remote)(?!{_WAS_REACHED})",
        "EFA packets go unanswered, because of either the security group or a dead peer",
        "If it happens again on other hosts, it is the security group. " + SECURITY_GROUP_FIX,
    ),
    SECURITY_GROUP: EfaError(
        r"Unreachable remote|indicates that the security group",
        "EFA packets do not reach the other nodes",
        SECURITY_GROUP_FIX + " If only some nodes say this, a peer may be dead instead.",
    ),
    PEER_GONE: EfaError(
        rf"Unresponsive (receiver|remote){_WAS_REACHED}",
        "a peer that EFA had reached has stopped answering",
        "The peer's process ended, or its host or card failed; the security group is not at "
        "fault. Look at the other nodes' logs, and run the job again.",
    ),
}
# Healthy ranks log these too, of a file, protocol or network that they try before the right one.
WHILE_SEARCHING = ("no-device", "plugin-start", "plugin")
# A rank logs these about its peer, so they do not say which end is at fault.
ABOUT_A_PEER = (UNANSWERED, SECURITY_GROUP, PEER_GONE)
SILENT_PEER = "|".join(EFA_ERRORS[kind].pattern for kind in ABOUT_A_PEER)


def is_the_set_up(kind: str, on_every_node: bool) -> bool:
    """Whether other hosts would fail too.

    libfabric also calls a dead peer unreachable. But where every node says so, none is dead.
    """
    return on_every_node and kind not in (UNANSWERED, PEER_GONE)


def find_errors(log: str) -> dict[str, str]:
    """The first line of each kind in a rank's log, but for those that the log itself rules out."""
    patterns = {kind: error.pattern for kind, error in EFA_ERRORS.items()}
    if re.search(r"NET/OFI Selected provider is efa", log, re.IGNORECASE):
        del patterns["no-device"]
    if "NET/OFI " in log:  # only the plugin prints that
        del patterns["plugin"]
        patterns["plugin-start"] += f"|{_NO_NETWORK}"
    if re.search(r"Using network (AWS )?(Libfabric|OFI)", log, re.IGNORECASE):
        del patterns["plugin-start"]
    errors = {}
    for kind, pattern in patterns.items():
        if found := re.search(pattern, log, re.IGNORECASE):
            start = log.rfind("\n", 0, found.start()) + 1
            errors[kind] = brief_line(log[start : found.end() + 300].split("\n")[0])
    return errors


def brief_line(line: str) -> str:
    """Without the time, host, process and source line in front, so that all ranks' are alike."""
    return shorten(re.sub(r"^.*?(?=NCCL (WARN|INFO) )", "", line).strip(), 300)
