"""Compares the event log with the scheduler, and releases the trials of workers that were lost."""

from __future__ import annotations

import time

from hopt.backends.base import Backend, JobPhase, JobStatus
from hopt.jobs.attempt_end import end_attempt
from hopt.store import events
from hopt.store.enums import INTERRUPTION_CAUSES, AttemptEndCause, JobDisposition, JobState, WorkerExitReason
from hopt.store.records import AttemptResult, JobRecord, WorkerRecord
from hopt.store.store import Store


def is_job_lost(job: JobRecord, status: JobStatus | None) -> bool:
    """Whether ``job``, or its current run, is live in the event log but has ended according to the scheduler."""
    if status is None or job.state == JobState.ENDED:
        return False
    if job.state == JobState.ACTIVE and job.worker and status.phase in (JobPhase.PENDING, JobPhase.RUNNING):
        return status.restart_count > job.worker.restart_count
    return status.phase == JobPhase.ENDED


def reconcile_jobs(store: Store, backend: Backend) -> dict[str, JobStatus]:
    """Query every live job, record each exit that the event log lacks, and return the statuses."""
    workers_before_query = {job.id: job.worker for job in store.refresh().live_jobs}
    statuses = backend.query_job_statuses(store.state.live_jobs)
    for job_id, status in statuses.items():
        job = store.state.jobs[job_id]
        if job.worker is workers_before_query[job_id] and is_job_lost(job, status):
            record_lost_job(store, job, status)
    return statuses


def record_lost_job(store: Store, job: JobRecord, status: JobStatus) -> None:
    worker, is_active = job.worker, job.state == JobState.ACTIVE
    reason = status.exit_reason
    exited_at = status.ended_at if status.phase == JobPhase.ENDED else None
    if worker and is_active:
        if reason != WorkerExitReason.CANCEL:
            reason = worker.exit_reason or reason
        exited_at = _end_lost_attempts(store, worker, reason, exited_at)
    # A job is replaced only on evidence that it was not cancelled, and that a replacement can start.
    if status.phase != JobPhase.ENDED:
        disposition = JobDisposition.REQUEUED
    elif reason in (None, WorkerExitReason.CANCEL):
        disposition = JobDisposition.WITHDRAWN
    elif is_active:
        disposition = JobDisposition.RELEASED
    else:
        reason = WorkerExitReason.STARTUP_FAILURE
        disposition = JobDisposition.RELEASED if store.state.active_workers else JobDisposition.WITHDRAWN
    event = events.build_job_exited(job.id, disposition, reason or WorkerExitReason.UNKNOWN, exited_at or time.time())
    expected_state = JobState.ACTIVE if is_active else JobState.QUEUED
    store.commit(lambda state: event if job.worker is worker and job.state == expected_state else None)


def _end_lost_attempts(
    store: Store, worker: WorkerRecord, reason: WorkerExitReason | None, exited_at: float | None
) -> float:
    """End the attempts of ``worker``. Return ``exited_at`` or, if it is None, the worker's last activity time."""
    attempts = [attempt for attempt in store.state.running_attempts.values() if attempt.worker_id == worker.id]
    if not exited_at:
        write_times = [store.get_trial_directory(attempt.trial_number).get_last_write_time() for attempt in attempts]
        exited_at = min(time.time(), max([worker.last_seen_at, *write_times]))
    for attempt in attempts:
        default_cause = AttemptEndCause.CANCEL if store.state.is_cancelled else AttemptEndCause.NODE_LOSS
        cause = next((cause for cause in INTERRUPTION_CAUSES if reason and cause.value == reason.value), default_cause)
        end_attempt(store, attempt, AttemptResult(cause), exited_at)
    return exited_at
