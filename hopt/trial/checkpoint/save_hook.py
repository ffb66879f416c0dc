"""Provides safe points between optimizer steps, for a trial with a save function and no resumable loop."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from hopt.store.enums import StopReason
from hopt.trial.checkpoint.checkpointer import Checkpointer
from hopt.trial.context import AttemptContext

_URGENT_SAVE_TIMEOUT_S = 5.0
_RETRY_INTERVAL_S = 0.05


class SaveHook:
    """Runs a safe point after each optimizer step.

    ``is_enabled`` returns False once a resumable loop or a framework provides the safe points.
    """

    def __init__(self, context: AttemptContext, checkpointer: Checkpointer, is_enabled: Callable[[], bool]) -> None:
        self._context, self._checkpointer, self._is_enabled = context, checkpointer, is_enabled
        self._is_in_step_or_save = False
        self.has_seen_optimizer_step = False
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

            register_optimizer_step_pre_hook(self._handle_step_start)
            register_optimizer_step_post_hook(self._handle_step_end)
        if checkpointer.rank_group.world_size == 1 and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGURG, self._save_in_signal_handler)
            context.runner_client.request_callback = self._start_fallback_timer

    def run_safe_point(self) -> None:
        if self._is_enabled() and os.getpid() == self._context.pid:
            is_due = self._checkpointer.is_decision_due()
            self._checkpointer.complete_step()
            self._is_in_step_or_save = True
            if is_due:
                self._checkpointer.run_safe_point()
        self._is_in_step_or_save = False

    def _handle_step_start(self, *_: Any) -> None:
        self._is_in_step_or_save = self.has_seen_optimizer_step = True

    def _handle_step_end(self, *_: Any) -> None:
        self.run_safe_point()

    def _start_fallback_timer(self) -> None:
        client = self._context.runner_client
        if client.stop_reason in (StopReason.WALLTIME, None):
            self._schedule_signal(min(self._context.settings.margin_s, client.deadline - time.monotonic()) / 2)
        else:
            self._schedule_signal(_URGENT_SAVE_TIMEOUT_S)

    def _schedule_signal(self, delay_s: float) -> None:
        timer = threading.Timer(delay_s, signal.pthread_kill, (threading.main_thread().ident, signal.SIGURG))
        timer.daemon = True
        timer.start()

    def _save_in_signal_handler(self, *_: Any) -> None:
        """Save if no optimizer step occurred before the timeout, for example without torch or in a long evaluation."""
        client = self._context.runner_client
        has_request = client.stop_reason or client.is_save_requested
        if client.outcome or not client.is_pausable or not has_request or not self._is_enabled():
            return
        if self._is_in_step_or_save:
            self._schedule_signal(_RETRY_INTERVAL_S)
            return
        client.send_warning(
            "unsafe save",
            "No optimizer step occurred before the timeout, so the save function ran in a signal handler.",
        )
        self.run_safe_point()
