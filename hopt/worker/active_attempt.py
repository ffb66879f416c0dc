"""The worker's state for a running attempt: sends stop requests, and reduces the ranks' outcomes to one result."""

from __future__ import annotations

import math
import time

from hopt.protocol.messages import AttemptExited, ReportDecision, StopRequest, TerminateAttempt
from hopt.scheduling.retry_policy import MAX_RETRIES
from hopt.store.enums import EARLY_STOPPING_CAUSES, EARLY_STOPPING_REASONS, AttemptEndCause, ErrorKind, StopReason
from hopt.store.records import AttemptRecord, AttemptResult
from hopt.worker.runner_group import RunnerGroup

_PEER_FAILURE_TIMEOUT_S = 1.0  # time for the other ranks to exit after a rank has failed
_PEER_SIGNAL_TIMEOUT_S = 10.0  # time for the other ranks to exit after a rank has exited on a signal
_FAULT_CAUSES = frozenset(MAX_RETRIES)
_AMBIGUOUS_CAUSES = {AttemptEndCause.SIGNAL, AttemptEndCause.CRASH, AttemptEndCause.DEVICE_ERROR}


class ActiveAttempt:
    def __init__(self, record: AttemptRecord, slot_index: int, runners: RunnerGroup) -> None:
        self.record, self.slot_index, self._runners = record, slot_index, runners
        self.termination_deadline = math.inf
        self._stop_reason: StopReason | None = None
        self._is_terminated = False
        self._exits: dict[int, AttemptExited] = {}  # keyed by rank
        self._terminated_ranks: set[int] = set()

    @property
    def has_exited(self) -> bool:
        return len(self._exits) == self._runners.world_size

    @property
    def has_ambiguous_cause(self) -> bool:
        """Whether Slurm could have caused the exit, in which case classifying the exit needs the job's status."""
        return not self.has_exited or not _AMBIGUOUS_CAUSES.isdisjoint(self._causes)

    @property
    def _causes(self) -> list[AttemptEndCause]:
        return [rank_exit.outcome.cause for rank_exit in self._exits.values()]

    def request_stop(self, reason: StopReason, timeout_s: float = math.inf) -> None:
        """Request a stop at the next safe point, and send SIGTERM after ``timeout_s``."""
        if self._stop_reason not in (*EARLY_STOPPING_REASONS, reason):
            self._stop_reason = reason
            self._runners.send_message(StopRequest(self.record.sequence_number, reason))
        self._schedule_termination(timeout_s)

    def send_decision(self, reason: StopReason | None) -> None:
        # A trial that cannot pause asks again, which replaces the first decision.
        self._stop_reason = reason or (None if self._stop_reason is StopReason.RUNG else self._stop_reason)
        self._runners.send_message(ReportDecision(self.record.sequence_number, reason))

    def terminate_if_due(self) -> None:
        if time.monotonic() >= self.termination_deadline and not self._is_terminated:
            self._is_terminated = True
            is_urgent = not self._stop_reason and not _FAULT_CAUSES.isdisjoint(self._causes)
            self._runners.send_message(TerminateAttempt(self.record.sequence_number, is_urgent))

    def record_rank_exit(self, rank_exit: AttemptExited) -> None:
        self._exits[rank_exit.rank], cause = rank_exit, rank_exit.outcome.cause
        if self._is_terminated:
            self._terminated_ranks.add(rank_exit.rank)
        # The other ranks would block in a collective operation until its timeout.
        if (cause in _FAULT_CAUSES or cause == AttemptEndCause.STOP) and not self.has_exited:
            self._schedule_termination(_PEER_FAILURE_TIMEOUT_S)
        elif cause == AttemptEndCause.SIGNAL and not self._stop_reason:
            self._schedule_termination(_PEER_SIGNAL_TIMEOUT_S)

    def get_result(self, interruption: AttemptEndCause | None, runner_output: str = "") -> AttemptResult:
        """Return the attempt's result. ``interruption`` is the cause of the scheduler's signal, or None."""
        if self.has_exited and set(self._causes) == {AttemptEndCause.RESULT}:
            outcome = self._exits[0].outcome
            return AttemptResult(outcome.cause, outcome.values, outcome.error, outcome.error_kind)
        if cause := self._get_stop_cause(interruption):
            return AttemptResult(cause)
        if failures := [
            rank_exit for rank_exit in self._exits.values() if rank_exit.outcome.cause != AttemptEndCause.RESULT
        ]:
            return self._get_failure_result(failures)
        # srun prints "Out Of Memory" after an OOM kill.
        cause = AttemptEndCause.HOST_MEMORY if "Out Of Memory" in runner_output else AttemptEndCause.CRASH
        return AttemptResult(cause, error=f"The trial's runner exited unexpectedly. {runner_output}".strip())

    def _get_stop_cause(self, interruption: AttemptEndCause | None) -> AttemptEndCause | None:
        """Return the cause of the attempt's stop, or None. An early-stopping decision overrides ``interruption``."""
        other_causes = (*_FAULT_CAUSES, AttemptEndCause.RESULT, AttemptEndCause.SIGNAL)
        reported_cause = next((cause for cause in self._causes if cause not in other_causes), None)
        requested_cause = self._stop_reason.end_cause if self._stop_reason else None
        for cause in (requested_cause, reported_cause):
            if cause in EARLY_STOPPING_CAUSES:
                return cause
        return interruption or reported_cause or (requested_cause if self._is_terminated else None)

    def _get_failure_result(self, failures: list[AttemptExited]) -> AttemptResult:
        """Return the result for the earliest of ``failures`` that another rank's failure did not cause."""

        def get_sort_key(failure: AttemptExited) -> tuple[bool, bool, float]:
            is_peer_lost = failure.outcome.error_kind == ErrorKind.PEER_RANK_LOST
            return failure.rank in self._terminated_ranks, is_peer_lost, failure.ended_at

        _, rank, outcome, _ = min(failures, key=get_sort_key)
        error = outcome.error or "The trial was terminated by a signal."
        return AttemptResult(
            AttemptEndCause.CRASH if outcome.cause == AttemptEndCause.SIGNAL else outcome.cause,
            error=f"{error} (rank {rank})" if self._runners.world_size > 1 else error,
            error_kind=outcome.error_kind,
            error_rank=rank,
            suspect_node=self._runners.get_node(rank) if outcome.is_node_suspect else None,
        )

    def _schedule_termination(self, timeout_s: float) -> None:
        self.termination_deadline = min(self.termination_deadline, time.monotonic() + timeout_s)
