"""``hopt debug``: runs one trial again in the foreground, in a temporary copy of its study."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from hopt.backends.interpreter import INTERPRETER_DEFAULTS
from hopt.control.study import Study
from hopt.control.views import get_trial_record
from hopt.protocol.attempt_spec import AttemptSpec
from hopt.protocol.rank_info import RankInfo
from hopt.runner.environment import build_attempt_variables
from hopt.runner.staging import remove_staged_archives, stage_archives
from hopt.store.records import TrialRecord
from hopt.store.settings import Point, RuntimeSettings, StudySettings
from hopt.store.store import Store
from hopt.store.study_directory import StudyDirectory
from hopt.util.files import BOOT_PATH
from hopt.util.host_resources import find_free_ports

# Scripts name their checkpoint directories by hpc_exp_number, and the rerun must not overwrite the original's.
_EXP_NUMBER_OFFSET = 10**12


class TrialCopy:
    """A trial in a temporary study. It runs on one rank, without the job's modules and setup commands."""

    def __init__(self, study: Study, trial_number: int) -> None:
        status = study.get_status()
        self._trial = get_trial_record(status.store.state, trial_number)
        self._point = status.points.get_trial_point(self._trial)
        self.directory, self._settings = _create_temporary_study(status.store)
        self.trial_directory = self.directory.get_trial_directory(trial_number)
        self.trial_directory.path.mkdir(parents=True)

    def run_attempt(
        self, attempt_index: int, extra_env: dict[str, str], log_path: Path | None = None, should_debug: bool = False
    ) -> int:
        """Return the attempt's exit status. Its output goes to ``log_path``, or else to the terminal."""
        spec = _build_attempt_spec(self.directory, self._trial, self._point)._replace(attempt_index=attempt_index)
        rank_info = RankInfo(rank=0, world_size=1, local_rank=0, node_rank=0, node_count=1, node=socket.gethostname())
        stage_directory = stage_archives(self._settings, rank_info)
        env = build_attempt_variables(self._settings, spec, rank_info, runner_port=0, should_debug=should_debug)
        try:
            with open(log_path, "w") if log_path else nullcontext() as log_file:
                return _run_attempt(self._settings.runtime, env | extra_env, log_file)
        finally:
            remove_staged_archives(stage_directory, rank_info)


def rerun_trial(study: Study, trial_number: int, should_debug: bool) -> int:
    """Rerun ``trial_number`` in the foreground, and return the exit status."""
    trial_copy = TrialCopy(study, trial_number)
    print(f"Trial {trial_number} runs in {trial_copy.trial_directory.path}.", flush=True)
    signal.signal(signal.SIGINT, lambda *_: None)  # the debugger in the child process handles Ctrl-C
    return trial_copy.run_attempt(0, {}, should_debug=should_debug)


def _create_temporary_study(store: Store) -> tuple[StudyDirectory, StudySettings]:
    """Create a local study without early stopping, with links to the code and the launch values of ``store``."""
    directory = StudyDirectory(tempfile.mkdtemp(prefix="hopt-debug-"))
    settings = replace(
        store.settings,
        backend="local",
        gpus_per_worker=min(1, store.settings.gpus_per_worker),
        search=replace(store.settings.search, rungs=[], has_pruner=False),
        checkpoint_interval_s=None,
        first_exp_number=store.settings.first_exp_number + _EXP_NUMBER_OFFSET,
    )
    settings.save(directory.settings_path)
    directory.code_directory.symlink_to(store.code_directory)
    directory.launch_values_path.symlink_to(store.launch_values_path)
    return directory, settings


def _build_attempt_spec(directory: StudyDirectory, trial: TrialRecord, point: Point) -> AttemptSpec:
    rank_port, master_port, rank_group_port = find_free_ports(3)
    return AttemptSpec(
        study_path=str(directory.path),
        trial_number=trial.number,
        point=point,
        rank_addresses=["127.0.0.1"],
        rank_ports=[rank_port],
        master_port=master_port,
        rank_group_port=rank_group_port,
        auth_token=os.urandom(16).hex(),
        code_version=trial.attempts[-1].code_version if trial.attempts else 0,
    )


def _run_attempt(runtime: RuntimeSettings, attempt_env: dict[str, str], log_file: TextIO | None) -> int:
    python = runtime.python_executable if os.path.exists(runtime.python_executable) else sys.executable
    search_path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", "")])
    env = INTERPRETER_DEFAULTS | os.environ | attempt_env | {"PATH": search_path}
    working_directory = runtime.working_directory if os.path.isdir(runtime.working_directory) else None
    argv = [python, str(BOOT_PATH), "attempt"]
    return subprocess.run(
        argv, env=env, cwd=working_directory, stdout=log_file, stderr=log_file, check=False
    ).returncode
