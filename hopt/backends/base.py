"""The interface to a scheduler."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hopt.errors import SchedulerError
from hopt.store.enums import StringEnum, WorkerExitReason
from hopt.store.records import JobRecord
from hopt.store.store import Store

RunnerCommand = tuple[list[str], dict[str, str]]
"""An argv, and its additional environment variables."""


def get_poll_interval_s() -> float:
    """Return the interval between periodic queries to the scheduler. Sites commonly require at least 60 s."""
    return float(os.environ.get("HOPT_POLL_SECONDS", "60"))


class JobPhase(StringEnum):
    """A job's state according to the scheduler."""

    PENDING = "pending"
    RUNNING = "running"
    TERMINATING = "terminating"
    ENDED = "ended"


@dataclass(frozen=True)
class JobStatus:
    phase: JobPhase
    exit_reason: WorkerExitReason | None = None  # set if the job has ended or is ending for a known reason
    restart_count: int = 0
    scheduler_reason: str = ""  # squeue's Reason field
    remaining_s: float = math.inf
    time_limit_s: float = math.inf
    ended_at: float | None = None


@dataclass(frozen=True)
class Allocation:
    """The job that this process runs in."""

    job_id: str
    restart_count: int
    nodes: list[str]


class Backend(ABC):
    # The exit reason that is assumed when a job receives SIGTERM while the scheduler still lists it as running.
    sigterm_exit_reason = WorkerExitReason.CANCEL

    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def submit_workers(self, job_count: int, excluded_nodes: Collection[str] = ()) -> list[str]:
        """Submit ``job_count`` workers, or as many as the site allows, and return their job ids."""

    @abstractmethod
    def query_job_statuses(self, jobs: Sequence[JobRecord]) -> dict[str, JobStatus]:
        """Return the statuses of ``jobs`` by id. A missing id means that the query failed, not that the job ended."""

    @abstractmethod
    def cancel_jobs(self, jobs: Sequence[JobRecord]) -> None:
        """Cancel ``jobs``, with a grace period in which their trials can save checkpoints."""

    @abstractmethod
    def get_allocation(self) -> Allocation: ...

    @abstractmethod
    def build_runner_commands(self, runner_argv: list[str], worker_index: int) -> list[RunnerCommand]:
        """Return the commands that together start ``runner_argv`` once for each rank."""

    def requeue_job(self, job_id: str, is_terminating: bool) -> None:
        """Requeue ``job_id``. ``is_terminating`` indicates that the scheduler is already terminating the job."""
        raise SchedulerError(f"The {self.store.settings.backend} backend cannot requeue job {job_id}.")

    def release_held_jobs(self, statuses: dict[str, JobStatus]) -> None:  # noqa: B027
        """Release the jobs in ``statuses`` that the scheduler has held after a failed launch."""

    def _filter_owned_jobs(self, jobs: Sequence[JobRecord]) -> list[JobRecord]:
        """Return the ``jobs`` submitted from this directory, so that a copied study cancels no job of the original."""
        owned_directories = {
            directory
            for directory in {job.working_directory for job in jobs}
            if os.path.exists(directory)
            and (self.store.path.samefile(directory) or self.store.job_log_directory.samefile(directory))
        }
        return [job for job in jobs if job.working_directory in owned_directories]
