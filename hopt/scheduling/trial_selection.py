"""Selection of an idle worker's next trial, and of a study's outcome."""

from __future__ import annotations

from collections.abc import Callable

from hopt.scheduling.budget import get_remaining_hours, select_trials_to_complete
from hopt.scheduling.early_stopping import choose_trial_to_promote
from hopt.store.enums import ErrorKind, StudyOutcome, TrialState
from hopt.store.records import TrialRecord, WorkerRecord
from hopt.store.state import StudyState

NEW_TRIAL = -1
FAILURES_TO_ABORT = 5


def select_next_trial(
    state: StudyState, now: float, is_eligible: Callable[[TrialRecord], bool] = lambda trial: True
) -> int | None:
    """Return the number of the trial to resume, NEW_TRIAL, or None. Paused trials come first, then promotions."""
    if state.is_cancelled or state.outcome or get_remaining_hours(state, now) <= 0:
        return None
    for trial in state.paused_trials.values():
        if is_eligible(trial):
            return trial.number
    if (trials_to_complete := select_trials_to_complete(state, now)) is not None:
        return next((trial.number for trial in trials_to_complete if trial.state == TrialState.WAITING), None)
    should_start_trial = has_unstarted_trials(state)
    if promoted_trial := choose_trial_to_promote(state, should_start_trial):
        return promoted_trial.number
    return NEW_TRIAL if should_start_trial else None


def select_trial_for_worker(
    state: StudyState, worker: WorkerRecord, now: float, should_avoid_suspect_node: bool
) -> int | None:
    """Like ``select_next_trial``, for ``worker``.

    ``should_avoid_suspect_node`` skips each trial whose last attempt failed on one of ``worker.nodes``.
    """

    def is_eligible(trial: TrialRecord) -> bool:
        if not should_avoid_suspect_node or len(trial.attempts) <= trial.first_attempt_since_retry:
            return True
        return trial.attempts[-1].suspect_node not in worker.nodes

    return select_next_trial(state, now, is_eligible) if worker.id in state.active_workers else None


def has_runnable_trials(state: StudyState, now: float) -> bool:
    return select_next_trial(state, now) is not None


def has_unstarted_trials(state: StudyState) -> bool:
    return state.unstarted_trial_count > 0 and not get_abort_reason(state)


def count_runnable_trials(state: StudyState, now: float) -> int:
    """Return an upper bound on the number of trials that could start now."""
    if not has_runnable_trials(state, now):
        return 0
    new_trial_count = state.unstarted_trial_count if select_trials_to_complete(state, now) is None else 0
    return max(1, len(state.paused_trials) + new_trial_count)


def get_abort_reason(state: StudyState) -> str | None:
    """Return the abort reason if the first ``FAILURES_TO_ABORT`` trials failed, and otherwise None.

    The study is not aborted if one of those trials diverged, or if any trial completed or reached a rung.
    """
    first_trials = state.trials[state.first_trial_since_reopen : state.first_trial_since_reopen + FAILURES_TO_ABORT]
    if not state.settings.search.should_abort_on_failures or len(first_trials) < FAILURES_TO_ABORT:
        return None
    if state.trial_counts[TrialState.COMPLETED] or state.rungs:
        return None
    for trial in first_trials:
        if trial.state != TrialState.FAILED or trial.attempts[-1].error_kind == ErrorKind.DIVERGED:
            return None
    return (
        f"The first {FAILURES_TO_ABORT} trials all failed, so no more were started. The first error: "
        f"{first_trials[0].attempts[-1].error} -- After fixing the code, run `hopt retry STUDY --current-code`; "
        "to continue with the same code, run `hopt resume STUDY`."
    )


def decide_study_outcome(state: StudyState, now: float) -> tuple[StudyOutcome, str | None] | None:
    """Return the outcome and the failure reason of an open study that has no running or runnable trial."""
    if state.is_cancelled or state.outcome or state.running_attempts or has_runnable_trials(state, now):
        return None
    if state.trial_counts[TrialState.COMPLETED]:
        return StudyOutcome.DONE, None
    return StudyOutcome.FAILED, _get_failure_reason(state)


def _get_failure_reason(state: StudyState) -> str:
    if not state.trial_counts[TrialState.FAILED]:
        if state.settings.search.budget_hours:
            return (
                "budget_hours was exhausted before any trial completed. Increase it with "
                "`hopt extend STUDY --budget-hours H`."
            )
        return "No trial completed. `hopt retry STUDY TRIAL` runs a cancelled trial again."
    return (state.unstarted_trial_count > 0 and get_abort_reason(state)) or (
        "No trial completed. See `hopt logs STUDY --failed`, then run `hopt retry STUDY`, with --current-code if you "
        "have changed the code."
    )
