"""Submission of workers up to the target worker count, and of a recovery job that depends on the workers."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from hopt.backends.base import Backend
from hopt.errors import SchedulerError, SubmitLimitError
from hopt.scheduling.trial_selection import count_runnable_trials
from hopt.store import events
from hopt.store.enums import JobDisposition, JobState, WorkerExitReason
from hopt.store.event_log import Event
from hopt.store.records import JobRecord
from hopt.store.state import StudyState
from hopt.store.store import Store

_SUBMISSION_CLAIM_TIMEOUT_S = 300  # the owner of an older submission claim is assumed to have crashed
_MAX_EXITS_PER_WORKER = 3


def get_missing_worker_count(state: StudyState, now: float) -> int:
    """Return the number of additional workers that the runnable trials require, up to the target worker count."""
    if state.exits_since_last_attempt > _MAX_EXITS_PER_WORKER * state.settings.nb_workers:
        return 0  # Crash loop: jobs keep exiting without ending an attempt, so stop resubmitting.
    worker_count = sum(not _is_idle_worker_exiting(job) for job in state.live_jobs) + count_pending_submissions(
        state, now
    )
    trial_count = len(state.running_attempts) + count_runnable_trials(state, now)
    required_count = min(state.target_worker_count, math.ceil(trial_count / state.settings.trials_per_job))
    return max(0, required_count - worker_count)


def _is_idle_worker_exiting(job: JobRecord) -> bool:
    return job.state == JobState.ACTIVE and job.worker is not None and job.worker.exit_reason == WorkerExitReason.IDLE


def count_pending_submissions(state: StudyState, now: float) -> int:
    """Return the number of jobs in unexpired submission claims."""
    claims = state.pending_submissions.values()
    return sum(claim.job_count for claim in claims if now - claim.claimed_at < _SUBMISSION_CLAIM_TIMEOUT_S)


def submit_missing_workers(store: Store, backend: Backend) -> list[str]:
    """Submit the missing workers and return their job ids. Only one of several concurrent callers submits.

    Raise ``SchedulerError`` if the scheduler rejects every job.
    """
    token, now = os.urandom(6).hex(), time.time()

    def build_claim(state: StudyState) -> Event | None:
        job_count = get_missing_worker_count(state, now)
        return events.build_submission_claimed(token, job_count) if job_count else None

    if not store.commit(build_claim):
        return []
    requested_count = store.state.pending_submissions[token].job_count
    job_ids: list[str] = []
    try:
        job_ids = backend.submit_workers(requested_count)
    finally:
        store.append_event(events.build_jobs_submitted(job_ids, str(store.path), token, requested_count - len(job_ids)))
    if len(job_ids) < requested_count:
        store.add_warning(
            "limit",
            f"This site's limits allow {len(job_ids)} of the {requested_count} requested workers. All trials will run.",
        )
    _replace_recovery_job(store, backend, cancellable_job_ids=job_ids[1:])
    return job_ids


def submit_replacement_job(store: Store, backend: Backend, excluded_nodes: Collection[str] = ()) -> None:
    """Submit a job that replaces the calling worker."""
    store.append_event(events.build_jobs_submitted(backend.submit_workers(1, excluded_nodes), str(store.path)))
    _replace_recovery_job(store, backend)


def cancel_queued_jobs(store: Store, backend: Backend, jobs: Sequence[JobRecord]) -> None:
    """Cancel ``jobs``, which are queued and no longer needed, and record their exits."""

    def build_exit_event(job: JobRecord, state: StudyState) -> Event | None:
        event = events.build_job_exited(job.id, JobDisposition.RELEASED, WorkerExitReason.IDLE)
        return event if job.state == JobState.QUEUED else None

    with suppress(SchedulerError):  # an uncancelled job finds no trial when it starts, and exits
        backend.cancel_jobs(jobs)
        for job in jobs:
            store.commit(partial(build_exit_event, job))


def cancel_recovery_job(store: Store, backend: Backend, job_id: str | None) -> None:
    if job_id:
        with suppress(SchedulerError):  # if this fails, the recovery job exits because the study is not stalled
            backend.cancel_jobs([JobRecord(job_id, str(store.job_log_directory))])


def _replace_recovery_job(store: Store, backend: Backend, cancellable_job_ids: Sequence[str] = ()) -> None:
    """Submit a recovery job that depends on the current workers, and cancel the previous one."""
    # Imported here, because `hopt status` imports this module and must start quickly.
    from hopt.backends.slurm import mail_transport
    from hopt.backends.slurm.backend import SlurmBackend

    state, previous_job_id = store.state, store.state.recovery_job_id
    if not (isinstance(backend, SlurmBackend) and store.settings.mail.on_fail and state.live_jobs):
        return
    try:
        try:
            job_id = mail_transport.submit_recovery_job(backend, state.live_jobs)
        except SubmitLimitError:
            if previous_job_id or not cancellable_job_ids:
                raise
            backend.cancel_jobs([state.jobs[cancellable_job_ids[-1]]])  # frees a slot under the submit limit
            job_id = mail_transport.submit_recovery_job(backend, state.live_jobs)
    except SchedulerError as error:
        store.add_warning(
            "sentinel", f"No mail can be sent if all workers die, because the recovery job was rejected: {error}"
        )
        return
    store.append_event(events.build_recovery_job_submitted(job_id))
    if previous_job_id != os.environ.get("SLURM_JOB_ID"):
        cancel_recovery_job(store, backend, previous_job_id)
