"""Telling a check, whose other side only raises, from a branch. A graph holds the one side that gives a result."""

import dis
import functools
import itertools
from types import CodeType, FrameType

_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "COPY", "COMPARE_OP", "CONTAINS_OP", "PRECALL", "CALL")  # as of `all`
_LEAVING = ("RETURN_", "YIELD_", "RERAISE")


def passing_outcome(frame: FrameType) -> bool | None:
    """Of the test that `frame` is making, if the other outcome can only end in a `raise`."""
    return _passing_outcome(frame.f_code, frame.f_lasti)


def is_in_while_loop(frame: FrameType) -> bool:
    return any(start <= frame.f_lasti <= end for start, end in _while_loops(frame.f_code))


@functools.lru_cache(maxsize=1024)
def _while_loops(code: CodeType) -> list[tuple[int, int]]:
    """The offsets that each spans. Its first test may stand before its body, but is then repeated at the end."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    return [
        (jump.argval, jump.offset)
        for jump in instructions
        if "JUMP_BACKWARD" in jump.opname
        and next(target for target in instructions if target.offset >= jump.argval).opname != "FOR_ITER"
    ]


@functools.lru_cache(maxsize=1024)
def _passing_outcome(code: CodeType, offset: int) -> bool | None:
    instructions = list(dis.get_instructions(code))
    indexes = {instruction.offset: index for index, instruction in enumerate(instructions)}
    ahead = (instruction for instruction in instructions if instruction.offset >= offset)
    jump = next(itertools.dropwhile(lambda instruction: instruction.opname in _FILLERS, ahead))
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None

    def only_raises(start: int) -> bool:
        waiting, seen = [start], set()
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                if (name := instructions[index].opname).startswith(_LEAVING):
                    return False
                if instructions[index].opcode in dis.hasjrel:
                    waiting.append(indexes[instructions[index].argval])
                if name != "RAISE_VARARGS" and (not name.startswith("JUMP") or "_IF_" in name):
                    waiting.append(index + 1)
        return True

    jumped, stayed = only_raises(indexes[jump.argval]), only_raises(indexes[jump.offset] + 1)
    return None if jumped == stayed else stayed == jump.opname.endswith("_TRUE")
