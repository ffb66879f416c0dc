"""Configures an attempt's process: its log file, its partition of the job's CPUs and GPUs, and its environment."""

from __future__ import annotations

import os
import sys

from hopt.jobs.smtp import PASSWORD_VARIABLE
from hopt.protocol.attempt_spec import AttemptSpec
from hopt.protocol.rank_info import RankInfo
from hopt.runner.placeholders import get_placeholder_values, substitute_placeholders
from hopt.store.settings import StudySettings
from hopt.store.study_directory import StudyDirectory
from hopt.trial.context import ATTEMPT_VARIABLE, encode_context
from hopt.util.host_resources import get_allowed_cpus, get_partition


def configure_attempt_process(
    settings: StudySettings, spec: AttemptSpec, rank_info: RankInfo, runner_port: int
) -> None:
    trial_directory = StudyDirectory(spec.study_path).get_trial_directory(spec.trial_number)
    os.makedirs(trial_directory.path, exist_ok=True)
    null_fd = os.open(os.devnull, os.O_RDWR)
    log_path = trial_directory.get_log_path(spec.attempt_index, rank_info.rank)
    log_fd = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    runtime = settings.runtime
    for descriptor, should_log in enumerate((False, runtime.should_log_stdout, runtime.should_log_stderr)):
        os.dup2(log_fd if should_log else null_fd, descriptor)  # this also closes the inherited pipes to the worker
    os.close(null_fd)
    os.close(log_fd)
    _restrict_to_slot(spec.slot_index, settings.trials_per_job)
    os.environ.pop(PASSWORD_VARIABLE, None)
    os.environ.update(build_attempt_variables(settings, spec, rank_info, runner_port))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)


def _restrict_to_slot(slot_index: int, slot_count: int) -> None:
    if slot_count == 1:
        return
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, get_partition(get_allowed_cpus(), slot_index, slot_count)))
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(get_partition(gpus.split(","), slot_index, slot_count))


def build_attempt_variables(
    settings: StudySettings, spec: AttemptSpec, rank_info: RankInfo, runner_port: int, should_debug: bool = False
) -> dict[str, str]:
    """Return the environment variables to set for an attempt. A ``runner_port`` of 0 means that there is no runner."""
    trial_path = StudyDirectory(spec.study_path).get_trial_directory(spec.trial_number).path
    variables: dict[str, object] = {
        ATTEMPT_VARIABLE: encode_context(spec, rank_info, runner_port, should_debug),
        "HOPT_TRIAL_DIR": trial_path,
        "HOPT_TRIAL_NUMBER": spec.trial_number,
        "HOPT_JOB_NAME": os.environ.get("SLURM_JOB_NAME", settings.name),
        # This job name disables Lightning's Slurm handling, which requeues the job and loads other trials' checkpoints.
        "SLURM_JOB_NAME": "interactive",
        "SUBMITIT_EXECUTOR": settings.backend,
        "SUBMITIT_FOLDER": trial_path,
        "PYTHONUNBUFFERED": 1,
    }
    if settings.backend == "local":
        variables |= {
            "SUBMITIT_LOCAL_JOB_ID": spec.trial_number,
            "SUBMITIT_LOCAL_NTASKS": rank_info.world_size,
            "SUBMITIT_LOCAL_JOB_NUM_NODES": 1,
            "SUBMITIT_LOCAL_NODEID": 0,
            "SUBMITIT_LOCAL_GLOBALID": rank_info.rank,
            "SUBMITIT_LOCAL_LOCALID": rank_info.local_rank,
        }
    if rank_info.world_size > 1:  # a single task gets no rank variables, so Lightning or torchrun can start ranks
        variables |= {
            "RANK": rank_info.rank,
            "LOCAL_RANK": rank_info.local_rank,
            "WORLD_SIZE": rank_info.world_size,
            "LOCAL_WORLD_SIZE": rank_info.ranks_per_node,
            "NODE_RANK": rank_info.node_rank,
            "GROUP_RANK": rank_info.node_rank,
            "MASTER_ADDR": spec.rank_addresses[0],
            "MASTER_PORT": spec.master_port,
        }
    if settings.runtime.env:
        placeholder_values = get_placeholder_values(settings, spec, rank_info)
        variables |= {
            name: substitute_placeholders(text, placeholder_values) for name, text in settings.runtime.env.items()
        }
    return {name: str(value) for name, value in variables.items()}
