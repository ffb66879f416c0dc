"""The checkpoint retention policy."""

from __future__ import annotations

from collections.abc import Iterable

from hopt.search.ranking import rank_trials
from hopt.store.enums import EARLY_STOPPING_CAUSES, TrialState
from hopt.store.records import TrialRecord
from hopt.store.state import StudyState


def is_stopped_early(trial: TrialRecord) -> bool:
    """Whether early stopping ended ``trial``. A trial that was stopped by the budget can still be resumed."""
    return (
        trial.state == TrialState.STOPPED and bool(trial.attempts) and trial.attempts[-1].cause in EARLY_STOPPING_CAUSES
    )


def select_checkpoints_to_delete(
    state: StudyState, trial_numbers: Iterable[int], keep_count: int | None = None
) -> list[int]:
    """Return the ``trial_numbers`` of early-stopped trials, and of completed trials outside the best ``keep_count``.

    ``keep_count=None`` keeps the checkpoints of all completed trials. Failed and cancelled trials keep their
    checkpoints for a retry.
    """
    trials = [state.trials[trial_number] for trial_number in trial_numbers]
    if keep_count is None:
        return [trial.number for trial in trials if is_stopped_early(trial)]
    has_pareto_front = len(state.settings.search.directions) > 1
    best_trials = set(rank_trials(state, None if has_pareto_front and keep_count else keep_count))

    def is_outranked(trial: TrialRecord) -> bool:
        # A trial without a value cannot be ranked, so only keep_count=0 deletes its checkpoint.
        return trial.state == TrialState.COMPLETED and trial not in best_trials and bool(trial.values or not keep_count)

    return [trial.number for trial in trials if is_stopped_early(trial) or is_outranked(trial)]
