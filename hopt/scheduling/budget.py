"""The remaining ``budget_hours``, and the selection of the trials to complete before the budget is exhausted."""

from __future__ import annotations

import math

from hopt.scheduling.cost import compute_spent_hours, compute_worker_time_s
from hopt.store.enums import TrialState
from hopt.store.records import TrialRecord
from hopt.store.state import StudyState

TOP_TRIAL_COUNT = 4  # the number of trials that are trained to completion when the search ends
_MAX_RESERVED_FRACTION = 1 / 3  # of budget_hours, for the top trials; the best trial alone may exceed it
_ESTIMATE_SAFETY_FACTOR = 1.05  # covers restarts and variable step durations


def get_remaining_hours(state: StudyState, now: float) -> float:
    budget_hours = state.settings.search.budget_hours
    return math.inf if budget_hours is None else budget_hours - compute_spent_hours(state, now)


def select_trials_to_complete(
    state: StudyState, now: float, reporting_trial: TrialRecord | None = None
) -> list[TrialRecord] | None:
    """Return the trials to spend the remaining budget on, or None while the budget exceeds their estimated cost.

    ``reporting_trial`` is blocked at a rung, so no further time is committed to it.
    """
    settings, budget_hours = state.settings, state.settings.search.budget_hours
    if budget_hours is None:
        return None
    running_trials = [state.trials[attempt.trial_number] for attempt in state.running_attempts.values()]
    unfinished_trials = [*running_trials, *state.waiting_trials.values()]
    estimated_durations_s = {
        trial: estimated_duration_s
        for trial in unfinished_trials
        if (estimated_duration_s := _estimate_duration_s(trial))
    }
    if not (durations_s := [*estimated_durations_s.values(), *state.recent_durations_s]):
        return None
    mean_duration_s = math.fsum(durations_s) / len(durations_s)
    available_time_s = compute_worker_time_s(settings, get_remaining_hours(state, now))
    remaining_s_by_trial: dict[TrialRecord, float] = {}
    for trial in unfinished_trials:
        duration_s = estimated_durations_s.get(trial, mean_duration_s)
        progress = (trial.rung_results[-1].progress or 0) if trial.rung_results else 0
        if trial.state == TrialState.RUNNING and trial is not reporting_trial:  # it runs at least to its next rung
            progress = (*settings.search.rungs, 1.0)[len(trial.rung_results)]
            available_time_s -= max(0, duration_s * progress - trial.get_duration_s(now)) / settings.trials_per_job
        if trial.rung_results and progress < 1:
            remaining_s_by_trial[trial] = duration_s * (1 - progress)
    candidates = sorted(remaining_s_by_trial, key=state.get_rung_entry)
    top_remaining_times_s = [remaining_s_by_trial[trial] for trial in candidates[:TOP_TRIAL_COUNT]] or [0.0]
    max_reserved_s = _MAX_RESERVED_FRACTION * compute_worker_time_s(settings, budget_hours)
    # One mean duration is also reserved, because the next decision can commit one more trial.
    if available_time_s > max(
        min(sum(top_remaining_times_s), max_reserved_s), top_remaining_times_s[0] + mean_duration_s
    ):
        return None
    selected_trials = []
    for trial in candidates:
        if remaining_s_by_trial[trial] <= available_time_s:
            selected_trials.append(trial)
            available_time_s -= remaining_s_by_trial[trial]
    # Estimates can be too high, so the best trial is selected regardless unless another trial will complete.
    is_past_last_rung = any(trial.rung_results and trial not in remaining_s_by_trial for trial in running_trials)
    return selected_trials or ([] if state.trial_counts[TrialState.COMPLETED] or is_past_last_rung else candidates[:1])


def _estimate_duration_s(trial: TrialRecord) -> float | None:
    progress = trial.rung_results[-1].progress if trial.rung_results else None
    return _ESTIMATE_SAFETY_FACTOR * trial.duration_to_last_rung_s / progress if progress else None
