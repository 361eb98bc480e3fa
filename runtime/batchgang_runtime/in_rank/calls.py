"""What a thread's stack shows of its waiting for peers."""

from collections.abc import Sequence
from types import FrameType

from batchgang_runtime.in_rank.bytecode import called_at, is_in_a_loop_on
from batchgang_runtime.protocol.probe import BACKWARD, INIT

COLLECTIVES = {
    *(INIT, "barrier", "broadcast", "reduce", "gather", "scatter"),
    *("all_reduce", "all_reduce_coalesced", "all_to_all", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_gather_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("_verify_param_shape_across_processes", "_sync_params_and_buffers"),  # as DDP starts
}
# These wait for peers too, but torch does not count them, or they also compute.
_OTHER_CALLS = {
    *("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("monitored_barrier", "new_group", "split_group", "destroy_process_group"),
}
_FILES = ("torch/distributed/distributed_c10d.py", "torch/distributed/utils.py")
_WHERE_TORCH_WAITS = ("torch/distributed/", "torch/nn/parallel/", "torch/_ops.py")


def distributed_call(stack: Sequence[FrameType]) -> FrameType | None:
    """The outermost call of torch.distributed that waits for peers."""
    for frame in stack:
        name = frame.f_code.co_name
        known = name in COLLECTIVES or name in _OTHER_CALLS
        if known and frame.f_code.co_filename.endswith(_FILES):
            return frame
    return None


def is_in_backward(stack: Sequence[FrameType]) -> bool:
    return bool(stack) and stack[-1].f_code.co_name == BACKWARD


def is_in_work_wait(stack: Sequence[FrameType]) -> bool:
    """`Work.wait` has no frame of its own, unlike any `wait` that is written in Python."""
    names = called_at(stack[-1].f_code, stack[-1].f_lasti) if stack else ()
    return names[-1:] == ("wait",) and names[0] != "os"


def polls(stack: Sequence[FrameType]) -> bool:
    """Whether it is in a loop that ends only when an asynchronous operation does."""
    return any(is_in_a_loop_on(each.f_code, each.f_lasti, "is_completed") for each in stack)


def awaits_work(stack: Sequence[FrameType]) -> bool:
    return is_in_work_wait(stack) or polls(stack)


def may_be_held_by_gloo(stack: Sequence[FrameType]) -> bool:
    """Unlike NCCL's, an operation of gloo holds a thread only where that asks for its result."""
    return not stack or is_where_torch_waits(stack) or awaits_work(stack)


def is_where_torch_waits(stack: Sequence[FrameType]) -> bool:
    file = stack[-1].f_code.co_filename if stack else ""
    return is_in_backward(stack) or any(each in file for each in _WHERE_TORCH_WAITS)
