"""Reads trial and job logs in chunks, so that memory use does not depend on their size."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hopt.control.study import Study
from hopt.control.views import TrialView
from hopt.errors import HoptError
from hopt.store.enums import FINISHED_STATES, TrialState
from hopt.util.files import list_directory, read_last_lines

_CHUNK_BYTES = 2**20
_FAILURE_LINE_COUNT = 40
_FOLLOW_INTERVAL_S = 0.3


class LogChunk(NamedTuple):
    title: str
    path: Path
    content: bytes


class LogReader:
    """Keeps an offset for each file, so that a repeated read yields only new content."""

    def __init__(self, study: Study) -> None:
        self._study, self._status = study, study.get_status()
        self._store = self._status.store
        self._offsets: dict[Path, int] = {}

    def read_trial_logs(
        self, trial_number: int | None, attempt_index: int | None, rank: int | None
    ) -> Iterator[LogChunk]:
        """Yield the new content of a trial's logs.

        If None, ``trial_number`` selects the latest trial, ``attempt_index`` all attempts, and ``rank`` the rank that
        failed or else rank 0.
        """
        trial_count = len(self._store.state.trials)
        if trial_number is None and not trial_count:
            yield from self.read_job_logs()  # the job logs show why no trial has started
            return
        trial = self._study.trial(trial_count - 1 if trial_number is None else trial_number)
        attempt_indexes = range(len(trial.attempts))
        if attempt_index is not None and attempt_index not in attempt_indexes:
            last_index = len(attempt_indexes) - 1
            raise HoptError(f"Trial {trial.number} has no attempt {attempt_index}. Its attempts are 0 to {last_index}.")
        if rank and not self._offsets and not any(trial.log(index, rank).exists() for index in attempt_indexes):
            raise HoptError(f"Trial {trial.number} has no log of rank {rank}. Its logs are in {trial.dir}.")
        for index in attempt_indexes if attempt_index is None else [attempt_index]:
            yield from self._read_new_chunks(*self._get_title_and_path(trial, index, rank))

    def follow_trial_logs(
        self, trial_number: int | None, attempt_index: int | None, rank: int | None
    ) -> Iterator[LogChunk]:
        """Yield new content until the attempt, the trial or the study ends."""
        state = self._store.state
        for _ in self._study.poll_status(_FOLLOW_INTERVAL_S):
            if trial_number is None and state.trials:
                trial_number = len(state.trials) - 1
            if trial_number is None or len(state.trials) <= trial_number < state.settings.search.nb_trials:
                continue  # the trial has not started yet
            yield from self.read_trial_logs(trial_number, attempt_index, rank)
            trial = state.trials[trial_number]
            if trial.state in FINISHED_STATES or (attempt_index is not None and trial.attempts[attempt_index].ended_at):
                break
        if trial_number is not None:
            yield from self.read_trial_logs(trial_number, attempt_index, rank)

    def read_failure_logs(self) -> Iterator[LogChunk]:
        """Yield the last lines of each failed trial's log, or its error if the log is empty."""
        failed_records = (record for record in self._store.state.trials if record.state == TrialState.FAILED)
        for trial in map(self._status.create_view, failed_records):
            title, path = self._get_title_and_path(trial, len(trial.attempts) - 1, None)
            log_lines, error_lines = read_last_lines(path, _FAILURE_LINE_COUNT), (trial.error or "").splitlines()
            missing_lines = [line for line in error_lines[-1:] if line not in log_lines]
            text = "\n".join(log_lines + missing_lines if log_lines else error_lines)
            yield LogChunk(f"{title}: {trial.params}", path, f"{text}\n".encode())

    def read_job_logs(self) -> Iterator[LogChunk]:
        directory = self._store.job_log_directory
        for file_name in sorted(list_directory(directory)):
            yield from self._read_new_chunks(f"job {Path(file_name).stem}", directory / file_name)

    def _get_title_and_path(self, trial: TrialView, attempt_index: int, rank: int | None) -> tuple[str, Path]:
        if rank is None:
            rank = self._store.state.trials[trial.number].attempts[attempt_index].error_rank
        title = f"trial {trial.number}, attempt {attempt_index}{f', rank {rank}' if rank else ''}"
        return title, trial.log(attempt_index, rank)

    def _read_new_chunks(self, title: str, path: Path) -> Iterator[LogChunk]:
        try:
            with open(path, "rb") as file:  # reopened for each read, because NFS revalidates a file when it is opened
                file.seek(self._offsets.get(path, 0))
                while content := file.read(_CHUNK_BYTES):
                    self._offsets[path] = file.tell()
                    yield LogChunk(title, path, content)
        except FileNotFoundError:
            return
