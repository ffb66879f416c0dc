"""Appends a trial's reports to its curve file, and sends the worker the reports that early stopping must evaluate."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hopt.errors import HoptError
from hopt.scheduling.early_stopping import count_reached_rungs
from hopt.store.enums import EARLY_STOPPING_REASONS, Capability
from hopt.store.records import IntermediateResult
from hopt.trial.context import AttemptContext
from hopt.util.validation import parse_float

MAX_REPORTS = 10_000_000
# A pruner receives every report up to this count. Beyond it, the stride doubles whenever the count doubles.
_UNSAMPLED_REPORT_COUNT = 128


class Reporter:
    def __init__(self, context: AttemptContext, params: Mapping[str, Any]) -> None:
        self._context, self._search_settings = context, context.settings.search
        self._reached_rung_count = context.spec.reached_rung_count
        self._last_rung_result: IntermediateResult | None = None
        self._curve_fd: int | None = None
        length_setting: Any = self._search_settings.trial_length  # a number, or the name of a parameter
        self._trial_length = (
            None
            if length_setting is None
            else parse_float("trial_length", params.get(length_setting, length_setting), 1e-9)
        )
        self._report_count, self._best_value = 0, context.spec.best_value
        self._last_values: list[float] | None = None

    def get_state(self) -> dict[str, Any]:
        """Return the reporter's state. Checkpoints store these keys."""
        return {"count": self._report_count, "last": self._last_values, "best": self._best_value}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._report_count, self._last_values, self._best_value = state["count"], state["last"], state["best"]

    def continue_report_count(self) -> None:
        """Continue numbering from the previous attempt's last report, if the command saves its own checkpoints."""
        if self._context.settings.stop_signal and (last_report := self._read_last_report()):
            self._report_count = int(last_report[0]) + 1

    def report_values(
        self, values: list[float], step: float | None, progress: float | None = None, should_evaluate: bool = True
    ) -> None:
        """Record ``values`` at ``step``. ``progress`` is the completed fraction of the trial, or None if unknown."""
        if self._report_count >= MAX_REPORTS:
            raise HoptError(f"A trial may report {MAX_REPORTS:,} times. Report less often, such as once per epoch.")
        self._report_count += 1
        if self._trial_length:
            progress = (self._report_count if step is None else step) / self._trial_length
        if step is None:
            step = self._report_count - 1
        elif self._curve_fd is None:
            self._context.runner_client.declare_capability(Capability.REPORTS_STEPS)
        self._last_values = values
        value = values[0] if math.isfinite(values[0]) else None
        if self._search_settings.to_loss(value) < self._search_settings.to_loss(self._best_value):
            self._best_value = value
        self._append_to_curve(step, values)
        if should_evaluate and (self._search_settings.rungs or self._search_settings.has_pruner):
            self._request_decision_if_due(IntermediateResult(step, value, self._best_value, progress))

    def get_last_values(self) -> list[float] | None:
        """Return the last values reported by this process, or else by another of the trial's processes or attempts."""
        if self._last_values is None and (last_report := self._read_last_report()):
            values = last_report[1] if isinstance(last_report[1], list) else [last_report[1]]
            return [math.nan if value is None else value for value in values]
        return self._last_values

    def _read_last_report(self) -> tuple[float, Any] | None:
        return self._context.trial_directory.read_last_report(self._context.valid_attempts)

    def _append_to_curve(self, step: float, values: list[float]) -> None:
        value_texts = [repr(value) if math.isfinite(value) else "null" for value in values]
        line = f"[{step:.15g},{value_texts[0] if len(value_texts) == 1 else '[' + ','.join(value_texts) + ']'}]\n"
        with suppress(OSError):  # a full disk truncates the curve, and must not fail the trial
            if self._curve_fd is None:
                path = self._context.trial_directory.get_curve_path(self._context.spec.attempt_index)
                self._curve_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.write(self._curve_fd, line.encode())

    def _request_decision_if_due(self, result: IntermediateResult) -> None:
        client, progress = self._context.runner_client, result.progress
        if client.stop_reason in EARLY_STOPPING_REASONS or (progress or 0) >= 1:
            return
        if self._search_settings.has_pruner:
            stride = 1 << ((self._report_count - 1) // _UNSAMPLED_REPORT_COUNT).bit_length()
            if self._report_count % stride == 0:
                client.request_decision(result)
        elif (
            rung_count := count_reached_rungs(self._search_settings, progress, self._report_count)
        ) > self._reached_rung_count:
            self._reached_rung_count = rung_count
            self._last_rung_result = result
            self.request_rung_decision()

    def request_rung_decision(self) -> None:
        """Request the decision for the last rung that this attempt has reached, if there is one."""
        if self._last_rung_result:
            self._context.runner_client.request_decision(self._last_rung_result, self._reached_rung_count - 1)
