"""Finds the state that a checkpoint at the current safe point could not restore."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from hopt.trial.checkpoint import fsdp_state
from hopt.trial.checkpoint.program_state import VariableTypes, describe_type
from hopt.trial.snapshot import array_kinds, frames
from hopt.trial.snapshot.graph_capture import GraphCapture
from hopt.trial.snapshot.graph_walk import Visit, format_visit_path
from hopt.trial.snapshot.iterator_kinds import GENERATOR
from hopt.trial.snapshot.kind import UNSAVABLE, Priority
from hopt.trial.snapshot.libraries import has_own_state_dict
from hopt.trial.snapshot.object_kinds import SEQUENCE_KIND_NAMES


class UnrestorableState(NamedTuple):
    path: str  # an expression such as "env.simulator", or a description in angle brackets
    is_transient: bool = False  # whether a later safe point of the same loop may be free of this state
    # For a tensor with an autograd graph, which may never be used: a number that changes with the graph.
    graph_version: int | None = None


def find_unrestorable_state(capture: GraphCapture, entry_types: VariableTypes) -> list[UnrestorableState]:
    """``entry_types`` describes the variables at the entry of the innermost loop, which a replay assigns again."""
    states = [UnrestorableState("<FSDP's unreduced gradients>", True)] if fsdp_state.has_unreduced_gradients() else []
    for visit in capture.visits.values():
        if visit.priority is not Priority.REQUIRED:
            continue
        kind, is_new = visit.kind, capture.is_new(visit)
        if kind is array_kinds.TENSOR and is_new and array_kinds.has_pending_backward(visit.value):
            capture.add_gradient_alarm(visit)
            # A variable or a list may accumulate a loss. An attribute is more often kept only for display.
            is_accumulator = visit.parent is not None and visit.parent.kind.name in ("frame", *SEQUENCE_KIND_NAMES)
            states.append(
                UnrestorableState(format_visit_path(visit), is_accumulator, visit.value.grad_fn._sequence_nr())
            )
        elif (
            kind is UNSAVABLE
            or (kind.must_be_restored and is_new and not _is_recreated(visit, entry_types))
            or (kind is GENERATOR and GENERATOR.has_unknown_position(visit.value))
        ) and not _save_through_owner(capture, visit, entry_types):
            states.append(UnrestorableState(format_visit_path(visit)))
    return list(dict.fromkeys(states))


def _is_recreated(visit: Visit, entry_types: VariableTypes) -> bool:
    """Whether the code before the innermost loop assigns the variable that leads to ``visit``."""
    *descendants, root = visit.iterate_ancestors()
    if root.kind is not frames.FRAME or not descendants:
        return True
    return entry_types.get((root.key, descendants[-1].key)) == describe_type(descendants[-1].value)


def _save_through_owner(capture: GraphCapture, visit: Visit, entry_types: VariableTypes) -> bool:
    """Save the ``state_dict`` of the nearest object that contains ``visit`` and has one. Return whether it did."""
    for owner in visit.iterate_ancestors():
        if has_own_state_dict(owner.value) and (not capture.is_new(owner) or _is_recreated(owner, entry_types)):
            with suppress(Exception):
                capture.add_own_state(owner)
                return True
    return False


def get_variable_name(path: str) -> str:
    """Return the variable with which ``path`` starts; for ``self``, including the attribute."""
    if path.startswith("<"):
        return path
    names = path.partition("[")[0].split(".")
    return ".".join(names[: 2 if names[0] == "self" else 1])
