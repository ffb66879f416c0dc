"""Analyzes the bytecode of a running frame: which variables it can still read, and how it consumes an iterator."""

from __future__ import annotations

import dis
from bisect import bisect_right
from functools import lru_cache
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType

_REFLECTION_NAMES = frozenset({"locals", "vars", "eval", "exec", "f_locals"})
_JUMP_OPCODES = frozenset(dis.hasjrel + dis.hasjabs)
_VARIABLE_OPCODES = frozenset(dis.haslocal + dis.hasfree)
_UNCONDITIONAL_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_NO_OPERATIONS = ("NOP", "EXTENDED_ARG", "PRECALL")


class _Program:
    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = list(bytecode)
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._handlers = getattr(bytecode, "exception_entries", ())

    def get_index(self, offset: int) -> int:
        """Return the index of the instruction at ``offset``, which may point into the instruction's cache entries."""
        return max(0, bisect_right(self._offsets, offset) - 1)

    def list_successors(self, index: int) -> list[int]:
        instruction = self.instructions[index]
        offsets = [entry.target for entry in self._handlers if entry.start <= instruction.offset < entry.end]
        if instruction.opcode in _JUMP_OPCODES:
            offsets.append(instruction.argval)
        can_continue = instruction.opname not in _UNCONDITIONAL_JUMPS + _EXITS and index + 1 < len(self.instructions)
        return [*map(self.get_index, offsets), *([index + 1] if can_continue else [])]

    def list_following(self, offset: int, count: int) -> list[dis.Instruction]:
        """Return the ``count`` instructions after the instruction at ``offset``."""
        index = self.get_index(offset)
        index += self.instructions[index].opname == "PRECALL"  # in Python 3.11 it can perform the following CALL
        following = self.instructions[index + 1 : index + 2 * count + 2]
        return [instruction for instruction in following if instruction.opname not in _NO_OPERATIONS][:count]


_get_program = lru_cache(maxsize=256)(_Program)


def _list_accesses(instruction: dis.Instruction) -> list[tuple[str, bool]]:
    """Return each variable that ``instruction`` accesses, and whether the access is an assignment."""
    if instruction.opcode not in _VARIABLE_OPCODES or instruction.opname == "LOAD_FAST_AND_CLEAR":
        return []
    if isinstance(instruction.argval, tuple):  # a pair of instructions, such as STORE_FAST_LOAD_FAST
        is_stores = instruction.opname.startswith("STORE"), instruction.opname.endswith("STORE_FAST")
        return list(zip(instruction.argval, is_stores, strict=True))
    return [(instruction.argval, instruction.opname.startswith("STORE"))]


@lru_cache(maxsize=256)
def find_dead_variables(code: CodeType, offset: int) -> frozenset[str]:
    """Return the local variables that every path from ``offset`` assigns before it reads them."""
    if not code.co_flags & CO_OPTIMIZED or _REFLECTION_NAMES.intersection(code.co_names):
        return frozenset()
    program, names = _get_program(code), frozenset(code.co_varnames + code.co_cellvars)
    live_names: set[str] = set()
    unassigned_names_by_index: dict[int, frozenset[str]] = {}
    # Python 3.10 has no exception table, so every handler counts as reachable.
    handler_offsets = [
        other.argval for other in program.instructions if other.opname.startswith("SETUP_") and other.arg
    ]
    pending = [(program.get_index(start), names) for start in (offset, *handler_offsets)]
    while pending:
        index, unassigned_names = pending.pop()
        known_names = unassigned_names_by_index.get(index, frozenset())
        if not (unassigned_names := unassigned_names - known_names - live_names):
            continue
        unassigned_names_by_index[index] = known_names | unassigned_names
        for name, is_store in _list_accesses(program.instructions[index]):
            if name in unassigned_names and not is_store:
                live_names.add(name)
            unassigned_names -= {name}
        pending += [(successor, unassigned_names) for successor in program.list_successors(index)]
    return names - live_names


def get_loop_variable(frame: FrameType) -> str | None:
    """If a ``for`` statement directly iterates the result of the call that ``frame`` is making, return its variable.

    The name is empty if the statement unpacks its items.
    """
    instructions = _get_program(frame.f_code).list_following(frame.f_lasti, 3)
    if [instruction.opname for instruction in instructions[:2]] != ["GET_ITER", "FOR_ITER"]:
        return None
    return next((name for name, _ in _list_accesses(instructions[2])), "")


def is_in_for_statement(code: CodeType, offset: int) -> bool:
    """Whether the instruction at ``offset`` fetches an item for a ``for`` statement or for ``yield from``.

    A comprehension is neither: its unfinished result is on the interpreter's stack, which cannot be read.
    """
    program = _get_program(code)
    index = program.get_index(offset)
    instruction = program.instructions[index]
    if code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>"):
        return False
    if instruction.opname != "FOR_ITER":
        return any(other.opname in ("SEND", "YIELD_FROM") for other in program.instructions[index : index + 2])
    # Python 3.12 inlines comprehensions, and ends their bodies with one of these instructions.
    body = program.instructions[index : program.get_index(instruction.argval)]
    last_operations = [other.opname for other in body if other.opname not in _UNCONDITIONAL_JUMPS + _NO_OPERATIONS]
    return last_operations[-1] not in ("LIST_APPEND", "SET_ADD", "MAP_ADD")


def is_at_statement_exit(frame: FrameType) -> bool:
    """Whether ``frame`` is discarding an iterator in a ``break`` or ``return`` statement, and not for an exception."""
    program = _get_program(frame.f_code)
    return program.instructions[program.get_index(frame.f_lasti)].opname == "POP_TOP"


def is_at_plain_break(frame: FrameType, loop_offset: int) -> bool:
    """Whether ``frame`` continues at the same instruction as after the exhaustion of the loop at ``loop_offset``."""
    program = _get_program(frame.f_code)

    def list_operations(index: int) -> list[tuple[str, object]]:
        # The compiler may copy the code after a loop to each break, so instructions are compared instead of offsets.
        operations: list[tuple[str, object]] = []
        for _ in range(200):
            instruction = program.instructions[index]
            if instruction.opname in _UNCONDITIONAL_JUMPS:
                index = program.get_index(instruction.argval)
                continue
            if instruction.opname not in _NO_OPERATIONS:
                operations.append((instruction.opname, instruction.argval))
            if instruction.opname in _EXITS or instruction.opcode in _JUMP_OPCODES:
                break
            index += 1
        return operations

    end_index = program.get_index(program.instructions[program.get_index(loop_offset)].argval)
    if program.instructions[end_index].opname == "END_FOR":
        end_index += 1 + (program.instructions[end_index + 1].opname in ("POP_TOP", "POP_ITER"))
    return list_operations(program.get_index(frame.f_lasti) + 1) == list_operations(end_index)


def can_jump_to_exit(frame: FrameType, loop_offset: int) -> bool:
    """Whether a debugger can jump from the start of the loop at ``loop_offset`` to the line that ``frame`` is at."""
    program = _get_program(frame.f_code)
    loop_index = program.get_index(loop_offset)
    for instruction in program.instructions[loop_index + 1 : program.get_index(frame.f_lasti)]:
        is_enclosing = instruction.opname in ("FOR_ITER", "SETUP_FINALLY") and instruction.argval > frame.f_lasti
        if is_enclosing or instruction.opname in ("BEFORE_WITH", "SETUP_WITH", "PUSH_EXC_INFO"):
            return False
    loop_line = next(line for start, end, line in frame.f_code.co_lines() if start <= loop_offset < end)
    return loop_line != frame.f_lineno
