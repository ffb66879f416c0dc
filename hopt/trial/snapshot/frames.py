"""Reads and assigns the variables of running frames."""

from __future__ import annotations

import ctypes
import gc
import sys
from inspect import CO_OPTIMIZED
from types import CellType, FrameType
from typing import Any

from hopt.trial.snapshot import bytecode
from hopt.trial.snapshot.kind import Kind, Priority, State


def read_variables(frame: FrameType) -> dict[str, Any]:
    """Return the local variables of a function's ``frame``; an empty dict for the frame of a module."""
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return {}
    local_variables = frame.f_locals
    variables = {name: value for name, value in local_variables.items() if name.isidentifier()}
    _release_copies(local_variables)
    return variables


def write_variables(frame: FrameType, variables: dict[str, Any]) -> None:
    local_variables = frame.f_locals
    local_variables.update(variables)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _release_copies(local_variables)


def _release_copies(local_variables: Any) -> None:
    """Before Python 3.13 ``f_locals`` is a copy that the frame keeps, which would keep replaced tensors alive."""
    # The four references: the frame, the caller's variable, this parameter and the argument. Python 3.10 has one more.
    is_private = sys.getrefcount(local_variables) <= (5 if sys.version_info < (3, 11) else 4)
    if type(local_variables) is dict and is_private and not sys.gettrace():
        local_variables.clear()


def find_cell(frame: FrameType, name: str) -> Any:
    """Return the cell of the variable ``name``. A frame exposes only the cell's content."""
    value, marker = read_variables(frame).get(name), object()
    write_variables(frame, {name: marker})
    cell = next(referrer for referrer in gc.get_referrers(marker) if type(referrer) is CellType)
    cell.cell_contents = value
    return cell


class FrameScope:
    """The variables of one function on the call stack. ``frame`` is set only during a snapshot operation."""

    def __init__(self) -> None:
        self.frame: FrameType | None = None


class FrameKind(Kind):
    name = "frame"

    def get_state(self, value: FrameScope) -> State:
        return read_variables(value.frame) if value.frame else {}

    def set_state(self, value: FrameScope, state: State) -> None:
        if value.frame:
            write_variables(value.frame, state)

    def get_child_priority(self, value: FrameScope, key: Any) -> Priority:
        assert value.frame
        is_dead = key in bytecode.find_dead_variables(value.frame.f_code, value.frame.f_lasti)
        return Priority.DEAD if is_dead else Priority.REQUIRED


FRAME = FrameKind()
