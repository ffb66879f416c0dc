"""``Trial``: the second argument of a training function."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from hopt.errors import HoptError
from hopt.store.enums import Capability, StopReason
from hopt.trial.attempt_state import AttemptState, get_attempt_state
from hopt.trial.checkpoint_callbacks import CheckpointCallbacks
from hopt.trial.snapshot.bytecode import get_loop_variable

T = TypeVar("T")
_current_trial: Trial | None = None


class Trial(CheckpointCallbacks):
    """The running trial. It also exposes the attributes of the cluster that launched it."""

    def __init__(self, state: AttemptState) -> None:
        self._state, self._context = state, state.context
        self._cluster: Any = None
        #: The trial's number in its study, from 0.
        self.number: int = state.context.spec.trial_number
        #: A directory for the trial's files: the same in every attempt, and on every rank.
        self.dir: Path = state.context.trial_directory.path
        #: A number that is unique among all trials with the same job name.
        self.hpc_exp_number: int = state.context.exp_number

    @staticmethod
    def current() -> Trial | None:
        """Return the trial that this process runs or that started this process; None in any other process."""
        global _current_trial
        if not (state := get_attempt_state()):
            return None
        if not (_current_trial and _current_trial._state is state):
            _current_trial = Trial(state)
        return _current_trial

    @property
    def rank(self) -> int:
        """This process's rank among all of the trial's ranks."""
        return self._context.rank_and_world_size[0]

    @property
    def local_rank(self) -> int:
        """This process's rank on its node, which selects its GPU."""
        return int(os.environ.get("LOCAL_RANK", "0"))

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._context.rank_and_world_size[1]

    @cached_property
    def resumed(self) -> bool:
        """Whether this attempt resumes from a checkpoint or, with user-managed checkpoints, is not the first."""
        earlier_attempts = self._context.valid_attempts[:-1]
        if not earlier_attempts:
            return False
        if Capability.SAVES_CHECKPOINTS not in self._context.spec.capabilities:
            return True
        checkpoint = self._context.trial_directory.find_newest_checkpoint()
        return checkpoint is not None and checkpoint.key[0] in earlier_attempts

    def track(self, **objects: Any) -> None:
        """Store ``objects`` under their names in every checkpoint, and restore them now if the trial is resumed.

        Each object has ``state_dict`` and ``load_state_dict``, or is a dict, a list, a tensor, an array or a random
        number generator. ``resumable`` does not need this method. Call it on every rank, or on none.
        """
        loops = self._state.loops
        self._state.checkpointer.track_objects(objects, is_inside_loop=bool(loops and loops.is_inside_loop))

    def exclude_from_checkpoint(self, *names: str) -> None:
        """Neither save nor restore the variables ``names``. A name may include attributes, as in ``"self.cache"``."""
        for name in names:
            if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
                raise HoptError(
                    f"trial.exclude_from_checkpoint needs names of variables, such as 'cache' or 'self.cache', not "
                    f"{name!r:.80}."
                )
        self._state.checkpointer.program_state.excluded_names.update(names)

    def resumable(self, items: Iterable[T]) -> Iterator[T]:
        """Yield ``items``, resuming at the item at which the previous attempt paused.

        The trial may save or pause between two iterations, never during one. A checkpoint contains whatever the trial
        has changed since it entered its first resumable loop. Loops can be nested.
        """
        is_direct = get_loop_variable(sys._getframe(1)) is not None
        return self._state.create_resumable_items(items, is_direct)

    def report(self, value: Any, step: float | None = None) -> None:
        """Record ``value``, one number for each objective. Early stopping may then pause or stop the trial.

        ``step`` must not decrease, and defaults to the index of the report. Only rank 0's reports are recorded.
        """
        state, loops = self._state, self._state.loops
        if os.getpid() != self._context.pid:
            _rejoin().report(value, step)
        elif not state.is_replaying:
            state.report_value(value, step, loops.get_progress() if loops else None)
            if state.save_hook and not state.save_hook.has_seen_optimizer_step and self.world_size == 1:
                state.save_hook.run_safe_point()
            client = self._context.runner_client
            if client.stop_reason and not client.is_pausable and client.stop_reason is StopReason.STOP:
                raise client.end_attempt(StopReason.STOP)

    # The save and load functions are stored in the attempt's state, which the cluster's setters also update.

    @property
    def checkpoint_save_function(self) -> list[Any] | None:
        return self._state.save_callback

    @checkpoint_save_function.setter
    def checkpoint_save_function(self, callback: list[Any] | None) -> None:
        self._state.save_callback = callback

    @property
    def checkpoint_load_function(self) -> list[Any] | None:
        return self._state.load_callback

    @checkpoint_load_function.setter
    def checkpoint_load_function(self, callback: list[Any] | None) -> None:
        self._state.load_callback = callback

    def _get_attempt_state(self) -> AttemptState:
        return self._state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._cluster, name):
            raise AttributeError(f"Trial has no attribute {name!r}.")
        return getattr(self._cluster, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, ()

    def __repr__(self) -> str:
        return f"Trial(number={self.number}, dir={str(self.dir)!r})"


def _rejoin() -> Any:
    """Unpickle a ``Trial`` as the current trial of the receiving process. Pickles store this function's import path."""
    return Trial.current()
