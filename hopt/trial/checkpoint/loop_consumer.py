"""The code that consumes a resumable loop's items: a ``for`` statement, and wrappers such as ``enumerate``.

Wrappers have state on the interpreter's stack, where no variable refers to it. They are found through the garbage
collector.
"""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Callable
from inspect import CO_GENERATOR
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from hopt.trial.snapshot import bytecode
from hopt.trial.snapshot.iterator_kinds import is_builtin_iterator, is_iterator
from hopt.trial.snapshot.libraries import is_library_frame


class Wrappers(NamedTuple):
    counters: list[Any]  # the enumerate objects, innermost first
    zipped_iterators: list[Any]  # the iterators that zip or map advances after the loop's own
    is_restorable: bool


class LoopConsumer:
    """Holds no strong reference to a wrapper, so that a ``break`` closes the loop's generator immediately."""

    def __init__(self, frame: FrameType, iterator: Any, is_direct: bool, is_manual: bool) -> None:
        """``frame`` fetches the first item of ``iterator``: with ``is_manual`` by ``next``, else in a loop."""
        self._iterator_reference, self._is_direct = weakref.ref(iterator), is_direct or is_manual
        self._generator_frame_ids: list[int] = []
        self._user_generators: list[weakref.ref[Any]] = []
        are_statements, has_user_generator = [], False
        while True:
            are_statements.append(is_manual or bytecode.is_in_for_statement(frame.f_code, frame.f_lasti))
            if not frame.f_code.co_flags & CO_GENERATOR or not frame.f_back:
                break
            self._generator_frame_ids.append(id(frame))
            has_user_generator |= not is_library_frame(frame)
            frame, self._is_direct, is_manual = frame.f_back, False, False
        self.frame, self._offset = frame, frame.f_lasti
        self._is_in_statement, self._is_manual = all(are_statements), is_manual
        self.location = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if has_user_generator:
            generators = self._find_generators(gc.get_objects())
            self._user_generators = [weakref.ref(other) for other in generators if not is_library_frame(other.gi_frame)]

    def list_user_generators(self) -> list[Any]:
        """Return the trial's own generators through which the items pass."""
        generators = [reference() for reference in self._user_generators]
        return [generator for generator in generators if generator and generator.gi_frame]

    def find_wrappers(self) -> Wrappers:
        if self._is_direct or not self._is_in_statement:
            return Wrappers([], [], self._is_in_statement)
        objects = gc.get_objects()
        iterator_types = {cls for cls in set(map(type, objects)) if hasattr(cls, "__next__")}
        iterators = [value for value in objects if type(value) in iterator_types]
        sources = [self._iterator_reference(), *self._find_generators(iterators)]
        candidates = [(value, _list_wrapped_iterators(value)) for value in iterators if is_builtin_iterator(value)]
        counters, zipped_iterators, is_restorable = [], [], True
        for source in sources:
            for wrapper, wrapped_iterators in candidates:
                if any(wrapped is source for wrapped in wrapped_iterators):
                    sources.append(wrapper)
                    counters += [wrapper] if type(wrapper) is enumerate else []
                    zipped_iterators += wrapped_iterators[1:]
                    # zip has already fetched from the iterators that precede the loop's, before a replay can act.
                    is_restorable &= type(wrapper) in (enumerate, zip, map, filter) and wrapped_iterators[0] is source
        return Wrappers(counters, zipped_iterators if is_restorable else [], is_restorable)

    def _find_generators(self, objects: list[Any]) -> list[Any]:
        frame_ids = self._generator_frame_ids
        generators = [value for value in objects if type(value) is GeneratorType and id(value.gi_frame) in frame_ids]
        return sorted(generators, key=lambda generator: frame_ids.index(id(generator.gi_frame)))

    def is_running(self) -> bool:
        """Whether the consumer is ending the loop, and not the garbage collector."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self.frame:
            frame = frame.f_back
        return frame is not None or is_library_frame(self.frame)

    def find_exit_line(self) -> int | None:
        """Describe how the consumer is abandoning the loop.

        Return 0 if it continues as it would after the last item, the line of a ``return`` or ``break`` statement that
        a replay can jump to, or else None.
        """
        if self._is_manual or not self._is_in_statement:
            return 0
        if not bytecode.is_at_statement_exit(self.frame):
            return None
        if bytecode.is_at_plain_break(self.frame, self._offset):
            return 0
        return self.frame.f_lineno if bytecode.can_jump_to_exit(self.frame, self._offset) else None

    def jump_to_line(self, line_number: int, prepare_jump: Callable[[], None]) -> None:
        """Call ``prepare_jump`` and continue at ``line_number``, as a debugger does, when the loop's body starts."""
        frame, global_tracer, frame_tracer = self.frame, sys.gettrace(), self.frame.f_trace

        def trace_frame(_: FrameType, event: str, argument: Any) -> Any:
            if event != "line":
                return trace_frame
            prepare_jump()
            frame.f_lineno = line_number  # type: ignore[misc]
            sys.settrace(global_tracer)
            frame.f_trace = frame_tracer
            return frame_tracer

        frame.f_trace = trace_frame
        sys.settrace(global_tracer or (lambda *_: None))


def _list_wrapped_iterators(wrapper: Any) -> list[Any]:
    referents = gc.get_referents(wrapper)
    if type(wrapper) in (zip, map):
        referents = next((list(referent) for referent in referents if type(referent) is tuple), [])
    return [referent for referent in referents if is_iterator(referent)]
