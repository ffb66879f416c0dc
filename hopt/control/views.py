"""The public, read-only views of trials and attempts. No view executes or unpickles a study's files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hopt.errors import HoptError
from hopt.search.point_sequence import PointSequence
from hopt.search.ranking import get_trial_value
from hopt.store.enums import TrialState
from hopt.store.records import TrialRecord
from hopt.store.state import StudyState
from hopt.store.store import Store

_STATE_NAMES = {state: state.value for state in TrialState} | {TrialState.WAITING: TrialState.PAUSED.value}


def get_trial_record(state: StudyState, trial_number: int) -> TrialRecord:
    """Return the record for a ``trial_number`` that the user has passed."""
    if not 0 <= trial_number < len(state.trials):
        hint = f"The trials so far are 0 to {len(state.trials) - 1}." if state.trials else "No trial has started yet."
        raise HoptError(f"The study has no trial {trial_number}. {hint}")
    return state.trials[trial_number]


@dataclass(frozen=True)
class AttemptView:
    """One run of a trial.

    ``started`` and ``ended`` are Unix timestamps, and ``code`` is the version of the code snapshot. ``ended`` and
    ``cause``, the reason for which the attempt ended, are None while it runs.
    """

    number: int
    job: str
    nodes: list[str]
    started: float
    ended: float | None
    cause: str | None
    error: str | None
    code: int


class TrialView:
    """One trial of a study."""

    __slots__ = ("_is_worker_lost", "_points", "_record", "_store")

    def __init__(self, store: Store, points: PointSequence, record: TrialRecord, is_worker_lost: bool = False) -> None:
        self._store, self._points, self._record, self._is_worker_lost = store, points, record, is_worker_lost

    @property
    def number(self) -> int:
        return self._record.number

    @property
    def state(self) -> str:
        """``running``, ``paused``, ``completed``, ``stopped`` (early), ``failed`` or ``cancelled``."""
        state = self._record.state
        return _STATE_NAMES[TrialState.PAUSED if self._is_worker_lost and state == TrialState.RUNNING else state]

    @property
    def params(self) -> dict[str, Any]:
        """The values of the tunable parameters, in their JSON form: a path or a class is a string."""
        return self._points.get_trial_params(self._record)

    @property
    def value(self) -> Any:
        """The objective value, or a list with several objectives. After early stopping, the last evaluated report."""
        record = self._record
        if record.values and len(record.values) > 1:
            return list(record.values)
        has_value = record.values or record.state in (TrialState.STOPPED, TrialState.WAITING)
        return get_trial_value(record) if has_value else None

    @property
    def dir(self) -> Path:
        """The trial directory."""
        return self._store.get_trial_directory(self.number).path

    @property
    def checkpoint(self) -> Path | None:
        """The newest checkpoint; for a completed trial, the final checkpoint."""
        if not self._store.state.has_checkpoints:
            return None
        checkpoint_file = self._store.get_trial_directory(self.number).find_newest_checkpoint()
        return (
            checkpoint_file.path
            if checkpoint_file and (checkpoint_file.is_final or self._record.state != TrialState.COMPLETED)
            else None
        )

    @property
    def unrestored_variables(self) -> list[str]:
        """The variables that a forced resume could not restore, so that the result may be affected. Normally empty."""
        return list(self._record.unrestored_variables)

    @property
    def attempts(self) -> list[AttemptView]:
        """The trial's attempts, oldest first."""
        views = []
        for attempt_index, attempt in enumerate(self._record.attempts):
            worker = self._store.state.workers.get(attempt.worker_id)
            job_id, nodes = (worker.job_id, worker.nodes) if worker else (attempt.worker_id, [])
            started_at, ended_at, cause = attempt.started_at, attempt.ended_at, attempt.cause and str(attempt.cause)
            views.append(
                AttemptView(
                    attempt_index, job_id, nodes, started_at, ended_at, cause, attempt.error, attempt.code_version
                )
            )
        return views

    @property
    def error(self) -> str | None:
        """The error of a failed trial, with its traceback."""
        return self._store.read_trial_error(self._record)

    @property
    def curve(self) -> list[tuple[float, Any]]:
        """Every ``(step, value)`` that the trial reported."""
        attempt_indexes = range(self._record.first_valid_attempt, len(self._record.attempts))
        return self._store.get_trial_directory(self.number).read_curve(attempt_indexes)

    def log(self, attempt: int = -1, rank: int = 0) -> Path:
        """Return the path of the file with the output of one ``attempt`` on one ``rank``."""
        attempt_index = range(len(self._record.attempts))[attempt]
        return self._store.get_trial_directory(self.number).get_log_path(attempt_index, rank)

    def to_dict(self) -> dict[str, Any]:
        checkpoint = self.checkpoint
        return {
            "number": self.number,
            "state": self.state,
            "params": self.params,
            "value": self.value,
            "dir": self._store.get_trial_path(self.number),
            "checkpoint": checkpoint and str(checkpoint),
            "attempts": [_serialize_attempt(attempt) for attempt in self.attempts],
            "error": self.error,
            "unrestored_variables": self.unrestored_variables,
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrialView) and (other._store.path, other.number) == (self._store.path, self.number)

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"Trial(number={self.number}, state={self.state!r}, value={self.value!r}, params={self.params!r})"


def _serialize_attempt(attempt: AttemptView) -> dict[str, Any]:
    return {
        "number": attempt.number,
        "job": attempt.job,
        "nodes": attempt.nodes,
        "started": attempt.started,
        "ended": attempt.ended,
        "cause": attempt.cause,
        "error": attempt.error,
        "code": attempt.code,
    }
