"""The recovery job, which runs after all workers have ended: it replaces lost workers, or sends pending mails.

Slurm mails this job's failure, so the user is notified of a stall even if Python cannot start in this job.
"""

from __future__ import annotations

import time
from contextlib import suppress

from hopt.backends import create_backend
from hopt.errors import SchedulerError
from hopt.jobs import mail
from hopt.jobs.completion import close_finished_study
from hopt.jobs.reconciliation import reconcile_jobs
from hopt.jobs.submission import submit_missing_workers
from hopt.store.enums import StudyOutcome, WorkerExitReason
from hopt.store.store import Store

_MAX_QUERY_COUNT = 10
_RETRY_DELAY_S = 5


def main(study_path: str, study_id: str) -> int:
    store = Store(study_path)
    if store.settings.id != study_id:
        return 0
    state, backend = store.state, create_backend(store)
    for _ in range(_MAX_QUERY_COUNT):
        if not state.live_jobs or reconcile_jobs(store, backend):
            break
        time.sleep(_RETRY_DELAY_S)
    close_finished_study(store, backend)
    with suppress(SchedulerError):
        submit_missing_workers(store, backend)
    is_cancelled = state.is_cancelled or state.last_exit_reason == WorkerExitReason.CANCEL
    if not state.outcome and (state.live_jobs or is_cancelled):
        return 0
    if (exit_status := mail.send_final_mails(store, backend, is_stalled=True)) is not None:
        return exit_status
    return int(mail.has_due_mail(state, is_stalled=True) and state.outcome != StudyOutcome.DONE)
