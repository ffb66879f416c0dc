"""Discovery of studies in the file system."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from hopt.errors import HoptError
from hopt.store.study_directory import StudyDirectory
from hopt.util.files import list_versions

_MAX_SEARCH_DEPTH = 6


def find_study(path: str | Path) -> Path:
    """Return the study at ``path``, or the newest version under it."""
    directory = Path(os.path.realpath(os.path.expanduser(path)))
    versions = (directory / f"version_{version}" for version in reversed(list_versions(directory)))
    for candidate in (directory, *versions):
        if StudyDirectory(candidate).settings_path.is_file():
            return candidate
    raise HoptError(
        f"There is no study at {path}. Pass <log_path>/<job_name>, or one of its version_N directories; "
        "`hopt ls DIRECTORY` lists the studies under a directory."
    )


def find_studies(directory: Path) -> Iterator[Path]:
    """Yield every study under ``directory``, skipping hidden directories and virtual environments."""
    if not directory.is_dir():
        raise HoptError(f"There is no directory {directory}. Pass the log_path that the studies were launched with.")
    for parent, subdirectories, file_names in os.walk(directory):
        is_study = "study.json" in file_names and "events" in subdirectories
        if is_study:
            yield Path(parent)
        is_too_deep = len(Path(parent).relative_to(directory).parts) >= _MAX_SEARCH_DEPTH
        is_leaf = is_study or is_too_deep or "pyvenv.cfg" in file_names
        subdirectories[:] = [] if is_leaf else [name for name in subdirectories if not name.startswith(".")]
