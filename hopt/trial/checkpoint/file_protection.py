"""Keeps replayed code from overwriting the files that the trial wrote later, such as a log or the best weights."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hopt.trial.checkpoint.stable_values import StableValues
from hopt.trial.context import AttemptContext
from hopt.util.files import flush_open_files
from hopt.util.patching import call_after_import, wrap_attribute

_SIGNATURES_KEY = "files at the first loop"


class FileProtection:
    """Moves a file of the trial directory aside before it is truncated, and puts it back at the end of the replay.

    A file that only the code before the first loop writes keeps its new content.
    """

    def __init__(self, context: AttemptContext, stable_values: StableValues) -> None:
        self._trial_path, self._stable_values = context.trial_directory.path.resolve(), stable_values
        self._backup_directory = self._trial_path / f"hopt-backup-{context.rank_and_world_size[0]}"
        self._is_active = self._has_entered_loop = False
        self._rewritten_paths: set[str] = set()
        self._process_id = os.getpid()
        if (
            context.is_main_process
            and len(context.valid_attempts) > 1
            and stable_values.get_value(_SIGNATURES_KEY) is not None
        ):
            self.restore_files()  # an earlier attempt may have been killed during its replay
            self._is_active = True
            atexit.register(self.restore_files)  # the replay may fail
            for owner in (builtins, io, Path):  # in Python 3.10, Path has its own reference to io.open
                wrap_attribute(owner, "open", self._open_file)
            call_after_import("torch.serialization", self._watch_torch_save)

    def record_loop_entry(self) -> None:
        """Record the files that the code before the first loop has written."""
        self._has_entered_loop = True
        signatures = self._stable_values.get_value(_SIGNATURES_KEY) if self._is_active else {}
        paths = self._rewritten_paths if self._is_active else self._list_files()
        new_signatures = {path: _get_signature(self._trial_path / path) for path in paths}
        self._stable_values.set_value(_SIGNATURES_KEY, signatures | new_signatures)

    def restore_files(self) -> None:
        """End the protection. The content is copied, because the trial may have the new file open or mapped."""
        self._is_active = False
        if self._backup_directory.exists():
            flush_open_files()
        for backup_path in [path for path in self._backup_directory.rglob("*") if path.is_file()]:
            path = self._trial_path / backup_path.relative_to(self._backup_directory)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(backup_path, path)
            backup_path.unlink()
        shutil.rmtree(self._backup_directory, ignore_errors=True)

    def discard_backups(self) -> None:
        """End the protection in an attempt that starts from the beginning."""
        if self._is_active:
            self._is_active = False
            shutil.rmtree(self._backup_directory, ignore_errors=True)

    def _watch_torch_save(self, _: Any) -> None:
        def create_writer(initialize: Callable[..., None], writer: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            self._protect_file(path)
            initialize(writer, path, *args, **kwargs)

        wrap_attribute(sys.modules["torch.serialization"]._open_zipfile_writer_file, "__init__", create_writer)

    def _open_file(self, open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode:
            self._protect_file(file)
        return open_file(file, mode, *args, **kwargs)

    def _protect_file(self, file: Any) -> None:
        if not self._is_active or os.getpid() != self._process_id or not isinstance(file, str | os.PathLike):
            return
        with suppress(ValueError, OSError):  # the file is outside the trial directory, or does not exist
            path = Path(file).resolve()
            relative_path = str(path.relative_to(self._trial_path))
            backup_path = self._backup_directory / relative_path
            if path.name.startswith(("hopt-", ".tmp-")) or backup_path.exists() or not path.is_file():
                return
            entry_signature = self._stable_values.get_value(_SIGNATURES_KEY).get(relative_path)
            is_unchanged = relative_path in self._rewritten_paths or entry_signature in (None, _get_signature(path))
            if is_unchanged and not self._has_entered_loop:
                self._rewritten_paths.add(relative_path)
            else:
                backup_path.parent.mkdir(parents=True, exist_ok=True)
                path.rename(backup_path)

    def _list_files(self) -> list[str]:
        paths = (os.path.join(directory, name) for directory, _, names in os.walk(self._trial_path) for name in names)
        return [os.path.relpath(path, self._trial_path) for path in paths]


def _get_signature(path: Path) -> list[int]:
    with suppress(OSError):
        status = path.stat()
        return [status.st_mtime_ns, status.st_size]
    return []
