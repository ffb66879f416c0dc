"""The kinds for generators and for the iterators that are implemented in C."""

from __future__ import annotations

import ctypes
import gc
import io
import marshal
import sys
import warnings
from importlib import import_module
from inspect import GEN_CREATED, getgeneratorstate
from types import CellType, FunctionType, GeneratorType
from typing import Any

from hopt.trial.snapshot import bytecode, frames
from hopt.trial.snapshot.kind import EXTERNAL, MISSING, Kind, Priority, State

POSITION_KEY = ("position",)
LOADER_ITERATOR_NAME = "data loader iterator"
BUILTIN_ITERATOR_MODULES = ("builtins", "itertools", "collections", "_collections")
FINISHED_POSITION, _UNSTARTED_POSITION = "finished", "unstarted"
_UNORDERED_NAMES = ("dict_", "odict_", "set_")  # these iterators are rebuilt as iterators of lists
_MAX_SEEK_STEPS = 1_000_000


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def is_builtin_iterator(value: Any) -> bool:
    cls = type(value)
    return is_iterator(value) and cls.__module__ in BUILTIN_ITERATOR_MODULES and cls is not GeneratorType


class BuiltinIteratorKind(Kind):
    """An iterator such as ``enumerate`` or ``itertools.count``. Its state is the flattened result of ``__reduce__``."""

    name, is_mutable, needs_restored_children = "builtin iterator", False, True
    is_always_saved = True

    def select_kind(self, value: Any) -> Kind | None:
        return EXTERNAL if any(map(_is_pass_through, list_source_iterators(value))) else self

    def get_state(self, value: Any) -> State:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 deprecates pickling itertools objects
            function, arguments, *extras = value.__reduce__()
        state: State = {"function": function, **{("argument", index): item for index, item in enumerate(arguments)}}
        if extras and type(extras[0]) is tuple:
            state |= {("state", index): item for index, item in enumerate(extras[0])}
        elif extras and extras[0] is not None:
            state["state"] = extras[0]
        return state

    def build_object(self, layout: Any, state: State) -> Any:
        def list_items(label: str) -> tuple[Any, ...]:
            return tuple(item for key, item in state.items() if type(key) is tuple and key[0] == label)

        iterator = state["function"](*list_items("argument"))
        if "state" in state or list_items("state"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                iterator.__setstate__(state.get("state", list_items("state")))
        return iterator


def list_source_iterators(iterator: Any) -> list[Any]:
    """Return the iterators other than built-in ones from which ``iterator`` takes its items."""
    if not is_builtin_iterator(iterator):
        return [iterator]
    try:
        children = BUILTIN_ITERATOR.get_state(iterator).values()
    except TypeError:
        return [iterator]
    return [source for child in children if is_iterator(child) for source in list_source_iterators(child)]


def swap_iterators(iterator: Any, other_iterator: Any) -> bool:
    """Exchange the fields of two built-in iterators of one class, and return whether that was possible.

    A ``for`` statement holds its iterator on the interpreter's stack, where it cannot be replaced, and most iterators
    have no method that sets their position. An exchange leaves every reference count correct. Neither iterator
    may be fetching an item.
    """
    cls = type(iterator)
    if cls is not type(other_iterator) or cls.__weakrefoffset__ or cls.__dictoffset__ or cls.__itemsize__:
        return False
    size = cls.__basicsize__ - object.__basicsize__
    fields, other_fields = (
        (ctypes.c_char * size).from_address(id(value) + object.__basicsize__) for value in (iterator, other_iterator)
    )
    fields.raw, other_fields.raw = other_fields.raw, fields.raw
    return True


def set_enumerate_count(iterator: Any, count: int) -> None:
    """Set the next index of an ``enumerate`` object, which may be fetching an item. The index is its first field."""
    field = ctypes.c_ssize_t.from_address(id(iterator) + object.__basicsize__)
    assert field.value == iterator.__reduce__()[1][1], f"The layout of enumerate is unknown in Python {sys.version}."
    field.value = count


class GeneratorKind(Kind):
    """A generator is advanced to the saved ``yield``, and then gets its variables and the positions of its loops."""

    name, is_always_saved, is_stateful_iterator = "generator", True, True
    must_be_restored = True

    def select_kind(self, value: Any) -> Kind | None:
        return EXTERNAL if _is_pass_through(value) else self

    def get_state(self, value: Any) -> State:
        variables: State = dict(frames.read_variables(value.gi_frame)) if value.gi_frame else {}
        iterators = {("iterator", index): iterator for index, iterator in enumerate(_list_iterators(value))}
        return {POSITION_KEY: _describe_position(value), **variables, **iterators}

    def set_state(self, value: Any, state: State) -> None:
        if value.gi_frame:
            frames.write_variables(value.gi_frame, {key: child for key, child in state.items() if type(key) is str})

    def get_child_priority(self, value: Any, key: Any) -> Priority:
        frame = value.gi_frame
        is_dead = frame and key in bytecode.find_dead_variables(frame.f_code, frame.f_lasti)
        return Priority.DEAD if is_dead else Priority.REQUIRED

    def get_layout(self, value: Any) -> Any:
        return value.__qualname__

    def get_hidden_state(self, value: Any) -> Any:
        return (marshal.dumps(value.gi_code), value.gi_frame.f_globals.get("__name__")) if value.gi_frame else None

    def create_generator(self, state: State, hidden_state: Any) -> Any:
        """Return a new generator, called with the saved values of its parameters; ``MISSING`` if one is unbound."""
        if hidden_state is None:
            generator = (None for _ in ())
            generator.close()
            return generator
        code, values = marshal.loads(hidden_state[0]), {".0": state.get(("iterator", 0))} | state
        positional_names = code.co_varnames[: code.co_argcount]
        keyword_names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        if any(name not in values for name in positional_names + keyword_names + code.co_freevars):
            return MISSING
        cells = tuple(CellType(values[name]) for name in code.co_freevars)
        function = FunctionType(code, vars(import_module(hidden_state[1])), closure=cells)
        return function(*map(values.get, positional_names), **{name: values[name] for name in keyword_names})

    def has_unknown_position(self, value: Any) -> bool:
        """Whether ``value`` iterates over a file, whose position is not readable during iteration."""
        sources = (source for iterator in _list_iterators(value) for source in list_source_iterators(iterator))
        return any(isinstance(source, io.IOBase) and not _can_tell(source) for source in sources)

    def seek_position(self, value: Any, position: str) -> bool:
        """Advance ``value`` to ``position``, and return whether it got there."""
        if position == FINISHED_POSITION:
            value.close()
        for _ in range(_MAX_SEEK_STEPS):
            if _describe_position(value) == position:
                return True
            if position == _UNSTARTED_POSITION or next(value, MISSING) is MISSING:
                break
        return False


def _describe_position(generator: Any) -> str:
    """Return the offset at which ``generator`` is suspended, and what ``swap_iterators`` cannot change in its loops."""
    if not generator.gi_frame:
        return FINISHED_POSITION
    if getgeneratorstate(generator) == GEN_CREATED:
        return _UNSTARTED_POSITION
    loops = [
        (type(iterator).__name__, type(iterator).__name__.startswith(_UNORDERED_NAMES) and iterator.__length_hint__())
        for iterator in _list_iterators(generator)
        if is_builtin_iterator(iterator)
    ]
    return repr((generator.gi_frame.f_lasti, loops))


def _is_pass_through(iterator: Any) -> bool:
    """Whether ``iterator`` passes on the items of a resumable loop, which restores its own position."""
    frame = iterator.gi_frame if type(iterator) is GeneratorType else None
    if frame and iterator.gi_running:  # its frame is on the call stack
        return True
    module_name = frame.f_globals.get("__name__") if frame else type(iterator).__module__
    return str(module_name).startswith(("hopt.trial.checkpoint.", "tqdm.", "rich."))


def _list_iterators(generator: Any) -> list[Any]:
    """Return the iterators that a suspended ``generator`` refers to, including those of its ``for`` statements."""
    if not generator.gi_frame:
        return []
    referents = gc.get_referents(generator.gi_frame if sys.version_info < (3, 11) else generator)
    return [referent for referent in referents if is_iterator(referent)]


def _can_tell(file: Any) -> bool:
    try:
        return bool(file.closed or file.tell() >= 0)
    except OSError:
        return False


BUILTIN_ITERATOR, GENERATOR = BuiltinIteratorKind(), GeneratorKind()
