"""A study's state, as a pure fold of the events that events.py builds."""

from __future__ import annotations

from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from hopt.errors import HoptError
from hopt.store.enums import (
    AttemptEndCause,
    Capability,
    ErrorKind,
    JobDisposition,
    JobState,
    StudyOutcome,
    TrialState,
    WorkerExitReason,
)
from hopt.store.event_log import CORRUPT_EVENT_TYPE, Event
from hopt.store.records import (
    AttemptProgress,
    AttemptRecord,
    IntermediateResult,
    JobRecord,
    NodeRecord,
    PendingSubmission,
    TrialRecord,
    WorkerRecord,
)
from hopt.store.settings import StudySettings

FAILED_TRIALS_TO_EXCLUDE_NODE = 2

# Calling an enum class or reading one of its members is slow, and the fold does both for every attempt in the log.
_TRIAL_STATES = {state.value: state for state in TrialState}
_END_CAUSES = {cause.value: cause for cause in AttemptEndCause}
_RUNNING, _PAUSED, _WAITING = TrialState.RUNNING, TrialState.PAUSED, TrialState.WAITING
_COMPLETED = TrialState.COMPLETED
_FAULT_FREE_STATES = (TrialState.COMPLETED, TrialState.STOPPED, TrialState.WAITING)

# In format 1 ``error_kind`` is optional. If it is absent, these prefixes of the stored error identify the kind.
_ERROR_KINDS_BY_PREFIX = {
    "Its value is not a finite number": ErrorKind.DIVERGED,
    "The command exited with status": ErrorKind.COMMAND_FAILED,
    "The command ended without printing": ErrorKind.METRIC_MISSING,
}


class StudyState:
    def __init__(self, settings: StudySettings) -> None:
        self.settings = settings  # study.json, with every later change applied
        self.settings_version = 0  # incremented when the resources change; jobs of an older version are replaced
        self.code_version = 0
        # Trials, and the lookup tables that keep each scheduling decision fast.
        self.trials: list[TrialRecord] = []
        self.trial_counts: Counter[TrialState] = Counter()
        self.running_attempts: dict[tuple[str, int], AttemptRecord] = {}
        self.paused_trials: dict[int, TrialRecord] = {}
        self.waiting_trials: dict[int, TrialRecord] = {}
        self.inexact_trials: dict[int, TrialRecord] = {}  # the trials that have unrestored_variables
        self.rungs: list[list[tuple[float, int]]] = []  # the sorted entries of each rung; see get_rung_entry
        self.recent_durations_s: deque[float] = deque(maxlen=20)
        self.capabilities: set[Capability] = set()
        self.first_failed_trial: TrialRecord | None = None
        # Jobs and workers.
        self.jobs: dict[str, JobRecord] = {}
        self.workers: dict[str, WorkerRecord] = {}
        self.active_workers: dict[str, WorkerRecord] = {}
        self.nodes: defaultdict[str, NodeRecord] = defaultdict(NodeRecord)
        self.pending_submissions: dict[str, PendingSubmission] = {}
        self.target_worker_count = settings.nb_workers  # decremented for each cancelled or rejected job
        self.exited_worker_time_s = 0.0
        self.last_exit_reason: WorkerExitReason | None = None
        self.exits_since_last_attempt = 0
        self.recovery_job_id: str | None = None
        # Study status. `hopt resume`, `hopt retry` and `hopt extend` reopen a study that has ended.
        self.reopen_count = 0
        self.first_trial_since_reopen = 0
        self.is_cancelled = False
        self.outcome: StudyOutcome | None = None
        self.failure_reason: str | None = None
        self.claimed_mail_keys: set[str] = set()
        self.warnings: dict[str, str] = {}
        self._trial_count_at_corruption = 0

    def apply_event(self, event: Event) -> None:
        if not (handler := _EVENT_HANDLERS.get(event["type"])):
            raise HoptError(f"The study's log contains an event of the unknown type {event['type']!r}. Upgrade hopt.")
        handler(self, event)

    @property
    def next_point_index(self) -> int:
        """The ``point_index`` of the next new trial."""
        return len(self.trials)

    @property
    def unstarted_trial_count(self) -> int:
        return self.settings.search.nb_trials - len(self.trials)

    @property
    def is_pausable(self) -> bool:
        return Capability.SAVES_CHECKPOINTS in self.capabilities or self.settings.stop_signal is not None

    @property
    def has_checkpoints(self) -> bool:
        return Capability.TRACKS_STATE in self.capabilities or Capability.SAVES_CHECKPOINTS in self.capabilities

    @property
    def live_jobs(self) -> list[JobRecord]:
        return [job for job in self.jobs.values() if job.state != JobState.ENDED]

    @property
    def excluded_nodes(self) -> list[str]:
        return sorted(name for name, node in self.nodes.items() if node.is_excluded)

    def get_rung_entry(self, trial: TrialRecord, rung_index: int = -1) -> tuple[float, int]:
        """Return the sort key of ``trial`` at ``rung_index``: its best loss (infinite if diverged), then its number."""
        result = trial.rung_results[rung_index]
        return self.settings.search.to_loss(None if result.value is None else result.best_value), trial.number

    # Trials

    def _on_attempt_started(self, event: Event) -> None:
        trial_number = event.get("trial")
        trial = self._get_or_create_trial(len(self.trials) if trial_number is None else trial_number)
        self._update_sampler_fields(trial, event)
        is_resumed = len(trial.attempts) > trial.first_attempt_since_retry
        code_version = trial.attempts[-1].code_version if is_resumed else self.code_version
        attempt = AttemptRecord(trial.number, event["worker"], event["serial"], code_version, event["time"])
        trial.attempts += (attempt,)
        self.running_attempts[attempt.worker_id, attempt.sequence_number] = attempt
        self._set_trial_state(trial, _RUNNING)

    def _on_result_reported(self, event: Event) -> None:
        trial = self.trials[self._find_attempt(event).trial_number]
        result = IntermediateResult(*event["mark"])
        if "rung" not in event:
            earlier_results = (
                earlier_result for earlier_result in trial.pruner_results if earlier_result.step < result.step
            )
            trial.pruner_results = (*earlier_results, result)
        while (rung_index := len(trial.rung_results)) <= event.get("rung", -1):
            if len(self.rungs) == rung_index:
                self.rungs.append([])
            trial.rung_results += (result,)
            insort(self.rungs[rung_index], self.get_rung_entry(trial))
            trial.duration_to_last_rung_s = trial.get_duration_s(event["time"])
        trial.revision += 1

    def _on_system_attrs_set(self, event: Event) -> None:
        trial = self._get_or_create_trial(event["trial"])
        self._update_sampler_fields(trial, event)
        trial.revision += 1

    def _on_attempt_ended(self, event: Event) -> None:
        attempt = self._find_attempt(event)
        del self.running_attempts[attempt.worker_id, attempt.sequence_number]
        trial, next_state = self.trials[attempt.trial_number], _TRIAL_STATES[event["state"]]
        attempt.ended_at, attempt.cause = event["time"], _END_CAUSES[event["cause"]]
        trial.values = event.get("values")
        self._update_sampler_fields(trial, event)
        self._set_trial_state(trial, next_state)
        self.exits_since_last_attempt = 0
        if next_state is _COMPLETED:
            self.recent_durations_s.append(trial.get_duration_s(event["time"]))
        else:
            attempt.error, attempt.error_kind = event.get("error"), _parse_error_kind(event)
            attempt.error_rank, attempt.suspect_node = event.get("rank", 0), event.get("blamed")
            if progress := event.get("progress"):
                attempt.progress = AttemptProgress(bool(progress[0]), progress[1])
            is_interrupted = attempt.cause in (AttemptEndCause.PREEMPTION, AttemptEndCause.CANCEL)
            if next_state == TrialState.FAILED and not is_interrupted:
                self.first_failed_trial = self.first_failed_trial or trial
        if worker := self.workers.get(attempt.worker_id):
            worker.last_seen_at = event["time"]
            self._update_node_health(trial, worker)

    def _update_node_health(self, trial: TrialRecord, worker: WorkerRecord) -> None:
        if trial.attempts[-1].suspect_node:
            worker.consecutive_failure_count += 1
        elif trial.state in _FAULT_FREE_STATES:
            worker.consecutive_failure_count = 0
            for node_name in self.nodes.keys() & worker.nodes if self.nodes else ():
                self.nodes[node_name].failed_trial_numbers.clear()
            for attempt in trial.attempts:
                if attempt.suspect_node and attempt.suspect_node not in worker.nodes:
                    node = self.nodes[attempt.suspect_node]
                    node.failed_trial_numbers.add(trial.number)
                    node.is_excluded |= len(node.failed_trial_numbers) >= FAILED_TRIALS_TO_EXCLUDE_NODE

    def _on_variables_unrestored(self, event: Event) -> None:
        trial = self._get_or_create_trial(event["trial"])
        trial.unrestored_variables = tuple(dict.fromkeys([*trial.unrestored_variables, *event["variables"]]))
        self.inexact_trials[trial.number] = trial

    def _on_capability_detected(self, event: Event) -> None:
        self.capabilities.add(Capability(event["trait"]))

    def _on_trials_dropped(self, event: Event) -> None:
        for trial_number in event["trials"]:
            self._set_trial_state(self._get_or_create_trial(trial_number), TrialState.STOPPED)

    def _on_trial_cancelled(self, event: Event) -> None:
        trial = self._get_or_create_trial(event["trial"])
        trial.is_cancel_requested = True
        if trial.state is not _RUNNING:
            self._set_trial_state(trial, TrialState.CANCELLED)

    def _get_or_create_trial(self, trial_number: int) -> TrialRecord:
        while len(self.trials) <= trial_number:
            self._insert_trial(len(self.trials))
        return self.trials[trial_number]

    def _insert_trial(self, trial_number: int) -> None:
        self.trials.insert(trial_number, trial := TrialRecord(trial_number))
        self.paused_trials[trial_number] = trial
        self.trial_counts[_PAUSED] += 1

    def _update_sampler_fields(self, trial: TrialRecord, event: Event) -> None:
        if "point" in event:
            trial.point = event["point"]
        if "notes" in event:
            trial.system_attrs = {**(trial.system_attrs or {}), **event["notes"]}

    def _set_trial_state(self, trial: TrialRecord, state: TrialState) -> None:
        if trial.state is _PAUSED:
            del self.paused_trials[trial.number]
        elif trial.state is _WAITING:
            del self.waiting_trials[trial.number]
        self.trial_counts[trial.state] -= 1
        self.trial_counts[state] += 1
        trial.state = state
        trial.revision += 1
        if state is _PAUSED:
            self.paused_trials[trial.number] = trial
        elif state is _WAITING:
            self.waiting_trials[trial.number] = trial

    # Recovery from a corrupt event

    def _on_corrupt_event(self, event: Event) -> None:
        self._trial_count_at_corruption = len(self.trials)
        self.warnings["damaged"] = (
            f"Event {event['position']} of the log is corrupt and was skipped. If it contained a result, "
            "`hopt resume` runs that trial again."
        )

    def _find_attempt(self, event: Event) -> AttemptRecord:
        """Return the attempt that ``event`` refers to. Its writer verified the trial number, so the event is trusted.

        The state can differ only if a corrupt event started a trial, so that later trials were numbered too low.
        """
        attempt_key, trial_number = (event["worker"], event["serial"]), event["trial"]
        attempt = self.running_attempts.get(attempt_key)
        if attempt and attempt.trial_number == trial_number:
            return attempt
        if attempt:
            self._renumber_trials(self._trial_count_at_corruption, trial_number - attempt.trial_number)
            return attempt
        if (
            self._trial_count_at_corruption <= trial_number < len(self.trials)
            and self.trials[trial_number].state is _RUNNING
        ):
            self._renumber_trials(trial_number, 1)
        self._on_attempt_started(event)
        return self.running_attempts[attempt_key]

    def _renumber_trials(self, first_number: int, offset: int) -> None:
        for _ in range(offset):
            self._insert_trial(first_number)
        for trial_number, trial in enumerate(self.trials[first_number:], first_number):
            trial.number = trial_number
            for attempt in trial.attempts:
                attempt.trial_number = trial_number
        self.paused_trials = {trial.number: trial for trial in self.trials if trial.state is _PAUSED}

    # Jobs and workers

    def _on_submission_claimed(self, event: Event) -> None:
        self.pending_submissions[event["token"]] = PendingSubmission(event["count"], event["time"])

    def _on_jobs_submitted(self, event: Event) -> None:
        self.pending_submissions.pop(event["token"], None)
        for job_id in event["jobs"]:
            self.jobs.setdefault(job_id, JobRecord(job_id, event["home"]))
        if event["refused"]:
            self._reduce_target_worker_count(event["refused"])

    def _reduce_target_worker_count(self, decrement: int) -> None:
        # target_worker_count is also capped at the live job count, so that a cancelled job is not replaced.
        self.target_worker_count = max(0, min(self.target_worker_count - decrement, len(self.live_jobs)))

    def _on_recovery_job_submitted(self, event: Event) -> None:
        self.recovery_job_id = event["job"]

    def _on_worker_registered(self, event: Event) -> None:
        job = self.jobs.setdefault(event["job"], JobRecord(event["job"], event["home"]))
        used_indexes = {worker.index for worker in self.active_workers.values()}
        worker_index = next(
            worker_index for worker_index in range(len(used_indexes) + 1) if worker_index not in used_indexes
        )
        now, deadline = event["time"], event["deadline"]
        worker = WorkerRecord(
            event["worker"], job.id, event["restart"], event["nodes"], worker_index, now, deadline, now
        )
        self.workers[worker.id] = self.active_workers[worker.id] = job.worker = worker
        job.state = JobState.ACTIVE

    def _on_deadline_changed(self, event: Event) -> None:
        if worker := self.active_workers.get(event["worker"]):
            worker.deadline = event["deadline"]

    def _on_worker_exiting(self, event: Event) -> None:
        if worker := self.active_workers.get(event["worker"]):
            worker.exit_reason, worker.last_seen_at = WorkerExitReason(event["cause"]), event["time"]

    def _on_job_exited(self, event: Event) -> None:
        job = self.jobs.setdefault(event["job"], JobRecord(event["job"], ""))
        disposition, job.exit_reason = JobDisposition(event["fate"]), WorkerExitReason(event["cause"])
        if (worker := job.worker) and self.active_workers.pop(worker.id, None):
            worker.exited_at = max(event["time"], worker.registered_at)
            self.exited_worker_time_s += worker.exited_at - worker.registered_at
            # An exited worker has running attempts only if the event that ended them is corrupt.
            for attempt_key in [key for key in self.running_attempts if key[0] == worker.id]:
                self._set_trial_state(self.trials[self.running_attempts.pop(attempt_key).trial_number], _PAUSED)
        job.state = JobState.QUEUED if disposition == JobDisposition.REQUEUED else JobState.ENDED
        if disposition == JobDisposition.WITHDRAWN:
            self._reduce_target_worker_count(1)
        if job.exit_reason != WorkerExitReason.IDLE:
            self.last_exit_reason = job.exit_reason
        self.exits_since_last_attempt += disposition != JobDisposition.REQUEUED

    def _on_nodes_excluded(self, event: Event) -> None:
        for node_name in event["nodes"]:
            self.nodes[node_name].is_excluded = True

    # The study

    def _on_study_cancelled(self, event: Event) -> None:
        self.is_cancelled = True

    def _on_study_closed(self, event: Event) -> None:
        self.outcome, self.failure_reason = StudyOutcome(event["outcome"]), event["reason"]
        for trial in [*self.waiting_trials.values(), *self.paused_trials.values()]:
            self._set_trial_state(trial, TrialState.STOPPED)

    def _on_study_changed(self, event: Event) -> None:
        self._update_settings(event)
        self.code_version = event.get("code", self.code_version)
        for trial_number in event.get("retry", ()):
            trial = self._get_or_create_trial(trial_number)
            trial.first_attempt_since_retry, trial.is_cancel_requested = len(trial.attempts), False
            if event.get("fresh"):
                trial.first_valid_attempt, trial.unrestored_variables = len(trial.attempts), ()
                self.inexact_trials.pop(trial.number, None)
            self._set_trial_state(trial, _PAUSED)
            self.first_failed_trial = None
        for trial_number in event.get("revive", ()):
            self._set_trial_state(self._get_or_create_trial(trial_number), _PAUSED)
        if event.get("go_on"):
            self.reopen_count += 1
            self.first_trial_since_reopen = len(self.trials)
            self.is_cancelled, self.outcome, self.failure_reason, self.last_exit_reason = False, None, None, None
            self.exits_since_last_attempt = 0

    def _update_settings(self, event: Event) -> None:
        search_settings = replace(
            self.settings.search, **{key: event[key] for key in event.keys() & {"nb_trials", "budget_hours"}}
        )
        resources = self.settings.resources
        if "options" in event:
            resources = resources.override_options(event["options"].items())
            self.settings_version += 1
        self.target_worker_count = nb_workers = event.get("nb_workers", self.settings.nb_workers)
        self.settings = replace(self.settings, search=search_settings, resources=resources, nb_workers=nb_workers)

    def _on_mail_claimed(self, event: Event) -> None:
        self.claimed_mail_keys.add(event["mail"])

    def _on_mail_released(self, event: Event) -> None:
        self.claimed_mail_keys.discard(event["mail"])

    def _on_warning_added(self, event: Event) -> None:
        self.warnings[event["topic"]] = event["text"]


def _parse_error_kind(event: Event) -> ErrorKind | None:
    if "error_kind" in event:
        return ErrorKind(event["error_kind"])
    error = event.get("error", "")
    return next((kind for prefix, kind in _ERROR_KINDS_BY_PREFIX.items() if error.startswith(prefix)), None)


_EVENT_HANDLERS: dict[str, Callable[[StudyState, Event], None]] = {
    "started": StudyState._on_attempt_started,
    "reported": StudyState._on_result_reported,
    "noted": StudyState._on_system_attrs_set,
    "ended": StudyState._on_attempt_ended,
    "trait": StudyState._on_capability_detected,
    "dropped": StudyState._on_trials_dropped,
    "trial_cancelled": StudyState._on_trial_cancelled,
    "hiring": StudyState._on_submission_claimed,
    "hired": StudyState._on_jobs_submitted,
    "sentinel": StudyState._on_recovery_job_submitted,
    "joined": StudyState._on_worker_registered,
    "deadline": StudyState._on_deadline_changed,
    "leaving": StudyState._on_worker_exiting,
    "left": StudyState._on_job_exited,
    "excluded": StudyState._on_nodes_excluded,
    "cancelled": StudyState._on_study_cancelled,
    "closed": StudyState._on_study_closed,
    "changed": StudyState._on_study_changed,
    "mailed": StudyState._on_mail_claimed,
    "unmailed": StudyState._on_mail_released,
    "unrestored": StudyState._on_variables_unrestored,
    "notice": StudyState._on_warning_added,
    CORRUPT_EVENT_TYPE: StudyState._on_corrupt_event,
}
