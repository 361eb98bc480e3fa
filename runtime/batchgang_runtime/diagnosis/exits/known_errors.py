"""The errors that people meet, each with its fix. The first row that matches wins.

To add one, add a row here and its text to docs/errors.md; a test keeps the two alike.
"""

import re
from typing import NamedTuple

from batchgang_runtime.diagnosis.efa_errors import (
    ABOUT_A_PEER,
    EFA_ERRORS,
    WHILE_SEARCHING,
    find_errors,
)
from batchgang_runtime.diagnosis.exits.evidence import OLD_TRACEBACK
from batchgang_runtime.diagnosis.exits.gpu_errors import GPU_ERRORS, HARDWARE
from batchgang_runtime.model.tracebacks import without_frames

HOST_MEMORY = "host-memory"
SHAPES = "shapes"


class KnownError(NamedTuple):
    pattern: str
    cause: str
    fix: str


_OWN_GPU = (
    'Use "cuda" or LOCAL_RANK for the device: no "cuda:0", set_device(0) or CUDA_VISIBLE_DEVICES '
    "in the script."
)

_RAISED = {
    **{key: KnownError(*row) for key, row in GPU_ERRORS.items()},
    "duplicate-gpu": KnownError(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "two ranks use the same GPU",
        f"{_OWN_GPU} Start no more ranks than there are GPUs, and give a command that starts its "
        "own workers --per-node.",
    ),
    "busy-gpu": KnownError(
        r"CUDA-capable device(s|\(s\))? (are|is/are) busy or unavailable",
        "the GPU is taken by another process, or is faulty",
        f"{_OWN_GPU} If each rank has its own and this stays with one host, it is the GPU.",
    ),
    "invalid-gpu": KnownError(
        r"invalid device ordinal",
        "the rank asked for a GPU that its node does not have",
        "Choose the device by LOCAL_RANK, not RANK, and keep --procs at or under the node's GPUs.",
    ),
    "gpu-memory": KnownError(
        r"CUDA out of memory|CUDA error: out of memory|Cuda failure (2 )?'out of memory'"
        r"|CUBLAS_STATUS_ALLOC_FAILED",
        "the GPU's memory ran out",
        "Lower the batch size, or use activation checkpointing or FSDP. If only GPU 0 is full, "
        'load checkpoints with map_location="cpu".',
    ),
    "shared-memory": KnownError(
        r"unable to (allocate shared memory|write to file </torch_)(?!.*Too many open files)"
        r"|workers are out of shared memory|caused by insufficient shared memory"
        r"|(creating|extend) .{0,40}/dev/shm/nccl",
        "/dev/shm is full",
        "Give the container more shared memory (sharedMemorySize in the job definition), or lower "
        "the data loader's num_workers and prefetch_factor.",
    ),
    HOST_MEMORY: KnownError(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^(\S+\.)?(_Array)?MemoryError\b",
        "the node had less memory than was asked of it",
        "Unless the error shows an absurd size, lower num_workers, load less at once, or use a "
        "larger instance type: every rank and every data loader worker has its own copy of what "
        "the script loads.",
    ),
    "gloo-operation": KnownError(
        r"(ProcessGroupGloo|[Bb]ackend gloo|Gloo) does not support|no support for \w+ in Gloo"
        r"|ProcessGroupGloo::\w+: unsupported device|Cannot use ReduceOp\.\w+ with Gloo",
        "the gloo backend lacks this operation",
        'On GPUs, use backend="nccl". If gloo was a way around an NCCL error, fix that error: '
        "the check at the start shows whether NCCL works.",
    ),
    "cpu-torch": KnownError(
        r"Torch not compiled with CUDA enabled|Distributed package doesn't have NCCL built in"
        r"|has no attribute '_cuda_setDevice'",
        "this torch was built for the CPU only",
        "Install a CUDA build, or use batchgang's GPU image; see that no requirements file "
        'replaces it. To run on the CPU, use backend="gloo".',
    ),
    "old-driver": KnownError(
        r"NVIDIA driver on your system is too old|CUDA driver version is insufficient",
        "the host's NVIDIA driver is older than this torch's CUDA needs",
        "Use a newer AMI (CUDA 13 needs driver 580), or a torch built for an older CUDA.",
    ),
    "no-gpu": KnownError(
        r"Found no NVIDIA driver|No CUDA GPUs are available|with GPUs, no GPUs found",
        "the rank sees no GPU",
        'On a fleet without GPUs, choose "cpu" and "gloo" when torch.cuda.is_available() is false. '
        "On one with GPUs, either the script sets CUDA_VISIBLE_DEVICES or the host has lost them.",
    ),
    "num-nodes": KnownError(
        r"num_nodes=\d+.{0,200}does not match the (world size|number of)",
        "Lightning's devices times num_nodes is not the job's number of ranks",
        "Leave num_nodes= and devices= out of the Trainer: batchgang sets both.",
    ),
    "local-rank-given": KnownError(
        r"unrecognized arguments:.* --local[-_]rank",
        "the script does not know this spelling of --local-rank",
        "Read LOCAL_RANK from the environment, or choose the spelling with --local-rank-arg dash "
        "or underscore.",
    ),
    "local-rank-wanted": KnownError(
        r"arguments are required:.* --local[-_]rank",
        "the script expects the launcher to pass its local rank",
        "Add --local-rank-arg underscore for --local_rank, or dash for --local-rank.",
    ),
    SHAPES: KnownError(
        r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected size",
        "ranks passed tensors of different sizes to one collective",
        "Give it the same shape and type on every rank. The rank that crashed may only have "
        "received the odd one.",
    ),
    "missing-module": KnownError(
        r"ModuleNotFoundError: No module named|python[\d.]*: No module named",
        "a module is not installed where the rank runs",
        "Add its package to the image or to submit's --requirements. If it is your own, see that "
        "it is in the submitted folder and not ignored.",
    ),
    "port-taken": KnownError(
        r"The server socket has failed to listen.*(EADDRINUSE|[Aa]ddress already in use)",
        "something already listens on the port of torch's store",
        "If the script starts a second trainer after init_process_group, only one of the two may "
        "call that. If it sets MASTER_PORT, leave that to batchgang. If it starts a launcher "
        "itself, add --starts-launcher.",
    ),
    "nothing-to-rename": KnownError(
        r"^FileNotFoundError: .*' -> '",
        "a file that was to be renamed or linked is not there, or the new name's folder is not",
        "In a folder that ranks share, another may have been quicker: let only the rank whose RANK "
        "is 0 do it. Otherwise, see that this rank wrote the file.",
    ),
    "missing-path": KnownError(
        r"^FileNotFoundError: |can't open file .*No such file",
        "a path does not exist, as that rank sees it",
        "Check its spelling, and that no other rank removes it. On Batch a node has only the "
        "image, the submitted folder, /shared and what --data brings; a file that rank 0 writes "
        "is on the other nodes only if it is in the folder that --checkpoints names.",
    ),
}
_LOGGED = {f"efa-{name}": KnownError(*row) for name, row in EFA_ERRORS.items()}
KNOWN_ERRORS = _RAISED | _LOGGED
# From a key to its kind of EFA error. A rank that ends with one of these only lost a peer.
OF_A_SILENT_PEER = {f"efa-{kind}": kind for kind in ABOUT_A_PEER}

_OF_NCCL = re.compile(r"NCCL error|nccl\w+(Error|Usage)|ProcessGroupNCCL|[Ll]ibfabric|NET/OFI")


def recognise(error: str, log: str) -> str:
    """The key of the row for a rank's `error`, or "".

    NCCL's exceptions say little, so for those the `log` that came before is searched too.
    """
    whole, error = error, without_frames(error.partition(OLD_TRACEBACK)[0])
    # What fails after a GPU has is no news. Otherwise an earlier exception was dealt with.
    for key in HARDWARE:
        if re.search(_RAISED[key].pattern, error, re.MULTILINE):
            return key
    last = error.rpartition("During handling of the above exception")[2]
    log = log if _OF_NCCL.search(whole) else ""
    warnings = "\n".join(line for line in log.splitlines() if "NCCL WARN" in line)
    for text in (last, warnings):
        for key, row in _RAISED.items():
            if re.search(row.pattern, text, re.MULTILINE):
                return key
    raised = find_errors(error)
    found_no_network = re.search(EFA_ERRORS["plugin"].pattern, error)
    for kind in find_errors(f"{log}\n{error}"):
        if found_no_network or kind in raised or kind not in WHILE_SEARCHING:
            return f"efa-{kind}"
    return ""


def advice_for(key: str) -> str:
    row = KNOWN_ERRORS.get(key)
    return f"Likely cause: {row.cause}. {row.fix}" if row else ""
