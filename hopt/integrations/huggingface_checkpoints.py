"""Pauses and resumes the Hugging Face ``Trainer`` through its own checkpoint directories.

DeepSpeed and FSDP need this, and so does a trial whose checkpoint already has that form.
"""

from __future__ import annotations

import itertools
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hopt.store.enums import StopReason
from hopt.trial.attempt_state import AttemptState
from hopt.trial.checkpoint.resumable_loops import reset_sigchld_handler

# Keys in the metadata of hopt's checkpoints. The paths are relative to the trial directory.
STORED_PATH_KEY = "huggingface"
_EXTRA_PATHS_KEY = "ours"
_CALL_INDEX_KEY = "train_call"
_MAX_EXTRA_CHECKPOINTS = 3
_call_indexes = itertools.count()


class TrainerCheckpoints(TrainerCallback):
    """The safe points of one call to ``Trainer.train``."""

    def __init__(self, state: AttemptState, args: Any) -> None:
        self._checkpointer, self._trial_path = state.checkpointer, state.context.trial_directory.path
        self._call_index, metadata = next(_call_indexes), state.checkpointer.load_metadata()
        # The decision of the last safe point, which is applied once the Trainer has saved.
        self._stop_reason: StopReason | None = None
        self._should_save = False
        self._extra_checkpoints = list(metadata.get(_EXTRA_PATHS_KEY, ()))  # written only at hopt's request
        self.resume_path: str | None = None  # the Trainer's newest checkpoint may be partially written
        # Calls that precede the paused call run again, and must not replace its checkpoint.
        self._is_enabled = self._call_index >= metadata.get(_CALL_INDEX_KEY, 0)
        if STORED_PATH_KEY in metadata and metadata.get(_CALL_INDEX_KEY, self._call_index) == self._call_index:
            path = self._trial_path / metadata[STORED_PATH_KEY]
            self.resume_path = str(path) if path.parent == Path(args.output_dir).resolve() else None
        if getattr(args, "enable_jit_checkpoint", False) or args.save_only_model or args.save_total_limit == 1:
            self._is_enabled = False
            state.context.runner_client.send_warning(
                "trainer",
                "With DeepSpeed or FSDP the trial is never paused, unless enable_jit_checkpoint and save_only_model "
                "are off, and save_total_limit is not 1.",
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_enabled:
            self._checkpointer.register_managed_state()
            self._checkpointer.enable_pausing()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_enabled or state.global_step >= state.max_steps:
            return
        checkpointer = self._checkpointer
        reset_sigchld_handler()
        # The Trainer does not repeat the evaluation at the end of the epoch in which it resumes.
        is_due = checkpointer.is_decision_due() and not (args.eval_strategy == "epoch" and state.epoch % 1 == 0)
        checkpointer.complete_step()
        self._stop_reason, self._should_save = checkpointer.synchronize_decision() if is_due else (None, False)
        if not self._should_save:
            checkpointer.apply_decision(self._stop_reason, should_save=False)
        elif not control.should_save:
            control.should_save = True
            self._extra_checkpoints.append(self._get_relative_checkpoint_path(args, state))

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._should_save  # save_strategy="best" has just overwritten the flag

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Commit each of the Trainer's checkpoints, because checkpoint rotation may delete the previous checkpoint."""
        if not self._is_enabled or state.global_step >= state.max_steps:
            return
        stop_reason, self._stop_reason, self._should_save = self._stop_reason, None, False
        best_path = state.best_model_checkpoint or ""
        while len(self._extra_checkpoints) > _MAX_EXTRA_CHECKPOINTS:
            oldest_path = self._extra_checkpoints.pop(0)
            if not best_path.endswith(oldest_path) and state.is_world_process_zero:
                shutil.rmtree(self._trial_path / oldest_path, ignore_errors=True)
        position = {
            _CALL_INDEX_KEY: self._call_index,
            STORED_PATH_KEY: self._get_relative_checkpoint_path(args, state),
            _EXTRA_PATHS_KEY: self._extra_checkpoints,
        }
        self._checkpointer.apply_decision(stop_reason, should_save=True, get_position=lambda: position)

    def _get_relative_checkpoint_path(self, args: Any, state: Any) -> str:
        return os.path.relpath(Path(args.output_dir, f"checkpoint-{state.global_step}").resolve(), self._trial_path)
