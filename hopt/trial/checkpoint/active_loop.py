"""One running resumable loop, and the position that a checkpoint stores for it."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from hopt.trial.checkpoint.loop_consumer import LoopConsumer
from hopt.trial.checkpoint.program_state import LoopRoots, VariableTypes
from hopt.trial.snapshot import data_loaders
from hopt.trial.snapshot.classification import get_kind
from hopt.trial.snapshot.libraries import has_own_state_dict


class LoopEnd(NamedTuple):
    """How a loop ended. Checkpoints store the fields as a tuple, in this order."""

    location: str
    snapshot_name: str | None  # the name of the program's state at that time in the LoopEndStore, if it was kept
    exit_line: int | None  # the result of LoopConsumer.find_exit_line; 0 after the last item


@dataclass
class LoopPosition:
    """Checkpoints store the fields by name."""

    sibling_index: int  # the index among the loops in one iteration of the parent loop
    item_index: int = 0
    earlier_loop_ends: list[tuple[Any, ...]] = field(default_factory=list)  # a LoopEnd for each earlier sibling
    start_state: bytes | None = None  # the state of the iterable and of the RNGs before the iterator was created
    iteration_state: bytes | None = None  # a partial snapshot from the start of the current iteration
    own_state: Any = None  # the iterable's state_dict, if that determines its position
    should_skip_items: bool = True  # False if the snapshot restores the iterator
    enumerate_counts: list[int] = field(default_factory=list)


@dataclass(eq=False)
class ActiveLoop:
    position: LoopPosition
    consumer: LoopConsumer
    items: Any
    length: int | None
    framework_objects: dict[str, Any]
    holder: list[Any] = field(default_factory=list)  # contains the iterator, so that a restore can replace it
    item_holder: list[Any] = field(default_factory=lambda: [None])  # contains the current item
    entry_types: VariableTypes = field(default_factory=dict)
    inner_loop_ends: list[tuple[Any, ...]] = field(default_factory=list)  # of the current iteration
    inner_loop_count: int | None = None  # the maximum over the finished iterations; None if unknown
    zipped_iterators: list[Any] = field(default_factory=list)  # set only during a save or a restore

    def create_iterator(self) -> None:
        # Creating any other iterator, or its first fetch, may depend on state that changes during the loop.
        iterate_method = getattr(type(self.items), "__iter__", None)
        is_data_loader = getattr(iterate_method, "__module__", None) == "torch.utils.data.dataloader"
        if type(self.items) not in (range, list, tuple) and not is_data_loader:
            self.position.start_state = data_loaders.capture_start_state(self.items)
        self.holder.append(iter(self.items))

    def add_roots(self, roots: LoopRoots, depth: int, has_iterator: bool) -> None:
        """Add this loop's objects to ``roots``. Snapshots store the keys."""
        roots.objects |= self.framework_objects
        roots.replayed_objects[f"<items of loop {depth}>"] = self.items
        if self.holder and has_reliable_state_dict(self.items):
            roots.excluded_objects += self.holder
        elif self.holder and has_iterator:
            roots.replayed_objects[f"<iterator of loop {depth}>"] = self.holder
        roots.replayed_objects[f"<item of loop {depth}>"] = self.item_holder
        if self.zipped_iterators:
            roots.replayed_objects[f"<zipped iterators of loop {depth}>"] = self.zipped_iterators
        for index, generator in enumerate(self.consumer.list_user_generators()):
            roots.generator_frames[f"{generator.__name__} (generator {index} of loop {depth})"] = generator.gi_frame
            roots.excluded_objects.append(generator)


def get_length(items: Any) -> int | None:
    if type(items) is enumerate:
        items = items.__reduce__()[1][0]  # the wrapped iterator
    try:
        return len(items) if isinstance(items, Sized) else items.__length_hint__()
    except (TypeError, AttributeError):
        return None


def has_reliable_state_dict(items: Any) -> bool:
    """Whether the ``state_dict`` of ``items`` gives its position. That of a shuffled Hugging Face stream does not."""
    is_stateful_loader = type(items).__module__.startswith("torchdata.") and hasattr(items, "_dataset_kind")
    if is_stateful_loader:  # its state omits the workers' RNGs, so a map-style data set is replayed instead
        return bool(items._dataset_kind) and has_own_state_dict(items.dataset)
    return has_own_state_dict(items)


def is_loader_iterator(iterator: Any) -> bool:
    return get_kind(iterator) is data_loaders.LOADER_ITERATOR


def skip_items(iterator: Any, item_count: int) -> None:
    if is_loader_iterator(iterator):
        data_loaders.skip_batches(iterator, item_count)
    else:
        for _ in islice(iterator, item_count):
            pass
