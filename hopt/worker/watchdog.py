"""Tracks the job's time limit, and determines why the job has been signaled."""

from __future__ import annotations

import math
import os
import signal
import time

from hopt.backends.base import Allocation, Backend, JobPhase, JobStatus, get_poll_interval_s
from hopt.store.enums import JobState, WorkerExitReason
from hopt.store.records import JobRecord
from hopt.store.resources import clamp_margin_s
from hopt.util.signals import SignalPipe

_SIGNAL_JITTER_S = 35  # Slurm checks time limits, and sends its warning, only every 30 seconds
_MIN_EXIT_TIME_S = 3
_TERMINATION_REASONS = (WorkerExitReason.WALLTIME, WorkerExitReason.PREEMPTION, WorkerExitReason.CANCEL)


class Watchdog:
    def __init__(self, backend: Backend, allocation: Allocation, signal_pipe: SignalPipe) -> None:
        settings = backend.store.settings
        self._backend, self._allocation, self.signal_pipe = backend, allocation, signal_pipe
        self._requested_margin_s = settings.margin_s
        self._last_query_time = -math.inf
        self._is_in_grace_time = False
        self.exit_reason: WorkerExitReason | None = None  # the reason for which the job must stop
        self.is_terminating = False  # whether the scheduler is already killing the job
        self.is_requeued = False
        self.has_job_status = False  # whether the last query succeeded
        self.has_received_sigterm = False  # also set by SIGINT and SIGHUP
        # The initial deadline applies until a status query succeeds.
        if settings.backend == "local":
            self._set_deadline(math.inf, math.inf)
        else:
            time_limit_s = settings.resources.time_limit_s if "SLURM_JOB_ID" in os.environ else math.inf
            remaining_s = float(os.environ.get("SLURM_JOB_END_TIME", math.inf)) - time.time()
            self._set_deadline(min(remaining_s, time_limit_s), time_limit_s)

    @property
    def remaining_s(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def is_exit_urgent(self) -> bool:
        """Whether the worker can no longer wait for its attempts to reach a safe point."""
        is_cancelled = self.exit_reason == WorkerExitReason.CANCEL
        return self.is_terminating or self.remaining_s <= _MIN_EXIT_TIME_S or is_cancelled

    @property
    def time_to_next_alarm_s(self) -> float:
        return self.remaining_s - (_MIN_EXIT_TIME_S if self.exit_reason else self._margin_s)

    def update_exit_reason(self, runner_signals: frozenset[int] = frozenset()) -> None:
        """Update ``exit_reason`` from this process's signals, from ``runner_signals`` and from the deadline."""
        worker_signals = self.signal_pipe.read_signals()
        signals = runner_signals | worker_signals
        # The time limit may have been extended, so Slurm is queried again when the margin is reached.
        is_at_margin = not self.exit_reason and self.remaining_s <= self._margin_s
        if signals or is_at_margin or time.monotonic() >= self._last_query_time + get_poll_interval_s():
            self.query_job_status()
        if signals - {signal.SIGUSR1}:
            self.has_received_sigterm = True
            self.exit_reason = self.exit_reason or self._backend.sigterm_exit_reason
            self.is_terminating |= bool(worker_signals - {signal.SIGUSR1}) and not self.has_job_status
        # Slurm's SIGUSR1 arrives early and is only a fallback for _deadline. Any other SIGUSR1 requests a pause.
        is_slurm_warning = (
            self.has_job_status
            and self._requested_margin_s >= 1
            and self.remaining_s <= self._requested_margin_s + _SIGNAL_JITTER_S
        )
        if (signals and not is_slurm_warning) or self.remaining_s <= self._margin_s:
            self.exit_reason = self.exit_reason or WorkerExitReason.WALLTIME

    def query_job_status(self) -> None:
        job = JobRecord(self._allocation.job_id, str(self._backend.store.path), JobState.ACTIVE)
        self.apply_job_status(self._backend.query_job_statuses([job]).get(job.id))

    def apply_job_status(self, status: JobStatus | None) -> None:
        self._last_query_time = time.monotonic()
        self.has_job_status = status is not None and (status.phase != JobPhase.ENDED or status.exit_reason is not None)
        if status is None or not self.has_job_status:
            return
        if status.restart_count > self._allocation.restart_count:
            self.is_requeued = self.is_terminating = True
            requeue_reason = (
                WorkerExitReason.NODE_LOSS if status.phase == JobPhase.PENDING else WorkerExitReason.PREEMPTION
            )
            self.exit_reason = self.exit_reason or requeue_reason
        elif status.phase == JobPhase.RUNNING:
            self._set_deadline(status.remaining_s, status.time_limit_s)
            self.exit_reason = status.exit_reason or self.exit_reason
            self._is_in_grace_time = status.exit_reason == WorkerExitReason.PREEMPTION
        else:
            self.is_terminating, self.exit_reason = True, self._get_termination_reason(status)

    def _get_termination_reason(self, status: JobStatus) -> WorkerExitReason | None:
        # A cancellation in the second of a preemption has the status of an expired grace time, but precedes expiry.
        is_grace_time_interrupted = self._is_in_grace_time and self.remaining_s > _MIN_EXIT_TIME_S
        if self.exit_reason == WorkerExitReason.CANCEL or is_grace_time_interrupted:
            return WorkerExitReason.CANCEL
        return status.exit_reason if status.exit_reason in _TERMINATION_REASONS else WorkerExitReason.NODE_LOSS

    def _set_deadline(self, remaining_s: float, time_limit_s: float) -> None:
        self._deadline = time.monotonic() + remaining_s
        self._margin_s = max(_MIN_EXIT_TIME_S, clamp_margin_s(self._requested_margin_s, time_limit_s))
