"""Pauses and resumes the Hugging Face ``Trainer``, by making its loops over the epochs and the steps resumable."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hopt.errors import HoptError
from hopt.integrations.huggingface_checkpoints import STORED_PATH_KEY, TrainerCheckpoints
from hopt.trial.attempt_state import AttemptState, get_attempt_state
from hopt.trial.checkpoint.program_state import FRAMEWORK_LOOP_CODE
from hopt.trial.snapshot.bytecode import get_loop_variable
from hopt.util.patching import wrap_attribute

# In a version without these functions and loop variables, the Trainer runs without pauses.
_LOOP_FUNCTION_NAMES = ("_inner_training_loop", "_run_epoch")
_LOOP_VARIABLE_NAMES = ("epoch", "update_step", "_")


class HoptCallback(TrainerCallback):
    """A callback for ``Trainer(callbacks=[...])`` that reports ``metric``, such as ``"eval_loss"``, at each evaluation.

    Pausing and resuming need no callback. Outside a trial the callback does nothing.
    """

    def __init__(self, metric: str | None = None) -> None:
        self._metric_name = metric

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        attempt_state = get_attempt_state()
        if not attempt_state or not self._metric_name or attempt_state.is_replaying:
            return
        if self._metric_name not in metrics:
            raise HoptError(
                f"The evaluation has no metric {self._metric_name!r}. Available metrics: {', '.join(metrics)}."
            )
        progress = state.global_step / max(1, state.max_steps)
        attempt_state.report_value(metrics[self._metric_name], state.global_step, progress)


def install_trainer_hooks(trainer_module: Any) -> None:
    trainer_module.range = _create_range  # this global takes precedence over the built-in
    wrap_attribute(trainer_module.Trainer, "__init__", _initialize_trainer)
    wrap_attribute(trainer_module.Trainer, "train", _train_model)


def _create_range(*arguments: int) -> Any:
    frame, items = sys._getframe(1), range(*arguments)
    is_training_loop = frame.f_code.co_name in _LOOP_FUNCTION_NAMES and get_loop_variable(frame) in _LOOP_VARIABLE_NAMES
    if not (is_training_loop and (state := get_attempt_state())) or _needs_own_checkpoints(
        frame.f_locals["self"], state
    ):
        return items
    FRAMEWORK_LOOP_CODE.add(frame.f_code)
    state.context.runner_client.install_signal_handlers()  # enable_jit_checkpoint replaces the SIGTERM handler
    return state.create_resumable_items(items, is_direct=True)


def _needs_own_checkpoints(trainer: Any, state: AttemptState) -> bool:
    """Whether the Trainer's own checkpoints are needed: for state that only they reach, or to resume from one."""
    return _is_sharded(trainer) or STORED_PATH_KEY in state.checkpointer.load_metadata()


def _is_sharded(trainer: Any) -> bool:
    return any(getattr(trainer, name, False) for name in ("is_deepspeed_enabled", "is_fsdp_enabled"))


def _initialize_trainer(initialize: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    initialize(trainer, *args, **kwargs)
    if not (state := get_attempt_state()):
        return
    has_callback = any(isinstance(callback, HoptCallback) for callback in trainer.callback_handler.callbacks)
    if not has_callback and state.study_metric_name:
        trainer.add_callback(HoptCallback(state.study_metric_name))
    # In a directory that trials share, the Trainer would read another trial's checkpoint.
    if has_callback or trainer.args.load_best_model_at_end:
        _move_output_directory(trainer.args, state)


def _move_output_directory(arguments: Any, state: AttemptState) -> None:
    trial_path = state.context.trial_directory.path
    if not Path(arguments.output_dir).resolve().is_relative_to(trial_path):
        state.context.runner_client.send_warning(
            "output_dir", "The Trainer's output_dir is set to the trial directory."
        )
        arguments.output_dir = str(trial_path)


def _train_model(
    train: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    state = get_attempt_state()
    if not (state and _needs_own_checkpoints(trainer, state)):
        if state:  # a script that looks for its last checkpoint must not apply it in addition to hopt's
            position = state.loops.describe_position() if state.loops else [0]
            argument = (
                os.fspath(resume_from_checkpoint)
                if isinstance(resume_from_checkpoint, Path)
                else resume_from_checkpoint
            )
            resume_from_checkpoint = state.stable_values.resolve_value(
                f"resume_from_checkpoint at {position}", argument
            )
        return train(trainer, resume_from_checkpoint, *args, **kwargs)
    _move_output_directory(trainer.args, state)
    if _is_sharded(trainer):
        state.checkpointer.declare_partial_checkpoints(STORED_PATH_KEY, "<the state outside the Trainer's checkpoint>")
    trainer.add_callback(checkpoints := TrainerCheckpoints(state, trainer.args))
    try:
        return train(trainer, checkpoints.resume_path or resume_from_checkpoint, *args, **kwargs)
    finally:
        trainer.remove_callback(checkpoints)
