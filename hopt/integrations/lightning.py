"""Pauses and resumes ``Trainer.fit``. Lightning adds the callback automatically, through an entry point.

Lightning keeps the state of its loops in attributes, so a fit is one resumable loop over the training batches.
"""

from __future__ import annotations

import importlib
import itertools
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from hopt.errors import HoptError
from hopt.integrations.lightning_checkpoints import STORED_NAME, LightningCheckpoints, register_trainer_saver
from hopt.trial.attempt_state import AttemptState, get_attempt_state
from hopt.trial.checkpoint.resumable_loops import ResumableItems, reset_sigchld_handler
from hopt.trial.snapshot.classification import register_kind
from hopt.trial.snapshot.kind import State
from hopt.trial.snapshot.object_kinds import PartialKind
from hopt.util.patching import wrap_attribute

_MONITOR_VARIABLE = "HOPT_MONITOR"  # an environment variable, so that ranks started by Lightning inherit the metric
_SUPPORTED_VERSIONS = ("1.9.", "2.")
# These strategies keep training state in C++ or on other devices, where only their own checkpoints reach it.
_OPAQUE_STRATEGY_NAMES = ("DeepSpeed", "FSDP", "FullySharded", "XLA")


def monitor(metric: str) -> None:
    """Report the logged ``metric`` after each validation, for early stopping and as the trial's value."""
    os.environ[_MONITOR_VARIABLE] = metric


def callback_for(package: str) -> Any:
    """Create the callback for ``package``. Each of Lightning's two packages accepts only its own ``Callback`` class.

    Pickles store this function's import path.
    """
    base_class = importlib.import_module(package).Callback
    members = {"package": package, "__reduce__": lambda self: (callback_for, (package,))}
    return type("HoptCallback", (_CallbackHooks, base_class), members)()


class _FitFinished(Exception):
    """Leaves the epoch of a fit that had finished before the pause."""


class _CallbackHooks:
    package: str
    steps: ResumableItems[int] | None = None  # None except during a resumable fit
    _attempt_state: AttemptState | None = None
    _own_checkpoints: LightningCheckpoints | None = None
    _is_resumable = False

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit" or (state := get_attempt_state()) is None:
            return
        self._attempt_state, self._own_checkpoints, self._is_resumable = state, None, False
        if (world_size := state.context.rank_info.world_size) not in (1, trainer.world_size):
            raise HoptError(
                f"The trial has {world_size} ranks, and the Trainer has {trainer.world_size}. Set the Trainer's "
                "num_nodes and devices to the cluster's nodes and tasks_per_node."
            )
        version, strategy_name = importlib.import_module(self.package).__version__, type(trainer.strategy).__name__
        is_opaque = any(name in strategy_name for name in _OPAQUE_STRATEGY_NAMES)
        needs_own_checkpoints = is_opaque or STORED_NAME in state.checkpointer.load_metadata()
        if not version.startswith("2." if needs_own_checkpoints else _SUPPORTED_VERSIONS):
            state.context.runner_client.send_warning(
                "lightning", f"hopt cannot resume {strategy_name} in Lightning {version}, so the trial is never paused."
            )
        elif needs_own_checkpoints:
            self._own_checkpoints = LightningCheckpoints(state, trainer)
            if is_opaque:
                state.checkpointer.declare_partial_checkpoints(
                    STORED_NAME, "<the state outside Lightning's checkpoint>"
                )
        else:
            self._is_resumable = True
            _install_hooks(self.package, trainer.fit_loop.__class__, trainer.fit_loop.epoch_loop.__class__)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not (state := self._attempt_state) or not (self._own_checkpoints or self._is_resumable):
            return
        # Lightning's SIGTERM handler would exit without a checkpoint.
        state.context.runner_client.install_signal_handlers()
        if self._own_checkpoints:
            self._own_checkpoints.start_training(trainer)
        else:
            register_trainer_saver(state.checkpointer, trainer)
            self.steps = state.create_resumable_items(itertools.count(), True, {"<trainer>": trainer})

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._own_checkpoints:
            self._own_checkpoints.start_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if self._own_checkpoints or self.steps:
            reset_sigchld_handler()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._own_checkpoints:
            self._own_checkpoints.finish_batch(trainer, batch_idx)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.close_steps()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        state = self._attempt_state
        if not state or trainer.state.fn != "fit" or trainer.sanity_checking or state.is_replaying:
            return
        if not (metric_name := os.environ.get(_MONITOR_VARIABLE) or state.study_metric_name):
            return
        metrics = trainer.callback_metrics
        if metric_name not in metrics:
            raise HoptError(f"The metric {metric_name!r} was not logged. Logged metrics: {', '.join(metrics)}.")
        is_unbounded = trainer.max_epochs == -1 and trainer.max_steps == -1
        progress = 0 if is_unbounded else trainer.global_step / trainer.estimated_stepping_batches
        state.report_value(metrics[metric_name], trainer.global_step, progress if progress > 0 else None)

    def close_steps(self) -> None:
        if steps := self.steps:
            self.steps = None
            steps.close()


class _TimerKind(PartialKind):
    """The callback behind ``max_time``. Its start time is from the monotonic clock of one machine."""

    def get_state(self, value: Any) -> State:
        return {"_offset": value.time_elapsed()}


@cache
def _install_hooks(package: str, fit_loop_class: Any, epoch_loop_class: Any) -> None:
    register_kind(importlib.import_module(f"{package}.callbacks").Timer, _TimerKind("lightning timer", ()))
    wrap_attribute(epoch_loop_class, "advance", _run_batch)
    wrap_attribute(epoch_loop_class, "on_advance_end", _call_with_current_fetcher)
    wrap_attribute(fit_loop_class, "advance", _run_epoch)
    wrap_attribute(fit_loop_class, "on_run_end", _end_fit)


def _find_callback(loop: Any) -> _CallbackHooks | None:
    """Return None during a learning rate or batch size search, for which Lightning replaces the callbacks."""
    return next((callback for callback in loop.trainer.callbacks if isinstance(callback, _CallbackHooks)), None)


def _run_batch(advance: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    callback = _find_callback(loop)
    if callback and callback.steps and next(callback.steps, None) is None:
        raise _FitFinished
    _call_with_current_fetcher(advance, loop, *args, **kwargs)


def _call_with_current_fetcher(method: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    """A restore replaces the data fetcher if the loaders were reloaded, while the running epoch holds the first one."""
    method(loop, *([loop.trainer.fit_loop._data_fetcher, *args[1:]] if args else []), **kwargs)


def _run_epoch(advance: Callable[..., None], loop: Any) -> None:
    try:
        advance(loop)
    except _FitFinished:
        raise StopIteration from None  # the fit loop catches this exception, and runs its final hooks


def _end_fit(end_run: Callable[..., None], loop: Any) -> None:
    if callback := _find_callback(loop):
        callback.close_steps()
    end_run(loop)
