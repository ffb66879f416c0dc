"""Keeps the program's state at the end of each finished loop, because a replay runs the code after that loop again."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hopt.store.trial_directory import STABLE_VALUES_NAME
from hopt.trial.checkpoint import checkpoint_content, tracked_state
from hopt.trial.context import AttemptContext
from hopt.trial.snapshot.nodes import Snapshot
from hopt.util.files import open_synced_file

_FREE_TIME_S = 0.5
_MAX_TIME_FRACTION = 0.02
FREE_LOOP_COUNT = 20  # enough for two phases in each of ten folds
_MAX_STORED_BYTES = 10 << 30
_MAX_PENDING_BYTES = 64 << 20


class TimeBudget:
    """Limits the CPU time of the snapshots that only a replay needs to a fraction of the attempt's duration."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._spent_s = self._last_cost_s = 0.0

    def has_time(self) -> bool:
        allowed_s = _FREE_TIME_S + _MAX_TIME_FRACTION * (time.monotonic() - self._started_at)
        return self._spent_s + self._last_cost_s <= allowed_s

    @contextmanager
    def measure_cost(self) -> Iterator[None]:
        started_at = time.thread_time()
        yield
        self._last_cost_s = time.thread_time() - started_at
        self._spent_s += self._last_cost_s


class LoopEndStore:
    """A snapshot stays in memory until a checkpoint refers to it. Most trials end without needing it."""

    def __init__(self, context: AttemptContext) -> None:
        self._context, self._rank = context, context.rank_and_world_size[0]
        self.time_budget = TimeBudget()
        self._pending_contents: dict[str, dict[str, Any]] = {}
        self._pending_bytes = self._top_level_bytes = self._snapshot_count = 0
        self._referenced_names: deque[set[str]] = deque(maxlen=2)  # of each checkpoint that may still exist

    def has_capacity(self, is_top_level: bool, sibling_index: int) -> bool:
        if is_top_level and sibling_index < FREE_LOOP_COUNT:
            return True
        return self.time_budget.has_time() and (not is_top_level or self._top_level_bytes < _MAX_STORED_BYTES)

    def add_snapshot(self, snapshot: Snapshot, is_top_level: bool) -> str:
        """Copy ``snapshot``, and return its name."""
        name = f"{self._context.spec.attempt_index}-{self._snapshot_count}"
        self._snapshot_count += 1
        size_bytes = len(snapshot.graph) + sum(map(len, snapshot.buffers))
        self._top_level_bytes += size_bytes if is_top_level else 0
        if self._pending_bytes > _MAX_PENDING_BYTES:
            self._write_pending_snapshots()
        content = checkpoint_content.encode_snapshot(snapshot, {})
        if checkpoint_content.fits_in_memory(size_bytes, self._context.settings.trials_per_job):
            self._pending_contents[name] = tracked_state.copy_to_cpu(content)
            self._pending_bytes += size_bytes
        else:
            self._write_snapshot(name, content)
        return name

    def discard_snapshots(self, names: Iterable[str | None]) -> None:
        for name in filter(None, names):
            if self._pending_contents.pop(name, None) is None and not any(
                name in used for used in self._referenced_names
            ):
                self._context.trial_directory.remove_replay_files(self._rank, lambda other, name=name: other == name)  # type: ignore[misc]
        self._pending_bytes = self._pending_bytes if self._pending_contents else 0

    def register_checkpoint(self, names: set[str]) -> None:
        """Write the snapshots ``names``, to which a checkpoint refers, and delete those that none refers to."""
        self._write_pending_snapshots()
        is_first = not self._referenced_names  # the previous attempt's checkpoints may refer to any file
        kept_names = names.union([STABLE_VALUES_NAME], *self._referenced_names)
        self._referenced_names.append(names)
        if not is_first:
            self._context.trial_directory.remove_replay_files(self._rank, lambda name: name not in kept_names)

    def load_snapshot(self, name: str) -> Snapshot | None:
        with suppress(FileNotFoundError):
            path = self._context.trial_directory.get_replay_path(name, self._rank)
            return checkpoint_content.decode_snapshot(checkpoint_content.read_content(path))
        return None

    def _write_pending_snapshots(self) -> None:
        for name in list(self._pending_contents):
            self._write_snapshot(name, self._pending_contents[name])
            del self._pending_contents[name]
        self._pending_bytes = 0

    def _write_snapshot(self, name: str, content: dict[str, Any]) -> None:
        with open_synced_file(self._context.trial_directory.get_replay_path(name, self._rank)) as file:
            checkpoint_content.write_content(content, file)
