"""States, causes and reasons. The enum values that appear in events are part of the stored format."""

from __future__ import annotations

from enum import Enum
from typing import Any


class StringEnum(str, Enum):
    """An enum whose members print, serialize and pickle as their plain values, in every supported Python."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, (self.value,)


class TrialState(StringEnum):
    RUNNING = "running"
    PAUSED = "paused"  # interrupted; the next idle worker resumes the trial
    WAITING = "waiting"  # paused at a rung; the trial resumes only if promoted
    COMPLETED = "completed"
    STOPPED = "stopped"  # ended by early stopping or by the budget
    FAILED = "failed"
    CANCELLED = "cancelled"


FINISHED_STATES = (TrialState.COMPLETED, TrialState.STOPPED, TrialState.FAILED, TrialState.CANCELLED)


class AttemptEndCause(StringEnum):
    RESULT = "result"  # the program ran to completion
    # Interruptions.
    WALLTIME = "walltime"
    PREEMPTION = "preemption"
    CANCEL = "cancel"
    SCALE = "scale"
    # Scheduling decisions.
    RUNG = "rung"
    STOP = "stop"
    BUDGET = "budget"
    # Faults.
    EXCEPTION = "exception"
    HOST_MEMORY = "host_memory"
    CUDA_MEMORY = "cuda_memory"
    DEVICE_ERROR = "device_error"
    CRASH = "crash"
    NODE_LOSS = "node_loss"
    # Reported by a rank and never stored: the worker resolves it to an interruption or a crash.
    SIGNAL = "signal"


INTERRUPTION_CAUSES = (
    AttemptEndCause.WALLTIME,
    AttemptEndCause.PREEMPTION,
    AttemptEndCause.CANCEL,
    AttemptEndCause.SCALE,
)
EARLY_STOPPING_CAUSES = (AttemptEndCause.RUNG, AttemptEndCause.STOP)


class StopReason(StringEnum):
    """The reason for an attempt to stop at its next safe point, in ascending priority."""

    SCALE = "scale"
    WALLTIME = "walltime"
    SIGNAL = "signal"
    BUDGET = "budget"
    PREEMPTION = "preemption"
    CANCEL = "cancel"
    RUNG = "rung"
    STOP = "stop"

    @property
    def end_cause(self) -> AttemptEndCause:
        return AttemptEndCause(self.value)


EARLY_STOPPING_REASONS = (StopReason.RUNG, StopReason.STOP)


class ErrorKind(StringEnum):
    """Identifies the errors that hopt treats specially, so that no decision depends on a message's text."""

    DIVERGED = "diverged"  # the trial's value is NaN or infinite
    COMMAND_FAILED = "command_failed"  # a command exited with a non-zero status
    METRIC_MISSING = "metric_missing"  # a command exited without printing its metric
    PEER_RANK_LOST = "peer_rank_lost"  # a consequence of another rank's failure


class Capability(StringEnum):
    """A feature that the study's trials have been observed to use."""

    TRACKS_STATE = "tracks"
    SAVES_CHECKPOINTS = "saves"
    REPORTS_STEPS = "steps"


class WorkerExitReason(StringEnum):
    # Decided by the worker.
    IDLE = "idle"
    BUDGET = "budget"
    SCALE = "scale"
    MIGRATED = "moved"
    SUPERSEDED = "superseded"  # another process marked this worker as lost
    ABORTED = "broken"
    # Reported by the scheduler.
    WALLTIME = "walltime"
    PREEMPTION = "preemption"
    CANCEL = "cancel"
    NODE_LOSS = "node_loss"
    HOST_MEMORY = "host_memory"
    CRASH = "crash"
    NORMAL_EXIT = "exit"
    # Inferred for a job that did not record its exit.
    STARTUP_FAILURE = "start"
    UNKNOWN = "unknown"


class JobState(StringEnum):
    """A job's state according to the event log."""

    QUEUED = "queued"
    ACTIVE = "active"
    ENDED = "ended"


class JobDisposition(StringEnum):
    """The handling of a job after its worker exits."""

    REQUEUED = "requeued"  # the same job runs again
    RELEASED = "released"  # the job ends, and another job may replace it
    WITHDRAWN = "withdrawn"  # the job ends, and the target worker count decreases


class StudyOutcome(StringEnum):
    DONE = "done"
    FAILED = "failed"
