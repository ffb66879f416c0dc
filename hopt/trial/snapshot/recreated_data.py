"""Large data that the trial loads between two outermost loops, such as one fold's examples.

A replay loads it again, so a snapshot identifies it by its digest for as long as it is unchanged.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from hopt.trial.snapshot.array_kinds import BufferKind
from hopt.trial.snapshot.graph_walk import Visit

_MIN_BUFFER_BYTES = 16 << 20
_MIN_ITEM_COUNT = 100_000


class RecreatedData:
    def __init__(self, new_visits: Iterable[Visit] = ()) -> None:
        self._entries: dict[int, tuple[Callable[[], Any], Any]] = {}  # by id: a reference, and the digest
        for visit in new_visits:
            kind, value = visit.kind, visit.value
            if isinstance(kind, BufferKind) and kind.get_size(value) >= _MIN_BUFFER_BYTES:
                self._entries[id(value)] = weakref.ref(value), kind.get_digest(value)
            elif visit.digest and len(value) >= _MIN_ITEM_COUNT:
                self._entries[id(value)] = _create_strong_reference(value), visit.digest

    def get_digest(self, value: Any) -> Any:
        """Return the digest that ``value`` had at the loop's entry; None if it is not recreated data."""
        reference, digest = self._entries.get(id(value), (None, None))
        return digest if reference and reference() is value else None

    def list_objects(self, digest: Any) -> list[Any]:
        objects = [reference() for reference, other_digest in self._entries.values() if other_digest == digest]
        return [value for value in objects if value is not None]


def _create_strong_reference(value: Any) -> Callable[[], Any]:
    return lambda: value
