"""Pure functions that determine a worker's next action, its exit reason and the continuation of its job."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from hopt.scheduling.budget import get_remaining_hours
from hopt.scheduling.trial_selection import has_runnable_trials, select_trial_for_worker
from hopt.store.enums import AttemptEndCause, WorkerExitReason
from hopt.store.records import WorkerRecord
from hopt.store.state import StudyState

_FAILURES_TO_MIGRATE = 3
_RECENT_TRIAL_COUNT = 100
_ALLOCATION_END_REASONS = (WorkerExitReason.WALLTIME, WorkerExitReason.PREEMPTION, WorkerExitReason.NODE_LOSS)


class WorkerStatus(NamedTuple):
    """The per-worker input of this module's functions, in addition to the study's state."""

    record: WorkerRecord
    settings_version: int = 0  # the version with which the worker's job was submitted
    running_attempt_count: int = 0
    started_attempt_count: int = 0
    is_migration_possible: bool = True  # False once the scheduler has rejected a replacement job
    is_reconciled: bool = False  # whether the worker has queried the other jobs since it last started an attempt


class WorkerAction(Enum):
    START_ATTEMPTS = auto()
    WAIT = auto()
    RECONCILE_JOBS = auto()
    MIGRATE = auto()  # submit a replacement job, and exit
    EXIT_IDLE = auto()


def get_exit_reason(
    state: StudyState, worker: WorkerStatus, job_exit_reason: WorkerExitReason | None, is_exit_urgent: bool, now: float
) -> WorkerExitReason | None:
    """Return the reason for ``worker`` to stop its attempts, or None. ``job_exit_reason`` comes from the watchdog."""
    if worker.record.id not in state.active_workers:
        return WorkerExitReason.SUPERSEDED
    if state.is_cancelled:
        return WorkerExitReason.CANCEL
    # An allocation that starts inside its walltime margin still runs one attempt, so that the study makes progress.
    if job_exit_reason and (
        job_exit_reason != WorkerExitReason.WALLTIME or worker.started_attempt_count or is_exit_urgent
    ):
        return job_exit_reason
    if worker.running_attempt_count and get_remaining_hours(state, now) <= 0:
        return WorkerExitReason.BUDGET
    return WorkerExitReason.SCALE if is_surplus(state, worker.record) else None


def choose_next_action(state: StudyState, worker: WorkerStatus, now: float) -> WorkerAction:
    """Return the next action of a worker that has no exit reason."""
    is_suspect = worker.record.consecutive_failure_count >= _FAILURES_TO_MIGRATE
    if worker.is_migration_possible and (is_suspect or is_job_obsolete(state, worker)):
        return WorkerAction.WAIT if worker.running_attempt_count else WorkerAction.MIGRATE
    if worker.running_attempt_count >= state.settings.trials_per_job:
        return WorkerAction.WAIT
    if select_trial_for_worker(state, worker.record, now, worker.is_migration_possible) is not None:
        return WorkerAction.START_ATTEMPTS
    if worker.running_attempt_count:
        return WorkerAction.WAIT
    if state.running_attempts and not worker.is_reconciled:  # those attempts' workers may have been lost
        return WorkerAction.RECONCILE_JOBS
    if worker.is_migration_possible and has_runnable_trials(state, now) and not _has_remote_peer(state, worker.record):
        return WorkerAction.MIGRATE  # the remaining trials have failed on this node
    if any(state.workers[attempt.worker_id].exit_reason for attempt in state.running_attempts.values()):
        return WorkerAction.WAIT  # an exiting worker is about to release its trials
    return WorkerAction.EXIT_IDLE


def is_surplus(state: StudyState, worker: WorkerRecord) -> bool:
    """Whether the study has more workers than ``nb_workers``, and ``worker`` is among the last registered."""
    nb_workers = state.settings.nb_workers
    if len(state.active_workers) <= nb_workers:
        return False
    return worker in [peer for peer in state.active_workers.values() if not peer.exit_reason][nb_workers:]


def is_job_obsolete(state: StudyState, worker: WorkerStatus) -> bool:
    """Whether the worker's job has outdated resources or an excluded node."""
    is_excluded = any(node in state.nodes and state.nodes[node].is_excluded for node in worker.record.nodes)
    return is_excluded or worker.settings_version < state.settings_version


def should_continue_job(state: StudyState, worker: WorkerStatus, reason: WorkerExitReason, now: float) -> bool:
    """Whether the job must be requeued or resubmitted when the worker exits for ``reason``."""
    has_interrupted_attempts = worker.running_attempt_count > 0 and state.settings.should_auto_resubmit
    return reason in _ALLOCATION_END_REASONS and (has_interrupted_attempts or has_runnable_trials(state, now))


def should_exclude_nodes(state: StudyState, worker: WorkerRecord) -> bool:
    """Whether the aborted ``worker`` has faulty nodes: a recent attempt has a result, and a peer is on other nodes."""
    recent_attempts = (attempt for trial in state.trials[-_RECENT_TRIAL_COUNT:] for attempt in trial.attempts)
    has_results = any(attempt.cause == AttemptEndCause.RESULT for attempt in recent_attempts)
    return has_results and _has_remote_peer(state, worker)


def _has_remote_peer(state: StudyState, worker: WorkerRecord) -> bool:
    peers = state.active_workers.values()
    return any(not peer.exit_reason and set(peer.nodes).isdisjoint(worker.nodes) for peer in peers)
