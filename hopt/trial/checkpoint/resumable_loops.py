"""Runs resumable loops: their safe points, and the records from which a later attempt replays them."""

from __future__ import annotations

import os
import signal
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from hopt.errors import HoptError
from hopt.trial.checkpoint import model_weights
from hopt.trial.checkpoint.active_loop import (
    ActiveLoop,
    LoopEnd,
    LoopPosition,
    get_length,
    has_reliable_state_dict,
    is_loader_iterator,
)
from hopt.trial.checkpoint.checkpointer import Checkpointer, LoopCheckpoint
from hopt.trial.checkpoint.format1_replay import STORED_LOOPS_KEY, Format1Replay
from hopt.trial.checkpoint.loop_consumer import LoopConsumer
from hopt.trial.checkpoint.loop_end_store import FREE_LOOP_COUNT, LoopEndStore, TimeBudget
from hopt.trial.checkpoint.loop_replay import POSITIONS_KEY, LoopReplay, describe_loop_end
from hopt.trial.checkpoint.program_state import LoopRoots, describe_variables
from hopt.trial.checkpoint.resume_check import CHECK_VARIABLE, ResumeCheck
from hopt.trial.checkpoint.stable_values import StableValues
from hopt.trial.checkpoint.unrestorable_state import UnrestorableState, find_unrestorable_state
from hopt.trial.context import AttemptContext
from hopt.trial.snapshot.graph_capture import GraphCapture
from hopt.trial.snapshot.iterator_kinds import is_builtin_iterator, list_source_iterators
from hopt.trial.snapshot.kind import Priority

T = TypeVar("T")
_END: Any = object()


class ResumableItems(Generic[T]):
    """The result of ``trial.resumable``. Each ``for`` statement gets its own generator, which a ``break`` closes."""

    def __init__(
        self,
        loops: ResumableLoops,
        items: Iterable[T],
        is_direct: bool,
        framework_objects: dict[str, Any] | None = None,
    ) -> None:
        self._loops, self.items, self.is_direct = loops, items, is_direct
        self.framework_objects = framework_objects or {}
        self._manual_generator: Generator[T, None, None] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._manual_generator or self._loops.create_generator(self, is_manual=False)

    def __next__(self) -> T:
        self._manual_generator = self._manual_generator or self._loops.create_generator(self, is_manual=True)
        return next(self._manual_generator)

    def close(self) -> None:
        if self._manual_generator:
            self._manual_generator.close()

    def __len__(self) -> int:
        if (length := get_length(self.items)) is None:
            raise TypeError(f"The {type(self.items).__name__} in trial.resumable has no len().")
        return length

    def __bool__(self) -> bool:
        return True


class ResumableLoops:
    def __init__(self, context: AttemptContext, checkpointer: Checkpointer, stable_values: StableValues) -> None:
        self._stable_values = stable_values
        self._checkpointer, self._client = checkpointer, context.runner_client
        self._program_state = checkpointer.program_state
        checkpointer.register_loops()
        self._end_store = LoopEndStore(context)
        # One budget for each depth, because an inner loop's frequent snapshots would exhaust a shared budget.
        self._iteration_budgets: defaultdict[int, TimeBudget] = defaultdict(TimeBudget)
        self._loop_stack: list[ActiveLoop] = []
        self._top_level_ends: list[tuple[Any, ...]] = []
        self._inner_loop_counts: dict[str, int] = {}  # by the location of the enclosing loop
        is_checked = CHECK_VARIABLE in os.environ
        self._resume_check = ResumeCheck(context.trial_directory.path, self._client) if is_checked else None
        self._replay: LoopReplay | Format1Replay | None = None
        if POSITIONS_KEY in (metadata := checkpointer.load_metadata()):
            self._replay = LoopReplay(checkpointer, self._end_store, self._get_roots)
        elif metadata.get(STORED_LOOPS_KEY):
            self._replay = Format1Replay(checkpointer)
        if not isinstance(self._replay, LoopReplay):
            checkpointer.file_protection.discard_backups()
        checkpointer.file_protection.record_loop_entry()

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    @property
    def is_inside_loop(self) -> bool:
        return bool(self._loop_stack)

    def get_progress(self) -> float | None:
        """Return the fraction of the first outermost loop that is complete after the innermost loop's current item."""
        if not self._loop_stack or not self._loop_stack[0].length or self._loop_stack[0].position.sibling_index:
            return None
        fraction = 1.0
        for loop in reversed(self._loop_stack):
            fraction = (loop.position.item_index + fraction) / loop.length if loop.length else 0.0
        return fraction

    def describe_position(self) -> list[int]:
        """Return a value that identifies the code between the last loop event and the next one, in every attempt."""
        indexes = [
            index for loop in self._loop_stack for index in (loop.position.sibling_index, loop.position.item_index)
        ]
        return [*indexes, len(self._loop_stack[-1].inner_loop_ends if self._loop_stack else self._top_level_ends)]

    def validate_replay_finished(self) -> None:
        if self._replay:
            raise HoptError(
                "The resumed trial did not reach the loop in which it paused. Resumable loops must run in the same "
                "order in every attempt, and must not start from a tracked counter."
            )

    # Running a loop

    def create_generator(self, source: ResumableItems[T], is_manual: bool) -> Generator[T, None, None]:
        references: list[weakref.ref[Any]] = [weakref.ref(source)]
        generator = self._iterate_items(source, references, is_manual)
        references.append(weakref.ref(generator))
        return generator

    def _iterate_items(
        self, source: ResumableItems[T], references: list[weakref.ref[Any]], is_manual: bool
    ) -> Generator[T, None, None]:
        """``references`` are weak references to ``source`` and to this generator."""
        consumer = LoopConsumer(sys._getframe(1 + is_manual), references[1](), source.is_direct, is_manual)
        sibling_ends = self._loop_stack[-1].inner_loop_ends if self._loop_stack else self._top_level_ends
        position = LoopPosition(len(sibling_ends), earlier_loop_ends=sibling_ends)
        loop = ActiveLoop(position, consumer, source.items, get_length(source.items), source.framework_objects)
        loop.inner_loop_count = 0 if source.framework_objects else self._inner_loop_counts.get(consumer.location)
        del source
        self._loop_stack.append(loop)
        depth, end = len(self._loop_stack), LoopEnd(consumer.location, None, None)
        try:
            self._program_state.record_baseline(self._get_roots())
            if depth == 1 and position.sibling_index:
                is_replay_exact = position.sibling_index <= FREE_LOOP_COUNT
                self._program_state.record_recreated_data(self._get_roots() if is_replay_exact else None)
            loop.entry_types = describe_variables(self._get_roots().generator_frames)
            saved_position = self._replay.positions[depth - 1] if self._replay else None
            if self._replay and saved_position and position.sibling_index < saved_position.sibling_index:
                end = LoopEnd(*saved_position.earlier_loop_ends[position.sibling_index])
                yield from self._replay.skip_finished_loop(loop, depth)
                return
            try:
                yield from self._run_loop(loop, depth)
            except GeneratorExit:
                end = self._record_end(loop, is_exhausted=False)
                raise
            end = self._record_end(loop, is_exhausted=True)
        finally:
            if loop in self._loop_stack:
                del self._loop_stack[depth - 1 :]
                sibling_ends.append(tuple(end))
            self._discard_inner_loop_ends(loop)
            if loop.holder and (live_source := references[0]()):
                live_source.items = loop.holder[0]  # like any iterator, it continues if it is iterated again

    def _run_loop(self, loop: ActiveLoop, depth: int) -> Iterator[Any]:
        checkpointer = self._checkpointer
        if replay := self._replay:
            replay.resume_loop(loop, depth)
            self._replay = replay if depth < len(replay.positions) else None
            if self._replay:
                yield replay.fetch_current_item(loop)
                self._finish_iteration(loop, depth)
        else:
            loop.create_iterator()
        del replay
        reset_sigchld_handler()
        position, holder, item_holder = loop.position, loop.holder, loop.item_holder
        while True:
            item_holder[0] = None
            if self._resume_check:
                self._record_checked_state()
            # After the last item, the enclosing loop's safe point follows.
            if checkpointer.is_decision_due() and position.item_index != loop.length:
                checkpointer.run_loop_safe_point(self._prepare_checkpoint, depth)
            if (item := self._fetch_item(loop, holder[0])) is _END:
                return
            if loop.inner_loop_count != 0:
                self._record_iteration_state(loop, depth)
            item_holder[0] = item
            del item
            yield item_holder[0]
            self._finish_iteration(loop, depth)

    def _fetch_item(self, loop: ActiveLoop, iterator: Iterator[Any]) -> Any:
        try:
            return next(iterator, _END)
        except Exception:
            # Slurm's signal kills spawned loader workers. A fetch is between steps, so the state can be saved.
            is_restorable = all(map(is_loader_iterator, list_source_iterators(iterator)))
            if is_restorable and self._client.wait_for_stop_request(timeout_s=1):
                self._checkpointer.run_loop_safe_point(self._prepare_checkpoint, len(self._loop_stack))
            raise

    def _finish_iteration(self, loop: ActiveLoop, depth: int) -> None:
        if self._replay or len(self._loop_stack) != depth:
            self.validate_replay_finished()
            if loop not in self._loop_stack:
                raise HoptError(
                    "Two resumable loops are interleaved instead of nested. Write trial.resumable(zip(a, b))."
                )
            del self._loop_stack[depth:]  # inner loops that were abandoned while their generators are still referenced
        if loop.inner_loop_ends or loop.inner_loop_count != 0:
            loop.inner_loop_count = max(loop.inner_loop_count or 0, len(loop.inner_loop_ends))
            self._inner_loop_counts[loop.consumer.location] = loop.inner_loop_count
            loop.position.iteration_state = None
            self._discard_inner_loop_ends(loop)
            self._program_state.release_replaced_variables()
        loop.position.item_index += 1
        self._checkpointer.complete_step()
        if self._resume_check:
            self._resume_check.count_step()

    def _record_checked_state(self) -> None:
        assert self._resume_check
        with self._program_state.capture_state(self._get_roots()) as capture:
            self._resume_check.record_state(capture)

    def _get_roots(self, has_iterators: bool = True) -> LoopRoots:
        roots = LoopRoots()
        for depth, loop in enumerate(self._loop_stack, start=1):
            loop.add_roots(roots, depth, has_iterators)
        return roots

    # Records for a replay

    def _record_iteration_state(self, loop: ActiveLoop, depth: int) -> None:
        if (budget := self._iteration_budgets[depth]).has_time():
            with self._warn_of_failure(), budget.measure_cost():
                loop.position.iteration_state = self._program_state.capture_partial_state(
                    self._get_roots(has_iterators=False)
                )

    def _record_end(self, loop: ActiveLoop, is_exhausted: bool) -> LoopEnd:
        consumer, depth = loop.consumer, len(self._loop_stack)
        if self._client.outcome or self._replay or loop not in self._loop_stack[-1:] or not consumer.is_running():
            return LoopEnd(consumer.location, None, None)
        end = LoopEnd(consumer.location, None, 0 if is_exhausted else consumer.find_exit_line())
        sibling_index = loop.position.sibling_index
        sibling_count = self._loop_stack[-2].inner_loop_count if depth > 1 else None
        is_last_sibling = sibling_count == sibling_index + 1 and depth > 1
        if is_last_sibling or not self._end_store.has_capacity(depth == 1, sibling_index):
            return end
        roots = self._get_roots(has_iterators=False)
        roots.has_dead_variables = not end.exit_line  # a replay evaluates the `return` statement again
        budget = self._end_store.time_budget
        with self._warn_of_failure(), budget.measure_cost(), self._program_state.capture_state(roots) as capture:
            if depth == 1:
                self._checkpointer.named_objects.set_trained_models(model_weights.find_trained_models(capture))
            end = end._replace(snapshot_name=self._end_store.add_snapshot(capture.build_snapshot(), depth == 1))
        return end

    @contextmanager
    def _warn_of_failure(self) -> Iterator[None]:
        """A missing record only makes later safe points unrestorable, so its failure must not fail the trial."""
        try:
            yield
        except Exception as error:
            self._client.send_warning("replay", f"The state for resuming after a loop could not be kept: {error!r}")

    def _discard_inner_loop_ends(self, loop: ActiveLoop) -> None:
        self._end_store.discard_snapshots(LoopEnd(*end).snapshot_name for end in loop.inner_loop_ends)
        loop.inner_loop_ends = []

    # Checkpoints

    @contextmanager
    def _prepare_checkpoint(self) -> Iterator[LoopCheckpoint]:
        states: list[UnrestorableState] = []
        positions, snapshot_names = [], set()
        for loop in self._loop_stack:
            wrappers, is_innermost = loop.consumer.find_wrappers(), loop is self._loop_stack[-1]
            # An enclosing loop has fetched its current item, and a replay fetches that item again.
            counts = [counter.__reduce__()[1][1] - (not is_innermost) for counter in wrappers.counters]
            positions.append(replace(loop.position, enumerate_counts=counts, own_state=None))
            loop.zipped_iterators = wrappers.zipped_iterators
            if not wrappers.is_restorable:
                states.append(UnrestorableState(f"<the expression around the loop at {loop.consumer.location}>", True))
            if not (is_innermost or loop.position.iteration_state):
                states.append(UnrestorableState(f"<the state at the top of the loop at {loop.consumer.location}>"))
            for end in map(LoopEnd._make, loop.position.earlier_loop_ends):
                snapshot_names |= {end.snapshot_name} if end.snapshot_name else set()
                if not end.snapshot_name or end.exit_line is None:
                    states.append(UnrestorableState(describe_loop_end(end)))
        if has_reliable_state_dict(items := self._loop_stack[-1].items):
            positions[-1].own_state = items.state_dict()
        with self._program_state.capture_state(self._get_roots()) as capture:
            for loop, position in zip(self._loop_stack, positions, strict=True):
                loop.zipped_iterators = []
                position.should_skip_items = position.own_state is None and _needs_skipping(loop, capture)
            positions[-1].iteration_state = None
            yield LoopCheckpoint(
                capture,
                {POSITIONS_KEY: list(map(vars, positions))},
                states + find_unrestorable_state(capture, self._loop_stack[-1].entry_types),
                partial(self._write_replay_files, snapshot_names),
            )

    def _write_replay_files(self, snapshot_names: set[str]) -> None:
        self._stable_values.write_values()
        self._end_store.register_checkpoint(snapshot_names)


def _needs_skipping(loop: ActiveLoop, capture: GraphCapture) -> bool:
    """Whether only a replay can position the iterator of ``loop``. A snapshot restores most iterators."""

    def is_restored(iterator: Any) -> bool:
        visit = capture.visits.get(id(iterator))
        is_live_variable = visit and visit.priority is Priority.REQUIRED and not is_builtin_iterator(iterator)
        return bool(is_loader_iterator(iterator) or is_live_variable)

    return not all(map(is_restored, list_source_iterators(loop.holder[0])))


def reset_sigchld_handler() -> None:
    """Remove torch's SIGCHLD handler, so that a loader worker's exit raises at the next fetch and not mid-step."""
    handler = signal.getsignal(signal.SIGCHLD)
    is_torch_handler = getattr(handler, "__module__", "").startswith("torch.utils.data")
    if is_torch_handler and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
