"""Parsers for the output of sbatch, squeue, sacct and scontrol."""

from __future__ import annotations

import math
import re
from datetime import datetime

from hopt.backends.base import JobPhase, JobStatus
from hopt.errors import SchedulerError
from hopt.store.enums import WorkerExitReason
from hopt.store.resources import parse_duration_s

_SQUEUE_FIELDS = (
    "JobArrayID", "State", "Reason", "RestartCnt", "PreemptTime", "EndTime", "TimeLeft", "TimeLimit", "WorkDir",
)  # fmt: skip
SQUEUE_ARGV = ("squeue", "--noheader", "--all", "--array", "--states=all", f"--Format={':|,'.join(_SQUEUE_FIELDS)}:")
SACCT_ARGV = ("sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,End,WorkDir")
PARTITIONS_ARGV = ("scontrol", "-a", "-o", "show", "partition")

_EXIT_REASONS = {
    "COMPLETED": WorkerExitReason.NORMAL_EXIT,
    "CANCELLED": WorkerExitReason.CANCEL,
    "DEADLINE": WorkerExitReason.CANCEL,
    "REVOKED": WorkerExitReason.CANCEL,
    "TIMEOUT": WorkerExitReason.WALLTIME,
    "PREEMPTED": WorkerExitReason.PREEMPTION,
    "NODE_FAIL": WorkerExitReason.NODE_LOSS,
    "BOOT_FAIL": WorkerExitReason.NODE_LOSS,
    "OUT_OF_MEMORY": WorkerExitReason.HOST_MEMORY,
    "FAILED": WorkerExitReason.CRASH,
}
_PENDING_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")


def parse_job_id(sbatch_output: str) -> str:
    """Return the job id in ``sbatch_output``. A site's wrapper may add lines, and a federation adds ``;cluster``."""
    job_ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", sbatch_output, re.MULTILINE)
    if not job_ids:
        raise SchedulerError(f"sbatch printed no job id: {sbatch_output!r}")
    return job_ids[-1]


def get_array_id(job_id: str) -> str:
    return job_id.partition("_")[0]


def parse_squeue(output: str) -> dict[str, tuple[str, JobStatus]]:
    """Return each job's working directory and status, by job id."""
    rows_by_job_id = {}
    for row in (line.split("|", len(_SQUEUE_FIELDS) - 1) for line in output.splitlines()):
        if len(row) != len(_SQUEUE_FIELDS):
            continue
        job_id, state, reason, restart_count, preempt_time, end_time, time_left, time_limit, working_directory = row
        ended_at = _parse_timestamp(end_time)
        phase, exit_reason = _classify_job_state(state, reason, _parse_timestamp(preempt_time), ended_at)
        remaining_s, time_limit_s = parse_time_field_s(time_left), parse_time_field_s(time_limit)
        status = JobStatus(phase, exit_reason, int(restart_count), reason, remaining_s, time_limit_s, ended_at)
        rows_by_job_id[job_id] = working_directory, status
    return rows_by_job_id


def _classify_job_state(
    state: str, reason: str, preempted_at: float | None, ended_at: float | None
) -> tuple[JobPhase, WorkerExitReason | None]:
    if state in _EXIT_REASONS:
        return JobPhase.ENDED, _EXIT_REASONS[state]
    if state in _PENDING_STATES:
        return JobPhase.PENDING, None
    if state != "COMPLETING":
        return JobPhase.RUNNING, None if preempted_at is None else WorkerExitReason.PREEMPTION
    # COMPLETING does not identify the cause. A cancellation during a preemption's grace time differs from the
    # preemption only in that its EndTime is later than its PreemptTime.
    if reason == "TimeLimit":
        return JobPhase.TERMINATING, WorkerExitReason.WALLTIME
    is_preempted = preempted_at is not None and preempted_at >= (ended_at or 0)
    return JobPhase.TERMINATING, WorkerExitReason.PREEMPTION if is_preempted else WorkerExitReason.CANCEL


def parse_sacct(output: str) -> dict[str, tuple[str, JobStatus]]:
    """Like ``parse_squeue``, for ended jobs that the controller has purged."""
    rows_by_job_id = {}
    for row in (line.split("|", 3) for line in output.splitlines()):
        if len(row) == 4 and (exit_reason := _EXIT_REASONS.get(row[1].partition(" ")[0])):
            status = JobStatus(JobPhase.ENDED, exit_reason, ended_at=_parse_timestamp(row[2]))
            rows_by_job_id[row[0].partition("_[")[0]] = row[3], status
    return rows_by_job_id


def parse_partitions(output: str) -> dict[str, dict[str, str]]:
    """Return each partition's fields, by partition name."""
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in output.splitlines()]
    return {row["PartitionName"]: row for row in rows if "PartitionName" in row}


def parse_time_field_s(text: str) -> float:
    if text == "INVALID":  # the TimeLeft of a job that is past its limit
        return 0
    return parse_duration_s(text) if text[:1].isdigit() else math.inf


def _parse_timestamp(text: str) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text[:1].isdigit() else None
