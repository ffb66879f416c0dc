"""Restores a snapshot: creates the saved objects that have no match in this process, and assigns every state."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hopt.trial.snapshot import array_kinds, code_kinds
from hopt.trial.snapshot.baseline import Baseline, Record, is_same_child
from hopt.trial.snapshot.classification import get_kind
from hopt.trial.snapshot.graph_matching import GraphMatch, build_mismatch_error, read_live_state
from hopt.trial.snapshot.graph_walk import Roots
from hopt.trial.snapshot.iterator_kinds import (
    BUILTIN_ITERATOR,
    GENERATOR,
    LOADER_ITERATOR_NAME,
    swap_iterators,
)
from hopt.trial.snapshot.kind import CLASS_KEY, EXTERNAL, MISSING, UNSAVABLE, Kind, Marker, Priority, State
from hopt.trial.snapshot.nodes import Node, Snapshot, format_node_path
from hopt.trial.snapshot.object_kinds import SEQUENCE_KIND_NAMES, BulkKind
from hopt.trial.snapshot.pickled_kinds import unpickle_value


def restore_snapshot(
    snapshot: Snapshot,
    roots: Roots,
    baseline: Baseline | None,
    report_paths: Callable[[list[str]], None] | None = None,
    should_check_lengths: bool = True,
) -> None:
    """Restore ``snapshot``. Except in the last restore, whatever the replay has yet to create is skipped.

    Only that one has ``report_paths``, which receives the paths of whatever turns out not to be restored.
    """
    try:
        node_tuples, bulk_contents = pickle.loads(snapshot.graph)
    except (AttributeError, ImportError) as error:
        raise build_mismatch_error("its checkpoint", f"refers to code that no longer exists ({error})") from error
    nodes = [Node(*node_tuple) for node_tuple in node_tuples]

    def run_pass(advanced_iterators: dict[int, Any]) -> tuple[GraphMatch, _RestorePass]:
        match = GraphMatch(nodes, baseline, report_paths is not None, should_check_lengths)
        match.match_nodes(roots, advanced_iterators)
        restore_pass = _RestorePass(match, snapshot.buffers, bulk_contents)
        restore_pass.restore_objects(roots)
        return match, restore_pass

    match, restore_pass = run_pass({})
    # Advancing an iterator runs the trial's code, such as a sampler, whose state must then be restored again.
    if advanced_iterators := restore_pass.advance_iterators():
        match, restore_pass = run_pass(advanced_iterators)
    restore_pass.load_own_states()
    if report_paths:
        report_paths(match.list_differing_paths())
        for index, node in enumerate(nodes):
            if node.had_autograd_graph and index in match.objects:
                report_path = partial(report_paths, [format_node_path(nodes, index)])
                array_kinds.call_on_backward(match.objects[index], report_path)


class _RestorePass:
    def __init__(self, match: GraphMatch, buffers: list[Any], pickled_bulk_contents: bytes) -> None:
        self._match, self._nodes, self._objects = match, match.nodes, match.objects
        self._buffers, self._pickled_bulk_contents = buffers, pickled_bulk_contents
        self._bulk_contents: list[Any] | None = None
        self._referenced_records: set[Record] = set()
        self._unrestored_indexes = deque(match.objects)
        self._restored_indexes = set(match.skipped_indexes)
        self._created_generators: dict[int, Any] = {}  # by node index, as is the following
        self._loader_states: dict[int, State] = {}

    def restore_objects(self, roots: Roots) -> None:
        while self._unrestored_indexes:
            index = self._unrestored_indexes.popleft()
            if not self._nodes[index].is_bulk:
                self._restore_object(index)
        for index, node in enumerate(self._nodes):  # their pickle may refer to any other object
            if node.is_bulk and index in self._objects:
                self._restore_object(index)
        while self._unrestored_indexes:
            self._restore_object(self._unrestored_indexes.popleft())
        self._reset_unchanged_records(roots)

    def advance_iterators(self) -> dict[int, Any]:
        """Advance the data loader iterators. Return those and the new generators, by node index."""
        for index, state in self._loader_states.items():
            node = self._nodes[index]
            node.kind.advance_iterator(self._objects[index], state, node.extra)
        return {index: self._objects[index] for index in self._loader_states} | self._created_generators

    def load_own_states(self) -> None:
        for index, node in enumerate(self._nodes):
            if node.own_state is not None and index in self._objects:
                self._objects[index].load_state_dict(pickle.loads(node.own_state))

    def _get_object(self, index: int, should_restore: bool = False) -> Any:
        """Return the object for node ``index``. With ``should_restore`` its own state is assigned first."""
        if index not in self._objects:
            node = self._nodes[index]
            kind = node.kind
            value = MISSING if node.is_in_baseline else self._create_object(index, node, kind)
            is_needed = node.priority == Priority.REQUIRED and kind not in (EXTERNAL, UNSAVABLE)
            if (
                value is MISSING
                and is_needed
                and (node.is_in_baseline or (self._match.is_final and kind.must_be_restored))
            ):
                raise self._match.build_missing_error(index)
            self._objects.setdefault(index, value)
            self._unrestored_indexes.append(index)
        elif index in self._match.records:
            self._referenced_records.add(self._match.records[index])
        if should_restore:
            self._restore_object(index)
        return self._objects[index]

    def _create_object(self, index: int, node: Node, kind: Kind) -> Any:
        if node.is_omitted:
            return kind.create_object(None, node.layout) if isinstance(kind, array_kinds.BufferKind) else MISSING
        assert node.state is not None and node.reference_keys is not None
        if self._match.is_left_to_replay(node):
            return self._match.located_objects.get(index, MISSING)
        if kind is GENERATOR:
            return self._create_generator(index)
        if kind.is_mutable:
            cls = node.state.get(CLASS_KEY)
            cls = self._get_object(cls) if cls is not None and CLASS_KEY in node.reference_keys else cls
            if kind is code_kinds.CLASS:
                return self._create_class(index, cls)
            return MISSING if cls is MISSING else kind.create_object(cls, node.layout)
        if node.content is not None:
            return unpickle_value(node.content, self._load_reference)
        state = self._resolve_state(node, kind, {})
        located_object = self._match.located_objects.get(index, MISSING)
        if get_kind(located_object) is kind and _is_same_state(kind.get_state(located_object), state):
            with suppress(Exception):
                if kind.get_layout(located_object) == node.layout:
                    self._match.used_ids.add(id(located_object))
                    return located_object
        state = {key: state.get(key) for key in node.state}
        if kind is code_kinds.FUNCTION:
            return code_kinds.FUNCTION.build_function(node.layout, state, node.extra)
        try:
            value = kind.build_object(node.layout, state)
        except TypeError:  # a child is missing, such as a progress bar that an iterator wraps
            if self._match.is_final and node.priority == Priority.REQUIRED:
                raise self._match.build_missing_error(index) from None
            return MISSING
        if (
            kind is BUILTIN_ITERATOR
            and id(located_object) not in self._match.used_ids
            and swap_iterators(located_object, value)
        ):
            self._match.used_ids.add(id(located_object))
            return located_object
        return value

    def _create_generator(self, index: int) -> Any:
        node = self._nodes[index]
        if not node.state or node.priority > Priority.REPLAYED:
            return MISSING
        state = self._resolve_state(node, GENERATOR, {}, should_restore=True)
        if (generator := GENERATOR.create_generator(state, node.extra)) is not MISSING:
            self._created_generators[index] = generator
            self._restored_indexes.add(index)  # the next pass advances and restores it
        return generator

    def _create_class(self, index: int, metaclass: Any) -> Any:
        node = self._nodes[index]
        if node.extra:
            return pickle.loads(node.extra)
        if not (node.state and metaclass):
            raise self._match.build_missing_error(index)
        return code_kinds.CLASS.assemble_class(
            metaclass, self._get_object(node.state[code_kinds.BASES_KEY]), node.layout
        )

    def _load_reference(self, index: int) -> Any:
        value = self._get_object(index, should_restore=not self._nodes[index].is_bulk)
        return None if value is MISSING else value

    def _restore_object(self, index: int) -> None:
        node, value = self._nodes[index], self._objects[index]
        kind = node.kind
        if index in self._restored_indexes or node.state is None or value is MISSING or not kind.is_mutable:
            return
        self._restored_indexes.add(index)
        live_state = read_live_state(value) if index in self._match.located_objects else {}
        state = self._resolve_state(node, kind, live_state)
        if node.is_delta:
            state = _resolve_record_state(self._match.records[index], live_state) | state
            for key in node.removed_keys or ():
                state.pop(key, None)
            state = {key: state[key] for key in node.key_order or () if key in state} | state
        if kind.name == LOADER_ITERATOR_NAME:
            self._loader_states[index] = state
        elif index not in self._match.located_objects or not _is_same_state(live_state, state):
            kind.set_state(value, state)
        if node.content is not None:
            kind.set_content(value, self._load_content(node, kind))
            if record := self._match.records.get(index):
                record.is_changed = True

    def _resolve_state(self, node: Node, kind: Kind, live_state: State, should_restore: bool = False) -> State:
        """Replace the indexes in the node's state by objects. A missing object keeps its entry of ``live_state``."""
        assert node.state is not None
        state = dict(node.state)
        for key in node.reference_keys or ():
            is_hashed = type(key) is tuple and key[0] == "key"
            state[key] = self._get_object(state[key], should_restore or kind.needs_restored_children or is_hashed)
        for key in node.id_keys or ():
            state[key] = id(state[key])
        return _replace_missing_children(kind, state, live_state)

    def _load_content(self, node: Node, kind: Kind) -> Any:
        if not isinstance(kind, BulkKind):
            return node.content if isinstance(node.content, bytes) else self._buffers[node.content]
        if self._bulk_contents is None:
            self._bulk_contents = unpickle_value(self._pickled_bulk_contents, self._load_reference)
        content = self._bulk_contents[node.content]
        return pickle.loads(content) if isinstance(content, bytes) else content

    def _reset_unchanged_records(self, roots: Roots) -> None:
        """Undo what the replay has changed in the objects that were still in their baseline state at the save.

        An object that the saved graph no longer contains is skipped: it may be a result on the interpreter's stack.
        """
        if not self._match.baseline:
            return
        nodes_by_record = {
            record: self._nodes[index]
            for index, record in self._match.records.items()
            if self._nodes[index].state is not None or self._nodes[index].is_omitted
        }
        root_records = filter(None, map(self._match.baseline.find_record, roots.objects.values()))
        records = [*root_records, *nodes_by_record, *self._referenced_records]
        visited_records = set(records)
        for record in records:
            children = record.state
            if not (node := nodes_by_record.get(record)):
                _reset_record(record)
            elif node.is_delta:
                changed_keys = {*(node.state or ()), *(node.removed_keys or ())}
                children = {key: child for key, child in children.items() if key not in changed_keys}
            else:
                continue
            for child in children.values():
                if type(child) is Record and child not in visited_records:
                    visited_records.add(child)
                    records.append(child)


def _reset_record(record: Record) -> None:
    kind, value = record.kind, record.get_object()
    if kind.is_mutable and not (kind.is_always_saved or kind.has_content or value is MISSING):
        live_state = kind.get_state(value)
        if not _is_same_state(live_state, state := _resolve_record_state(record, live_state)):
            kind.set_state(value, state)


def _resolve_record_state(record: Record, live_state: State) -> State:
    state = {key: child.get_object() if type(child) is Record else child for key, child in record.state.items()}
    return _replace_missing_children(record.kind, state, live_state)


def _replace_missing_children(kind: Kind, state: State, live_state: State) -> State:
    for key in [key for key, child in state.items() if child is MISSING or child is Marker.EXCLUDED]:
        if key in live_state:
            state[key] = live_state[key]
        elif kind.name in SEQUENCE_KIND_NAMES and type(key) is int:
            state[key] = None  # the following items keep their indexes
        else:
            del state[key]
    return state


def _is_same_state(state: State, other_state: State) -> bool:
    return list(state) == list(other_state) and all(map(is_same_child, state.values(), other_state.values()))
