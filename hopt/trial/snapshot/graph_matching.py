"""Finds the live object into which each node of a snapshot is restored."""

from __future__ import annotations

from typing import Any

from hopt.errors import HoptError
from hopt.trial.snapshot import array_kinds, code_kinds, frames
from hopt.trial.snapshot.baseline import Baseline, Record
from hopt.trial.snapshot.classification import get_kind
from hopt.trial.snapshot.graph_walk import Roots
from hopt.trial.snapshot.iterator_kinds import (
    BUILTIN_ITERATOR,
    FINISHED_POSITION,
    GENERATOR,
    LOADER_ITERATOR_NAME,
    POSITION_KEY,
)
from hopt.trial.snapshot.kind import EXTERNAL, MISSING, UNSAVABLE, Priority, State
from hopt.trial.snapshot.libraries import get_type_name
from hopt.trial.snapshot.nodes import Node, format_node_path
from hopt.trial.snapshot.object_kinds import BulkKind
from hopt.trial.snapshot.resource_kinds import load_global_rng


class GraphMatch:
    """Unless ``is_final``, the replay has yet to create some objects and frames, so a node may stay unmatched."""

    def __init__(
        self, nodes: list[Node], baseline: Baseline | None, is_final: bool, should_check_lengths: bool
    ) -> None:
        self.nodes, self.baseline, self.is_final = nodes, baseline, is_final
        self._should_check_lengths = should_check_lengths
        self.records: dict[int, Record] = {}  # by node index, as are the following two
        self.located_objects: dict[int, Any] = {}  # the objects that are now at the nodes' paths
        self.objects: dict[int, Any] = {}  # the objects that the nodes are restored into
        self.used_ids: set[int] = set()  # of the objects outside the baseline that a node has taken
        self.skipped_indexes: set[int] = set()  # the iterators that this pass must not change
        self._differing_indexes: list[int] = []

    def match_nodes(self, roots: Roots, advanced_iterators: dict[int, Any]) -> None:
        """``advanced_iterators`` are those that an earlier pass has advanced or created."""
        self._match_baseline_nodes()
        for index in range(len(self.nodes)):  # first, so that no other node is restored into this data
            self._match_recreated_data(index)
        self._match_new_nodes(roots, advanced_iterators)

    def list_differing_paths(self) -> list[str]:
        """Return the paths of the data that is not in the snapshot, and differs from that of the saving attempt."""
        indexes = [
            index
            for index, record in self.records.items()
            if self.nodes[index].unchanged_digest not in (None, record.digest)
        ]
        return [format_node_path(self.nodes, index) for index in indexes + self._differing_indexes]

    def _match_baseline_nodes(self) -> None:
        indexes = [index for index, node in enumerate(self.nodes) if node.is_in_baseline]
        # A parent on an alternative path can follow its child, so the matching repeats until it finds nothing.
        previous_count = -1
        while len(indexes) != previous_count:
            previous_count, indexes = len(indexes), [index for index in indexes if not self._match_baseline_node(index)]
        indexes_by_record: dict[Record, int] = {}
        for index, record in self.records.items():
            self.objects[index] = self.located_objects[index] = record.get_object()
            if self._is_saved(index) and (other_index := indexes_by_record.setdefault(record, index)) != index:
                other_path = format_node_path(self.nodes, other_index)
                raise self._build_error(index, f"is now the same object as `{other_path}`")
        for index in indexes:
            if self._is_saved(index) and self.nodes[index].priority == Priority.REQUIRED:
                raise self.build_missing_error(index)

    def _match_baseline_node(self, index: int) -> bool:
        assert self.baseline
        node = self.nodes[index]
        for parent_index, key in node.edges:
            if parent_index is None:
                record = self.baseline.root_records.get(key)
            elif parent := self.records.get(parent_index):
                has_same_length = (
                    not self._should_check_lengths or parent.length == self.nodes[parent_index].baseline_length
                )
                record = parent.state.get(key) if has_same_length else None
            else:
                continue
            if type(record) is Record and (record.type_name, record.layout) == (node.type_name, node.layout):
                self.records[index] = record
                return True
        return False

    def _is_saved(self, index: int) -> bool:
        return self.nodes[index].state is not None

    def _match_new_nodes(self, roots: Roots, advanced_iterators: dict[int, Any]) -> None:
        """Reuse the objects that the replay has created. A running loop or a CUDA graph may refer to them."""
        live_states: dict[int, State] = {}
        for index, node in enumerate(self.nodes):
            parent_index, key = node.edges[0]
            if index in advanced_iterators:
                self.objects[index] = self.located_objects[index] = advanced_iterators[index]
                self.used_ids.add(id(advanced_iterators[index]))
            elif not node.is_in_baseline and index not in self.objects:
                if parent_index is None:
                    value = roots.objects[key] if key in roots.objects else load_global_rng(key)
                else:
                    if parent_index not in live_states:
                        live_states[parent_index] = read_live_state(self.located_objects.get(parent_index, MISSING))
                    value = live_states[parent_index].get(key, MISSING)
                if value is not MISSING and get_type_name(type(value)) == node.type_name:
                    self.located_objects[index] = value
                    if self._can_reuse(node, value, is_used=id(value) in self.used_ids):
                        self.objects[index] = value
                        self.used_ids.add(id(value))
                elif parent_index is None and node.kind_name == code_kinds.MODULE.name:
                    self.objects[index] = self.located_objects[index] = node.kind.create_object(None, node.layout)
            if self.is_left_to_replay(node):
                self.skipped_indexes.add(index)
                live_states[index] = {}
            elif node.kind_name == LOADER_ITERATOR_NAME and not advanced_iterators and index in self.located_objects:
                live_state = read_live_state(self.located_objects[index])  # its inner iterators are not yet in position
                live_states[index] = {key: child for key, child in live_state.items() if type(key) is str}
            elif node.kind_name == GENERATOR.name and node.state and index in self.objects:
                self._seek_generator(index)
                if index in advanced_iterators and index not in self.objects and self.is_final:
                    raise self._build_error(index, "is a generator that does not reach its saved position")
            elif node.kind_name == frames.FRAME.name and node.state is not None and self.is_final:
                self._validate_frame(index)

    def _match_recreated_data(self, index: int) -> None:
        node = self.nodes[index]
        if node.is_in_baseline or not (node.unchanged_digest and self.baseline):
            return
        for value in self.baseline.recreated_data.list_objects(node.unchanged_digest):
            is_same_layout = get_type_name(type(value)) == node.type_name and node.kind.get_layout(value) == node.layout
            if is_same_layout and id(value) not in self.used_ids:
                self.objects[index] = value
                self.used_ids.add(id(value))
                return
        self._differing_indexes += [index] if node.priority == Priority.REQUIRED else []

    def _can_reuse(self, node: Node, value: Any, is_used: bool) -> bool:
        kind = node.kind
        if kind in (EXTERNAL, UNSAVABLE) or (kind.is_mutable and node.edges[0][0] is None):
            return True
        if node.is_omitted and not isinstance(kind, array_kinds.BufferKind):
            return True
        if not kind.is_mutable or is_used or (self.baseline and self.baseline.find_record(value)):
            return False
        if not isinstance(kind, BulkKind) and get_kind(value) is not kind:
            return False
        if kind is array_kinds.STORAGE and not value.resizable() and not node.is_omitted:
            return not self.baseline  # the memory may belong to an array of the baseline
        return bool(kind.get_layout(value) == node.layout) and (kind is not array_kinds.TENSOR or value.is_leaf)

    def _seek_generator(self, index: int) -> None:
        node = self.nodes[index]
        assert node.state
        position = node.state[POSITION_KEY]
        can_seek = self.is_final or position != FINISHED_POSITION  # a later pass may need the generator unfinished
        if not (can_seek and GENERATOR.seek_position(self.objects[index], position)):
            if node.is_in_baseline and self.is_final and node.priority <= Priority.REPLAYED:
                raise self._build_error(index, "is a generator that does not reach its saved position")
            del self.located_objects[index]
            if node.is_in_baseline:
                self.skipped_indexes.add(index)
            else:
                del self.objects[index]

    def is_left_to_replay(self, node: Node) -> bool:
        """Whether ``node`` is an iterator that must stay at its start, because a loop may yet skip its items."""
        is_iterator = node.kind_name in (GENERATOR.name, BUILTIN_ITERATOR.name, LOADER_ITERATOR_NAME)
        return is_iterator and not self.is_final and node.priority != Priority.REQUIRED

    def _validate_frame(self, index: int) -> None:
        node, scope = self.nodes[index], self.objects.get(index)
        if not (scope and scope.frame):
            raise build_mismatch_error(f"the function {node.edges[0][1]}", "is no longer on the call stack")
        code = scope.frame.f_code
        for name in node.extra:
            if name not in code.co_varnames + code.co_cellvars + code.co_freevars:
                raise build_mismatch_error(f"`{name}`", f"is no longer a variable of {code.co_name}")

    def build_missing_error(self, index: int) -> HoptError:
        """Name the outermost object on the path of node ``index`` that has no counterpart."""
        while (parent_index := self.nodes[index].edges[0][0]) is not None and parent_index not in self.objects:
            index = parent_index
        node = self.nodes[index]
        layout_text = f" {node.layout}" if node.kind_name in ("tensor", "array") else ""
        return self._build_error(index, f"was a {node.type_name}{layout_text}, and now is missing or different")

    def _build_error(self, index: int, problem: str) -> HoptError:
        return build_mismatch_error(f"`{format_node_path(self.nodes, index)}`", problem)


def build_mismatch_error(name: str, problem: str) -> HoptError:
    return HoptError(
        f"The trial cannot resume: {name} {problem}. The code before a resumable loop must build the same objects in "
        "every attempt. If the code has changed, restart the trial with `hopt retry --fresh`."
    )


def read_live_state(value: Any) -> State:
    kind = None if value is MISSING else get_kind(value)
    try:
        return kind.get_state(value) if kind else {}
    except Exception:
        return {}
