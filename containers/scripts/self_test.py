"""Fails if NCCL in this image would not get to use EFA. It needs no GPU and no EFA device.

Each of these faults would otherwise show only on the cluster, mostly as a job that runs over TCP.
"""

import argparse
import ctypes
import mmap
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from libraries import CUDART, NCCL, file_of, loaded

_FATAL_VARIABLES = ("FI_EFA_MTU_SIZE", "FI_EFA_RX_IOV_LIMIT", "FI_EFA_TX_IOV_LIMIT")
_REQUIRED_VALUES = {"NCCL_NET": ("libfabric", "aws libfabric", "ofi"), "FI_PROVIDER": ("efa",)}
_DOUBTFUL_VARIABLES = {
    "FI_EFA_USE_DEVICE_RDMA": "1 aborts the job on instances without RDMA, such as g5",
    "NCCL_ALGO": "it limits the choice of AWS's tuner",
    "NCCL_PROTO": "it limits the choice of AWS's tuner",
    "RDMAV_FORK_SAFE": "it does harm on current kernels",
}
_PRINT_NCCL = (
    "import ctypes, libraries; print(libraries.file_of(ctypes.CDLL('libnccl.so.2')), end='')"
)


class FaultError(Exception):
    """Says what is wrong with the image."""


def load_torch() -> tuple[int, ...]:
    """Returns the version of NCCL that torch was built for."""
    import torch.cuda.nccl
    import torch.distributed

    if not torch.distributed.is_nccl_available():
        sys.exit(f"batchgang: torch {torch.__version__} has no NCCL. Use a CUDA build of torch.")
    version: Callable[[], tuple[int, ...]] = torch.cuda.nccl.version
    return version()[:3]


def nccl_file() -> Path:
    # Some builds of torch have NCCL linked into their own library.
    files = loaded(NCCL) or loaded(re.compile(r"libtorch_cuda\.so"))
    if len(files) != 1:
        raise FaultError(f"torch must load exactly one NCCL, not [{', '.join(map(str, files))}]")
    return files[0]


def check_nccl(built_for: tuple[int, ...]) -> str:
    file = nccl_file()
    if not NCCL.fullmatch(file.name):
        return f"NCCL {_dotted(built_for)} is part of {file}"
    code = ctypes.c_int()
    ctypes.CDLL(str(file)).ncclGetVersion(ctypes.byref(code))
    version = (code.value // 10000, code.value // 100 % 100, code.value % 100)
    if version < built_for:
        raise FaultError(
            f"torch was built for NCCL {_dotted(built_for)} but loads {_dotted(version)} from "
            f"{file}. Look at LD_PRELOAD and LD_LIBRARY_PATH."
        )
    # In this process the loader would only hand back torch's.
    fresh = [sys.executable, "-c", _PRINT_NCCL]
    other = subprocess.run(fresh, cwd=Path(__file__).parent, capture_output=True, text=True).stdout
    if other and not file.samefile(other):
        raise FaultError(f"two NCCLs are in use: torch loads {file}, other programs {other}")
    return f"the one NCCL is {_dotted(version)}, {file}"


def check_cudart() -> str:
    of_torch = loaded(CUDART)
    file = file_of(_open("libcudart.so", "the plugin would not find the CUDA runtime"))
    if of_torch and file not in of_torch:
        raise FaultError(f"the plugin would use {file}, but torch uses {of_torch[0]}")
    return f"libcudart.so is {file}"


def plugin_name(setting: str | None) -> str:
    """The library that NCCL tries first when NCCL_NET_PLUGIN is `setting`."""
    if setting is None:
        return "libnccl-net.so"
    first = setting.split(",")[0]
    if first.lower() in ("", "none"):
        raise FaultError(f"NCCL_NET_PLUGIN='{setting}' turns the plugin off")
    return first if "/" in first or ".so" in first else f"libnccl-net-{first}.so"


def check_plugin(setting: str | None, prefix: Path) -> str:
    name = plugin_name(setting)
    plugin = _open(name, "NCCL would not load the plugin")
    file = file_of(plugin)
    if not file.is_relative_to(prefix / "ofi-nccl"):
        raise FaultError(f"{name} is {file}, not the plugin in {prefix / 'ofi-nccl'}")
    wanted = _interfaces_known_to(nccl_file())
    shared = [version for version in wanted if hasattr(plugin, f"ncclNetPlugin_v{version}")]
    if not shared:
        raise FaultError(f"{file} has none of the interface versions that NCCL accepts: {wanted}")
    return f"{name} is {file}, with interface v{shared[-1]}"


def check_libfabric(prefix: Path) -> str:
    # Once the plugin is loaded, this is the copy that it uses.
    file = file_of(_open("libfabric.so.1", "the plugin would not find libfabric"))
    if not file.is_relative_to(prefix / "efa"):
        raise FaultError(f"the plugin would use {file}, not the libfabric in {prefix / 'efa'}")
    if "efa:" not in _run([str(prefix / "efa/bin/fi_info"), "-l"]).split():
        raise FaultError(f"{file} has no efa provider")
    return f"libfabric is {file}, with the efa provider"


def check_compilers() -> str:
    headers = sysconfig.get_config_var("INCLUDEPY")
    for compiler, language in (("gcc", "c"), ("g++", "c++")):
        _run(
            [compiler, "-fsyntax-only", f"-I{headers}", "-x", language, "-"], "#include <Python.h>"
        )
    return "gcc and g++ compile against Python's headers"


def check_variables() -> str:
    for name, reason in _DOUBTFUL_VARIABLES.items():
        if value := os.environ.get(name):
            print(f"warning  {name}={value} is set: {reason}")
    wrong = [name for name in _FATAL_VARIABLES if name in os.environ]
    for name, accepted in _REQUIRED_VALUES.items():
        if (value := os.environ.get(name)) and value.lower() not in accepted:
            wrong.append(name)
    if wrong:
        settings = " and ".join(f"{name}={os.environ[name]}" for name in wrong)
        raise FaultError(f"EFA cannot work with {settings}. Take that out of the base image.")
    return "no variable rules EFA out"


def _open(name: str, consequence: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise FaultError(f"{consequence}: {error}") from None


def _run(argv: list[str], stdin: str = "") -> str:
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True)
    except OSError as error:
        raise FaultError(f"cannot run {argv[0]}: {error.strerror}") from None
    if done.returncode:
        raise FaultError(f"{' '.join(argv)} failed: {done.stderr.strip()}")
    return done.stdout


def _interfaces_known_to(nccl: Path) -> list[int]:
    """NCCL looks these symbols up by name, so their names are among its strings."""
    with nccl.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return sorted({int(each) for each in re.findall(rb"ncclNetPlugin_v(\d+)\0", content)})


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, default="/opt/amazon", help="the EFA installer's")
    prefix = parser.parse_args().prefix.resolve()

    # torch comes first, as in a job: what it loads decides what the plugin gets.
    built_for = load_torch()
    checks: list[Callable[[], str]] = [
        lambda: check_nccl(built_for),
        check_cudart,
        lambda: check_plugin(os.environ.get("NCCL_NET_PLUGIN"), prefix),
        lambda: check_plugin(None, prefix),  # for a launcher that passes on few variables
        lambda: check_libfabric(prefix),
        check_compilers,
        check_variables,
    ]
    passed = True
    for check in checks:
        try:
            print(f"ok       {check()}", flush=True)
        except FaultError as fault:
            print(f"FAILED   {fault}", flush=True)
            passed = False
    if not passed:
        sys.exit("batchgang: the GPU image failed its self-test.")


if __name__ == "__main__":
    main()
