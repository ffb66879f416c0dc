"""A trial's next state when one of its attempts ends: completed, stopped, retried or failed."""

from __future__ import annotations

from dataclasses import replace

from hopt.store import events
from hopt.store.enums import AttemptEndCause, TrialState
from hopt.store.event_log import Event
from hopt.store.records import AttemptRecord, AttemptResult, TrialRecord
from hopt.store.state import StudyState

# The maximum retry count for each fault cause. A new checkpoint or a higher step resets a trial's fault count.
MAX_RETRIES = {
    AttemptEndCause.EXCEPTION: 0,
    AttemptEndCause.HOST_MEMORY: 1,
    AttemptEndCause.CUDA_MEMORY: 1,
    AttemptEndCause.DEVICE_ERROR: 1,
    AttemptEndCause.CRASH: 3,
    AttemptEndCause.NODE_LOSS: 5,
}
_HINTS_BY_CAUSE = {
    AttemptEndCause.HOST_MEMORY: " Request more memory with `hopt retry STUDY --memory SIZE`.",
    AttemptEndCause.NODE_LOSS: " Retry with `hopt retry STUDY`.",
}
_STATES_AFTER_DECISION = {
    AttemptEndCause.RUNG: TrialState.WAITING,
    AttemptEndCause.STOP: TrialState.STOPPED,
    AttemptEndCause.BUDGET: TrialState.STOPPED,
}
_ALLOCATION_END_CAUSES = (AttemptEndCause.WALLTIME, AttemptEndCause.PREEMPTION, AttemptEndCause.NODE_LOSS)
_MAX_ALLOCATIONS_WITHOUT_PROGRESS = 2


def decide_attempt_end(
    state: StudyState, attempt: AttemptRecord, result: AttemptResult, ended_at: float | None = None
) -> Event | None:
    """Return the event that ends ``attempt``; None if it has ended already, as when its worker was marked as lost."""
    if attempt.key not in state.running_attempts:
        return None
    trial = state.trials[attempt.trial_number]
    next_state, error = _decide_next_state(state, trial, result)
    values = result.values if next_state == TrialState.COMPLETED else None
    result = replace(result, values=values, error=error, error_kind=result.error_kind if error else None)
    return events.build_attempt_ended(attempt, result, next_state, trial.point, ended_at)


def _decide_next_state(state: StudyState, trial: TrialRecord, result: AttemptResult) -> tuple[TrialState, str | None]:
    """Return the trial's next state and the error to record."""
    cause = result.cause
    if trial.is_cancel_requested:
        return TrialState.CANCELLED, None
    if cause == AttemptEndCause.RESULT:
        return TrialState.FAILED if result.error else TrialState.COMPLETED, result.error
    if cause in _STATES_AFTER_DECISION:
        return _STATES_AFTER_DECISION[cause], None
    if cause in _ALLOCATION_END_CAUSES and not state.settings.should_auto_resubmit:
        return TrialState.FAILED, (
            f"The allocation ended ({cause}) and enable_auto_resubmit is off. Enable it, or resume the trial with "
            "`hopt retry STUDY --time LIMIT`."
        )
    current_attempt = replace(trial.attempts[-1], cause=cause, progress=result.progress)
    attempts = [*trial.attempts[trial.first_attempt_since_retry : -1], current_attempt]
    progress_index = _find_last_progress_index(attempts)
    if cause in MAX_RETRIES:
        if sum(attempt.cause == cause for attempt in attempts[max(0, progress_index) :]) <= MAX_RETRIES[cause]:
            return TrialState.PAUSED, result.error
        error = result.error or f"The trial's worker was lost {MAX_RETRIES[cause] + 1} times."
        return TrialState.FAILED, error + _HINTS_BY_CAUSE.get(cause, "")
    if cause == AttemptEndCause.WALLTIME and (
        no_progress_error := _get_no_progress_error(state, attempts[progress_index + 1 :])
    ):
        return TrialState.FAILED, no_progress_error
    return TrialState.PAUSED, None


def _find_last_progress_index(attempts: list[AttemptRecord]) -> int:
    """Return the index of the last attempt that saved a checkpoint or reported a higher step; -1 if none did."""
    last_index, max_step = -1, -1.0
    for index, attempt in enumerate(attempts):
        if attempt.progress and (attempt.progress.has_checkpoint or attempt.progress.last_step > max_step):
            last_index, max_step = index, max(max_step, attempt.progress.last_step)
    return last_index


def _get_no_progress_error(state: StudyState, attempts_without_progress: list[AttemptRecord]) -> str | None:
    walltime_attempts = [attempt for attempt in attempts_without_progress if attempt.cause == AttemptEndCause.WALLTIME]
    # A worker's first attempts are the only ones that start with the full walltime.
    full_allocation_attempts = [
        attempt for attempt in walltime_attempts if attempt.sequence_number < state.settings.trials_per_job
    ]
    if sum(attempt.progress is not None for attempt in full_allocation_attempts) >= _MAX_ALLOCATIONS_WITHOUT_PROGRESS:
        return (
            f"The trial made no progress in {_MAX_ALLOCATIONS_WITHOUT_PROGRESS} full allocations: no new checkpoint "
            "or step. Wrap an inner loop in trial.resumable, or increase the time limit with "
            "`hopt retry STUDY --time LIMIT`."
        )
    if len(walltime_attempts) >= state.settings.max_allocations:
        return (
            f"The trial used {len(walltime_attempts)} allocations, and hopt cannot observe its progress. Call "
            "trial.report(value, step=...), or increase max_allocations or job_time; `hopt retry STUDY` resets the "
            "count."
        )
    return None
