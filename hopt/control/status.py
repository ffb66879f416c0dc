"""A study's status: its event log, combined with the scheduler's status of its jobs. Access is read-only."""

from __future__ import annotations

import math
import re
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from hopt.backends.base import JobPhase, JobStatus
from hopt.control.views import TrialView
from hopt.jobs.mail import STALLED_HINT
from hopt.jobs.reconciliation import is_job_lost
from hopt.jobs.submission import count_pending_submissions
from hopt.scheduling.cost import compute_spent_hours, compute_worker_time_s
from hopt.scheduling.trial_selection import decide_study_outcome
from hopt.search.point_sequence import PointSequence
from hopt.search.ranking import rank_trials
from hopt.store.enums import FINISHED_STATES, JobState, StringEnum, TrialState, WorkerExitReason
from hopt.store.records import AttemptRecord, JobRecord, TrialRecord
from hopt.store.state import StudyState
from hopt.store.store import Store
from hopt.util.files import read_last_lines
from hopt.util.formatting import format_count

_MAX_LISTED_TRIALS = 10
_DEFAULT_JOB_STATUS = JobStatus(JobPhase.PENDING)  # A job that could not be queried counts as pending.
_INFERRED_EXIT_REASONS = (WorkerExitReason.STARTUP_FAILURE, WorkerExitReason.UNKNOWN)


class StudyPhase(StringEnum):
    """A study's state as users see it. The values are those of ``Study.state``."""

    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STALLED = "stalled"  # trials remain, but no job is queued or running


class FailureGroup(NamedTuple):
    cause: str
    error: str  # The group's first trial provides the error.
    trial_numbers: list[int]


class StudyStatus:
    def __init__(self, store: Store, points: PointSequence, job_statuses: dict[str, JobStatus]) -> None:
        self.store, self.points, self._job_statuses, self.snapshot_time = store, points, job_statuses, time.time()
        jobs, workers = store.state.live_jobs, store.state.active_workers.values()
        self._lost_jobs = [job for job in jobs if is_job_lost(job, job_statuses.get(job.id))]
        self._lost_worker_ids = {job.worker.id for job in self._lost_jobs if job.worker}
        self.live_jobs = [job for job in jobs if self._get_job_status(job).phase != JobPhase.ENDED]
        self.live_workers = [worker for worker in workers if worker.id not in self._lost_worker_ids]
        self.state, self._state_reason = self._derive_state()

    def _get_job_status(self, job: JobRecord) -> JobStatus:
        return self._job_statuses.get(job.id, _DEFAULT_JOB_STATUS)

    def _derive_state(self) -> tuple[StudyPhase, str | None]:
        """Return the study's phase and, if it has failed or stalled, the reason."""
        state = self.store.state
        if state.outcome or state.is_cancelled:
            return StudyPhase(state.outcome or StudyPhase.CANCELLED), state.failure_reason
        if self.live_jobs or count_pending_submissions(state, self.snapshot_time):
            has_started_job = any(self._get_job_status(job).phase != JobPhase.PENDING for job in self.live_jobs)
            return StudyPhase.RUNNING if self.live_workers or has_started_job else StudyPhase.QUEUED, None
        # An open study has an outcome if its last worker crashed before closing the study.
        if decision := decide_study_outcome(state, self.snapshot_time):
            outcome, failure_reason = decision
            return StudyPhase(outcome), failure_reason
        exit_reasons = [self._get_job_status(job).exit_reason for job in self._lost_jobs] or [state.last_exit_reason]
        if WorkerExitReason.CANCEL in exit_reasons:
            return StudyPhase.CANCELLED, None
        return StudyPhase.STALLED, STALLED_HINT

    @property
    def is_active(self) -> bool:
        return self.state in (StudyPhase.QUEUED, StudyPhase.RUNNING)

    # Trials

    def create_view(self, trial: TrialRecord) -> TrialView:
        lost_worker_ids = self._lost_worker_ids
        is_lost = (
            bool(lost_worker_ids)
            and trial.state == TrialState.RUNNING
            and trial.attempts[-1].worker_id in lost_worker_ids
        )
        return TrialView(self.store, self.points, trial, is_lost)

    @property
    def trials(self) -> list[TrialView]:
        return [self.create_view(trial) for trial in self.store.state.trials]

    def get_best_trials(self, max_count: int | None = None) -> list[TrialView]:
        return [self.create_view(trial) for trial in rank_trials(self.store.state, max_count)]

    @property
    def running_trials(self) -> list[TrialRecord]:
        attempts = self.store.state.running_attempts.values()
        trial_numbers = sorted(
            attempt.trial_number for attempt in attempts if attempt.worker_id not in self._lost_worker_ids
        )
        return [self.store.state.trials[trial_number] for trial_number in trial_numbers]

    @property
    def trial_counts(self) -> dict[str, int]:
        """The number of trials for each value of ``TrialView.state``."""
        counts, running_count = self.store.state.trial_counts, len(self.running_trials)
        lost_count = counts[TrialState.RUNNING] - running_count
        return {
            **{state.value: counts[state] for state in FINISHED_STATES},
            TrialState.RUNNING.value: running_count,
            TrialState.PAUSED.value: counts[TrialState.PAUSED] + counts[TrialState.WAITING] + lost_count,
        }

    @property
    def failure_groups(self) -> list[FailureGroup]:
        """The failed trials, grouped by cause and error. The largest group is first."""
        state, failed_state = self.store.state, TrialState.FAILED
        groups: defaultdict[tuple[str, str], list[TrialRecord]] = defaultdict(list)
        for trial in state.trials if state.trial_counts[failed_state] else ():
            if trial.state == failed_state:
                groups[str(trial.attempts[-1].cause), _get_error_signature(trial.attempts[-1])].append(trial)
        return [
            FailureGroup(
                cause,
                self.store.insert_study_path(trials[0].attempts[-1].error or ""),
                [trial.number for trial in trials],
            )
            for (cause, _), trials in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]

    # Cost and progress

    @property
    def spent_hours(self) -> float:
        lost_at_by_worker = {
            job.worker.id: self._get_job_status(job).ended_at or job.worker.last_seen_at
            for job in self._lost_jobs
            if job.worker and job.state == JobState.ACTIVE
        }
        return compute_spent_hours(self.store.state, self.snapshot_time, lost_at_by_worker)

    @property
    def progress(self) -> float:
        """The completed fraction of the trials or of the budget, whichever is larger."""
        if self.state == StudyPhase.DONE:
            return 1.0
        counts, search = self.store.state.trial_counts, self.store.settings.search
        trial_fraction = sum(counts[state] for state in (*FINISHED_STATES, TrialState.WAITING)) / search.nb_trials
        return min(1.0, max(trial_fraction, self.spent_hours / (search.budget_hours or math.inf)))

    @property
    def remaining_s(self) -> float | None:
        """The remaining seconds, estimated from the cost so far and the current worker count, without queue time."""
        progress = self.progress
        if self.state != StudyPhase.RUNNING or not self.live_workers or not 0 < progress < 1:
            return None
        remaining_cost = self.spent_hours * (1 - progress) / progress
        return compute_worker_time_s(self.store.settings, remaining_cost) / len(self.live_workers)

    # Jobs

    @property
    def pending_job_counts(self) -> dict[str, int]:
        """The number of pending jobs for each of Slurm's reasons."""
        if not self.is_active:
            return {}
        jobs = [job for job in self.live_jobs if job.state == JobState.QUEUED or job in self._lost_jobs]
        reasons = (
            status.scheduler_reason if status else "unknown: Slurm cannot be queried from this machine"
            for status in (self._job_statuses.get(job.id) for job in jobs)
            if not status or status.phase == JobPhase.PENDING
        )
        return dict(Counter(reasons))

    @property
    def warnings(self) -> list[str]:
        state = self.store.state
        warning_texts = [*state.warnings.values(), self._describe_unrecorded_exit(), _describe_inexact_trials(state)]
        if excluded_nodes := state.excluded_nodes:
            warning_texts.append(
                f"Excluded nodes, on which trials failed that succeeded elsewhere: {', '.join(excluded_nodes)}."
            )
        held_job_ids = [
            job.id for job in self.live_jobs if "held" in self._get_job_status(job).scheduler_reason.lower()
        ]
        if held_job_ids:
            command = f"scontrol release {','.join(held_job_ids[:20])}"
            warning_texts.append(f"Slurm holds {len(held_job_ids)} of the jobs. Release them with `{command}`.")
        if self.state == StudyPhase.CANCELLED:
            warning_texts.append("The study was cancelled. Continue with `hopt resume STUDY`.")
        return [self.store.insert_study_path(text) for text in (*warning_texts, self._state_reason) if text]

    def _describe_unrecorded_exit(self) -> str | None:
        """Describe the latest job that ended without recording its exit, unless it was cancelled."""
        jobs = [
            job
            for job in self.store.state.jobs.values()
            if (job.exit_reason in _INFERRED_EXIT_REASONS or job in self._lost_jobs)
            and self._get_job_status(job).exit_reason != WorkerExitReason.CANCEL
        ]
        if not jobs or self.state in (StudyPhase.DONE, StudyPhase.CANCELLED):
            return None
        job = jobs[-1]
        if job.worker and self.state != StudyPhase.STALLED:
            return None
        summary = f"Job {job.id} ended {'without recording its exit' if job.worker else 'before its worker started'}"
        log_path = self.store.get_job_log_path(job.id)
        if log_lines := read_last_lines(log_path, 3):
            return f"{summary}. Its log, {log_path}, ends with: {' | '.join(log_lines)}"
        return f"{summary}, and wrote no log. Run `hopt doctor` to check that the nodes can access the study directory."

    def to_dict(self) -> dict[str, Any]:
        """Return the summary that ``--json`` prints. The keys are a public format."""
        settings = self.store.settings
        return {
            "state": self.state.value,
            "name": settings.name,
            "path": str(self.store.path),
            "nb_trials": settings.search.nb_trials,
            "counts": self.trial_counts,
            "best": next((trial.number for trial in self.get_best_trials(1)), None),
            "spent_hours": self.spent_hours,
            "budget_hours": settings.search.budget_hours,
            "cost_unit": settings.cost_unit,
            "seconds_to_finish": self.remaining_s,
            "jobs": [job.id for job in self.live_jobs],
            "pending": self.pending_job_counts,
            "failures": [
                {"cause": group.cause, "error": group.error, "trials": group.trial_numbers}
                for group in self.failure_groups
            ],
            "notices": self.warnings,
        }


def _get_error_signature(attempt: AttemptRecord) -> str:
    """Return the attempt's ``error_kind`` or, without one, the start of its error without numbers and quoted text."""
    return attempt.error_kind or re.sub(r"[0-9.]+|'.*'", "", attempt.error or "")[:60]


def _describe_inexact_trials(state: StudyState) -> str | None:
    if not (trials := list(state.inexact_trials.values())):
        return None
    names = dict.fromkeys(name for trial in trials for name in trial.unrestored_variables)
    numbers = ", ".join(str(trial.number) for trial in trials[:_MAX_LISTED_TRIALS])
    return (
        f"{format_count(len(trials), 'trial')} ({numbers}{', ...' * (len(trials) > _MAX_LISTED_TRIALS)}) had to resume "
        f"without restoring {', '.join(names)}, so the result may differ from that of an uninterrupted run."
    )
