"""Records the end of an attempt, and deletes the checkpoints of trials that were stopped early."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from hopt.scheduling.retention import select_checkpoints_to_delete
from hopt.scheduling.retry_policy import decide_attempt_end
from hopt.store.enums import EARLY_STOPPING_CAUSES, AttemptEndCause, Capability
from hopt.store.records import AttemptProgress, AttemptRecord, AttemptResult
from hopt.store.store import Store


def end_attempt(store: Store, attempt: AttemptRecord, result: AttemptResult, ended_at: float | None = None) -> bool:
    """Record ``result``. Discard ``result`` and return False if another process has already ended ``attempt``."""
    if result.cause not in (AttemptEndCause.RESULT, *EARLY_STOPPING_CAUSES):
        result = replace(result, progress=_read_progress(store, attempt))
    ended_at = max(ended_at, attempt.started_at) if ended_at else None
    is_accepted = store.commit(lambda state: decide_attempt_end(state, attempt, result, ended_at))
    if is_accepted:
        delete_obsolete_checkpoints(store, [attempt.trial_number])
    return is_accepted


def delete_obsolete_checkpoints(store: Store, trial_numbers: Iterable[int]) -> None:
    for trial_number in select_checkpoints_to_delete(store.state, trial_numbers):
        store.get_trial_directory(trial_number).remove_checkpoints()


def _read_progress(store: Store, attempt: AttemptRecord) -> AttemptProgress | None:
    state, trial_directory = store.state, store.get_trial_directory(attempt.trial_number)
    attempt_index = next(
        attempt_index
        for attempt_index, other_attempt in enumerate(state.trials[attempt.trial_number].attempts)
        if other_attempt is attempt
    )
    checkpoint, has_step_reports = (
        trial_directory.find_newest_checkpoint(),
        Capability.REPORTS_STEPS in state.capabilities,
    )
    if not (checkpoint or has_step_reports or Capability.SAVES_CHECKPOINTS in state.capabilities):
        return None
    report = trial_directory.read_last_report(range(attempt_index, attempt_index + 1)) if has_step_reports else None
    return AttemptProgress(checkpoint is not None and checkpoint.key[0] == attempt_index, report[0] if report else -1)
