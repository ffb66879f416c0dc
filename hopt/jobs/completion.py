"""Closes a study that has no running or runnable trial."""

from __future__ import annotations

import time

from hopt.backends.base import Backend
from hopt.jobs.attempt_end import delete_obsolete_checkpoints
from hopt.jobs.reconciliation import reconcile_jobs
from hopt.jobs.submission import cancel_queued_jobs
from hopt.scheduling.trial_selection import decide_study_outcome
from hopt.store import events
from hopt.store.enums import JobState
from hopt.store.event_log import Event
from hopt.store.state import StudyState
from hopt.store.store import Store


def close_finished_study(store: Store, backend: Backend) -> bool:
    """Close the study if it is finished, and cancel its queued jobs. Return True in exactly one process."""
    waiting_trial_numbers: list[int] = []

    def build_event(state: StudyState) -> Event | None:
        waiting_trial_numbers[:] = state.waiting_trials
        decision = decide_study_outcome(state, time.time())
        return events.build_study_closed(*decision) if decision else None

    if not store.commit(build_event):
        return False
    delete_obsolete_checkpoints(store, waiting_trial_numbers)
    if len(store.state.active_workers) > 1:
        reconcile_jobs(store, backend)
    # QUEUED includes jobs that Slurm is requeueing or launching, which it might otherwise hold permanently.
    cancel_queued_jobs(store, backend, [job for job in store.state.live_jobs if job.state == JobState.QUEUED])
    return True
