"""The state of the running program: the variables of its frames and modules, and everything that they refer to."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

from hopt.trial.checkpoint import cuda_state, fsdp_state
from hopt.trial.checkpoint.rng_state import get_entropy_rng
from hopt.trial.snapshot import frames
from hopt.trial.snapshot.baseline import Baseline
from hopt.trial.snapshot.code_kinds import get_namespace_owner
from hopt.trial.snapshot.graph_capture import GraphCapture, capture_partial_state
from hopt.trial.snapshot.graph_restore import restore_snapshot
from hopt.trial.snapshot.graph_walk import Roots
from hopt.trial.snapshot.libraries import find_by_name, is_library_frame, list_user_modules
from hopt.trial.snapshot.nodes import Snapshot
from hopt.trial.snapshot.resource_kinds import list_global_rngs

VariableTypes = dict[tuple[str, str], str]
"""Maps the key of a frame and the name of a variable to the result of ``describe_type``."""

FRAMEWORK_LOOP_CODE: set[CodeType] = set()
"""The library functions whose variables are training state."""


@dataclass
class LoopRoots:
    """The objects of the active loops, to which no variable has to refer."""

    objects: dict[str, Any] = field(default_factory=dict)
    replayed_objects: dict[str, Any] = field(default_factory=dict)
    excluded_objects: list[Any] = field(default_factory=list)
    generator_frames: dict[str, FrameType] = field(default_factory=dict)  # generators that pass on a loop's items
    has_dead_variables: bool = True


class ProgramState:
    def __init__(self, is_resumed: bool) -> None:
        self.excluded_names: set[str] = set()
        # A load function restores state before the loop, so the lengths of lists differ between attempts.
        self.has_load_function = False
        self._baseline, self._has_loop_baseline = Baseline(is_pinned=is_resumed), False
        self._scopes: defaultdict[str, frames.FrameScope] = defaultdict(frames.FrameScope)
        self._tracked_objects: dict[str, Any] = {}

    def add_tracked_object(self, name: str, call_index: int, value: Any) -> None:
        """Add ``value`` to the baseline now, because ``track`` is about to change it in a resumed attempt."""
        self._tracked_objects[f"<tracked {name}>"] = value
        if not self._has_loop_baseline:
            self._baseline.add_objects(Roots({f"<tracked {name} {call_index}>": value}), is_tracked=True)

    def record_baseline(self, loop_roots: LoopRoots) -> None:
        """Record the baseline if this is the first loop."""
        if not self._has_loop_baseline:
            self._has_loop_baseline = True
            cuda_state.synchronize_devices()
            with self._collect_roots(loop_roots) as roots:
                self._baseline.add_objects(roots)

    def record_recreated_data(self, loop_roots: LoopRoots | None) -> None:
        """Record the data that was loaded since the previous outermost loop; with None, forget the recorded data."""
        with self._collect_roots(loop_roots) if loop_roots else nullcontext() as roots:
            self._baseline.record_recreated_data(roots)

    def release_replaced_variables(self) -> None:
        self._baseline.release_replaced_variables()

    def finish_replay(self) -> None:
        self._baseline.unpin_objects()

    @contextmanager
    def capture_state(self, loop_roots: LoopRoots) -> Iterator[GraphCapture]:
        cuda_state.synchronize_devices()
        with self._collect_roots(loop_roots) as roots:
            yield GraphCapture(roots, self._baseline)

    def capture_partial_state(self, loop_roots: LoopRoots) -> bytes:
        with self._collect_roots(loop_roots) as roots:
            return capture_partial_state(roots, self._baseline)

    def restore_state(
        self, snapshot: Snapshot, loop_roots: LoopRoots, report_paths: Callable[[list[str]], None] | None = None
    ) -> None:
        """``report_paths`` is that of ``restore_snapshot``."""
        cuda_state.synchronize_devices()
        with self._collect_roots(loop_roots) as roots:
            restore_snapshot(snapshot, roots, self._baseline, report_paths, not self.has_load_function)
        cuda_state.synchronize_devices()

    @contextmanager
    def _collect_roots(self, loop_roots: LoopRoots) -> Iterator[Roots]:
        fsdp_state.reshard_modules()
        frames_by_key = list_program_frames(loop_roots.generator_frames)
        objects: dict[str, Any] = list_global_rngs() | {"<numpy entropy>": get_entropy_rng()}
        for key, frame in frames_by_key.items():
            objects[key] = self._scopes[key]
            self._scopes[key].frame = frame
        objects |= self._tracked_objects | loop_roots.objects
        for frame in frames_by_key.values():
            if not is_library_frame(frame):
                objects[f"<module {frame.f_globals.get('__name__')}>"] = get_namespace_owner(frame.f_globals)
        objects |= {f"<module {name}>": module for name, module in list_user_modules().items()}
        if hook_class := find_by_name("torch.utils.hooks", "RemovableHandle"):
            objects["<hook ids>"] = hook_class  # a new hook must not take the id of a restored one
        replayed_objects = loop_roots.replayed_objects
        is_gc_enabled = gc.isenabled()
        gc.disable()  # a walk allocates many objects and creates no cycle
        try:
            yield Roots(
                objects | replayed_objects,
                replayed_objects,
                self.excluded_names,
                loop_roots.excluded_objects,
                loop_roots.has_dead_variables,
            )
        finally:
            if is_gc_enabled:
                gc.enable()
            for scope in self._scopes.values():
                scope.frame = None  # a reference would keep the variables alive after the function returns


def list_program_frames(generator_frames: dict[str, FrameType]) -> dict[str, FrameType]:
    """Return the frames from the training function down, and ``generator_frames``. Snapshots store the keys."""
    stack: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "hopt.runner.entry_point":
        is_function = frame.f_code.co_flags & CO_OPTIMIZED and frame not in generator_frames.values()
        if is_function and (frame.f_code in FRAMEWORK_LOOP_CODE or not is_library_frame(frame)):
            stack.append(frame)
        frame = frame.f_back
    return {
        f"{frame.f_code.co_name} (depth {depth})": frame for depth, frame in enumerate(stack[::-1])
    } | generator_frames


def describe_variables(generator_frames: dict[str, FrameType]) -> VariableTypes:
    return {
        (key, name): describe_type(value)
        for key, frame in list_program_frames(generator_frames).items()
        for name, value in frames.read_variables(frame).items()
    }


def describe_type(value: Any) -> str:
    return value.__qualname__ if type(value).__name__ == "generator" else type(value).__qualname__
