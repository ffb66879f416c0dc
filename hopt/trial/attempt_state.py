"""The reporter, checkpointer and loops of the running attempt, shared by ``Trial``, the cluster and integrations."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

from hopt.errors import HoptError
from hopt.protocol.attempt_spec import RankOutcome
from hopt.store.settings import FunctionProgram
from hopt.trial.checkpoint.checkpointer import Checkpointer
from hopt.trial.checkpoint.file_protection import FileProtection
from hopt.trial.checkpoint.loop_replay import POSITIONS_KEY
from hopt.trial.checkpoint.resumable_loops import ResumableItems, ResumableLoops
from hopt.trial.checkpoint.save_hook import SaveHook
from hopt.trial.checkpoint.stable_values import StableValues
from hopt.trial.context import AttemptContext, get_current_context, get_trial_params
from hopt.trial.library_hooks import install_library_hooks
from hopt.trial.objective_values import describe_expected_values, parse_objective_values
from hopt.trial.reporter import Reporter
from hopt.util.validation import parse_float

T = TypeVar("T")
_current_state: AttemptState | None = None


class AttemptState:
    """The per-process state of an attempt. Its components are created on first use."""

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.hparams: Mapping[str, Any] = {}  # trial_length may name an argument that is not a search parameter
        self.loops: ResumableLoops | None = None
        self.save_hook: SaveHook | None = None
        self.save_callback: list[Any] | None = None  # [fx, kwargs]
        self.load_callback: list[Any] | None = None
        self._checkpointer: Checkpointer | None = None
        self.stable_values = StableValues(context)
        self._file_protection = FileProtection(context, self.stable_values)
        install_library_hooks(_resolve_seed)

    @property
    def checkpointer(self) -> Checkpointer:
        if self._checkpointer is None:
            self._checkpointer = Checkpointer(self.context, lambda: self.reporter, self._file_protection)
        return self._checkpointer

    @cached_property
    def reporter(self) -> Reporter:
        return Reporter(self.context, {**get_trial_params(self.context.settings, self.context.spec), **self.hparams})

    @cached_property
    def _is_reporting_rank(self) -> bool:
        return self.context.rank_and_world_size[0] == 0

    @property
    def study_metric_name(self) -> str | None:
        """The metric that a study file names for a function."""
        program = self.context.settings.program
        return program.metric_names[0] if isinstance(program, FunctionProgram) and program.metric_names else None

    @property
    def is_replaying(self) -> bool:
        """Whether this attempt is running code that precedes the position of its checkpoint."""
        if self.loops:
            return self.loops.is_replaying
        # With several ranks, loading a checkpoint is a collective operation.
        can_load = self.context.is_main_process and self.context.rank_and_world_size[1] == 1
        return can_load and len(self.context.valid_attempts) > 1 and POSITIONS_KEY in self.checkpointer.load_metadata()

    def create_resumable_items(
        self, items: Iterable[T], is_direct: bool, framework_objects: dict[str, Any] | None = None
    ) -> ResumableItems[T]:
        """``is_direct`` means that no wrapper consumes the items. ``framework_objects`` are saved like variables."""
        self.checkpointer.enable_pausing()
        self.loops = self.loops or ResumableLoops(self.context, self.checkpointer, self.stable_values)
        return ResumableItems(self.loops, items, is_direct, framework_objects)

    def report_value(self, value: Any, step: float | None, progress: float | None) -> None:
        """Validate ``value`` on every rank, and report it on rank 0."""
        search_settings = self.context.settings.search
        if (values := parse_objective_values(value, len(search_settings.directions))) is None:
            raise HoptError(f"trial.report needs {describe_expected_values(search_settings)}, not {value!r:.200}.")
        if self._is_reporting_rank:
            step = step if step is None or type(step) is int else parse_float("step", float(step))
            self.reporter.report_values(values, step, progress)

    def register_save_callback(self, function: Callable[..., Any], kwargs: Mapping[str, Any] | None) -> None:
        self.save_callback = [function, kwargs]
        self.checkpointer.register_save_function(partial(function, **(kwargs or {})))
        self.install_save_hook()

    def register_load_callback(self, function: Callable[..., Any], kwargs: Mapping[str, Any] | None) -> None:
        self.load_callback = [function, kwargs]
        self.checkpointer.program_state.has_load_function = True
        if self.checkpointer.is_saved_by_function():
            function(**(kwargs or {}))

    def install_save_hook(self) -> None:
        """Install the hook that provides safe points while no resumable loop or framework provides any."""
        self.checkpointer.enable_pausing()
        if not self.save_hook:
            self.save_hook = SaveHook(self.context, self.checkpointer, self._is_save_hook_needed)

    def _is_save_hook_needed(self) -> bool:
        if self.loops or self.checkpointer.has_savers:
            return False
        # A Checkpointable has neither a save callback nor managed state.
        return bool(self.save_callback) or not self.checkpointer.has_managed_state

    def save_final_checkpoint(self, outcome: RankOutcome) -> None:
        if self._checkpointer:
            self._checkpointer.save_final_checkpoint(outcome)


def _resolve_seed(name: str, seed: int) -> int:
    """Return the seed of the first attempt, outside loops. Inside a loop, checkpoints have the generator's state."""
    state = _current_state
    if not state or state.context.pid != os.getpid() or (state.loops and state.loops.is_inside_loop):
        return seed
    return int(state.stable_values.resolve_value(name, seed))


def get_attempt_state() -> AttemptState | None:
    """Return the state of this process's attempt; None outside an attempt."""
    global _current_state
    if not (context := get_current_context()):
        return None
    if not (_current_state and _current_state.context is context):
        _current_state = AttemptState(context)
    return _current_state
