"""The worker's main loop: register, dispatch trials until none remains or the allocation ends, and exit."""

from __future__ import annotations

import logging
import math
import random
import signal
import sys
import time

from hopt.backends import create_backend
from hopt.backends.base import JobPhase, JobStatus, get_poll_interval_s
from hopt.errors import HoptError, SchedulerError
from hopt.jobs import mail, submission
from hopt.jobs.completion import close_finished_study
from hopt.jobs.reconciliation import reconcile_jobs, record_lost_job
from hopt.scheduling.trial_selection import has_runnable_trials
from hopt.store import events
from hopt.store.enums import JobDisposition, JobState, StudyOutcome, WorkerExitReason
from hopt.store.event_log import Event
from hopt.store.records import WorkerRecord
from hopt.store.state import StudyState
from hopt.store.store import Store
from hopt.util.signals import SignalPipe
from hopt.worker import exit_policy
from hopt.worker.exit_policy import WorkerAction, WorkerStatus
from hopt.worker.requeue import requeue_or_resubmit_job
from hopt.worker.retrying_store import RetryingStore
from hopt.worker.slots import AttemptSlots
from hopt.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

_RECONCILING_WORKER_COUNT = 4  # the expected number of workers that query all jobs in each poll interval
_DEADLINE_TOLERANCE_S = 10
_IMMEDIATE_EXIT_REASONS = (WorkerExitReason.CANCEL, WorkerExitReason.SUPERSEDED)


def main(study_path: str, study_id: str, settings_version: str) -> int:
    signal_pipe = SignalPipe((signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP))
    logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("hopt").setLevel(logging.INFO)
    store = RetryingStore(study_path)
    if store.settings.id != study_id:
        logger.info("%s is no longer the study that this job was submitted for.", study_path)
        return 0
    return Worker(store, int(settings_version), signal_pipe).run()


class Worker:
    def __init__(self, store: Store, settings_version: int, signal_pipe: SignalPipe) -> None:
        self._store, self._state, self._settings_version = store, store.state, settings_version
        self._backend = create_backend(store)
        self._allocation = self._backend.get_allocation()
        self._watchdog = Watchdog(self._backend, self._allocation, signal_pipe)
        self._watchdog.update_exit_reason()
        self._record = self._register_worker()
        self._slots = AttemptSlots(store, self._backend, self._record, self._watchdog)
        self._last_refresh_time = self._last_reconcile_time = time.monotonic()
        self._started_count_at_reconcile: int | None = None

    def run(self) -> int:
        """Run trials until the worker must exit, and return the job's exit status."""
        try:
            reason = self._run_trials()
        except HoptError as error:
            self._store.add_warning("broken", f"A worker on {self._record.nodes[0]} aborted. {error}")
            logger.error("%s", error)
            reason = WorkerExitReason.ABORTED
        return self._exit_job(reason)

    def _register_worker(self) -> WorkerRecord:
        job_id, restart_count, nodes = self._allocation.job_id, self._allocation.restart_count, self._allocation.nodes
        job = self._state.jobs.get(job_id)
        if job and job.state == JobState.ACTIVE:  # the job's previous run may still be alive on an unreachable node
            record_lost_job(self._store, job, JobStatus(JobPhase.RUNNING, restart_count=restart_count))
        worker_id = f"{job_id}.{restart_count}"
        worker_id += "+" * sum(other_id.startswith(worker_id) for other_id in self._state.workers)  # job ids are reused
        path, deadline = str(self._store.path), self._get_deadline()
        self._store.append_event(
            events.build_worker_registered(worker_id, job_id, restart_count, nodes, path, deadline)
        )
        logger.info("Worker %s on %s", worker_id, ",".join(nodes))
        record = self._state.workers[worker_id]
        if exit_policy.is_surplus(self._state, record):
            reconcile_jobs(self._store, self._backend)
        return record

    def _run_trials(self) -> WorkerExitReason:
        watchdog, slots = self._watchdog, self._slots
        while True:
            self._poll_state()
            status, now = self._get_status(), time.time()
            if reason := exit_policy.get_exit_reason(
                self._state, status, watchdog.exit_reason, watchdog.is_exit_urgent, now
            ):
                slots.request_stop(reason)
            elif (action := exit_policy.choose_next_action(self._state, status, now)) == WorkerAction.START_ATTEMPTS:
                reason = None if slots.start_attempts() else WorkerExitReason.WALLTIME
            elif action != WorkerAction.WAIT:
                if reason := self._perform_idle_action(action):
                    return reason
                continue
            elif slots.is_empty:  # no message will arrive: the worker is waiting for another worker's event
                self._store.refresh()
            if reason and (slots.is_empty or watchdog.is_exit_urgent or reason in _IMMEDIATE_EXIT_REASONS):
                return reason
            slots.process_messages(min(self._refresh_interval_s, watchdog.time_to_next_alarm_s))

    def _perform_idle_action(self, action: WorkerAction) -> WorkerExitReason | None:
        if action == WorkerAction.MIGRATE:
            return WorkerExitReason.MIGRATED if self._try_migrate_worker() else None
        if action == WorkerAction.RECONCILE_JOBS:
            self._started_count_at_reconcile = self._slots.started_attempt_count
            reconcile_jobs(self._store, self._backend)
            return None

        # The idle check and the exit are one transaction, so a process that later adds trials also submits a worker.
        def build_event(state: StudyState) -> Event | None:
            is_idle = exit_policy.choose_next_action(state, self._get_status(), time.time()) == WorkerAction.EXIT_IDLE
            return events.build_worker_exiting(self._record.id, WorkerExitReason.IDLE) if is_idle else None

        return WorkerExitReason.IDLE if self._store.commit(build_event) else None

    def _try_migrate_worker(self) -> bool:
        """Submit a replacement job with the current settings or on other nodes. Return False on rejection."""
        dispatcher = self._slots.dispatcher
        if dispatcher.is_migration_possible and has_runnable_trials(self._state, time.time()):
            is_outdated = self._settings_version < self._state.settings_version
            try:
                submission.submit_replacement_job(self._store, self._backend, () if is_outdated else self._record.nodes)
            except SchedulerError:
                dispatcher.is_migration_possible = False
        return dispatcher.is_migration_possible

    def _poll_state(self) -> None:
        now = time.monotonic()
        if now >= self._last_reconcile_time + get_poll_interval_s():
            self._last_reconcile_time = now
            if random.random() * len(self._state.active_workers) < _RECONCILING_WORKER_COUNT:
                statuses = reconcile_jobs(self._store, self._backend)
                self._watchdog.apply_job_status(statuses.get(self._record.job_id))
                self._backend.release_held_jobs(statuses)
                self._replace_lost_workers()
        self._watchdog.update_exit_reason()
        if now >= self._last_refresh_time + self._refresh_interval_s:
            self._last_refresh_time = now
            self._store.refresh()
        deadline = self._get_deadline()
        deadline_change_s = abs((deadline or 0) - (self._record.deadline or 0))
        if not self._watchdog.exit_reason and deadline_change_s > _DEADLINE_TOLERANCE_S:
            self._store.append_event(events.build_deadline_changed(self._record.id, deadline))
            self._slots.send_deadline()

    def _replace_lost_workers(self) -> None:
        if self._watchdog.has_job_status and not self._watchdog.exit_reason:
            try:
                submission.submit_missing_workers(self._store, self._backend)
            except SchedulerError as error:
                self._store.add_warning("replacement", f"A lost worker could not be replaced: {error}")

    def _exit_job(self, reason: WorkerExitReason) -> int:
        store, state, watchdog = self._store, self._state, self._watchdog
        logger.info("Exiting: %s", reason)
        if reason != WorkerExitReason.IDLE:
            store.append_event(events.build_worker_exiting(self._record.id, reason))
        disposition = self._continue_job(reason)
        # The status query after a requeue can report a cancellation.
        if watchdog.exit_reason == WorkerExitReason.CANCEL:
            reason = WorkerExitReason.CANCEL
        self._slots.close(reason)
        mail_exit_status = None
        if close_finished_study(store, self._backend):
            should_use_exit_mail = not watchdog.is_terminating and disposition != JobDisposition.REQUEUED
            mail_exit_status = mail.send_final_mails(store, self._backend, should_use_exit_mail=should_use_exit_mail)
            if not mail.has_due_mail(state):
                submission.cancel_recovery_job(store, self._backend, state.recovery_job_id)
        event = events.build_job_exited(self._record.job_id, disposition, reason)
        store.commit(lambda state: event if self._record.id in state.active_workers else None)
        has_failed = reason == WorkerExitReason.ABORTED or state.outcome == StudyOutcome.FAILED
        return int(has_failed) if mail_exit_status is None else mail_exit_status

    def _continue_job(self, reason: WorkerExitReason) -> JobDisposition:
        """Requeue or replace the job if the study still needs a worker."""
        state, status = self._state, self._get_status()
        if self._watchdog.is_requeued:
            return JobDisposition.REQUEUED
        if reason == WorkerExitReason.ABORTED:
            if not (exit_policy.should_exclude_nodes(state, self._record) and self._try_migrate_worker()):
                return JobDisposition.WITHDRAWN
            self._store.append_event(events.build_nodes_excluded(self._record.nodes))
        elif exit_policy.should_continue_job(state, status, reason, time.time()):
            should_migrate = status.is_migration_possible and exit_policy.is_job_obsolete(state, status)
            return requeue_or_resubmit_job(self._backend, self._watchdog, should_requeue=not should_migrate)
        return JobDisposition.WITHDRAWN if reason == WorkerExitReason.CANCEL else JobDisposition.RELEASED

    def _get_status(self) -> WorkerStatus:
        slots = self._slots
        return WorkerStatus(
            self._record,
            self._settings_version,
            slots.running_attempt_count,
            slots.started_attempt_count,
            slots.dispatcher.is_migration_possible,
            is_reconciled=self._started_count_at_reconcile == slots.started_attempt_count,
        )

    def _get_deadline(self) -> float | None:
        remaining_s = self._watchdog.remaining_s
        return time.time() + remaining_s if math.isfinite(remaining_s) else None

    @property
    def _refresh_interval_s(self) -> float:
        return min(get_poll_interval_s(), 1.0 if self._state.settings.search.budget_hours else 5.0)
