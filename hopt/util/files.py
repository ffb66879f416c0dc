"""File operations that are safe on a shared file system."""

from __future__ import annotations

import gc
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

BOOT_PATH = Path(__file__).resolve().parents[1] / "boot.py"  # queued job scripts contain this path
VERSION_PREFIX = "version_"
_BUFFERED_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def make_temporary_path(directory: str | Path) -> str:
    """Return an unused path in ``directory``. Some file systems neither link nor rename across directories."""
    return f"{directory}/.tmp-{os.urandom(8).hex()}"


@contextmanager
def open_synced_file(path: str | Path) -> Iterator[BinaryIO]:
    """Create ``path``, sync it to disk when the ``with`` block ends, and delete it if the block raises."""
    try:
        with open(path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        remove_file(path)
        raise


def write_file_atomically(path: str | Path, content: str | bytes) -> None:
    """Replace the file at ``path`` with ``content``, so that a reader never sees a partial write."""
    temporary_path = make_temporary_path(os.path.dirname(os.path.abspath(path)))
    with open_synced_file(temporary_path) as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
    try:
        os.replace(temporary_path, path)
    except OSError:
        remove_file(temporary_path)
        raise


def flush_open_files() -> None:
    """Flush every buffered file of this process, except those that ``gc.freeze`` has hidden."""
    for python_object in gc.get_objects():
        if type(python_object) in _BUFFERED_FILE_TYPES:
            with suppress(Exception):
                python_object.flush()


def remove_file(path: str | Path) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def list_directory(directory: str | Path) -> list[str]:
    """Return the entry names in ``directory``; an empty list if it does not exist."""
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_last_lines(path: str | Path, line_count: int, max_bytes: int = 16_384) -> list[str]:
    """Return the last ``line_count`` non-blank lines in the final ``max_bytes`` of ``path``; [] if it is unreadable."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
            text = file.read(max_bytes).decode(errors="replace")
    except OSError:
        return []
    return [line for line in text.splitlines() if line.strip()][-line_count:]


def is_inside(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def list_versions(directory: str | Path, prefix: str = VERSION_PREFIX) -> list[int]:
    """Return the N of each entry ``<prefix>N`` in ``directory``, in ascending order."""
    pattern = re.compile(f"{re.escape(prefix)}([0-9]+)")
    return sorted(int(match[1]) for name in list_directory(directory) if (match := pattern.fullmatch(name)))


def create_version_directory(parent: Path, min_version: int = 0, prefix: str = VERSION_PREFIX) -> int:
    """Create the next ``<prefix>N`` in ``parent`` and return N, which is at least ``min_version``.

    mkdir is atomic, so concurrent callers get distinct versions.
    """
    parent.mkdir(parents=True, exist_ok=True)
    version = max(min_version, max(list_versions(parent, prefix), default=-1) + 1)
    while True:
        try:
            (parent / f"{prefix}{version}").mkdir()
        except FileExistsError:
            version += 1
        else:
            return version
