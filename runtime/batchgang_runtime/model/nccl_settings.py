"""The variables that leave NCCL no way to fall back from EFA, and those that do harm. No I/O."""

from collections.abc import Collection, Mapping

from batchgang_runtime.model.fleet import read_fleet

# NCCL_NET makes a fall back an error. Huge pages make a DataLoader's fork run out of memory.
_EFA = {
    "NCCL_NET": "Libfabric",
    "NCCL_NET_PLUGIN": "ofi",
    "FI_PROVIDER": "efa",
    "FI_EFA_USE_HUGE_PAGE": "0",
}
_TCP = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}

# aws-ofi-nccl has had the first name only since 1.15. The second is NCCL's default.
OFI_LIBRARY, DEFAULT_LIBRARY = "libnccl-net-ofi.so", "libnccl-net.so"
PLUGIN_NAMES = ("libfabric", "ofi", "aws libfabric")

_ABORTS = "makes libfabric abort"
_LIMITS_TUNER = "limits the choice of AWS's tuner"
_PRESET = "overrides what the plugin chooses for this instance type"
_TCP_ONLY = "affects only TCP"
_HARMFUL = {
    "FI_EFA_USE_DEVICE_RDMA": "is automatic now, and aborts the process on EFAs without RDMA",
    "FI_EFA_MTU_SIZE": _ABORTS,
    "FI_EFA_TX_IOV_LIMIT": _ABORTS,
    "FI_EFA_RX_IOV_LIMIT": _ABORTS,
    "FI_EFA_SET_CUDA_SYNC_MEMOPS": "is obsolete",
    "FI_EFA_ENABLE_SHM_TRANSFER": "is not needed",
    "RDMAV_FORK_SAFE": "does harm on current kernels",
    "RDMAV_HUGEPAGES_SAFE": "does harm on current kernels",
    "NCCL_PROTO": _LIMITS_TUNER,
    "NCCL_ALGO": _LIMITS_TUNER,
    "NCCL_BUFFSIZE": _PRESET,
    "NCCL_P2P_NET_CHUNKSIZE": _PRESET,
    "NCCL_NVLS_CHUNKSIZE": _PRESET,
    "NCCL_NVLSTREE_MAX_CHUNKSIZE": _PRESET,
    "NCCL_TOPO_FILE": _PRESET,
    "NCCL_TUNER_PLUGIN": _PRESET,
    "NCCL_MIN_NCHANNELS": _PRESET,
    "NCCL_MAX_NCHANNELS": _PRESET,
    "NCCL_SOCKET_NTHREADS": _TCP_ONLY,
    "NCCL_NSOCKS_PERTHREAD": _TCP_ONLY,
}


def efas_to_use(environ: Mapping[str, str], nodes: int, on_gpus: bool, found: int) -> int:
    """The fleet's number; outside a fleet, as many as there are. Only NCCL can use them."""
    if nodes == 1 or not on_gpus:
        return 0
    expected = read_fleet(environ).efas
    return found if expected is None else expected


def transport_variables(
    environ: Mapping[str, str], efas: int, libraries: Collection[str] = ()
) -> dict[str, str]:
    """The user's own settings stay: the check shows what they lead to.

    `libraries` are those of the plugin's two names that the image is known to have.
    """
    on_tcp = read_fleet(environ).efas == 0 and not environ.get("NCCL_NET")
    forced = _EFA if efas else _TCP if on_tcp else {}
    variables = {name: value for name, value in forced.items() if not environ.get(name)}
    if efas and DEFAULT_LIBRARY in libraries and OFI_LIBRARY not in libraries:
        variables.pop("NCCL_NET_PLUGIN", None)
    elif on_tcp and not efas and environ.get("NCCL_NET_PLUGIN") == "ofi":
        # Our image's setting. With no EFA the plugin only warns, and that warning would become
        # the "Last error" of unrelated exceptions.
        variables["NCCL_NET_PLUGIN"] = "none"
    return variables


def harmful_settings(environ: Mapping[str, str], efas: int) -> list[str]:
    if not efas:
        pasted = [name for name in environ if name.startswith("FI_EFA_") or name == "FI_PROVIDER"]
        verb = "does" if len(pasted) == 1 else "do"
        return [f"{', '.join(pasted)} {verb} nothing here: this job has no EFA"] if pasted else []
    found = [
        f"{name}={environ[name]} {harm}; unset it"
        for name, harm in _HARMFUL.items()
        if name in environ
    ]
    for name, right in (("NCCL_NET", PLUGIN_NAMES), ("FI_PROVIDER", ("efa",))):
        if (value := environ.get(name)) and value.lower() not in right:
            found.append(f"{name}={value} keeps NCCL off EFA; unset it")
    return found
