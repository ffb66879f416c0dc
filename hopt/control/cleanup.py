"""Frees a study's disk space."""

from __future__ import annotations

from hopt.scheduling.retention import select_checkpoints_to_delete
from hopt.store.store import Store
from hopt.util.validation import parse_int


def delete_checkpoints(store: Store, keep_count: int, is_dry_run: bool) -> dict[int, int]:
    """Delete the checkpoints of finished trials outside the best ``keep_count``. Return the bytes freed, by trial."""
    state, keep_count = store.refresh(), parse_int("keep", keep_count)
    if not state.has_checkpoints:
        return {}
    freed_bytes_by_trial = {}
    for trial_number in select_checkpoints_to_delete(state, range(len(state.trials)), keep_count):
        directory = store.get_trial_directory(trial_number)
        if checkpoint_files := directory.list_checkpoint_files():
            paths = [path for file in checkpoint_files for path in (file.path, *file.path.rglob("*"))]
            freed_bytes_by_trial[trial_number] = sum(path.stat().st_size for path in paths if path.is_file())
            if not is_dry_run:
                directory.remove_checkpoints()
    return freed_bytes_by_trial
