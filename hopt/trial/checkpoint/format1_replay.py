"""Resumes the loops of a checkpoint that has no snapshot: one with only tracked objects and RNG states."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hopt.trial.checkpoint.active_loop import ActiveLoop, LoopPosition, skip_items
from hopt.trial.checkpoint.checkpointer import Checkpointer
from hopt.trial.checkpoint.rng_state import find_rngs
from hopt.trial.snapshot.frames import read_variables

STORED_LOOPS_KEY = "loops"


class Format1Replay:
    """Has the methods of ``LoopReplay``. The RNGs are registered under the names that the checkpoint stores."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer, self._rng_manager = checkpointer, checkpointer.rng_manager
        self._stored_loops = checkpointer.load_metadata()[STORED_LOOPS_KEY]
        self.positions = [
            LoopPosition(stored["ordinal"], stored["index"], [("an earlier loop", None, 0)] * stored["ordinal"])
            for stored in self._stored_loops
        ]

    def skip_finished_loop(self, loop: ActiveLoop, depth: int) -> Iterator[Any]:
        self._register_variable_rngs(loop, depth)
        self._rng_manager.restore_states(self._stored_loops[depth - 1]["approached"])
        yield from ()

    def resume_loop(self, loop: ActiveLoop, depth: int) -> None:
        stored_loop, loop.position = self._stored_loops[depth - 1], self.positions[depth - 1]
        self._register_variable_rngs(loop, depth)
        self._rng_manager.register_rngs(
            {f"loop {depth}{path}": rng for path, rng in find_rngs({"": loop.items}).items()}
        )
        self._rng_manager.restore_states(stored_loop["started"])
        if stored_loop["loader"] is not None:
            loop.items.load_state_dict(stored_loop["loader"])
        loop.create_iterator()
        if stored_loop["loader"] is None:
            skip_items(loop.holder[0], loop.position.item_index)
        if depth == len(self.positions):
            self._checkpointer.restore_tracked_objects()
            self._checkpointer.finish_replay([])
        self._rng_manager.restore_states(stored_loop["entered"])

    def fetch_current_item(self, loop: ActiveLoop) -> Any:
        return next(loop.holder[0])

    def _register_variable_rngs(self, loop: ActiveLoop, depth: int) -> None:
        if depth == 1:
            frame = loop.consumer.frame
            self._rng_manager.register_rngs(find_rngs({**frame.f_globals, **read_variables(frame)}))
