"""hopt's files in a trial directory. Each name contains an attempt index and a rank, so each file has one writer."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hopt.util.files import list_directory, read_last_lines, remove_file

_CHECKPOINT_NAME_PATTERN = re.compile(
    r"hopt-(?P<kind>checkpoint|final)-(?P<attempt>\d+)-(?P<sequence_number>\d+)(?:\.rank-(?P<rank>\d+))?"
    r"(?:\.(?P<checksum>[0-9a-f]{8})\.(?:pt|pkl)|\.partial|\.[a-z]+\.d)"
)
_REPLAY_NAME_PATTERN = re.compile(r"hopt-replay-(?P<name>\d+-\d+|values)(?:\.rank-(?P<rank>\d+))?")
STABLE_VALUES_NAME = "values"  # the other replay files are snapshots from the ends of loops

CheckpointKey = tuple[int, int]
"""(attempt index, sequence number). In this order, a superseded attempt that still runs never has the highest key."""


class CheckpointFile(NamedTuple):
    key: CheckpointKey
    rank: int
    is_final: bool
    checksum: str | None  # None for a partially written file, and for a directory that belongs to the checkpoint
    path: Path


class TrialDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @property
    def return_value_path(self) -> Path:
        return self.path / "hopt-returned.pkl"

    def get_log_path(self, attempt_index: int, rank: int = 0) -> Path:
        return self.path / f"attempt-{attempt_index}{_format_rank_suffix(rank)}.log"

    def get_traceback_path(self, attempt_index: int, rank: int = 0) -> Path:
        return self.path / f"attempt-{attempt_index}{_format_rank_suffix(rank)}.error"

    def get_curve_path(self, attempt_index: int) -> Path:
        return self.path / f"attempt-{attempt_index}.curve"

    def get_checkpoint_stem(self, key: CheckpointKey, is_final: bool, rank: int = 0) -> str:
        return f"{self.path}/hopt-{'final' if is_final else 'checkpoint'}-{key[0]}-{key[1]}{_format_rank_suffix(rank)}"

    def get_replay_path(self, name: str, rank: int) -> Path:
        return self.path / f"hopt-replay-{name}{_format_rank_suffix(rank)}"

    def read_curve(self, attempt_indexes: Iterable[int]) -> list[tuple[float, Any]]:
        """Return every (step, value) of ``attempt_indexes``. If a step repeats, the later attempt's report is used."""
        curve: list[tuple[float, Any]] = []
        for attempt_index in attempt_indexes:
            try:
                reports = _parse_reports(self.get_curve_path(attempt_index).read_text(errors="replace").splitlines())
            except FileNotFoundError:
                continue
            while reports and curve and curve[-1][0] >= reports[0][0]:
                curve.pop()
            curve += reports
        return curve

    def read_last_report(self, attempt_indexes: range) -> tuple[float, Any] | None:
        for attempt_index in reversed(attempt_indexes):
            if reports := _parse_reports(read_last_lines(self.get_curve_path(attempt_index), 2, max_bytes=2048)):
                return reports[-1]
        return None

    def list_checkpoint_files(self) -> list[CheckpointFile]:
        """Return all checkpoint files and directories, newest first."""
        checkpoint_files = []
        for name in list_directory(self.path):
            if match := _CHECKPOINT_NAME_PATTERN.fullmatch(name):
                key, rank = (int(match["attempt"]), int(match["sequence_number"])), int(match["rank"] or 0)
                checkpoint_files.append(
                    CheckpointFile(key, rank, match["kind"] == "final", match["checksum"], self.path / name)
                )
        return sorted(checkpoint_files, key=lambda file: file.key, reverse=True)

    def find_newest_checkpoint(self) -> CheckpointFile | None:
        return next((file for file in self.list_checkpoint_files() if file.checksum and file.rank == 0), None)

    def remove_checkpoints(self, files: Iterable[CheckpointFile] | None = None) -> None:
        """Delete ``files``; by default, all of the trial's checkpoints."""
        for file in self.list_checkpoint_files() if files is None else files:
            if file.path.suffix == ".d":
                import shutil  # imported lazily, because `hopt status` does not need it

                shutil.rmtree(file.path, ignore_errors=True)
            else:
                remove_file(file.path)
        if files is None:
            self.remove_replay_files()

    def remove_replay_files(self, rank: int | None = None, should_remove: Callable[[str], bool] = bool) -> None:
        """Delete the files of ``rank`` (by default, of every rank) whose name ``should_remove`` selects."""
        for match in filter(None, map(_REPLAY_NAME_PATTERN.fullmatch, list_directory(self.path))):
            if rank in (None, int(match["rank"] or 0)) and should_remove(match["name"]):
                remove_file(self.path / match[0])

    def get_last_write_time(self) -> float:
        """Return the latest ``st_mtime`` of the directory's entries; 0 if the directory is empty or unreadable."""
        try:
            return max((entry.stat().st_mtime for entry in os.scandir(self.path)), default=0.0)
        except OSError:
            return 0.0


def _format_rank_suffix(rank: int) -> str:
    return f".rank-{rank}" if rank else ""


def _parse_reports(lines: list[str]) -> list[tuple[float, Any]]:
    try:
        return [(step, value) for step, value in json.loads(f"[{','.join(lines)}]")]
    except (ValueError, TypeError):  # a killed process leaves a partially written line: bisect to skip that line
        middle_index = len(lines) // 2
        return _parse_reports(lines[:middle_index]) + _parse_reports(lines[middle_index:]) if middle_index else []
