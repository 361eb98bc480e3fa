"""What a frame is doing, going by its instructions. A call into C++ has no frame of its own."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType

_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
_LONGEST_POLL = 60  # instructions; a longer loop does more than wait


@functools.lru_cache(maxsize=64)
def called_at(code: CodeType, offset: int) -> tuple[object, ...]:
    """The last two names of what is being called, such as ("work", "wait"). Else empty."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    if not before or before[-1].opname not in _CALLS:
        return ()
    call = before.pop()
    if before[-1].opname == "PRECALL":
        before.pop()
    arguments = (call.arg or 0) + call.opname.endswith("_KW")
    while before and (arguments > 0 or before[-1].opname == "PUSH_NULL"):
        last = before.pop()
        arguments -= dis.stack_effect(last.opcode, last.arg)
    return tuple(each.argval for each in before[-2:])


@functools.lru_cache(maxsize=256)
def is_in_a_loop_on(code: CodeType, offset: int, name: str) -> bool:
    """Whether it is in a short `while` loop that asks for `name`."""
    if not _mentions(code, name):
        return False
    instructions = list(dis.get_instructions(code))
    for jump in instructions:
        if "JUMP" in jump.opname and jump.argval <= offset <= jump.offset:
            loop = [each for each in instructions if jump.argval <= each.offset <= jump.offset]
            if len(loop) <= _LONGEST_POLL and loop[0].opname != "FOR_ITER" and _asks(loop, name):
                return True
    return False


@functools.lru_cache(maxsize=64)
def will_raise_again(code: CodeType, offset: int) -> bool:
    """For a frame in a handler: whether that is a `finally` or a `with`, or ends in `raise`."""
    is_conditional = False
    for each in dis.get_instructions(code):
        if each.offset < offset:
            continue
        if each.opname in ("WITH_EXCEPT_START", "RERAISE"):
            return True
        if each.opname == "RAISE_VARARGS" and not is_conditional:
            return True
        if each.opname == "POP_EXCEPT":
            break
        is_conditional |= "JUMP" in each.opname
    return False


def _asks(instructions: Sequence[dis.Instruction], name: str) -> bool:
    values = [each.argval for each in instructions]
    return any(
        _mentions(each, name) if isinstance(each, CodeType) else each == name for each in values
    )


def _mentions(code: CodeType, name: str) -> bool:
    """Also in a generator expression, as in `all(each.is_completed() for each in works)`."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return name in code.co_names or any(name in each.co_names for each in inner)
