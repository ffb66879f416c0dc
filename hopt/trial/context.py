"""The context of the current process's attempt. A trial's subprocesses belong to the same attempt."""

from __future__ import annotations

import json
import os
import sys
from functools import cached_property
from typing import Any

from hopt.protocol.attempt_spec import AttemptSpec
from hopt.protocol.rank_info import RankInfo
from hopt.search.space import Space
from hopt.store.code_snapshot import CodeSnapshot
from hopt.store.settings import StudySettings
from hopt.store.study_directory import StudyDirectory
from hopt.trial.runner_client import RunnerClient

ATTEMPT_VARIABLE = "HOPT_ATTEMPT"

_current_context: AttemptContext | None = None
_is_function_started = False  # a global, so that a forked child inherits the flag despite creating a new context


class AttemptContext:
    """An attempt's context, decoded from ``ATTEMPT_VARIABLE``. A new instance becomes the process's current context."""

    def __init__(self, settings: StudySettings | None = None) -> None:
        global _current_context
        spec_fields, rank_fields, runner_port, should_debug = json.loads(os.environ[ATTEMPT_VARIABLE])
        self.spec, self.rank_info = AttemptSpec.from_json(spec_fields), RankInfo(*rank_fields)
        self.study_directory = StudyDirectory(self.spec.study_path)
        self.trial_directory = self.study_directory.get_trial_directory(self.spec.trial_number)
        self.settings = settings or StudySettings.load(self.study_directory.settings_path)
        self.should_debug: bool = should_debug
        self.pid = os.getpid()
        self.is_main_process = False  # whether this process sends the rank's result
        self._runner_port: int = runner_port
        _current_context = self

    @cached_property
    def runner_client(self) -> RunnerClient:
        return RunnerClient(self.spec, self._runner_port)

    @property
    def rank_and_world_size(self) -> tuple[int, int]:
        """hopt's rank and world size, unless the trial has started ranks itself, as torchrun and Lightning do."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0), int(os.environ.get("WORLD_SIZE", "1"))

    @property
    def valid_attempts(self) -> range:
        """The indexes of the attempts whose checkpoints and reports are valid, including the current attempt."""
        return range(self.spec.first_valid_attempt, self.spec.attempt_index + 1)

    @property
    def exp_number(self) -> int:
        return self.settings.first_exp_number + self.spec.trial_number

    @property
    def is_function_started(self) -> bool:
        return _is_function_started

    def mark_function_started(self) -> None:
        global _is_function_started
        _is_function_started = True

    def open_code_snapshot(self) -> CodeSnapshot:
        return self.study_directory.open_code_snapshot(self.spec.code_version)


def encode_context(spec: AttemptSpec, rank_info: RankInfo, runner_port: int, should_debug: bool) -> str:
    """Return the value of ``ATTEMPT_VARIABLE``. A ``runner_port`` of 0 means that the attempt has no runner."""
    return json.dumps([spec, rank_info, runner_port, should_debug])


def get_current_context() -> AttemptContext | None:
    if _current_context and _current_context.pid == os.getpid():
        return _current_context
    return AttemptContext() if ATTEMPT_VARIABLE in os.environ else None


def is_replaying_script() -> bool:
    """Whether this process is in an attempt whose training function has not started."""
    return ATTEMPT_VARIABLE in os.environ and not _is_function_started


def get_trial_params(settings: StudySettings, spec: AttemptSpec) -> dict[str, Any]:
    """Return the study's fixed parameters overridden by the trial's parameters, in their JSON representation."""
    return settings.program.fixed_params | Space.from_json(settings.search.space).point_to_params(spec.point)
