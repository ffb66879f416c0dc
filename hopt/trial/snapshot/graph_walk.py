"""Visits every object that a set of roots refers to, breadth-first and in the order of ``Priority``."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from hopt.trial.snapshot import array_kinds, code_kinds, frames, object_kinds
from hopt.trial.snapshot.classification import get_kind
from hopt.trial.snapshot.iterator_kinds import BUILTIN_ITERATOR, is_iterator
from hopt.trial.snapshot.kind import EXTERNAL, MISSING, UNSAVABLE, Kind, Marker, Priority, State
from hopt.trial.snapshot.libraries import is_user_module_name
from hopt.trial.snapshot.pickled_kinds import MAX_ATOM_LENGTH, PICKLED

_NUMBER_TYPES = frozenset({type(None), bool, int, float})
_SCOPE_KINDS = (frames.FRAME, code_kinds.MODULE)
_EMPTY_CONTAINER_KINDS: dict[type, Kind] = {cls: object_kinds.CONTAINER_KINDS[cls] for cls in (dict, OrderedDict)}
_MAX_ALTERNATIVE_EDGES = 2
_DATA_KINDS = frozenset(
    {
        *object_kinds.CONTAINER_KINDS.values(),
        *object_kinds.TUPLE_KINDS.values(),
        array_kinds.TENSOR,
        array_kinds.ARRAY_VIEW,
    }
)


@dataclass
class Roots:
    """The objects from which a walk starts. Snapshots store the keys."""

    objects: dict[str, Any]
    replayed_keys: Collection[str] = ()  # the roots with ``Priority.REPLAYED``
    excluded_names: Collection[str] = ()  # names of variables, optionally followed by attribute names
    excluded_objects: list[Any] = field(default_factory=list)
    has_dead_variables: bool = True  # if False, every variable counts as live


class Visit:
    """One object in a walk. ``parent`` is None for a root."""

    __slots__ = ("alternative_edges", "digest", "is_omitted", "key", "kind", "parent", "priority", "state", "value")

    def __init__(self, value: Any, kind: Kind, parent: Visit | None, key: Any, priority: Priority) -> None:
        self.value, self.kind, self.parent, self.key, self.priority = value, kind, parent, key, priority
        self.state: State = {}
        self.digest: Any = None  # set for a bulk container, whose kind depends on it
        self.is_omitted = False  # whether a partial walk has skipped the object's children
        # (id of the parent's object, key). A reference cycle would keep the trial's objects alive after the walk.
        self.alternative_edges: tuple[tuple[int, Any], ...] = ()

    def iterate_ancestors(self) -> Iterator[Visit]:
        """Yield this visit, and then each parent up to the root."""
        visit: Visit | None = self
        while visit:
            yield visit
            visit = visit.parent


class GraphWalk:
    """``visits`` maps the id of each object other than an atom to its visit.

    A partial walk skips whatever is expensive to read: long containers, pickles, iterators, and the objects after the
    first ``max_object_count``. ``is_known`` selects objects whose children are not visited.
    """

    def __init__(
        self,
        roots: Roots,
        is_partial: bool = False,
        max_object_count: float = math.inf,
        is_known: Callable[[Any], Any] | None = None,
    ) -> None:
        self.visits: dict[int, Visit] = {}
        self._is_partial, self._max_object_count, self._is_known = is_partial, max_object_count, is_known
        self._has_dead_variables = roots.has_dead_variables
        self._excluded_ids = set(map(id, roots.excluded_objects))
        self._excluded_keys: dict[int, set[str]] = {}
        self._resolve_exclusions(roots)
        # Each priority has a second queue for keys and set members, whose indexes are less reliable paths.
        self._queues: list[deque[tuple[Any, Visit | None, Any]]] = [deque() for _ in range(2 * len(Priority))]
        for key, value in roots.objects.items():
            priority = Priority.REPLAYED if key in roots.replayed_keys else Priority.REQUIRED
            self._queues[2 * priority].append((value, None, key))
        while (index := next((index for index, queue in enumerate(self._queues) if queue), None)) is not None:
            queue, priority = self._queues[index], Priority(index // 2)
            for _ in range(len(queue)):
                self._visit_object(*queue.popleft(), priority)

    def _visit_object(self, value: Any, parent: Visit | None, key: Any, priority: Priority) -> None:
        if visit := self.visits.get(id(value)):
            if parent and len(visit.alternative_edges) < _MAX_ALTERNATIVE_EDGES:
                visit.alternative_edges += ((id(parent.value), key),)
            return
        if (kind := _EMPTY_CONTAINER_KINDS.get(type(value))) and not (
            value or self._is_known or getattr(value, "__dict__", None)
        ):
            self.visits[id(value)] = Visit(value, kind, parent, key, priority)  # most objects of a torch model
            return
        if not (kind := get_kind(value)):
            return
        if id(value) in self._excluded_ids or (priority is Priority.REPLAYED and _is_library_iterator(value, kind)):
            kind = EXTERNAL
        visit = self.visits[id(value)] = Visit(value, kind, parent, key, priority)
        if self._is_known and self._is_known(value):
            visit.is_omitted = True
            return
        try:
            self._read_state(visit)
        except Exception:
            visit.kind, visit.state = UNSAVABLE, {}
        for name in self._excluded_keys.get(id(value), ()):
            visit.state[name] = Marker.EXCLUDED
        if visit.state:
            self._enqueue_children(visit)

    def _read_state(self, visit: Visit) -> None:
        value, kind = visit.value, visit.kind
        bulk_kind = object_kinds.BULK_KINDS.get(kind)
        is_long = bulk_kind and kind.base.__len__(value) >= object_kinds.MIN_BULK_LENGTH  # type: ignore[attr-defined]
        if self._is_partial and (
            is_long or kind is PICKLED or kind.is_stateful_iterator or len(self.visits) > self._max_object_count
        ):
            visit.is_omitted = True
            return
        if bulk_kind and is_long and (digest := bulk_kind.get_digest(value)):
            visit.kind, visit.digest = bulk_kind, digest
        visit.state = visit.kind.get_state(value)

    def _enqueue_children(self, visit: Visit) -> None:
        kind, priority = visit.kind, visit.priority
        if priority is Priority.DEAD and kind not in _DATA_KINDS:
            priority = Priority.UNUSED
        has_own_priorities = (kind is frames.FRAME and self._has_dead_variables) or kind.is_stateful_iterator
        is_set, queues = kind.name in ("set", "frozenset"), self._queues
        for key, child in visit.state.items():
            if type(child) not in _NUMBER_TYPES and (type(child) is not str or len(child) > MAX_ATOM_LENGTH):
                child_priority = (
                    max(priority, kind.get_child_priority(visit.value, key)) if has_own_priorities else priority
                )
                is_deferred = is_set or (type(key) is tuple and key[0] == "key")
                queues[2 * child_priority + is_deferred].append((child, visit, key))

    def _resolve_exclusions(self, roots: Roots) -> None:
        scopes = (
            [value for value in roots.objects.values() if get_kind(value) in _SCOPE_KINDS]
            if roots.excluded_names
            else []
        )
        for scope in scopes:
            for name in roots.excluded_names:
                child, owner, key = scope, None, ""
                for key in name.split("."):
                    owner, kind = child, get_kind(child) if child is not MISSING else None
                    child = kind.get_state(owner).get(key, MISSING) if kind else MISSING
                if child is not MISSING:
                    self._excluded_keys.setdefault(id(owner), set()).add(key)
                    self._excluded_ids.add(id(child))


def _is_library_iterator(value: Any, kind: Kind) -> bool:
    """Whether ``value`` is a library's reader. A replay positions it, and its variables may be tied to its process."""
    if type(value) is GeneratorType:
        module_name = value.gi_frame.f_globals.get("__name__") if value.gi_frame else None
        # Accelerate's generator holds a batch that it has loaded ahead, with RNG states that a replay lacks.
        return not (is_user_module_name(module_name) or module_name == "accelerate.data_loader")
    is_restorable = kind is BUILTIN_ITERATOR or kind.is_stateful_iterator
    return is_iterator(value) and not is_restorable and not is_user_module_name(type(value).__module__)


def format_path(steps: list[tuple[str, Any]]) -> str:
    """Return an expression for the path ``steps``: pairs of a parent's kind and a key, starting with the root's key."""
    text = ""
    for kind_name, key in steps[1:]:
        if kind_name in ("frame", "module", "generator", "instance", "class", "module wrapper", "data loader iterator"):
            text += f".{key}" if type(key) is str and key != "__dict__" else ""
        elif kind_name in ("list", "deque", "tuple", "dict", "OrderedDict", "defaultdict"):
            text += f"[{key!r}]" if type(key) is not tuple else f".{key[1]}" if key[0] == "attribute" else "[...]"
    is_variable = len(steps) > 1 and steps[1][0] in ("frame", "module")
    return text[1:] if is_variable else steps[0][1].strip("<>").removeprefix("tracked ") + text


def format_visit_path(visit: Visit) -> str:
    steps = [
        (ancestor.parent.kind.name if ancestor.parent else "", ancestor.key) for ancestor in visit.iterate_ancestors()
    ]
    return format_path(steps[::-1])
