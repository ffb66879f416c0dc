"""test-tube's save and load functions, as methods of both ``Trial`` and ``SlurmCluster``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hopt.errors import HoptError
from hopt.trial.attempt_state import AttemptState, get_attempt_state


class CheckpointCallbacks:
    """A mixin for save and load functions, which take effect immediately in a trial and are otherwise only stored."""

    checkpoint_save_function: list[Any] | None = None
    checkpoint_load_function: list[Any] | None = None

    def set_checkpoint_save_function(self, fx: Callable[..., Any], kwargs: Mapping[str, Any] | None = None) -> None:
        """Call ``fx(**kwargs)`` between optimizer steps: periodically, at the walltime and at preemption."""
        self.checkpoint_save_function = [fx, kwargs]
        if state := self._get_attempt_state():
            state.register_save_callback(fx, kwargs)

    def set_checkpoint_load_function(self, fx: Callable[..., Any], kwargs: Mapping[str, Any] | None = None) -> None:
        """In a trial, call ``fx(**kwargs)`` immediately if the save function completed in an earlier attempt."""
        self.checkpoint_load_function = [fx, kwargs]
        if state := self._get_attempt_state():
            state.register_load_callback(fx, kwargs)

    def get_checkpoint_save_function(self) -> list[Any] | None:
        """Return the save function as ``[fx, kwargs]``; None if none is set."""
        return self.checkpoint_save_function

    def get_checkpoint_load_function(self) -> list[Any] | None:
        """Return the load function as ``[fx, kwargs]``; None if none is set."""
        return self.checkpoint_load_function

    @property
    def call_load_checkpoint(self) -> bool:
        """Whether this attempt resumes from a checkpoint for which the save function completed."""
        state = self._get_attempt_state()
        return bool(state and state.checkpointer.is_saved_by_function())

    def call_save(self) -> None:
        """In a trial, save immediately and resume in a new allocation, as test-tube's ``call_save`` does."""
        if not (state := self._get_attempt_state()):
            raise HoptError("call_save works only inside a trial.")
        state.checkpointer.save_and_pause()

    def _get_attempt_state(self) -> AttemptState | None:
        return get_attempt_state()
