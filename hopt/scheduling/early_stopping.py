"""Pause-and-promote early stopping.

A trial continues from a rung while it ranks within the rung's promotion quota. Otherwise it pauses, and is promoted if
later trials increase the quota. Each rung is at twice the progress of the previous one, so rungs cost about the same.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict

from hopt.scheduling.budget import TOP_TRIAL_COUNT, select_trials_to_complete
from hopt.search.ranking import get_trial_value
from hopt.store.enums import StopReason, TrialState
from hopt.store.records import TrialRecord
from hopt.store.settings import SearchSettings
from hopt.store.state import StudyState

RUNG_FRACTIONS = [0.02, 0.04, 0.08, 0.16, 0.32]  # fractions of the trial length
MAX_WAITING_PER_RUNG = 8  # bounds the number of checkpoints on disk
_DEFAULT_TRIAL_LENGTH = 100  # the assumed report count if the trial length is unknown
_MIN_RUNG_SIZE = 6  # a rank among fewer trials is unreliable
_ELIGIBLE_STATES = (TrialState.RUNNING, TrialState.PAUSED, TrialState.WAITING, TrialState.COMPLETED)


def count_reached_rungs(search: SearchSettings, progress: float | None, report_count: int) -> int:
    return bisect_right(search.rungs, (report_count / _DEFAULT_TRIAL_LENGTH if progress is None else progress) + 1e-9)


def evaluate_report(
    state: StudyState, trial: TrialRecord, is_pausable: bool, has_unstarted_trials: bool, now: float
) -> StopReason | None:
    """Return the decision for ``trial``, which has just reached a rung: STOP, RUNG (pause) or None (continue)."""
    rung_count = len(trial.rung_results)
    if (trials_to_complete := select_trials_to_complete(state, now, reporting_trial=trial)) is not None:
        should_continue = trial in trials_to_complete
    elif is_pausable:
        should_continue = _is_promotable(state, trial) or (not has_unstarted_trials and trial in _get_top_trials(state))
    else:  # a stop is permanent, so it requires a reliable rank
        should_continue = len(state.rungs[rung_count - 1]) < _MIN_RUNG_SIZE or _is_promotable(state, trial)
    if should_continue:
        return None
    better_trial_count = sum(
        len(other_trial.rung_results) == rung_count and state.get_rung_entry(other_trial) < state.get_rung_entry(trial)
        for other_trial in state.waiting_trials.values()
    )
    return StopReason.RUNG if is_pausable and better_trial_count < MAX_WAITING_PER_RUNG else StopReason.STOP


def choose_trial_to_promote(state: StudyState, has_unstarted_trials: bool) -> TrialRecord | None:
    """Return the best promotable trial of the highest rung that has one."""
    candidates = [trial for trial in state.waiting_trials.values() if _is_promotable(state, trial)]
    if candidates:
        return min(candidates, key=lambda trial: (-len(trial.rung_results), state.get_rung_entry(trial)))
    # Without unstarted trials no quota can increase, so the top trials are promoted even if they exceed the quota.
    if state.waiting_trials and not has_unstarted_trials:
        return next((trial for trial in _get_top_trials(state) if trial.state == TrialState.WAITING), None)
    return None


def find_unpromotable_trials(state: StudyState) -> list[int]:
    """Return the numbers of the waiting trials that rank below the best MAX_WAITING_PER_RUNG at their rung."""
    entries_by_rung = defaultdict(list)
    for trial in state.waiting_trials.values():
        entries_by_rung[len(trial.rung_results)].append(state.get_rung_entry(trial))
    return [
        trial_number
        for entries in entries_by_rung.values()
        for _, trial_number in sorted(entries)[MAX_WAITING_PER_RUNG:]
    ]


def _get_promotion_quota(rung_size: int, rung_index: int) -> int:
    """Return half of ``rung_size``; less for a large rung, because by then the sampler suggests better points."""
    return math.ceil(min(rung_size / 2, 2.5 * math.sqrt(rung_size) / 1.3**rung_index))


def _is_promotable(state: StudyState, trial: TrialRecord) -> bool:
    for rung_index in reversed(range(len(trial.rung_results))):
        rung = state.rungs[rung_index]
        if bisect_left(rung, state.get_rung_entry(trial, rung_index)) >= _get_promotion_quota(len(rung), rung_index):
            return False
        # The first trial at a rung always ranks first, so at a small rung it must also qualify at the previous one.
        if len(rung) >= _MIN_RUNG_SIZE:
            break
    return True


def _get_top_trials(state: StudyState) -> list[TrialRecord]:
    def get_best_loss(trial: TrialRecord) -> float:
        return min(state.get_rung_entry(trial)[0], state.settings.search.to_loss(get_trial_value(trial)))

    trials = (trial for trial in state.trials if trial.rung_results and trial.state in _ELIGIBLE_STATES)
    return heapq.nsmallest(TOP_TRIAL_COUNT, trials, key=get_best_loss)
