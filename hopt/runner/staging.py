"""Extracts a study's archives onto the local disk of each node."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from hopt.protocol.rank_info import RankInfo
from hopt.store.settings import StudySettings

_LOCK_TIMEOUT_S = 3600


def stage_archives(settings: StudySettings, rank_info: RankInfo) -> Path | None:
    """Extract the archives once for each node, and set ``HOPT_STAGE``. Return the directory; None without archives."""
    if not settings.runtime.staged_archives:
        return None
    parent_directory = os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()
    allocation_id = f"{os.environ.get('SLURM_JOB_ID', os.getppid())}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    directory = Path(parent_directory, f"hopt-{settings.id}-{allocation_id}-{rank_info.node}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.stat().st_uid != os.getuid():
        raise PermissionError(f"The staging directory {directory} belongs to another user.")
    from filelock import FileLock

    with FileLock(directory / ".lock", timeout=_LOCK_TIMEOUT_S):
        if not (directory / ".unpacked").exists():
            for archive_path in settings.runtime.staged_archives:
                _extract_archive(archive_path, directory)
            (directory / ".unpacked").touch()
    os.environ["HOPT_STAGE"] = str(directory)
    return directory


def remove_staged_archives(directory: Path | None, rank_info: RankInfo) -> None:
    if directory and rank_info.local_rank == 0:
        shutil.rmtree(directory, ignore_errors=True)


def _extract_archive(archive_path: str, directory: Path) -> None:
    import tarfile
    import zipfile

    if not archive_path.lower().endswith(".zip"):
        with tarfile.open(archive_path) as tar_archive:
            # This filter preserves an environment's symbolic links, and rejects paths outside the directory.
            tar_archive.extractall(directory, filter="tar")
        return
    with zipfile.ZipFile(archive_path) as zip_archive:
        for member in zip_archive.infolist():
            path = zip_archive.extract(member, directory)
            if member.external_attr >> 16 & 0o100:  # zipfile does not restore the executable bit
                os.chmod(path, 0o755)
