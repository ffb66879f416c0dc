"""The interface through which a snapshot reads, creates and restores one kind of object."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, IntEnum
from typing import Any, ClassVar

State = dict[Any, Any]
"""One level of an object: its items or attributes. The values are atoms, or objects with states of their own."""

MISSING: Any = object()
"""Stands for an object that does not exist in this process."""

CLASS_KEY = ("attribute", "__class__")


class Marker(Enum):
    """Snapshots store this class's import path."""

    EXCLUDED = "excluded"  # replaces a child that is neither saved nor restored


class Priority(IntEnum):
    """The reason for which an object is in a snapshot. An object with several reasons has the lowest value."""

    REQUIRED = 0  # the trial can read the object again
    REPLAYED = 1  # the object belongs to an iterator that a resume advances to its position
    UNUSED = 2  # only an object in a dead variable refers to the object; library code may still use both
    DEAD = 3  # only variables that are assigned before their next use refer to the object


class Kind:
    """The base class leaves an object alone. Subclasses are stateless, and snapshots store their ``name``."""

    instances: ClassVar[dict[str, Kind]] = {}

    name = "external"
    is_mutable = True  # a mutable object is restored in place by set_state; any other is replaced by build_object
    is_always_saved = False  # whether the complete state is saved even if it equals the baseline
    has_content = False  # whether the object has data outside its state, which is compared by a digest
    needs_restored_children = False
    must_be_restored = False  # whether only the trial's code can create the object, although results depend on it
    is_stateful_iterator = False  # whether a restore must advance the object, which runs the trial's code

    def __init__(self) -> None:
        Kind.instances[self.name] = self

    def select_kind(self, value: Any) -> Kind | None:
        """Return the kind of ``value``, whose class maps to this kind; None if ``value`` is an atom."""
        return self

    def get_state(self, value: Any) -> State:
        return {}

    def set_state(self, value: Any, state: State) -> None:
        pass

    def get_child_priority(self, value: Any, key: Any) -> Priority:
        return Priority.REQUIRED

    def get_read_only_keys(self, state: State) -> Collection[Any]:
        """Return the keys whose objects are restored in place, but which ``set_state`` cannot assign."""
        return ()

    def get_layout(self, value: Any) -> Any:
        """Return plain data that must be equal for a saved object to be restored into ``value``."""
        return None

    def create_object(self, cls: Any, layout: Any) -> Any:
        """Return an empty mutable object for ``set_state``, or ``MISSING`` if only the trial's code can create one."""
        return MISSING

    def build_object(self, layout: Any, state: State) -> Any:
        """Return an immutable object."""
        return MISSING

    def get_hidden_state(self, value: Any) -> Any:
        """Return the data of a stateful iterator that is too expensive for ``get_state``."""
        return None

    def advance_iterator(self, value: Any, state: State, hidden_state: Any) -> None:
        """Move a stateful iterator to the position in ``state``."""

    def get_digest(self, value: Any) -> Any:
        raise NotImplementedError

    def get_content(self, value: Any) -> Any:
        raise NotImplementedError

    def set_content(self, value: Any, content: Any) -> None:
        raise NotImplementedError


class UnsavableKind(Kind):
    """An object whose state hopt can neither read nor compare, such as a simulator in C++."""

    name = "unsavable"


EXTERNAL = Kind()
UNSAVABLE = UnsavableKind()
