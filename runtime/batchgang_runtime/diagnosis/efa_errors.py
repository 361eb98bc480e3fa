"""What NCCL, its plugin and libfabric say when EFA does not work. Causes come before effects."""

from typing import NamedTuple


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
MEMLOCK_FIX = "Set the memlock ulimit to -1 in the job definition. The node is not short of RAM."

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
    "security-group": EfaError(
        r"Unresponsive receiver|indicates that the security group",
        "EFA packets do not reach the other nodes",
        SECURITY_GROUP_FIX,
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
    "plugin": EfaError(
        r"NET/Plugin ?:.{0,200}(No plugin found|Could not find)"
        r"|Failed to initialize any NET plugin|Error: network .{1,40} not found",
        "NCCL cannot load the aws-ofi-nccl plugin",
        "Install it in the image, not the AMI: batchgang's GPU image has it. If yours is under "
        "another name than libnccl-net-ofi.so, give its path in NCCL_NET_PLUGIN.",
    ),
}
# Healthy ranks log these too, of a file name or a protocol that they try before the right one.
WHILE_SEARCHING = ("no-device", "plugin")
# A rank logs this about its peer, so it does not say which end is at fault.
NO_PATH = "security-group"
