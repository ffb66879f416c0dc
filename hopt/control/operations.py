"""The user's operations on a study. Each commits one event, so it is idempotent and safe while workers run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from hopt.backends import create_backend
from hopt.backends.base import Backend, JobPhase, get_poll_interval_s
from hopt.control.views import get_trial_record
from hopt.errors import HoptError, SchedulerError, SettingError
from hopt.jobs.completion import close_finished_study
from hopt.jobs.reconciliation import reconcile_jobs
from hopt.jobs.submission import (
    cancel_queued_jobs,
    cancel_recovery_job,
    count_pending_submissions,
    submit_missing_workers,
)
from hopt.scheduling.budget import get_remaining_hours
from hopt.scheduling.retention import is_stopped_early
from hopt.search.space import Space
from hopt.store import events
from hopt.store.code_snapshot import create_snapshot
from hopt.store.enums import FINISHED_STATES, JobState, StudyOutcome, TrialState, WorkerExitReason
from hopt.store.event_log import Event
from hopt.store.settings import MAX_TRIALS, MAX_WORKERS, StudySettings
from hopt.store.state import StudyState
from hopt.store.store import Store
from hopt.util.files import create_version_directory
from hopt.util.validation import parse_float, parse_int

StudyChanges = dict[str, Any]
"""Keyword arguments of ``events.build_study_changed``."""

_WORKER_EXIT_TIMEOUT_S = 180


def cancel_study(store: Store) -> bool:
    """Cancel the study and its jobs. Return False if the study had already ended or been cancelled."""
    event = events.build_study_cancelled()
    is_committed = store.commit(lambda state: None if state.is_cancelled or state.outcome else event)
    if store.state.is_cancelled:
        backend, jobs = create_backend(store), store.state.live_jobs
        cancel_recovery_job(store, backend, store.state.recovery_job_id)
        if is_committed and store.settings.stop_signal:
            # Slurm's SIGTERM would precede the command's stop signal, so only a second call cancels active jobs.
            jobs = [job for job in jobs if job.state != JobState.ACTIVE]
        with suppress(SchedulerError):  # Workers also read the event: within seconds, or at startup.
            backend.cancel_jobs(jobs)
        reconcile_jobs(store, backend)
    return is_committed


def cancel_trial(store: Store, trial_number: int) -> bool:
    """Cancel trial ``trial_number``. Return False if the trial had already finished or been cancelled."""

    def build_event(state: StudyState) -> Event | None:
        trial = get_trial_record(state, trial_number)
        if trial.state in FINISHED_STATES or trial.is_cancel_requested:
            return None
        return events.build_trial_cancelled(trial_number)

    return store.commit(build_event)


def resume_study(store: Store) -> int:
    """Reopen a cancelled or stalled study, and return the number of workers submitted."""

    def get_changes(state: StudyState) -> StudyChanges | None:
        if not state.outcome:
            return {}
        has_remaining_trials = _find_budget_stopped_trials(state) or state.unstarted_trial_count > 0
        return {} if has_remaining_trials and not _is_budget_exhausted(state) else None

    return _apply_changes(store, get_changes)


def retry_trials(
    store: Store,
    trial_numbers: Iterable[int] | None,
    should_snapshot_code: bool,
    should_discard_checkpoints: bool,
    sbatch_options: dict[str, Any],
) -> list[int]:
    """Retry ``trial_numbers``, by default all failed trials, and return the numbers of the retried trials."""
    requested_trials = None
    if trial_numbers is not None:
        requested_trials = [get_trial_record(store.refresh(), trial_number) for trial_number in trial_numbers]
    for trial in requested_trials or ():
        if trial.state in (TrialState.COMPLETED, TrialState.STOPPED) and not trial.first_attempt_since_retry:
            raise HoptError(f"Trial {trial.number} is {trial.state}. Only failed and cancelled trials can be retried.")
    changes: StudyChanges = {
        "should_discard_checkpoints": should_discard_checkpoints,
        "sbatch_options": _validate_sbatch_options(store.settings, sbatch_options),
    }
    retryable_states = (TrialState.FAILED,) if requested_trials is None else (TrialState.FAILED, TrialState.CANCELLED)
    retried_numbers: list[int] = []

    def get_changes(state: StudyState) -> StudyChanges | None:
        trials = state.trials if requested_trials is None else requested_trials
        retried_numbers[:] = [trial.number for trial in trials if trial.state in retryable_states]
        if not retried_numbers:
            return None
        if get_remaining_hours(state, time.time()) <= 0:
            message = "budget_hours is exhausted. Increase it first with `hopt extend STUDY --budget-hours H`."
            raise HoptError(store.insert_study_path(message))
        return {**changes, "retried_trial_numbers": retried_numbers}

    if should_snapshot_code and get_changes(store.refresh()):
        changes["code_version"] = _create_code_version(store)
    _apply_changes(store, get_changes)
    return retried_numbers


def extend_study(store: Store, nb_trials: int | None, budget_hours: float | None) -> int:
    """Increase ``nb_trials`` and ``budget_hours``, each unless None. Return the number of workers submitted."""
    if nb_trials is None and budget_hours is None:
        raise SettingError("Pass the new total: nb_trials (--trials), budget_hours (--budget-hours), or both.")
    increased_totals: StudyChanges = {}
    if nb_trials is not None:
        increased_totals["nb_trials"] = parse_int("nb_trials", nb_trials, 1, MAX_TRIALS)
        search = store.settings.search
        if search.strategy != "optuna" and increased_totals["nb_trials"] > (
            space_size := Space.from_json(search.space).size
        ):
            raise SettingError(f"The space has only {space_size} points, so nb_trials cannot exceed {space_size}.")
    if budget_hours is not None:
        increased_totals["budget_hours"] = parse_float("budget_hours", budget_hours, 1e-6)

    def get_changes(state: StudyState) -> StudyChanges | None:
        search = state.settings.search
        current_totals = {"nb_trials": search.nb_trials, "budget_hours": search.budget_hours or 0}
        for name, total in increased_totals.items():
            if total < current_totals[name] < MAX_TRIALS:
                raise SettingError(
                    f"{name} is already {current_totals[name]:g}, and {total:g} is less. Pass the new total, not the "
                    "increase."
                )
        return (
            increased_totals if any(total != current_totals[name] for name, total in increased_totals.items()) else None
        )

    return _apply_changes(store, get_changes)


def scale_study(store: Store, nb_workers: int) -> int:
    """Set the worker count to ``nb_workers``, and return the number of workers submitted."""
    worker_count, backend = parse_int("nb_workers", nb_workers, 1, MAX_WORKERS), create_backend(store)
    gpu_ids = store.settings.gpu_ids
    # The worker count in study.json is always allowed, even if its workers share GPUs.
    if gpu_ids and worker_count > max(len(gpu_ids), StudySettings.load(store.settings_path).nb_workers):
        raise SettingError(f"This machine's GPUs are enough for {len(gpu_ids)} workers, not {worker_count}.")
    job_statuses = reconcile_jobs(store, backend)
    event = events.build_study_changed(nb_workers=worker_count)
    store.commit(
        lambda state: None if state.settings.nb_workers == state.target_worker_count == worker_count else event
    )
    pending_job_ids = {job_id for job_id, status in job_statuses.items() if status.phase == JobPhase.PENDING}
    queued_jobs = [job for job in store.state.live_jobs if job.state == JobState.QUEUED and job.id in pending_job_ids]
    cancel_queued_jobs(store, backend, queued_jobs[max(0, worker_count - len(store.state.active_workers)) :])
    return len(submit_missing_workers(store, backend)) if store.state.live_jobs else 0


def _apply_changes(store: Store, get_changes: Callable[[StudyState], StudyChanges | None]) -> int:
    """Commit the result of ``get_changes``, reopen an inactive study, and return the number of workers submitted.

    No event is committed if ``get_changes`` returns None.
    """
    backend = create_backend(store)
    if get_changes(store.refresh()) is None:
        return 0
    _wait_for_exiting_workers(store, backend)

    def build_event(state: StudyState) -> Event | None:
        if (changes := get_changes(state)) is None:
            return None
        has_jobs = state.live_jobs or count_pending_submissions(state, time.time())
        is_active = has_jobs and not (state.outcome or state.is_cancelled)
        if is_active and not changes and state.target_worker_count == state.settings.nb_workers:
            return None
        return events.build_study_changed(
            **changes, resumed_trial_numbers=_find_budget_stopped_trials(state), should_reopen=not is_active
        )

    store.commit(build_event)
    job_ids = submit_missing_workers(store, backend)
    close_finished_study(store, backend)
    return len(job_ids)


def _wait_for_exiting_workers(store: Store, backend: Backend) -> None:
    """Block while a worker is exiting, as it keeps its claimed trials and counts towards the worker count."""
    deadline, delay_s = time.monotonic() + _WORKER_EXIT_TIMEOUT_S, 0.2
    while True:
        job_statuses, state = reconcile_jobs(store, backend), store.state
        if state.live_jobs and not job_statuses:
            raise HoptError(
                f"The study's jobs ({state.live_jobs[0].id}) cannot be queried from this machine, so some may still "
                "be running. Try again on the machine that launched the study, once the scheduler responds."
            )
        cancelled_job_ids = {
            job_id for job_id, status in job_statuses.items() if status.exit_reason == WorkerExitReason.CANCEL
        }
        exiting_job_ids = [
            worker.job_id
            for worker in state.active_workers.values()
            if state.outcome or state.is_cancelled or worker.job_id in cancelled_job_ids
        ]
        if not exiting_job_ids:
            return
        if time.monotonic() > deadline:
            raise HoptError(f"Job {exiting_job_ids[0]} is still stopping. Try again in a minute.")
        time.sleep(delay_s)
        delay_s = min(2 * delay_s, 5, get_poll_interval_s())


def _find_budget_stopped_trials(state: StudyState) -> list[int]:
    """Return the numbers of the trials that were stopped by ``budget_hours``, not by early stopping."""
    stopped_state = TrialState.STOPPED
    trials = state.trials if state.trial_counts[stopped_state] else ()
    return [trial.number for trial in trials if trial.state == stopped_state and not is_stopped_early(trial)]


def _is_budget_exhausted(state: StudyState) -> bool:
    """Whether ``budget_hours`` is exhausted. With the outcome DONE it is, even if unspent hours remain."""
    is_done_with_budget = state.outcome == StudyOutcome.DONE and state.settings.search.budget_hours is not None
    return is_done_with_budget or get_remaining_hours(state, time.time()) <= 0


def _validate_sbatch_options(settings: StudySettings, sbatch_options: dict[str, Any]) -> dict[str, Any] | None:
    """Return the ``sbatch_options`` that are not None, or None if ``settings.resources`` would not change."""
    overrides = {name: value for name, value in sbatch_options.items() if value is not None}
    resources = settings.resources.override_options(overrides.items())
    if overrides and settings.backend == "slurm":
        from hopt.backends.slurm.partition_limits import validate_partition_limits

        validate_partition_limits(resources)
    return overrides if resources.options != settings.resources.options else None


def _create_code_version(store: Store) -> int:
    code_version = create_version_directory(store.code_directory, store.state.code_version + 1, prefix="")
    create_snapshot(store.settings.runtime.code_roots, store.get_snapshot_directory(code_version))
    return code_version
