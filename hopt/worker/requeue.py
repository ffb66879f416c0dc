"""Continues a worker's job in a new allocation: by a requeue, or else by a replacement job."""

from __future__ import annotations

import itertools
import logging
import time

from hopt.backends.base import Backend
from hopt.errors import CommandNotFoundError, SchedulerError
from hopt.jobs.submission import submit_replacement_job
from hopt.store.enums import JobDisposition, WorkerExitReason
from hopt.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

_REQUEUE_TIMEOUT_S = 600  # applies to an unresponsive controller; the job's time limit usually expires first
_RETRY_DELAY_S = 2


def requeue_or_resubmit_job(backend: Backend, watchdog: Watchdog, should_requeue: bool) -> JobDisposition:
    requeue_error = _try_requeue_job(backend, watchdog) if should_requeue else None
    if watchdog.is_requeued:
        return JobDisposition.REQUEUED
    # If the job's status is unavailable, a SIGTERM may come from the user's scancel.
    if watchdog.exit_reason == WorkerExitReason.CANCEL or (
        watchdog.has_received_sigterm and not watchdog.has_job_status
    ):
        return JobDisposition.WITHDRAWN
    try:
        submit_replacement_job(backend.store, backend)
    except SchedulerError as error:
        warning = (
            f"A worker could neither requeue its job ({requeue_error or 'the job cannot be requeued'}) nor submit a "
            f"replacement job ({error})."
        )
        logger.error("%s", warning)
        backend.store.add_warning("continuation", warning)
        return JobDisposition.WITHDRAWN
    return JobDisposition.RELEASED


def _try_requeue_job(backend: Backend, watchdog: Watchdog) -> SchedulerError | None:
    """Retry the requeue for up to ``_REQUEUE_TIMEOUT_S``, and return the last ``SchedulerError`` or None.

    Only ``watchdog.is_requeued`` indicates success, because a requeue's SIGTERM can kill scontrol.
    """
    deadline, last_error = time.monotonic() + _REQUEUE_TIMEOUT_S, None
    for retry_count in itertools.count():
        if watchdog.is_requeued or watchdog.exit_reason == WorkerExitReason.CANCEL:
            break
        try:
            # A terminating job is requeued only if Slurm has confirmed that it was not cancelled.
            backend.requeue_job(backend.get_allocation().job_id, watchdog.is_terminating and watchdog.has_job_status)
        except SchedulerError as error:
            last_error = error
        watchdog.query_job_status()
        is_rejected = (watchdog.has_job_status and retry_count > 0) or isinstance(last_error, CommandNotFoundError)
        if is_rejected or time.monotonic() > deadline:
            break
        time.sleep(0 if watchdog.has_job_status else _RETRY_DELAY_S)
    return last_error
