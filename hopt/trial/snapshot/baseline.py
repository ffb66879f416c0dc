"""The object graph at the entry of the first resumable loop. Every attempt recreates it, so it is never saved."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from hopt.trial.snapshot import frames
from hopt.trial.snapshot.array_kinds import BufferKind, get_address
from hopt.trial.snapshot.graph_walk import GraphWalk, Roots, Visit
from hopt.trial.snapshot.kind import MISSING, UNSAVABLE, Kind, State
from hopt.trial.snapshot.libraries import get_type_name
from hopt.trial.snapshot.object_kinds import SEQUENCE_KIND_NAMES
from hopt.trial.snapshot.recreated_data import RecreatedData

_OWN_REFERENCE_COUNT = 2  # the record's reference, and the argument of sys.getrefcount


class Record:
    """One object of the baseline. The object is referenced weakly if possible, so that the trial can free it."""

    __slots__ = (
        "digest",
        "edges",
        "is_changed",
        "is_tracked",
        "kind",
        "layout",
        "length",
        "reference",
        "state",
        "type_name",
        "value",
    )

    def __init__(self, visit: Visit, is_tracked: bool) -> None:
        value = visit.value
        self.kind, self.type_name, self.digest = visit.kind, sys.intern(get_type_name(type(value))), visit.digest
        self.layout = self.kind.get_layout(value)
        self.length = len(visit.state) if self.kind.name in SEQUENCE_KIND_NAMES else None
        self.state: State = {}  # each child that is not an atom is replaced by its record
        self.edges: list[tuple[Record | None, Any]] = []  # (parent, key); the parent of a root is None
        # A tracked object is already restored when the loop is entered, so its content is always saved.
        self.is_changed = self.is_tracked = is_tracked
        self.value: Any = MISSING
        self.reference: _RecordReference | None = None
        if type(value).__weakrefoffset__ and self.kind.is_mutable:
            self.reference = _RecordReference(value, _release_children)
            self.reference.record = self
        else:
            self.value = value

    def get_object(self) -> Any:
        """Return the object, or ``MISSING`` if it has been freed."""
        if self.reference is None:
            return self.value
        value = self.reference()
        return MISSING if value is None else value

    def release_children(self, parent_reference_count: int) -> None:
        """Release the containers that only this record and its object refer to, as they may hold large tensors."""
        for child in self.state.values():
            if (
                type(child) is Record
                and child.value is not MISSING
                and sys.getrefcount(child.value) <= _OWN_REFERENCE_COUNT + parent_reference_count
            ):
                value, child.value = child.value, MISSING
                child.release_children(parent_reference_count=1)
                del value


class _RecordReference(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("record",)
    record: Record


def _release_children(reference: _RecordReference) -> None:
    reference.record.release_children(parent_reference_count=1)


class DigestCache:
    """Computes one digest for an array and a storage that share their memory."""

    def __init__(self) -> None:
        self._digests: dict[Any, Any] = {}

    def get_digest(self, kind: Kind, value: Any) -> Any:
        if not isinstance(kind, BufferKind):
            return kind.get_digest(value)
        key = get_address(value), kind.get_size(value)
        if key not in self._digests:
            self._digests[key] = kind.get_digest(value)
        return self._digests[key]

    def has_digest(self, kind: Kind, value: Any, digest: Any) -> bool:
        is_plausible = not isinstance(kind, BufferKind) or kind.get_head_digest(value) == digest[0]
        return is_plausible and bool(self.get_digest(kind, value) == digest)


class Baseline:
    def __init__(self, is_pinned: bool) -> None:
        """With ``is_pinned``, no object is freed before ``unpin_objects``, because a restore may need any of them."""
        self.root_records: dict[str, Record] = {}
        self.recreated_data = RecreatedData()
        self._records: dict[int, Record] = {}
        self._pinned_objects: list[Any] | None = [] if is_pinned else None

    def add_objects(self, roots: Roots, is_tracked: bool = False) -> None:
        """Record the objects that ``roots`` refer to. Objects that are already recorded keep their earlier state."""
        visits = GraphWalk(roots, is_known=self.find_record).visits
        new_visits = [visit for visit in visits.values() if not visit.is_omitted]
        digest_cache = DigestCache()
        for visit in new_visits:
            try:
                record = Record(visit, is_tracked)
                if record.kind.has_content and not record.digest and not (is_tracked and record.kind.is_mutable):
                    record.digest = digest_cache.get_digest(record.kind, visit.value)
            except Exception:
                visit.kind, visit.state = UNSAVABLE, {}
                record = Record(visit, is_tracked)
            self._records[id(visit.value)] = record
        for visit in new_visits:
            self._link_record(visit, visits)
        self.root_records |= {
            key: self._records[id(value)] for key, value in roots.objects.items() if id(value) in visits
        }
        if self._pinned_objects is not None:
            self._pinned_objects += [visit.value for visit in new_visits]

    def record_recreated_data(self, roots: Roots | None) -> None:
        """Record the large objects of ``roots`` that are not in the baseline, instead of the previous ones."""
        visits = GraphWalk(roots, is_known=self._has_recorded_content).visits.values() if roots else ()
        self.recreated_data = RecreatedData(visit for visit in visits if not self.find_record(visit.value))

    def _has_recorded_content(self, value: Any) -> bool:
        return bool((record := self.find_record(value)) and record.kind.has_content)

    def _link_record(self, visit: Visit, visits: dict[int, Visit]) -> None:
        record = self._records[id(visit.value)]
        record.edges.append((self._records[id(visit.parent.value)] if visit.parent else None, visit.key))
        record.edges += [(self._records[parent_id], key) for parent_id, key in visit.alternative_edges]
        for key, child in visit.state.items():
            child_visit = visits.get(id(child))
            record.state[key] = self._records[id(child)] if child_visit else child
            # In a resumed attempt, a reference into a tracked object may lead to a copy that `track` has loaded.
            if child_visit and child_visit.is_omitted and record.kind.is_mutable:
                record.is_changed = record.is_tracked = True

    def find_record(self, value: Any) -> Record | None:
        record = self._records.get(id(value))
        return record if record and record.get_object() is value else None

    def release_replaced_variables(self) -> None:
        for record in self.root_records.values():
            if record.kind is frames.FRAME:
                record.release_children(parent_reference_count=0)

    def unpin_objects(self) -> None:
        self._pinned_objects = None
        self.release_replaced_variables()


def is_same_child(child: Any, other_child: Any) -> bool:
    """Whether two children of a state are the same object or equal atoms."""
    if child is other_child:
        return True
    cls = type(child)
    if cls is not type(other_child):
        return False
    return (
        repr(child) == repr(other_child) if cls is float else cls in (int, str, bytes, range) and child == other_child
    )
