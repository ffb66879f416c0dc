"""Pauses and resumes a fit through Lightning's own checkpoint file.

Sharded strategies need this, and so does a trial whose checkpoint already has that form.
"""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any

from hopt.trial.attempt_state import AttemptState
from hopt.trial.checkpoint.checkpointer import Checkpointer, CheckpointMetadata
from hopt.trial.checkpoint.rng_state import find_rngs

STORED_NAME = "lightning"  # the name of the checkpoint's directory, and the metadata key of the position
_CHECKPOINT_FILE_NAME = "trainer.ckpt"
_fit_indexes = itertools.count()


def register_trainer_saver(checkpointer: Checkpointer, trainer: Any) -> None:
    checkpointer.register_saver(
        STORED_NAME, lambda directory: trainer.save_checkpoint(directory / _CHECKPOINT_FILE_NAME, weights_only=False)
    )


class LightningCheckpoints:
    """The safe points of one fit."""

    def __init__(self, state: AttemptState, trainer: Any) -> None:
        self._checkpointer, self._fit_index = state.checkpointer, next(_fit_indexes)
        self._is_saving_allowed = True
        self._epoch_start_rng_states: Any = None
        self._checkpointer.enable_pausing()
        self._resume_position = self._checkpointer.load_metadata().get(STORED_NAME)
        if self._resume_position and self._resume_position["fit"] != self._fit_index:
            # Fits that precede the paused fit run again, and must not replace the paused fit's checkpoint.
            self._is_saving_allowed, self._resume_position = self._resume_position["fit"] < self._fit_index, None
        register_trainer_saver(self._checkpointer, trainer)
        if self._resume_position:
            directory = self._checkpointer.get_saver_directory(STORED_NAME)
            _override_checkpoint_path(trainer, directory / _CHECKPOINT_FILE_NAME)

    def start_training(self, trainer: Any) -> None:
        self._checkpointer.register_managed_state()
        loaders = trainer.fit_loop._combined_loader.flattened
        self._checkpointer.rng_manager.register_rngs(find_rngs({"loaders": loaders}))  # checkpoints store this name
        if self._resume_position and self._resume_position["batches"]:
            self._skip_batches(trainer, loaders, self._resume_position)
            self._resume_position = None
        self._checkpointer.reset_step_timer()

    def _skip_batches(self, trainer: Any, loaders: list[Any], position: CheckpointMetadata) -> None:
        """Advance the loaders to ``position``. Lightning would restart the epoch's data and end the epoch early."""
        fetcher, rng_manager = trainer.fit_loop._data_fetcher, self._checkpointer.rng_manager
        self._epoch_start_rng_states = position["epoch_start"]
        if not any(hasattr(loader, "load_state_dict") for loader in loaders):
            if trainer.current_epoch:  # in epoch 0, the iterator that Lightning just created is already correct
                _set_sampler_epochs(loaders, trainer.current_epoch)
                rng_manager.restore_states(self._epoch_start_rng_states)
                iter(fetcher)
            for _ in range(position["batches"]):
                next(fetcher)
            fetcher.fetched -= position["batches"]
        rng_manager.restore_states(position["generators"])

    def start_epoch(self, trainer: Any) -> None:
        if self._resume_position:
            self._checkpointer.rng_manager.restore_states(self._resume_position["generators"])
            # Clear the restart flags, so that this epoch creates its iterator and steps its schedulers as usual.
            fit_loop, self._resume_position = trainer.fit_loop, None
            fit_loop.restarting = fit_loop.epoch_loop.restarting = fit_loop._resuming_from_checkpoint = False
        self._epoch_start_rng_states = self._checkpointer.rng_manager.capture_states()
        self._checkpoint_if_due(completed_batch_count=0)

    def finish_batch(self, trainer: Any, batch_index: int) -> None:
        self._checkpointer.complete_step()
        trainer.fit_loop._restarting = False  # otherwise Lightning skips this epoch's plateau schedulers
        # Lightning skips a validation that is due after the batch at which it resumes.
        is_validation_due = trainer.enable_validation and (batch_index + 1) % trainer.val_check_batch == 0
        if not (trainer.is_last_batch or is_validation_due or trainer.fit_loop._should_accumulate()):
            self._checkpoint_if_due(batch_index + 1)

    def _checkpoint_if_due(self, completed_batch_count: int) -> None:
        def get_position() -> CheckpointMetadata:
            position = {
                "fit": self._fit_index,
                "batches": completed_batch_count,
                "epoch_start": self._epoch_start_rng_states,
                "generators": self._checkpointer.rng_manager.capture_states(),
            }
            return {STORED_NAME: position}

        self._checkpointer.checkpoint_if_due(get_position, self._is_saving_allowed)


def _set_sampler_epochs(loaders: list[Any], epoch: int) -> None:
    for loader in loaders:
        for sampler_owner in (loader, getattr(loader, "batch_sampler", None)):
            sampler: Any = getattr(sampler_owner, "sampler", None)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)


def _override_checkpoint_path(trainer: Any, path: os.PathLike[str]) -> None:
    """``fit`` selects its checkpoint before any callback runs, so the method that loads it is patched for one call."""
    connector = trainer._checkpoint_connector
    restore_modules: Callable[..., None] = connector._restore_modules_and_callbacks

    def restore_from_path(*_: Any, **__: Any) -> None:
        del connector._restore_modules_and_callbacks
        is_safe_by_default = "weights_only" in inspect.signature(restore_modules).parameters  # since Lightning 2.6
        restore_modules(path, **({"weights_only": False} if is_safe_by_default else {}))

    connector._restore_modules_and_callbacks = restore_from_path
