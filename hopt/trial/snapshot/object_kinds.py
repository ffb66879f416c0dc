"""The kinds for instances of Python classes and for the built-in containers."""

from __future__ import annotations

import copyreg
import marshal
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from hopt.trial.snapshot import set_tables
from hopt.trial.snapshot.digests import compute_digest
from hopt.trial.snapshot.kind import CLASS_KEY, Kind, State

MIN_BULK_LENGTH = 1000
SEQUENCE_KIND_NAMES = ("list", "deque", "tuple")
_BULK_CHUNK_LENGTH = 4096
_TABLE_KEY = ("table",)
_MIN_OBJECT_ID = 1 << 24  # a key that may be the result of id() differs between attempts
_PLAIN_KEY_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


@cache
def _get_slots(cls: type) -> dict[str, Any]:
    slots = {name: getattr(cls, name, None) for name in copyreg._slotnames(cls)}  # type: ignore[attr-defined]
    if issubclass(cls, defaultdict):
        slots["default_factory"] = vars(defaultdict)["default_factory"]
    return {name: slot for name, slot in slots.items() if isinstance(slot, MemberDescriptorType)}


def get_attributes(value: Any) -> State:
    """Return the attributes of ``value``, without calling any attribute hook of its class."""
    cls: Any = type(value)
    attributes: State = {}
    if cls.__dictoffset__:
        instance_dict = object.__getattribute__(value, "__dict__")
        is_shared = sys.getrefcount(instance_dict) > 3  # the instance, the variable and the argument
        attributes = {"__dict__": instance_dict} if is_shared else dict(instance_dict)
    for name, slot in _get_slots(cls).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def set_attributes(value: Any, attributes: State) -> None:
    attributes = dict(attributes)
    cls: Any = attributes.pop(CLASS_KEY, type(value))
    if cls is not type(value):
        object.__setattr__(value, "__class__", cls)
    for name, slot in _get_slots(cls).items():
        if name in attributes:
            slot.__set__(value, attributes.pop(name))
        else:
            with suppress(AttributeError):
                slot.__delete__(value)
    if cls.__dictoffset__:
        instance_dict = object.__getattribute__(value, "__dict__")
        if (shared_dict := attributes.get("__dict__")) is None:
            instance_dict.clear()
            instance_dict.update(attributes)
        elif shared_dict is not instance_dict:
            object.__setattr__(value, "__dict__", shared_dict)


class InstanceKind(Kind):
    name = "instance"

    def get_state(self, value: Any) -> State:
        return {CLASS_KEY: type(value), **get_attributes(value)}

    def set_state(self, value: Any, state: State) -> None:
        set_attributes(value, state)

    def create_object(self, cls: Any, layout: Any) -> Any:
        return SimpleNamespace.__new__(cls) if issubclass(cls, SimpleNamespace) else object.__new__(cls)


class PartialKind(Kind):
    """An object of which only ``attribute_names`` are state, because the rest is tied to its process."""

    def __init__(self, name: str, attribute_names: tuple[str, ...], must_be_restored: bool = True) -> None:
        self.name, self._attribute_names, self.must_be_restored = name, attribute_names, must_be_restored
        super().__init__()

    def get_state(self, value: Any) -> State:
        return {name: vars(value)[name] for name in self._attribute_names if name in vars(value)}

    def set_state(self, value: Any, state: State) -> None:
        vars(value).update(state)


class ContainerKind(Kind):
    """A mutable container of the built-in class ``base``, or of a subclass. Attribute keys are tuples."""

    def __init__(self, base: Any) -> None:
        self.name, self.base = base.__name__, base
        super().__init__()

    def get_items(self, value: Any) -> State:
        return dict(enumerate(self.base.__iter__(value)))

    def set_items(self, value: Any, items: State) -> None:
        self.base.clear(value)
        self.base.extend(value, items.values())

    def get_state(self, value: Any) -> State:
        return self.add_attributes(value, self.get_items(value))

    def add_attributes(self, value: Any, state: State) -> State:
        if type(value) not in (list, dict, set, deque):
            if type(value) is not self.base:
                state[CLASS_KEY] = type(value)
            for name, attribute in get_attributes(value).items():
                state["attribute", name] = attribute
        return state

    def set_state(self, value: Any, state: State) -> None:
        self.set_items(value, self.extract_attributes(value, state))

    def extract_attributes(self, value: Any, state: State) -> State:
        """Assign the attributes in ``state`` to ``value``, and return the remaining entries."""
        items, attributes = {}, {}
        for key, child in state.items():
            if type(key) is tuple and key[0] == "attribute":
                attributes[key if key == CLASS_KEY else key[1]] = child
            else:
                items[key] = child
        set_attributes(value, attributes)
        return items

    def get_layout(self, value: Any) -> Any:
        return value.maxlen if self.base is deque else None

    def create_object(self, cls: Any, layout: Any) -> Any:
        value = self.base.__new__(cls or self.base)
        if self.base is deque:
            deque.__init__(value, (), layout)
        return value


class SetKind(ContainerKind):
    needs_restored_children = True  # a member's hash can depend on its state

    def get_items(self, value: Any) -> State:
        table_description = set_tables.describe_table(value)
        return super().get_items(value) | ({_TABLE_KEY: table_description} if table_description else {})

    def set_items(self, value: Any, items: State) -> None:
        self.set_members(value, [member for key, member in items.items() if key != _TABLE_KEY], items.get(_TABLE_KEY))

    def set_members(self, value: Any, members: list[Any], table_description: bytes | None) -> None:
        set.clear(value)
        set.update(value, members)
        set_tables.restore_table(value, members, table_description)


class MappingKind(ContainerKind):
    """If any key is not a plain value, the keys are children too, and entries are identified by their index."""

    def get_items(self, value: Any) -> State:
        items = dict(self.base.items(value))
        key_types = set(map(type, items))
        has_object_ids = int in key_types and any(type(key) is int and key >= _MIN_OBJECT_ID for key in items)
        if key_types <= _PLAIN_KEY_TYPES and not has_object_ids:
            return items
        indexed_items = {}
        for index, (key, child) in enumerate(items.items()):
            indexed_items["key", index], indexed_items["value", index] = key, child
        return indexed_items

    def set_items(self, value: Any, items: State) -> None:
        self.base.clear(value)
        for key, child in items.items():
            if type(key) is not tuple:
                self.base.__setitem__(value, key, child)
            elif key[0] == "key" and ("value", key[1]) in items:
                self.base.__setitem__(value, child, items["value", key[1]])


class BulkKind(Kind):
    """A long container of plain data. Its items are compared by one digest, instead of being visited individually."""

    has_content = True

    def __init__(self, container_kind: ContainerKind) -> None:
        self.name, self._container_kind, self._base = f"bulk {container_kind.name}", container_kind, container_kind.base
        super().__init__()

    def get_state(self, value: Any) -> State:
        return self._container_kind.add_attributes(value, {})

    def set_state(self, value: Any, state: State) -> None:
        self._container_kind.extract_attributes(value, state)

    def get_layout(self, value: Any) -> Any:
        return self._container_kind.get_layout(value)

    def create_object(self, cls: Any, layout: Any) -> Any:
        return self._container_kind.create_object(cls, layout)

    def get_digest(self, value: Any) -> Any:
        """Return None if ``value`` is not plain data."""
        items = self._iterate_items(value)
        try:
            chunks = iter(lambda: list(islice(items, _BULK_CHUNK_LENGTH)), [])
            return compute_digest(map(_serialize_chunk, chunks))
        except ValueError:
            return None

    def get_content(self, value: Any) -> Any:
        return [*self._iterate_items(value), *([set_tables.describe_table(value)] if self._base is set else [])]

    def set_content(self, value: Any, content: Any) -> None:
        if isinstance(self._container_kind, SetKind):
            self._container_kind.set_members(value, content[:-1], content[-1])
            return
        if not issubclass(self._base, dict):
            self._container_kind.set_items(value, dict(enumerate(content)))
            return
        self._base.clear(value)
        for key, child in content:
            self._base.__setitem__(value, key, child)

    def _iterate_items(self, value: Any) -> Iterator[Any]:
        return iter(self._base.items(value)) if issubclass(self._base, dict) else self._base.__iter__(value)


def _serialize_chunk(items: list[Any]) -> bytes:
    with suppress(TypeError, UnicodeError):  # joining strings is faster than marshal
        if (text := "\0".join(items)).count("\0") == len(items) - 1:
            return text.encode() + b"\xff"
    return marshal.dumps(items, 2)  # version 2 does not depend on reference counts


class TupleKind(Kind):
    is_mutable = False

    def __init__(self, base: Any) -> None:
        self.name, self._base = base.__name__, base
        super().__init__()

    def get_state(self, value: Any) -> State:
        state: State = dict(enumerate(self._base.__iter__(value)))
        if type(value) is not self._base:
            state[CLASS_KEY] = type(value)
        return state

    def build_object(self, layout: Any, state: State) -> Any:
        return self._base.__new__(state.pop(CLASS_KEY, self._base), state.values())


INSTANCE = InstanceKind()
TUPLE_KINDS: dict[type, Kind] = {base: TupleKind(base) for base in (tuple, frozenset)}
CONTAINER_KINDS: dict[type, ContainerKind] = {
    list: ContainerKind(list),
    deque: ContainerKind(deque),
    set: SetKind(set),
    **{base: MappingKind(base) for base in (dict, OrderedDict, defaultdict)},
}
BULK_KINDS: dict[Kind, BulkKind] = {kind: BulkKind(kind) for kind in CONTAINER_KINDS.values()}
