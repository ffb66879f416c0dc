"""``StudySpec``: the description of a study that every front end passes to the launcher."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hopt.options.cluster_options import ClusterOptions
from hopt.options.search_options import SearchOptions
from hopt.search.space import Space
from hopt.store.settings import ProgramSpec, RuntimeSettings, StudySettings

DEFAULT_LOG_PATH = "hopt_runs"


class ResolvedProgram(NamedTuple):
    program: ProgramSpec
    runtime: RuntimeSettings
    launch_values: bytes | None = None  # the content of launch.pkl


ProgramResolver = Callable[[StudySettings], ResolvedProgram]
"""Validates the program against the study's other settings, and completes the ``runtime`` settings."""


@dataclass(frozen=True)
class StudySpec:
    name: str
    log_path: str | os.PathLike[str]
    cluster: ClusterOptions
    search: SearchOptions
    strategy: str
    space: Space
    resolve_program: ProgramResolver
    display_name: str | None = None  # the job name shown in Slurm's queue
    sbatch_comments: Mapping[str, str] = field(default_factory=dict)
    gpu_ids: list[str] = field(default_factory=list)  # explicit GPUs for the local backend, one entry for each worker
