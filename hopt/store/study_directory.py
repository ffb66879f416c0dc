"""The paths in a study directory."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from hopt.store.code_snapshot import CodeSnapshot
from hopt.store.enums import TrialState
from hopt.store.records import TrialRecord
from hopt.store.trial_directory import TrialDirectory
from hopt.util.files import read_last_lines


class StudyDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.settings_path = self.path / "study.json"
        self.job_script_path = self.path / "job.sbatch"
        self.job_log_directory = self.path / "logs"
        self.code_directory = self.path / "code"
        self.launch_values_path = self.path / "launch.pkl"  # unpickled only by attempts
        self.optuna_objects_path = self.path / "optuna.pkl"  # unpickled only by the Optuna process
        self.warm_start_path = self.path / "earlier.json"

    def get_snapshot_directory(self, code_version: int) -> Path:
        return self.code_directory / str(code_version)

    def open_code_snapshot(self, code_version: int) -> CodeSnapshot:
        return CodeSnapshot(self.get_snapshot_directory(code_version))

    def get_job_log_path(self, job_id: str) -> Path:
        return self.job_log_directory / f"{job_id}.log"

    def get_trial_directory(self, trial_number: int) -> TrialDirectory:
        return TrialDirectory(self.get_trial_path(trial_number))

    def get_trial_path(self, trial_number: int) -> str:
        # Each shard has 1,000 trials, because large directories are slow on shared file systems.
        shard = f"{trial_number // 1000}000s/" if trial_number >= 1000 else ""
        return f"{self.path}/trials/{shard}{trial_number}"

    def insert_study_path(self, text: str) -> str:
        """Replace STUDY in the commands that ``text`` suggests. Stored text has no path, because studies can move."""
        return re.sub(r"(`hopt \w+) STUDY", lambda match: f"{match[1]} {shlex.quote(str(self.path))}", text)

    def read_trial_error(self, trial: TrialRecord) -> str | None:
        """Return the error of a failed ``trial``, with its traceback if available."""
        if trial.state != TrialState.FAILED:
            return None
        attempt = trial.attempts[-1]
        summary = self.insert_study_path(attempt.error or "")
        traceback_path = self.get_trial_directory(trial.number).get_traceback_path(
            len(trial.attempts) - 1, attempt.error_rank
        )
        traceback = "\n".join(read_last_lines(traceback_path, 200))
        return traceback if summary in traceback else f"{traceback}\n{summary}".strip()
