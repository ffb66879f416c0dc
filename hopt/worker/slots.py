"""A worker's running attempts, one in each of its ``trials_per_job`` slots."""

from __future__ import annotations

import logging
import math
import re
import time

from hopt.backends.base import Backend
from hopt.errors import HoptError
from hopt.jobs import mail
from hopt.jobs.attempt_end import end_attempt
from hopt.protocol import messages
from hopt.store import events
from hopt.store.enums import AttemptEndCause, StopReason, TrialState, WorkerExitReason
from hopt.store.records import WorkerRecord
from hopt.store.store import Store
from hopt.worker.active_attempt import ActiveAttempt
from hopt.worker.dispatcher import Dispatcher
from hopt.worker.runner_group import RunnerGroup
from hopt.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

_MAX_STARTUP_FAILURES = 3
_STOP_SIGNAL_TIMEOUT_S = 30
_BUDGET_STOP_TIMEOUT_S = 30
_DRAIN_TIMEOUT_S = _STOP_SIGNAL_TIMEOUT_S + 70  # a runner kills an attempt 60 s after SIGTERM
_IDLE_POLL_INTERVAL_S = 0.2
# srun prints these errors while the controller is down or the job is ending, so they do not indicate a faulty node.
_STEP_UNAVAILABLE_PATTERN = re.compile("Unable to co|already completing")
_STOP_REASONS = {
    WorkerExitReason.WALLTIME: StopReason.WALLTIME,
    WorkerExitReason.PREEMPTION: StopReason.PREEMPTION,
    WorkerExitReason.NODE_LOSS: StopReason.PREEMPTION,
    WorkerExitReason.CANCEL: StopReason.CANCEL,
    WorkerExitReason.BUDGET: StopReason.BUDGET,
}


def to_stop_reason(exit_reason: WorkerExitReason) -> StopReason:
    """Convert ``exit_reason``. An exit that the worker initiates is not urgent, so it maps to ``SCALE``."""
    return _STOP_REASONS.get(exit_reason, StopReason.SCALE)


class AttemptSlots:
    def __init__(self, store: Store, backend: Backend, worker: WorkerRecord, watchdog: Watchdog) -> None:
        self._store, self._backend, self._worker, self._watchdog = store, backend, worker, watchdog
        self.dispatcher = Dispatcher(store, worker, self._is_interrupted)
        self._slot_count = store.settings.trials_per_job
        self._attempts: dict[int, ActiveAttempt] = {}  # keyed by sequence number
        self._runners: RunnerGroup | None = None
        self._startup_failure_count = 0
        self._has_reached_walltime = False
        self._is_save_requested = False

    @property
    def is_empty(self) -> bool:
        return not self._attempts

    @property
    def running_attempt_count(self) -> int:
        return len(self._attempts)

    @property
    def started_attempt_count(self) -> int:
        return self.dispatcher.started_attempt_count

    def start_attempts(self) -> bool:
        """Fill the free slots. Return False if the remaining walltime is too short for another attempt."""
        if not self._runners:
            self._runners = RunnerGroup(self._backend, self._worker.index)
            if self._store.settings.search.strategy == "optuna":
                self.dispatcher.optuna_process.start_process()  # started early, to import in parallel with the runners
        while self._runners.is_ready and len(self._attempts) < self._slot_count:
            if not self._has_time_for_attempt():
                return False
            if not (record := self.dispatcher.claim_trial()):
                self._receive_messages(0)
                break
            slot_index = min(set(range(self._slot_count)) - {attempt.slot_index for attempt in self._attempts.values()})
            spec = self.dispatcher.build_attempt_spec(record, slot_index, self._runners, self._attempt_remaining_s)
            self._runners.send_message(messages.StartAttempt(spec))
            self._attempts[record.sequence_number] = ActiveAttempt(record, slot_index, self._runners)
            logger.info("Trial %d started", record.trial_number)
        return True

    def _has_time_for_attempt(self) -> bool:
        state, should_auto_resubmit = self._store.state, self._store.settings.should_auto_resubmit
        if self._has_reached_walltime:
            return False
        if self.started_attempt_count < self._slot_count or (state.is_pausable and should_auto_resubmit):
            return True
        return (
            max(state.recent_durations_s, default=0) * (1.1 if should_auto_resubmit else 2) < self._watchdog.remaining_s
        )

    @property
    def _attempt_remaining_s(self) -> float:
        """The ``remaining_s`` of an attempt's spec.

        Without ``should_auto_resubmit`` a trial is not resumed, so it must not pause before the time limit.
        """
        return self._watchdog.remaining_s if self._store.settings.should_auto_resubmit else math.inf

    @property
    def _sigterm_delay_s(self) -> float:
        """The delay before SIGTERM: ``_STOP_SIGNAL_TIMEOUT_S`` if ``stop_signal`` is set, and otherwise 0.

        A command that saves on its ``stop_signal`` may not handle SIGTERM.
        """
        return _STOP_SIGNAL_TIMEOUT_S if self._store.settings.stop_signal else 0

    def send_deadline(self) -> None:
        for sequence_number in self._attempts:
            self._send_message(messages.DeadlineUpdate(sequence_number, self._attempt_remaining_s))

    def request_stop(self, exit_reason: WorkerExitReason) -> None:
        """Request a stop at each attempt's next safe point. An attempt without safe points runs until terminated."""
        settings, timeout_s = self._store.settings, math.inf
        if exit_reason == WorkerExitReason.WALLTIME and not settings.should_auto_resubmit:
            for sequence_number in () if self._is_save_requested else self._attempts:
                self._send_message(messages.SaveRequest(sequence_number))
            self._is_save_requested = True
            return
        if exit_reason == WorkerExitReason.BUDGET:
            timeout_s = min(_BUDGET_STOP_TIMEOUT_S, (settings.checkpoint_interval_s or math.inf) / 2)
        for attempt in self._attempts.values():
            attempt.request_stop(to_stop_reason(exit_reason), timeout_s)

    def process_messages(self, timeout_s: float) -> None:
        """Wait up to ``timeout_s`` for messages or signals, and handle the messages."""
        state, now = self._store.state, time.monotonic()
        for attempt in self._attempts.values():
            if state.trials[attempt.record.trial_number].is_cancel_requested:
                attempt.request_stop(StopReason.CANCEL, self._sigterm_delay_s)
            attempt.terminate_if_due()
            if attempt.termination_deadline > now:
                timeout_s = min(timeout_s, attempt.termination_deadline - now)
        is_idle = self.is_empty and (not self._runners or self._runners.is_ready)
        self._receive_messages(min(timeout_s, _IDLE_POLL_INTERVAL_S) if is_idle else timeout_s)

    def close(self, exit_reason: WorkerExitReason) -> None:
        """Terminate the remaining attempts, record their results, and stop the child processes."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT_S
        for attempt in self._attempts.values():
            attempt.request_stop(to_stop_reason(exit_reason), self._sigterm_delay_s)
        while self._attempts and time.monotonic() < deadline:
            self._watchdog.signal_pipe.read_signals()  # unread signals would make every poll return immediately
            self.process_messages(1)
        for attempt in list(self._attempts.values()):
            self._finish_attempt(attempt)
        self.dispatcher.optuna_process.close()
        if self._runners:
            self._runners.close()

    def _send_message(self, message: messages.AttemptRequest) -> None:
        if self._runners:
            self._runners.send_message(message)

    def _receive_messages(self, timeout_s: float) -> None:
        if not (runners := self._runners):
            time.sleep(max(0, timeout_s))
            return
        for message in runners.receive_messages(timeout_s, self._watchdog.signal_pipe.fileno()):
            if isinstance(message, messages.SignalReceived):
                self._watchdog.update_exit_reason(frozenset({message.signal_number}))
            elif isinstance(message, messages.AttemptNotification | messages.AttemptExited) and (
                attempt := self._attempts.get(message.sequence_number)
            ):
                self._handle_message(attempt, message)
        if runners.has_exited:
            self._handle_runner_exit(runners)

    def _handle_message(self, attempt: ActiveAttempt, message: messages.Message) -> None:
        store = self._store
        match message:
            case messages.Report():
                attempt.send_decision(self.dispatcher.evaluate_report(attempt.record, message))
            case messages.CapabilityDetected(_, capability) if capability not in store.state.capabilities:
                store.append_event(events.build_capability_detected(capability))
            case messages.AttemptWarning(_, topic, text) if topic not in store.state.warnings:
                store.add_warning(topic, f"Trial {attempt.record.trial_number}: {text}")
            case messages.UnrestoredVariables(_, names):
                store.append_event(events.build_variables_unrestored(attempt.record.trial_number, names))
            case messages.AttemptExited():
                attempt.record_rank_exit(message)
                if attempt.has_exited:
                    self._finish_attempt(attempt)

    def _finish_attempt(self, attempt: ActiveAttempt, runner_output: str = "") -> None:
        record = attempt.record
        result = attempt.get_result(self._get_interruption(attempt), runner_output)
        del self._attempts[record.sequence_number]
        self._has_reached_walltime |= result.cause == AttemptEndCause.WALLTIME
        is_accepted = end_attempt(self._store, record, result)
        trial_state = self._store.state.trials[record.trial_number].state if is_accepted else None
        result_description = result.error or result.values or ""
        logger.info(
            "Trial %d %s: %s %s", record.trial_number, trial_state or "reassigned", result.cause, result_description
        )
        if trial_state == TrialState.FAILED:
            mail.send_first_failure_mail(self._store, self._backend)
        elif trial_state == TrialState.WAITING:
            self.dispatcher.drop_unpromotable_trials()

    def _get_interruption(self, attempt: ActiveAttempt) -> AttemptEndCause | None:
        """Return the cause of the scheduler's signal if the signal can have ended ``attempt``; otherwise None."""
        watchdog = self._watchdog
        if attempt.has_ambiguous_cause and not watchdog.exit_reason:
            watchdog.query_job_status()
        watchdog.update_exit_reason()
        if not (reason := watchdog.exit_reason):
            return None
        is_signaled = watchdog.is_terminating or watchdog.has_received_sigterm
        is_signaled |= reason in (WorkerExitReason.PREEMPTION, WorkerExitReason.CANCEL)
        return AttemptEndCause(reason.value) if is_signaled or attempt.has_ambiguous_cause else None

    def _handle_runner_exit(self, runners: RunnerGroup) -> None:
        runners.close()
        self._runners, output = None, messages.truncate_text(" ".join(runners.output_tail))
        for attempt in list(self._attempts.values()):
            self._finish_attempt(attempt, output)
        self._watchdog.query_job_status()
        has_failed_to_start = not (runners.is_ready or self._watchdog.exit_reason)
        if has_failed_to_start:
            time.sleep(1)
        is_node_suspect = has_failed_to_start and not _STEP_UNAVAILABLE_PATTERN.search(output)
        self._startup_failure_count = self._startup_failure_count + 1 if is_node_suspect else 0
        if self._startup_failure_count >= _MAX_STARTUP_FAILURES:
            raise HoptError(f"The runners failed to start {_MAX_STARTUP_FAILURES} times: {output}")

    def _is_interrupted(self) -> bool:
        self._watchdog.update_exit_reason()
        return self._watchdog.is_exit_urgent or bool(self._watchdog.exit_reason and self.started_attempt_count)
