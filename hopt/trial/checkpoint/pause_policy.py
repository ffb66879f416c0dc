"""Decides whether to save at a safe point that has unrestorable state, or to wait for a safe point without any."""

from __future__ import annotations

import math
import time
from enum import Enum, auto

from hopt.store.enums import StopReason
from hopt.trial.checkpoint.unrestorable_state import UnrestorableState

_MAX_URGENT_DELAY_S = 10.0  # Slurm's default KillWait is 30 s
_MAX_RUNG_RETRIES = 100
_MAX_GRAPH_RETRIES = 64
_RETRY_DELAY_FACTOR = 5  # limits the repeated searches for unrestorable state to a fraction of the time


class PauseAction(Enum):
    SAVE = auto()
    DEFER = auto()
    REFUSE = auto()  # the trial must not pause at rungs


class PausePolicy:
    def __init__(self, checkpoint_interval_s: float) -> None:
        self._checkpoint_interval_s = checkpoint_interval_s
        self.reset_deferral()

    def reset_deferral(self) -> None:
        self._deferred_at: dict[StopReason | None, float] = {}
        self._graph_states: list[UnrestorableState] = []
        self._deferred_depth, self._retry_at, self._retry_count = math.inf, 0.0, 0

    def should_retry(self, depth: int) -> bool:
        """Whether a safe point of the loop at ``depth`` is worth examining."""
        return depth < self._deferred_depth or time.monotonic() >= self._retry_at

    def is_overdue(self, reason: StopReason | None, step_duration_s: float, slack_s: float) -> bool:
        """Whether the save cannot wait for another step. ``slack_s`` is the time until it must start."""
        waited_s = time.monotonic() - self._deferred_at.setdefault(reason, time.monotonic()) + step_duration_s
        if reason is StopReason.RUNG and self._graph_states:
            return waited_s >= _MAX_URGENT_DELAY_S
        if reason is StopReason.RUNG or (reason is StopReason.WALLTIME and math.isfinite(slack_s)):
            return slack_s <= min(_MAX_URGENT_DELAY_S, waited_s)  # of a short margin, half is kept for the save
        periodic_delay_s = self._checkpoint_interval_s if reason is None else 0
        return waited_s >= max(_MAX_URGENT_DELAY_S, periodic_delay_s if math.isfinite(periodic_delay_s) else 0)

    def choose_action(
        self, reason: StopReason | None, states: list[UnrestorableState], depth: int, is_overdue: bool, cost_s: float
    ) -> PauseAction:
        """``cost_s`` is the time that it took to find ``states``."""
        graph_states = [state for state in states if state.graph_version is not None]
        if len(graph_states) == len(states) and not self._should_wait_for_backward(graph_states, depth, is_overdue):
            return PauseAction.SAVE
        is_transient = all(state.is_transient or state in graph_states for state in states)
        self._retry_count += depth == 1
        can_wait = (depth > 1 or is_transient) and not is_overdue
        if reason is StopReason.RUNG and (not can_wait or self._retry_count > _MAX_RUNG_RETRIES):
            return PauseAction.REFUSE
        if not can_wait:
            return PauseAction.SAVE
        self._deferred_depth = depth
        self._retry_at = time.monotonic() + (0 if is_transient and reason else _RETRY_DELAY_FACTOR * cost_s)
        return PauseAction.DEFER

    def _should_wait_for_backward(self, states: list[UnrestorableState], depth: int, is_overdue: bool) -> bool:
        """Whether a backward pass is likely to use the autograd graphs ``states``. One that stops growing is unused."""
        previous_states, self._graph_states = self._graph_states, states
        is_growing = any(state.is_transient and state not in previous_states for state in states)
        is_worth_waiting = depth > 1 or (is_growing and self._retry_count < _MAX_GRAPH_RETRIES)
        return bool(states) and is_worth_waiting and not is_overdue
