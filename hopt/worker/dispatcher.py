"""Claims trials in the event log for one worker, and evaluates the trials' reports."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from hopt.jobs.attempt_end import delete_obsolete_checkpoints
from hopt.protocol.attempt_spec import AttemptSpec
from hopt.protocol.messages import Report, Suggestion
from hopt.scheduling import early_stopping
from hopt.scheduling.trial_selection import NEW_TRIAL, has_unstarted_trials, select_trial_for_worker
from hopt.search.point_sequence import PointSequence
from hopt.store import events
from hopt.store.enums import StopReason
from hopt.store.event_log import Event
from hopt.store.records import AttemptRecord, WorkerRecord
from hopt.store.state import StudyState
from hopt.store.store import Store
from hopt.worker.optuna_process import OptunaProcess
from hopt.worker.runner_group import RunnerGroup

_NO_PAUSE_TOPIC = "plain_stopping"
_NO_PAUSE_WARNING = (
    "Low-ranked trials are stopped permanently, not paused, because {}. With trial.resumable around the outer loop "
    "(for a command: stop_signal and trial_length) hopt can resume them, which costs less."
)


class Dispatcher:
    """Claims trials for ``worker``. A pending Optuna request is aborted when ``is_interrupted`` returns True."""

    def __init__(self, store: Store, worker: WorkerRecord, is_interrupted: Callable[[], bool]) -> None:
        self._store, self._worker = store, worker
        self._points = PointSequence(store.settings.search)
        self.optuna_process = OptunaProcess(store, worker.id, is_interrupted)
        self.started_attempt_count = 0
        self.is_migration_possible = True  # if False, the worker also claims trials that failed on its nodes

    def claim_trial(self) -> AttemptRecord | None:
        """Record the start of an attempt and return its record; None if this worker has no trial to run."""
        worker_id, sequence_number = self._worker.id, self.started_attempt_count
        suggestion: Suggestion | None = None
        trial_count_at_suggestion, is_suggestion_needed = 0, False

        def build_event(state: StudyState) -> Event | None:
            nonlocal is_suggestion_needed
            is_suggestion_needed = False
            selected_trial = select_trial_for_worker(state, self._worker, time.time(), self.is_migration_possible)
            if selected_trial is None:
                return None
            trial = None if selected_trial == NEW_TRIAL else state.trials[selected_trial]
            trial_number, point_index = (trial.number, trial.point_index) if trial else (None, state.next_point_index)
            if (trial and trial.point) or not self._points.is_sampled(point_index):
                return events.build_attempt_started(worker_id, sequence_number, trial_number)
            # Another worker may have started the same point while the sampler was running.
            if suggestion and all(
                other_trial.point != suggestion.point for other_trial in state.trials[trial_count_at_suggestion:]
            ):
                return events.build_attempt_started(worker_id, sequence_number, trial_number, *suggestion)
            is_suggestion_needed = True
            return None

        while not self._store.commit(build_event):
            trial_count_at_suggestion = len(self._store.state.trials)
            if not is_suggestion_needed or not (suggestion := self.optuna_process.suggest_params()):
                return None
        self.started_attempt_count += 1
        return self._store.state.running_attempts[worker_id, sequence_number]

    def build_attempt_spec(
        self, attempt: AttemptRecord, slot_index: int, runners: RunnerGroup, remaining_s: float
    ) -> AttemptSpec:
        trial = self._store.state.trials[attempt.trial_number]
        valid_attempts = trial.attempts[trial.first_valid_attempt :]
        rank_ports, master_port, rank_group_port = runners.reserve_ports()
        return AttemptSpec(
            study_path=str(self._store.path),
            trial_number=trial.number,
            point=self._points.get_trial_point(trial),
            rank_addresses=runners.get_addresses(),
            rank_ports=rank_ports,
            master_port=master_port,
            rank_group_port=rank_group_port,
            auth_token=os.urandom(16).hex(),
            code_version=attempt.code_version,
            attempt_index=len(trial.attempts) - 1,
            sequence_number=attempt.sequence_number,
            slot_index=slot_index,
            first_valid_attempt=trial.first_valid_attempt,
            is_checkpoint_expected=any(
                valid_attempt.progress and valid_attempt.progress.has_checkpoint for valid_attempt in valid_attempts
            ),
            reached_rung_count=len(trial.rung_results),
            best_value=trial.rung_results[-1].best_value if trial.rung_results else None,
            capabilities=sorted(self._store.state.capabilities),
            remaining_s=remaining_s if math.isfinite(remaining_s) else None,
        )

    def evaluate_report(self, attempt: AttemptRecord, report: Report) -> StopReason | None:
        """Record ``report``, and return STOP to stop the trial, RUNG to pause it at its rung, or None to continue."""
        store, state = self._store, self._store.state

        def build_event(state: StudyState) -> Event | None:
            event = events.build_result_reported(attempt, report.result, report.rung_index)
            return event if attempt.key in state.running_attempts else None

        if not store.commit(build_event):
            return None
        if report.rung_index is None:
            return self._run_pruner(attempt.trial_number)
        no_pause_reason = self._get_no_pause_reason(report)
        if no_pause_reason and report.can_pause and _NO_PAUSE_TOPIC not in state.warnings:
            store.add_warning(_NO_PAUSE_TOPIC, _NO_PAUSE_WARNING.format(no_pause_reason))
        trial = state.trials[attempt.trial_number]
        return early_stopping.evaluate_report(
            state, trial, not no_pause_reason, has_unstarted_trials(state), time.time()
        )

    def _run_pruner(self, trial_number: int) -> StopReason | None:
        decision = self.optuna_process.evaluate_report(trial_number)
        if decision and decision.system_attrs:
            self._store.append_event(events.build_system_attrs_set(trial_number, decision.system_attrs))
        return StopReason.STOP if decision and decision.should_prune else None

    def _get_no_pause_reason(self, report: Report) -> str | None:
        if report.result.progress is None:
            return "trial_length is unknown"
        if not self._store.settings.should_auto_resubmit:
            return "enable_auto_resubmit is off"
        if not report.can_pause:
            return "they have state that cannot be saved"
        return None if self._store.state.is_pausable else "they save no checkpoints"

    def drop_unpromotable_trials(self) -> None:
        """Stop the waiting trials that will never be promoted, and delete their checkpoints."""
        trial_numbers: list[int] = []

        def build_event(state: StudyState) -> Event | None:
            trial_numbers[:] = early_stopping.find_unpromotable_trials(state)
            return events.build_trials_dropped(trial_numbers) if trial_numbers else None

        self._store.commit(build_event)
        delete_obsolete_checkpoints(self._store, trial_numbers)
