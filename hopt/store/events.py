"""One builder for each event type. Only this module and state.py use the stored keys (docs/internals/format.rst)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hopt.store.enums import Capability, JobDisposition, StudyOutcome, TrialState, WorkerExitReason
from hopt.store.event_log import Event
from hopt.store.records import AttemptRecord, AttemptResult, IntermediateResult
from hopt.store.settings import Point


def _drop_none_values(**fields: Any) -> Event:
    return {key: value for key, value in fields.items() if value is not None}


def _identify_attempt(attempt: AttemptRecord) -> Event:
    return {"worker": attempt.worker_id, "serial": attempt.sequence_number, "trial": attempt.trial_number}


# Trials


def build_attempt_started(
    worker_id: str,
    sequence_number: int,
    trial_number: int | None = None,
    point: Point | None = None,
    system_attrs: Mapping[str, Any] | None = None,
) -> Event:
    """Return a ``started`` event.

    Without ``trial_number`` the event creates the next trial, so it stays valid after a commit conflict.
    """
    optional_fields = _drop_none_values(trial=trial_number, point=point, notes=system_attrs or None)
    return {"type": "started", "worker": worker_id, "serial": sequence_number, **optional_fields}


def build_result_reported(attempt: AttemptRecord, result: IntermediateResult, rung_index: int | None) -> Event:
    """Return the event that records ``result``.

    ``result`` is for early stopping at ``rung_index``, or for the user's pruner if ``rung_index`` is None.
    """
    return {
        "type": "reported",
        **_identify_attempt(attempt),
        "mark": list(result),
        **_drop_none_values(rung=rung_index),
    }


def build_system_attrs_set(trial_number: int, system_attrs: Mapping[str, Any]) -> Event:
    return {"type": "noted", "trial": trial_number, "notes": system_attrs}


def build_attempt_ended(
    attempt: AttemptRecord,
    result: AttemptResult,
    next_state: TrialState,
    point: Point | None,
    ended_at: float | None = None,
) -> Event:
    """Return the event that ends an attempt.

    ``point`` is also in the ``started`` event. The copy keeps ``result`` usable if that event is corrupt.
    """
    optional_fields = {
        "values": result.values,
        "error": result.error,
        "error_kind": result.error_kind,
        "rank": result.error_rank,
        "blamed": result.suspect_node,
        "progress": result.progress and [int(result.progress.has_checkpoint), result.progress.last_step],
        "point": point,
        "time": ended_at,
    }
    event = {"type": "ended", **_identify_attempt(attempt), "cause": result.cause, "state": next_state}
    return event | {key: value for key, value in optional_fields.items() if value}


def build_capability_detected(capability: Capability) -> Event:
    return {"type": "trait", "trait": capability}


def build_trials_dropped(trial_numbers: Sequence[int]) -> Event:
    return {"type": "dropped", "trials": list(trial_numbers)}


def build_trial_cancelled(trial_number: int) -> Event:
    return {"type": "trial_cancelled", "trial": trial_number}


# Jobs and workers


def build_submission_claimed(token: str, job_count: int) -> Event:
    return {"type": "hiring", "token": token, "count": job_count}


def build_jobs_submitted(
    job_ids: Sequence[str], working_directory: str, token: str = "", rejected_count: int = 0
) -> Event:
    """Return the event that records submitted jobs. ``token`` identifies the claim that this submission completes."""
    return {"type": "hired", "token": token, "jobs": job_ids, "refused": rejected_count, "home": working_directory}


def build_recovery_job_submitted(job_id: str) -> Event:
    return {"type": "sentinel", "job": job_id}


def build_worker_registered(
    worker_id: str,
    job_id: str,
    restart_count: int,
    nodes: Sequence[str],
    working_directory: str,
    deadline: float | None,
) -> Event:
    return {
        "type": "joined",
        "worker": worker_id,
        "job": job_id,
        "restart": restart_count,
        "nodes": nodes,
        "home": working_directory,
        "deadline": deadline,
    }


def build_deadline_changed(worker_id: str, deadline: float | None) -> Event:
    return {"type": "deadline", "worker": worker_id, "deadline": deadline}


def build_worker_exiting(worker_id: str, reason: WorkerExitReason) -> Event:
    return {"type": "leaving", "worker": worker_id, "cause": reason}


def build_job_exited(
    job_id: str, disposition: JobDisposition, reason: WorkerExitReason, exited_at: float | None = None
) -> Event:
    return {"type": "left", "job": job_id, "fate": disposition, "cause": reason, **_drop_none_values(time=exited_at)}


def build_nodes_excluded(nodes: Sequence[str]) -> Event:
    return {"type": "excluded", "nodes": nodes}


# The study


def build_study_cancelled() -> Event:
    return {"type": "cancelled"}


def build_study_closed(outcome: StudyOutcome, failure_reason: str | None) -> Event:
    return {"type": "closed", "outcome": outcome, "reason": failure_reason}


def build_study_changed(
    *,
    nb_trials: int | None = None,
    budget_hours: float | None = None,
    nb_workers: int | None = None,
    code_version: int | None = None,
    sbatch_options: Mapping[str, Any] | None = None,
    retried_trial_numbers: Sequence[int] = (),
    should_discard_checkpoints: bool = False,
    resumed_trial_numbers: Sequence[int] = (),
    should_reopen: bool = False,
) -> Event:
    """Return the event that modifies a study.

    ``should_discard_checkpoints`` applies to ``retried_trial_numbers``. ``resumed_trial_numbers`` must refer to trials
    in the STOPPED state.
    """
    return _drop_none_values(
        type="changed",
        nb_trials=nb_trials,
        budget_hours=budget_hours,
        nb_workers=nb_workers,
        code=code_version,
        options=sbatch_options or None,
        retry=list(retried_trial_numbers) or None,
        fresh=should_discard_checkpoints or None,
        revive=list(resumed_trial_numbers) or None,
        go_on=should_reopen or None,
    )


def build_mail_claimed(mail_key: str) -> Event:
    return {"type": "mailed", "mail": mail_key}


def build_mail_released(mail_key: str) -> Event:
    return {"type": "unmailed", "mail": mail_key}


def build_variables_unrestored(trial_number: int, names: list[str]) -> Event:
    return {"type": "unrestored", "trial": trial_number, "variables": names}


def build_warning_added(topic: str, text: str) -> Event:
    return {"type": "notice", "topic": topic, "text": text}
