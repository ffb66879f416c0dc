"""A trial's value, and the ranking of completed trials."""

from __future__ import annotations

import heapq

from hopt.store.enums import TrialState
from hopt.store.records import TrialRecord
from hopt.store.state import StudyState


def get_trial_value(trial: TrialRecord) -> float | None:
    """Return the first objective's final value for ``trial``, or else the value of its last evaluated report."""
    if trial.values:
        return trial.values[0]
    results = trial.pruner_results or trial.rung_results
    return results[-1].value if results else None


def rank_trials(state: StudyState, max_count: int | None = None) -> list[TrialRecord]:
    """Return up to ``max_count`` completed trials, best first.

    With several objectives, return the Pareto front, sorted by the first objective.
    """
    search_settings, completed_state = state.settings.search, TrialState.COMPLETED
    trials = [trial for trial in state.trials if trial.state == completed_state and trial.values]
    if len(search_settings.directions) == 1:
        trial_count = len(trials) if max_count is None else max_count
        return heapq.nsmallest(trial_count, trials, key=lambda trial: search_settings.to_loss(get_trial_value(trial)))

    def get_losses(trial: TrialRecord) -> list[float]:
        return [
            search_settings.to_loss(value, objective_index) for objective_index, value in enumerate(trial.values or ())
        ]

    pareto_front: list[tuple[list[float], TrialRecord]] = []
    for losses, trial in sorted(((get_losses(trial), trial) for trial in trials), key=lambda pair: pair[0]):
        if not any(
            other_losses != losses and all(map(float.__le__, other_losses, losses))
            for other_losses, _ in reversed(pareto_front)
        ):
            pareto_front.append((losses, trial))
    return [trial for _, trial in pareto_front[:max_count]]
