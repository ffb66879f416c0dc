"""Brings a resumed attempt to the position of its checkpoint.

The attempt runs the code between the loops again. That code sees the state that it saw originally, as far as that was
kept. The checkpoint's state then replaces whatever it has changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from hopt.trial.checkpoint.active_loop import ActiveLoop, LoopEnd, LoopPosition, skip_items
from hopt.trial.checkpoint.checkpointer import UNRESTORABLE_KEY, Checkpointer
from hopt.trial.checkpoint.loop_end_store import LoopEndStore
from hopt.trial.checkpoint.program_state import LoopRoots
from hopt.trial.snapshot.data_loaders import restore_start_state
from hopt.trial.snapshot.iterator_kinds import set_enumerate_count
from hopt.trial.snapshot.nodes import Snapshot

POSITIONS_KEY = "loop_positions"


class LoopReplay:
    def __init__(
        self, checkpointer: Checkpointer, end_store: LoopEndStore, get_roots: Callable[..., LoopRoots]
    ) -> None:
        self._checkpointer, self._end_store, self._get_roots = checkpointer, end_store, get_roots
        self._program_state, metadata = checkpointer.program_state, checkpointer.load_metadata()
        self.positions = [LoopPosition(**fields) for fields in metadata[POSITIONS_KEY]]
        self._unrestored_paths: list[str] = list(metadata[UNRESTORABLE_KEY])
        self._snapshot = checkpointer.load_snapshot()
        self._is_approximating = False

    def skip_finished_loop(self, loop: ActiveLoop, depth: int) -> Iterator[Any]:
        """Leave ``loop`` as it was left originally. One item is yielded to reach a ``return`` statement in its body."""
        end = LoopEnd(*self.positions[depth - 1].earlier_loop_ends[loop.position.sibling_index])

        def restore_end_state() -> None:
            snapshot = self._end_store.load_snapshot(end.snapshot_name) if end.snapshot_name else None
            if snapshot or not self._is_approximating:
                self._program_state.restore_state(snapshot or self._snapshot, self._get_roots(has_iterators=False))
            self._is_approximating = not snapshot
            if end.snapshot_name and not snapshot:
                self._unrestored_paths.append(describe_loop_end(end))

        if end.exit_line:
            for item in loop.items:
                loop.consumer.jump_to_line(end.exit_line, restore_end_state)
                yield item
                return
        restore_end_state()

    def resume_loop(self, loop: ActiveLoop, depth: int) -> None:
        """Create the iterator of ``loop`` at its saved position, and restore the state for the following code."""
        position = loop.position = self.positions[depth - 1]
        if position.should_skip_items:
            self._program_state.restore_state(self._snapshot, self._get_roots(has_iterators=False))
        if position.start_state:
            restore_start_state(loop.items, position.start_state)
        if position.own_state is not None:
            loop.items.load_state_dict(position.own_state)
        loop.holder.append(iter(loop.items))
        if position.should_skip_items:
            skip_items(loop.holder[0], position.item_index)
        wrappers = loop.consumer.find_wrappers()
        for counter, count in zip(wrappers.counters, position.enumerate_counts, strict=False):
            set_enumerate_count(counter, count)
        for iterator in wrappers.zipped_iterators:
            skip_items(iterator, position.item_index)
        loop.zipped_iterators = wrappers.zipped_iterators
        if depth == len(self.positions):
            self._checkpointer.file_protection.restore_files()
            self._program_state.restore_state(
                self._snapshot, self._get_roots(), self._checkpointer.report_unrestored_paths
            )
            self._checkpointer.finish_replay(self._unrestored_paths)
        loop.zipped_iterators = []

    def fetch_current_item(self, loop: ActiveLoop) -> Any:
        """Return the current item of ``loop``, which encloses the paused loop, with the state of its iteration."""
        fetched_items = list(islice(loop.holder[0], int(loop.position.should_skip_items)))
        self._program_state.restore_state(self._snapshot, self._get_roots(has_iterators=False))
        item = fetched_items[0] if fetched_items else loop.item_holder[0]
        if loop.position.iteration_state:
            self._program_state.restore_state(
                Snapshot(loop.position.iteration_state, []), self._get_roots(has_iterators=False)
            )
        self._is_approximating, loop.item_holder[0] = False, item
        return item


def describe_loop_end(end: LoopEnd) -> str:
    return f"<the state after the loop at {end.location}>"
