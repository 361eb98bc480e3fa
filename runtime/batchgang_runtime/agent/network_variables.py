"""The variables that put the check and the ranks on the right network."""

from batchgang_runtime.model.nccl_settings import (
    DEFAULT_LIBRARY,
    OFI_LIBRARY,
    efas_to_use,
    harmful_settings,
    transport_variables,
)
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.system.efa_devices import find_devices
from batchgang_runtime.system.libraries import find_libraries
from batchgang_runtime.system.network import interfaces
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.processes.limits import allow_locked_memory


def network_variables(job: NodeJob, own_address: str, console: Console) -> dict[str, str]:
    variables = _pin_interface(job, own_address, console)
    if job.hello.gpus:
        efas = efas_to_use(job.environ, job.hello.nodes, True, find_devices().efas)
        libraries = find_libraries((OFI_LIBRARY, DEFAULT_LIBRARY), job.environ) if efas else ()
        variables |= transport_variables(job.environ, efas, libraries)
        if efas:
            allow_locked_memory()
        # The other nodes have the same variables.
        if job.hello.nodes > 1 and job.hello.node == job.hello.main_node:
            for harm in harmful_settings(job.environ, efas):
                console.warn(harm)
    return variables


def _pin_interface(job: NodeJob, own_address: str, console: Console) -> dict[str, str]:
    known = interfaces.list_interfaces()
    interface = interfaces.interface_holding(own_address, known)
    if interface is None:
        console.warn(
            f"no interface holds this node's address {own_address}. If ranks cannot "
            "connect, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
        )
        return {}
    pins = interfaces.interface_variables(interface, job.environ)
    if job.hello.nodes > 1:
        kept = "" if len(pins) == 2 else "; keeping your own *_SOCKET_IFNAME"
        console.say(f"peers are reached through {interface.name} ({own_address}){kept}")
        for doubt in interfaces.doubtful_settings(interface, known, job.environ):
            console.warn(doubt)
    return pins
