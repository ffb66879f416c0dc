"""Computes the worker count, the walltime margin and the local GPU assignment for a study's backend."""

from __future__ import annotations

import math
from dataclasses import replace

from hopt.errors import SettingError
from hopt.store.resources import clamp_margin_s
from hopt.store.settings import MAX_WORKERS, StudySettings
from hopt.util.host_resources import get_allowed_cpus, get_visible_gpus
from hopt.util.validation import parse_int

_DEFAULT_WORKER_COUNT = 64
_DEFAULT_CONCURRENT_OPTUNA_TRIALS = 8  # a sampler learns only from trials that have already reported


def size_workers(settings: StudySettings, nb_workers: int | None) -> tuple[StudySettings, dict[str, str]]:
    """Return ``settings`` adjusted to the backend and to ``nb_workers``, and warnings keyed by topic."""
    requested_count = None if nb_workers is None else parse_int("nb_workers", nb_workers, 1, MAX_WORKERS)
    default_count = _DEFAULT_WORKER_COUNT
    if settings.search.strategy == "optuna":
        default_count = math.ceil(_DEFAULT_CONCURRENT_OPTUNA_TRIALS / settings.trials_per_job)
    settings = replace(settings, nb_workers=requested_count or default_count)
    return (
        _size_local_workers(settings, requested_count)
        if settings.backend == "local"
        else _clamp_walltime_margin(settings)
    )


def get_job_count(settings: StudySettings) -> int:
    return min(settings.nb_workers, math.ceil(settings.search.nb_trials / settings.trials_per_job))


def _clamp_walltime_margin(settings: StudySettings) -> tuple[StudySettings, dict[str, str]]:
    time_limit_s = settings.resources.time_limit_s
    if (margin_s := clamp_margin_s(settings.margin_s, time_limit_s)) == settings.margin_s:
        return settings, {}
    warning = (
        f"minutes_to_checkpoint_before_walltime is {settings.margin_s / 60:g}, which does not fit a job_time of "
        f"{time_limit_s / 60:g} min, so the margin is shortened to {margin_s / 60:g} min."
    )
    return replace(settings, margin_s=margin_s), {"margin": warning}


def _size_local_workers(settings: StudySettings, requested_count: int | None) -> tuple[StudySettings, dict[str, str]]:
    resources, gpus_per_worker, warnings = settings.resources, settings.gpus_per_worker, {}
    cpus_per_worker = resources.node_count * resources.tasks_per_node * resources.cpus_per_task
    nb_workers = min(get_job_count(settings), requested_count or max(1, len(get_allowed_cpus()) // cpus_per_worker))
    if gpus_per_worker and not settings.gpu_ids:
        if gpu_ids := _partition_gpus(gpus_per_worker):
            if requested_count and nb_workers > len(gpu_ids):
                warnings["gpus"] = (
                    f"The visible GPUs are enough for {len(gpu_ids)} workers. Set trials_per_job to share a GPU."
                )
            settings, nb_workers = replace(settings, gpu_ids=gpu_ids), min(nb_workers, len(gpu_ids))
        else:
            warnings["gpus"] = "No GPU is visible on this machine, so the trials run without one."
            settings = replace(settings, gpus_per_worker=0)
    if (settings.mail.on_done or settings.mail.on_fail) and not settings.mail.smtp_server:
        warnings["mail"] = "Without Slurm, mail needs an SMTP server. No mail is sent, because smtp_server is not set."
    return replace(settings, nb_workers=nb_workers), warnings


def _partition_gpus(gpus_per_worker: int) -> list[str]:
    """Return one value of CUDA_VISIBLE_DEVICES for each complete group of ``gpus_per_worker`` visible GPUs."""
    gpus = get_visible_gpus()
    if 0 < len(gpus) < gpus_per_worker:
        raise SettingError(f"A trial needs {gpus_per_worker} GPUs and {len(gpus)} are visible. Decrease gpus.")
    start_indexes = range(0, len(gpus) - gpus_per_worker + 1, gpus_per_worker)
    return [",".join(gpus[start_index : start_index + gpus_per_worker]) for start_index in start_indexes]
