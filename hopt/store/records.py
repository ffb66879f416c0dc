"""The records that the event log folds into: attempts, trials, workers, jobs and nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hopt.store.enums import AttemptEndCause, ErrorKind, JobState, TrialState, WorkerExitReason
from hopt.store.settings import Point


class IntermediateResult(NamedTuple):
    """A report that early stopping or a pruner evaluates. Events store the fields as a list, in this order."""

    step: float
    value: float | None
    best_value: float | None
    progress: float | None  # the completed fraction of the trial length, if known


class AttemptProgress(NamedTuple):
    """The progress of an interrupted attempt. Events store the fields as a list, in this order."""

    has_checkpoint: bool
    last_step: float


@dataclass(frozen=True)
class AttemptResult:
    """The outcome of an attempt, aggregated over its ranks."""

    cause: AttemptEndCause
    values: list[float] | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    error_rank: int = 0
    suspect_node: str | None = None
    progress: AttemptProgress | None = None  # None if hopt cannot observe the trial's progress


@dataclass(slots=True)
class AttemptRecord:
    trial_number: int
    worker_id: str
    sequence_number: int  # the index among the worker's attempts
    code_version: int
    started_at: float
    ended_at: float | None = None
    cause: AttemptEndCause | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    error_rank: int = 0
    suspect_node: str | None = None
    progress: AttemptProgress | None = None

    @property
    def key(self) -> tuple[str, int]:
        """The attempt's key in ``StudyState.running_attempts``."""
        return self.worker_id, self.sequence_number


@dataclass(slots=True, eq=False)
class TrialRecord:
    number: int
    state: TrialState = TrialState.PAUSED
    point: Point | None = None  # None if the point is computed from point_index
    values: list[float] | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    rung_results: tuple[IntermediateResult, ...] = ()
    pruner_results: tuple[IntermediateResult, ...] = ()
    system_attrs: dict[str, Any] | None = None  # written by Optuna's samplers and pruners
    first_attempt_since_retry: int = 0  # earlier attempts do not count towards the retry limits
    first_valid_attempt: int = 0  # the checkpoints and reports of earlier attempts are ignored
    unrestored_variables: tuple[str, ...] = ()
    is_cancel_requested: bool = False
    duration_to_last_rung_s: float = 0.0
    revision: int = 0  # incremented on each change, so that a cached copy can be invalidated

    @property
    def point_index(self) -> int:
        """The trial's index in the point sequence. Events omit the index, because trial n always has point n."""
        return self.number

    def get_duration_s(self, now: float) -> float:
        return sum((attempt.ended_at or now) - attempt.started_at for attempt in self.attempts)


@dataclass(slots=True)
class WorkerRecord:
    """One run of a job. A requeued job registers as a new worker."""

    id: str
    job_id: str
    restart_count: int
    nodes: list[str]
    index: int  # the lowest index that no other active worker had at registration
    registered_at: float
    deadline: float | None
    last_seen_at: float
    exit_reason: WorkerExitReason | None = None  # set when the worker starts to exit
    exited_at: float | None = None
    consecutive_failure_count: int = 0  # consecutive attempts that failed with a suspect_node


@dataclass(slots=True)
class JobRecord:
    id: str
    working_directory: str  # the study's path when the job was submitted
    state: JobState = JobState.QUEUED
    worker: WorkerRecord | None = None
    exit_reason: WorkerExitReason | None = None


@dataclass(slots=True)
class NodeRecord:
    failed_trial_numbers: set[int] = field(default_factory=set)  # trials that succeeded only on another node
    is_excluded: bool = False


class PendingSubmission(NamedTuple):
    """A process's claim to submit ``job_count`` jobs."""

    job_count: int
    claimed_at: float
