"""The stored form of a snapshot: a list of nodes, one for each object that a restore must find, create or change."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from hopt.trial.snapshot.graph_walk import format_path
from hopt.trial.snapshot.kind import Kind, State
from hopt.trial.snapshot.object_kinds import BulkKind


class Snapshot(NamedTuple):
    graph: bytes  # a pickle of the nodes, and of the pickled contents of the bulk containers
    buffers: list[Any]  # flat arrays and tensors of bytes


@dataclass(slots=True)
class Node:
    """Snapshots store the fields as a tuple, in this order."""

    kind_name: str
    type_name: str
    layout: Any
    # The node is found by the first of these (parent index, key) pairs that exists. A root's parent index is None.
    edges: list[tuple[int | None, Any]] = field(default_factory=list)
    is_in_baseline: bool = False
    baseline_length: int | None = None
    priority: int = 0
    is_omitted: bool = False  # the snapshot has neither the object's state nor its content
    # The complete state, or with `is_delta` the entries that differ from the baseline.
    state: State | None = None
    reference_keys: list[Any] | None = None  # the keys of `state` whose values are node indexes
    id_keys: list[Any] | None = None  # the reference keys whose values were the id() of the object
    is_delta: bool = False
    removed_keys: list[Any] | None = None
    key_order: list[Any] | None = None
    content: Any = None  # bytes, or an index into the buffers or into the bulk contents
    unchanged_digest: Any = None  # the digest of content that is not saved
    extra: Any = None  # a class's pickle, a function's code, a frame's live variables or a loader's worker states
    own_state: bytes | None = None  # the pickled result of the object's state_dict method
    had_autograd_graph: bool = False

    @property
    def kind(self) -> Kind:
        return Kind.instances[self.kind_name]

    @property
    def is_bulk(self) -> bool:
        return isinstance(self.kind, BulkKind)


get_node_fields = attrgetter(*(node_field.name for node_field in fields(Node)))


def format_node_path(nodes: list[Node], index: int) -> str:
    steps: list[tuple[str, Any]] = []
    parent_index: int | None = index
    while parent_index is not None:
        parent_index, key = nodes[parent_index].edges[0]
        steps.append(("" if parent_index is None else nodes[parent_index].kind_name, key))
    return format_path(steps[::-1])
