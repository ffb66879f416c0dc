"""A snapshot of the user's code, taken at submission so that later edits do not affect queued trials.

The snapshot mirrors the originals' absolute paths. Source files and small configuration files are copied; every other
entry in their directories is a symbolic link to its original, so data is still found through ``__file__``.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hopt.errors import SettingError
from hopt.util.files import is_inside, list_directory, write_file_atomically

MAX_ENTRIES = 50_000
MAX_SNAPSHOT_BYTES = 500 * 2**20

_MANIFEST_NAME = "frozen.json"
_SOURCE_SUFFIXES = {".py", ".pyx", ".sh", ".bash", ".r", ".jl", ".lua", ".pl", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h"}
_CONFIG_SUFFIXES = {".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".jsonnet"}
_CONFIG_DIRECTORY_NAMES = {"conf", "config", "configs", "cfg", "cfgs"}
_MAX_CONFIG_BYTES = 2**18
# A directory with an entry that matches this pattern is a Python environment or contains studies.
_EXCLUSION_MARKER_PATTERN = re.compile(r"pyvenv\.cfg|conda-meta|\.used-\d+")
_MAX_ENTRIES_WITHOUT_CODE = 3000  # a directory tree with more non-code entries is treated as data
_LINKED_ANCESTOR_COUNT = 3
_MAX_ANCESTOR_ENTRIES = 300


class CodeSnapshot:
    """One code version. If ``directory`` does not exist (``freeze_code=False``), every path maps to itself."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        manifest_path = directory / _MANIFEST_NAME
        self.roots: list[str] = json.loads(manifest_path.read_bytes())["roots"] if manifest_path.exists() else []

    def map_path(self, original_path: str) -> str:
        """Return the snapshot's copy of ``original_path``, or ``original_path`` if it was not copied."""
        real_path = os.path.realpath(original_path)
        is_in_project = any(is_inside(real_path, root) for root in self.roots)
        if is_in_project and not is_inside(real_path, str(self.directory.parent)):
            snapshot_path = f"{self.directory}{real_path}"
            if os.path.realpath(snapshot_path) == snapshot_path and os.path.exists(snapshot_path):
                return snapshot_path
        return original_path


def find_project_root(directory: str) -> str:
    """Return the git checkout or Python project that contains ``directory``, or else ``directory`` itself."""
    start_directory = Path(directory).resolve()
    for markers in ((".git",), ("pyproject.toml", "setup.py", "setup.cfg")):
        for candidate in (start_directory, *start_directory.parents):
            if not _is_general_purpose_directory(str(candidate)) and any(
                (candidate / marker).exists() for marker in markers
            ):
                return str(candidate)
    return str(start_directory)


def create_snapshot(roots: Iterable[str], directory: Path) -> None:
    """Copy the code under ``roots`` into ``directory``.

    Nothing is written if the code exceeds ``MAX_ENTRIES`` or ``MAX_SNAPSHOT_BYTES``.
    """
    import shutil  # imported lazily, like tempfile, because `hopt status` needs neither

    real_roots = sorted({os.path.realpath(root) for root in roots if os.path.isdir(root)} - {"/"})
    plan = _SnapshotPlan()
    for root in real_roots:
        if root not in plan.directories:
            plan.add_root(root)
    for root in real_roots:
        plan.link_ancestors(root)
    directory.mkdir(parents=True, exist_ok=True)
    snapshot_mode = directory.stat().st_mode
    for path in sorted(plan.directories | {str(parent) for root in real_roots for parent in Path(root).parents[:-1]}):
        os.mkdir(f"{directory}{path}", os.stat(path).st_mode & snapshot_mode & 0o777 | 0o700)  # never widen permissions
    for path in plan.copied_files:
        shutil.copy(path, f"{directory}{path}")
    for path, target in plan.link_targets.items():
        is_in_snapshot = target in plan.copied_files or target in plan.directories
        with suppress(FileExistsError):  # the path is an ancestor of another root
            os.symlink(f"{directory}{target}" if is_in_snapshot else target, f"{directory}{path}")
    write_file_atomically(directory / _MANIFEST_NAME, json.dumps({"roots": real_roots}))


def _is_general_purpose_directory(directory: str) -> bool:
    """Whether ``directory`` is the root, home or temporary directory, each of which contains unrelated files."""
    import tempfile

    return directory in map(os.path.realpath, ("/", os.path.expanduser("~"), tempfile.gettempdir()))


class _SnapshotPlan:
    def __init__(self) -> None:
        self.directories: set[str] = set()
        self.copied_files: set[str] = set()
        self.link_targets: dict[str, str] = {}
        self._byte_count = 0
        self._non_code_entry_count = 0

    def add_root(self, root: str) -> None:
        self._scan_directory(root, depth=0, is_config_directory=False)

    def link_ancestors(self, root: str) -> None:
        for ancestor in list(Path(root).parents)[:_LINKED_ANCESTOR_COUNT]:
            with suppress(PermissionError):
                if len(entry_names := list_directory(ancestor)) <= _MAX_ANCESTOR_ENTRIES:
                    for path in (str(ancestor / name) for name in entry_names):
                        self.link_targets.setdefault(path, path)

    def _scan_directory(self, directory: str, depth: int, is_config_directory: bool) -> bool:
        """Add ``directory`` if it is a root or contains code, and return whether it contains code."""
        try:
            entries = list(os.scandir(directory))
        except OSError:
            return False
        if depth and any(_EXCLUSION_MARKER_PATTERN.fullmatch(entry.name) for entry in entries):
            return False
        code_suffixes = _SOURCE_SUFFIXES | _CONFIG_SUFFIXES if is_config_directory else _SOURCE_SUFFIXES
        has_code = any(_get_suffix(entry) in code_suffixes for entry in entries)
        self._non_code_entry_count = 0 if has_code else self._non_code_entry_count + len(entries)
        is_general_purpose_directory = depth == 0 and _is_general_purpose_directory(directory)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False) or entry.name.startswith((".", "__pycache__", "node_modules")):
                continue
            if has_code or depth == 0:
                self._non_code_entry_count = 0
            is_package_required = is_general_purpose_directory or self._non_code_entry_count > _MAX_ENTRIES_WITHOUT_CODE
            if not is_package_required or os.path.exists(f"{entry.path}/__init__.py"):
                is_config_subdirectory = is_config_directory or entry.name in _CONFIG_DIRECTORY_NAMES
                has_code |= self._scan_directory(entry.path, depth + 1, is_config_subdirectory)
        if has_code or depth == 0:
            self._add_directory(directory, entries)
        return has_code

    def _add_directory(self, directory: str, entries: list[os.DirEntry[str]]) -> None:
        self.directories.add(directory)
        for entry in entries:
            if entry.path in self.directories or entry.name == "__pycache__":
                continue
            if (size_bytes := _get_code_file_size(entry)) is None:
                self.link_targets[entry.path] = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            else:
                self.copied_files.add(entry.path)
                self._byte_count += size_bytes
        if len(self.copied_files) + len(self.link_targets) > MAX_ENTRIES or self._byte_count > MAX_SNAPSHOT_BYTES:
            raise SettingError(
                f"The project is too large for a code snapshot: at {directory} it exceeded {MAX_ENTRIES:,} files or "
                f"{MAX_SNAPSHOT_BYTES >> 20} MB. Keep data in directories that contain no code, or set freeze_code "
                "to False."
            )


def _get_suffix(entry: os.DirEntry[str]) -> str:
    return os.path.splitext(entry.name)[1].lower()


def _get_code_file_size(entry: os.DirEntry[str]) -> int | None:
    """Return the size of ``entry`` if it must be copied; None if it must be linked."""
    suffix = _get_suffix(entry)
    if not entry.is_file() or (suffix and suffix not in _SOURCE_SUFFIXES and suffix not in _CONFIG_SUFFIXES):
        return None
    try:
        stat = entry.stat()
    except FileNotFoundError:  # a temporary file of another process
        return None
    if not os.access(entry.path, os.R_OK) or (not suffix and not stat.st_mode & 0o100):
        return None
    return stat.st_size if suffix in _SOURCE_SUFFIXES or stat.st_size <= _MAX_CONFIG_BYTES else None
