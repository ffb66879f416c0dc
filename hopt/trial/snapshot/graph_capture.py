"""Builds a snapshot from a walk: the baseline's objects as differences, and every other object in full."""

from __future__ import annotations

import math
import pickle
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hopt.trial.snapshot import array_kinds, code_kinds, frames
from hopt.trial.snapshot.array_kinds import BufferKind
from hopt.trial.snapshot.baseline import Baseline, DigestCache, Record, is_same_child
from hopt.trial.snapshot.graph_walk import GraphWalk, Roots, Visit
from hopt.trial.snapshot.kind import CLASS_KEY, EXTERNAL, MISSING, UNSAVABLE, Priority, State
from hopt.trial.snapshot.libraries import find_sentinel_name, get_type_name
from hopt.trial.snapshot.nodes import Node, Snapshot, get_node_fields
from hopt.trial.snapshot.object_kinds import BulkKind
from hopt.trial.snapshot.pickled_kinds import IMMUTABLE, PICKLED, pickle_value
from hopt.trial.snapshot.recreated_data import RecreatedData

MAX_SCALAR_BYTES = 16
_MAX_INLINE_BYTES = 1024
# Unchanged buffers are verified on resume: all that have at least this size, and the first few of the smaller ones.
_MIN_VERIFIED_BYTES = 1 << 20
_VERIFIED_SMALL_BUFFER_COUNT = 32


class GraphCapture:
    """A walk of ``roots`` that is compared with ``baseline``.

    A partial capture has the graph's structure and scalars only. It is restored on top of a complete one.
    """

    def __init__(
        self, roots: Roots, baseline: Baseline | None, is_partial: bool = False, max_object_count: float = math.inf
    ) -> None:
        self.visits = GraphWalk(roots, is_partial, max_object_count).visits
        self._is_partial = is_partial
        self._records: dict[Visit, Record] = {}
        self._digest_cache = DigestCache()
        self._recreated_data = baseline.recreated_data if baseline and not is_partial else RecreatedData()
        self._nodes: list[Node] = []
        self._node_indexes: dict[Visit | Record, int] = {}
        self._buffers: list[Any] = []
        self._bulk_contents: list[Any] = []
        self._owner_states: dict[Visit, bytes] = {}
        self._graph_visits: list[Visit] = []
        self._compare_with_baseline(baseline)

    def is_new(self, visit: Visit) -> bool:
        return visit not in self._records

    def has_changed_content(self, value: Any) -> bool:
        visit = self.visits.get(id(value))
        return bool(visit and (not visit.is_omitted if self.is_new(visit) else self._records[visit].is_changed))

    def add_own_state(self, visit: Visit) -> None:
        """Also save the result of the object's ``state_dict`` method."""
        if visit not in self._owner_states:
            self._owner_states[visit] = pickle_value(visit.value.state_dict())

    def add_gradient_alarm(self, visit: Visit) -> None:
        """Make a restore report the tensor if a backward pass reaches it, because its autograd graph is not saved."""
        self._graph_visits.append(visit)

    # Comparison

    def _compare_with_baseline(self, baseline: Baseline | None) -> None:
        for visit in self.visits.values():
            if baseline and (record := baseline.find_record(visit.value)):
                self._records[visit] = record
                if record.kind is UNSAVABLE and visit.kind is not EXTERNAL:
                    visit.kind, visit.state = UNSAVABLE, {}
            if visit.kind.has_content and not visit.is_omitted:
                try:
                    self._compare_content(visit)
                except Exception:
                    visit.kind = UNSAVABLE
        # A changed immutable object is saved as a new one, which in turn changes the objects that refer to it.
        immutable_visits = [visit for visit in self._records if not (visit.kind.is_mutable or visit.is_omitted)]
        while changed_visits := [visit for visit in immutable_visits if self._is_replaced(visit)]:
            for visit in changed_visits:
                del self._records[visit]
            immutable_visits = [visit for visit in immutable_visits if visit in self._records]
        self._find_storage_views()

    def _compare_content(self, visit: Visit) -> None:
        kind, record = visit.kind, self._records.get(visit)
        if isinstance(kind, BufferKind) and kind.get_size(visit.value) > MAX_SCALAR_BYTES:
            visit.is_omitted = self._is_partial or (visit.priority is Priority.DEAD and not record)
        if visit.is_omitted:
            return
        if not record:
            if kind is PICKLED:
                kind.get_digest(visit.value)  # raises if the object cannot be pickled
            elif digest := self._recreated_data.get_digest(visit.value):
                visit.is_omitted = visit.digest == digest or self._digest_cache.has_digest(kind, visit.value, digest)
        elif not record.is_changed:  # the flag is never cleared, so a restore also resets what a replay has changed
            is_comparable = record.kind is kind and record.layout == kind.get_layout(visit.value)
            record.is_changed = not is_comparable or (
                visit.digest != record.digest
                if visit.digest
                else not self._digest_cache.has_digest(kind, visit.value, record.digest)
            )

    def _is_replaced(self, visit: Visit) -> bool:
        record = self._records[visit]
        if visit.kind is PICKLED:
            return record.is_changed
        has_other_keys = record.state.keys() != visit.state.keys()
        return visit.kind.is_always_saved or has_other_keys or bool(self._find_changed_entries(visit, record))

    def _find_changed_entries(self, visit: Visit, record: Record) -> State:
        changed_entries, baseline_state = {}, record.state
        for key, child in visit.state.items():
            baseline_child = baseline_state.get(key, MISSING)
            if baseline_child is child:
                continue
            if type(baseline_child) is not Record:
                is_same = is_same_child(child, baseline_child)
            else:
                is_same = self._records.get(self.visits.get(id(child))) is baseline_child  # type: ignore[arg-type]
                is_same &= not (record.is_tracked and record.kind.is_mutable)
            if not is_same:
                changed_entries[key] = child
        return changed_entries

    def _find_storage_views(self) -> None:
        visits = self.visits.values()
        storages = [
            visit
            for visit in visits
            if visit.kind is array_kinds.STORAGE and self.is_new(visit) and not visit.value.resizable()
        ]
        arrays = [visit.value for visit in visits if visit.kind is array_kinds.ARRAY] if storages else []
        arrays.sort(key=array_kinds.get_address)
        addresses = list(map(array_kinds.get_address, arrays))
        for visit in storages:
            address, size = visit.value.data_ptr(), visit.value.nbytes()
            index = bisect_right(addresses, address) - 1
            if index >= 0 and address + size <= addresses[index] + arrays[index].nbytes:
                visit.kind, visit.is_omitted = array_kinds.STORAGE_VIEW, False
                visit.state = {"base": arrays[index], "offset": address - addresses[index], "size": size}

    # Serialization

    def build_snapshot(self) -> Snapshot:
        """Return the snapshot. Its buffers share memory with the trial's objects."""
        small_buffer_count = 0
        for visit in self.visits.values():
            kind, record = visit.kind, self._records.get(visit)
            if not record:
                self._save_object(visit)
            elif kind is record.kind and not (visit.state or record.state or visit.is_omitted or kind.has_content):
                continue
            elif visit.is_omitted:
                if not kind.has_content:
                    self._get_node(visit).is_omitted = True
            elif kind.is_mutable and kind not in (EXTERNAL, UNSAVABLE):
                self._save_difference(visit, record)
                if isinstance(kind, BufferKind) and not (record.is_changed or self._is_partial):
                    is_small = kind.get_size(visit.value) < _MIN_VERIFIED_BYTES
                    small_buffer_count += is_small
                    is_selected = not is_small or small_buffer_count <= _VERIFIED_SMALL_BUFFER_COUNT
                    if is_selected and visit.priority is Priority.REQUIRED:
                        self._get_node(visit).unchanged_digest = record.digest
        for visit in self._graph_visits:
            self._get_node(visit).had_autograd_graph = True
        for visit, own_state in self._owner_states.items():
            self._get_node(visit).own_state = own_state
        bulk_contents = pickle_value(self._bulk_contents, self._create_reference_getter())
        return Snapshot(pickle_value((list(map(get_node_fields, self._nodes)), bulk_contents)), self._buffers)

    def _save_object(self, visit: Visit) -> None:
        node, kind, value = self._get_node(visit), visit.kind, visit.value
        if visit.is_omitted:
            node.is_omitted, node.unchanged_digest = True, self._recreated_data.get_digest(value)
            return
        if visit.state.keys() <= {CLASS_KEY} and (global_name := find_sentinel_name(value)):
            node.kind_name, node.state, node.reference_keys = code_kinds.SENTINEL.name, {"name": global_name}, []
            return
        self._store_state(node, visit, visit.state)
        if kind.has_content or kind is IMMUTABLE:
            self._store_content(node, visit)
        elif kind is code_kinds.CLASS:
            node.extra = code_kinds.CLASS.serialize_class(value)
        elif kind is code_kinds.FUNCTION:
            node.extra = code_kinds.FUNCTION.serialize_code(value)

    def _save_difference(self, visit: Visit, record: Record) -> None:
        kind, state = visit.kind, visit.state
        if kind.has_content and record.is_changed:
            node = self._get_node(visit)
            self._store_content(node, visit)
            self._store_state(node, visit, state)
            return
        changed_entries = self._find_changed_entries(visit, record)
        has_same_keys = len(state) == len(record.state) and list(state) == list(record.state)
        is_rearranged = (record.length is not None and not has_same_keys) or (kind.name == "set" and changed_entries)
        if kind.is_always_saved or record.kind is not kind or is_rearranged:
            record.is_changed = True
            self._store_state(self._get_node(visit), visit, state)
        elif changed_entries or not has_same_keys:
            node = self._get_node(visit)
            node.is_delta, node.removed_keys = True, [key for key in record.state if key not in state]
            if not has_same_keys and list(state) != [key for key in record.state | state if key in state]:
                node.key_order = list(state)
            self._store_state(node, visit, changed_entries)

    def _store_state(self, node: Node, visit: Visit, state: State) -> None:
        kind = visit.kind
        node.kind_name, node.state, node.reference_keys = kind.name, {}, []
        read_only_keys = kind.get_read_only_keys(state)
        for key, child in state.items():
            if key in read_only_keys:
                continue
            if is_object_id := type(child) is int and child in self.visits:
                node.id_keys = node.id_keys or []
                node.id_keys.append(key)
            if child_visit := self.visits.get(child if is_object_id else id(child)):
                node.reference_keys.append(key)
                child = self._get_index(child_visit)
            node.state[key] = child
        if kind is frames.FRAME:
            node.extra = [key for key in state if kind.get_child_priority(visit.value, key) is Priority.REQUIRED]
        elif kind.is_stateful_iterator:
            node.extra = kind.get_hidden_state(visit.value)

    def _store_content(self, node: Node, visit: Visit) -> None:
        kind, value = visit.kind, visit.value
        if isinstance(kind, BulkKind):
            node.content = len(self._bulk_contents)
            content = kind.get_content(value)
            is_flat = {int, float, str, bytes}.issuperset(
                map(type, content)
            )  # a flat list needs no callback for each item
            self._bulk_contents.append(pickle.dumps(content, protocol=4) if is_flat else content)
        elif not isinstance(kind, BufferKind):
            with suppress(*(Exception,) if kind is IMMUTABLE else ()):  # for example, a logger that has no name
                node.content = pickle_value(value, self._create_reference_getter(value))
        elif len(content := kind.get_content(value)) <= _MAX_INLINE_BYTES:
            node.content = b"".join(map(bytes, kind.iterate_chunks(content)))
        else:
            node.content = len(self._buffers)
            self._buffers.append(content)

    def _create_reference_getter(self, pickled_value: Any = MISSING) -> Callable[[Any], int | None]:
        def get_reference(value: Any) -> int | None:
            visit = self.visits.get(id(value))
            return self._get_index(visit) if visit and value is not pickled_value else None

        return get_reference

    def _get_node(self, visit: Visit) -> Node:
        node = self._nodes[self._get_index(visit)]
        node.priority = int(visit.priority)
        return node

    def _get_index(self, visit: Visit) -> int:
        if record := self._records.get(visit):
            return self._get_record_index(record, should_add_alternatives=True)
        if visit not in self._node_indexes:
            # A parent is visited, and therefore saved, before its children, so this recursion is shallow.
            edge = (self._get_index(visit.parent) if visit.parent else None, visit.key)
            try:
                layout = visit.kind.get_layout(visit.value)
            except Exception:
                visit.kind, visit.state, layout = UNSAVABLE, {}, None
            self._node_indexes[visit] = len(self._nodes)
            self._nodes.append(Node(visit.kind.name, get_type_name(type(visit.value)), layout, [edge]))
        return self._node_indexes[visit]

    def _get_record_index(self, record: Record, should_add_alternatives: bool = False) -> int:
        unsaved_records, ancestor = [], record
        while ancestor and ancestor not in self._node_indexes:
            unsaved_records.append(ancestor)
            ancestor = ancestor.edges[0][0]  # type: ignore[assignment]
        for unsaved in reversed(unsaved_records):
            parent, key = unsaved.edges[0]
            self._node_indexes[unsaved] = len(self._nodes)
            edges = [(self._node_indexes[parent] if parent else None, key)]
            self._nodes.append(Node(unsaved.kind.name, unsaved.type_name, unsaved.layout, edges, True, unsaved.length))
        node = self._nodes[self._node_indexes[record]]
        if should_add_alternatives and len(node.edges) < len(record.edges):
            node.edges += [
                (self._get_record_index(parent) if parent else None, key) for parent, key in record.edges[1:]
            ]
        return self._node_indexes[record]


def capture_partial_state(roots: Roots, baseline: Baseline | None, max_object_count: float = math.inf) -> bytes:
    return GraphCapture(roots, baseline, is_partial=True, max_object_count=max_object_count).build_snapshot().graph
