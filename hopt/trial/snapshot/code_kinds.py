"""The kinds for modules, classes, functions, and the objects that bind or refer to other objects."""

from __future__ import annotations

import gc
import importlib
import marshal
import pickle
import sys
import weakref
from abc import ABCMeta
from contextlib import suppress
from enum import EnumMeta
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from hopt.trial.snapshot import frames
from hopt.trial.snapshot.kind import CLASS_KEY, EXTERNAL, MISSING, Kind, State
from hopt.trial.snapshot.libraries import find_by_name, is_importable, is_user_module, is_user_module_name

BASES_KEY = ("attribute", "__bases__")
_GENERATED_CLASS_MEMBERS = (
    "__dict__",
    "__weakref__",
    "__abstractmethods__",
    "_abc_impl",
    "__slotnames__",
    "__annotations__",
)


def _is_special_name(name: Any) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")


def get_namespace_owner(global_variables: dict[str, Any]) -> Any:
    """Return the module of ``global_variables``, or the dict itself for a function that was unpickled by value."""
    module = sys.modules.get(global_variables.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is global_variables else global_variables


class ModuleKind(Kind):
    name = "module"

    def select_kind(self, value: Any) -> Kind | None:
        return self if is_user_module(value) else None

    def get_state(self, value: Any) -> State:
        return {name: child for name, child in list(vars(value).items()) if not _is_special_name(name)}

    def set_state(self, value: Any, state: State) -> None:
        vars(value).update(state)

    def get_layout(self, value: Any) -> Any:
        return value.__name__

    def create_object(self, cls: Any, layout: Any) -> Any:
        return importlib.import_module(layout)


class ClassKind(Kind):
    """A class of the trial's code, or a class that was created at run time.

    Its state is its data attributes, and also its methods if a restore may have to assemble the class.
    """

    name = "class"

    def select_kind(self, value: Any) -> Kind | None:
        is_hook_counter = value is find_by_name("torch.utils.hooks", "RemovableHandle")
        is_defined_in_python = bool(value.__flags__ & 1 << 9) and not value.__flags__ & 1 << 8
        is_dynamic = is_defined_in_python and not is_importable(value)
        return self if is_dynamic or is_hook_counter or is_user_module_name(value.__module__) else None

    def get_state(self, value: Any) -> State:
        if isinstance(value, EnumMeta):
            return {}
        if _can_assemble_class(value):
            members = {name: child for name, child in vars(value).items() if name not in _GENERATED_CLASS_MEMBERS}
            return {CLASS_KEY: type(value), BASES_KEY: value.__bases__, **members}
        return {
            name: child
            for name, child in vars(value).items()
            if not (_is_special_name(name) or name == "_abc_impl" or hasattr(type(child), "__get__"))
        }

    def set_state(self, value: Any, state: State) -> None:
        for name, child in state.items():
            if type(name) is str and vars(value).get(name, MISSING) is not child:
                type.__setattr__(value, name, child)

    def assemble_class(self, metaclass: Any, bases: tuple[type, ...], layout: Any) -> Any:
        """Return a class without members, for ``set_state``."""
        return metaclass(layout[1].rpartition(".")[2], bases, {"__module__": layout[0], "__qualname__": layout[1]})

    def get_layout(self, value: Any) -> Any:
        return value.__module__, value.__qualname__

    def serialize_class(self, value: Any) -> bytes | None:
        """Return a pickle of the class ``value``; None if it must be assembled, or cannot be pickled."""
        if is_importable(value):
            return pickle.dumps(value)
        if _can_assemble_class(value):
            return None
        with suppress(Exception):
            return bytes(importlib.import_module("cloudpickle").dumps(value))
        return None


def _can_assemble_class(cls: Any) -> bool:
    is_generated = "__slots__" in vars(cls) or "__dataclass_fields__" in vars(cls)
    return type(cls) in (type, ABCMeta) and not is_generated and not is_importable(cls)


class DescriptorKind(Kind):
    """A ``property``, a ``staticmethod`` or a ``classmethod``."""

    name, is_mutable = "descriptor", False

    def get_state(self, value: Any) -> State:
        names = ("fget", "fset", "fdel") if type(value) is property else ("__func__",)
        return {CLASS_KEY: type(value), **{name: getattr(value, name) for name in names}}

    def build_object(self, layout: Any, state: State) -> Any:
        return state.pop(CLASS_KEY)(*state.values())


class FunctionKind(Kind):
    name, is_mutable = "function", False

    def select_kind(self, value: Any) -> Kind | None:
        module_name = value.__globals__.get("__name__")
        if is_user_module_name(module_name):
            return self
        if is_importable(value):
            return None
        return EXTERNAL if str(module_name).startswith(("hopt.", "torch._dynamo", "torch.distributed")) else self

    def get_state(self, value: Any) -> State:
        state: State = dict(enumerate(value.__closure__ or ()))
        return state | {
            "__globals__": get_namespace_owner(value.__globals__),
            "__defaults__": value.__defaults__,
            "__kwdefaults__": value.__kwdefaults__,
            "__dict__": value.__dict__,
        }

    def get_layout(self, value: Any) -> Any:
        return value.__module__, value.__qualname__

    def serialize_code(self, value: Any) -> tuple[bytes, list[str]] | None:
        """Return the code of ``value``, and the variables that it shares with a running frame; None if importable."""
        if is_importable(value):
            return None
        code, shared_names = value.__code__, []
        if frame := _find_defining_frame(code):
            variables = frames.read_variables(frame)
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                if variables.get(name, MISSING) is CELL.get_state(cell).get("cell_contents", MISSING):
                    shared_names.append(name)
        return marshal.dumps(code), shared_names

    def build_function(self, layout: Any, state: State, serialized_code: tuple[bytes, list[str]] | None) -> Any:
        if serialized_code is None:
            importlib.import_module(layout[0])
            return find_by_name(*layout) or MISSING
        code, shared_names = marshal.loads(serialized_code[0]), serialized_code[1]
        frame = _find_defining_frame(code)
        cells = tuple(
            frames.find_cell(frame, name) if frame and name in shared_names else state[index]
            for index, name in enumerate(code.co_freevars)
        )
        owner = state["__globals__"]
        namespace = vars(owner) if isinstance(owner, ModuleType) else owner
        function = FunctionType(code, namespace, None, state["__defaults__"], cells)
        function.__module__, function.__qualname__ = layout
        function.__kwdefaults__, function.__dict__ = state["__kwdefaults__"], state["__dict__"]
        return function


def _find_defining_frame(code: CodeType) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and code not in frame.f_code.co_consts:
        frame = frame.f_back
    return frame


class CellKind(Kind):
    name = "cell"

    def get_state(self, value: Any) -> State:
        try:
            return {"cell_contents": value.cell_contents}
        except ValueError:  # the variable is unbound
            return {}

    def set_state(self, value: Any, state: State) -> None:
        if state:
            value.cell_contents = state["cell_contents"]

    def create_object(self, cls: Any, layout: Any) -> Any:
        return CellType()


class MethodKind(Kind):
    name, is_mutable = "method", False

    def get_state(self, value: Any) -> State:
        return {"__self__": value.__self__, "__func__": value.__func__}

    def build_object(self, layout: Any, state: State) -> Any:
        is_complete = all(child is not None for child in state.values())
        return MethodType(state["__func__"], state["__self__"]) if is_complete else MISSING


class BuiltinMethodKind(Kind):
    name, is_mutable = "builtin method", False

    def select_kind(self, value: Any) -> Kind | None:
        is_function = value.__self__ is None or issubclass(type(value.__self__), ModuleType | type)
        return None if is_function else EXTERNAL if "pybind11" in type(value.__self__).__name__ else self

    def get_state(self, value: Any) -> State:
        return {"__self__": value.__self__, "__name__": value.__name__}

    def build_object(self, layout: Any, state: State) -> Any:
        return getattr(state["__self__"], state["__name__"], MISSING)


class PartialFunctionKind(Kind):
    name = "partial"

    def get_state(self, value: Any) -> State:
        names = ("func", "args", "keywords", "__dict__")
        return {CLASS_KEY: type(value)} | {name: getattr(value, name) for name in names}

    def set_state(self, value: Any, state: State) -> None:
        value.__setstate__((state.get("func", value.func), state["args"], state["keywords"], state["__dict__"]))

    def create_object(self, cls: Any, layout: Any) -> Any:
        return partial.__new__(cls, int)


class WeakReferenceKind(Kind):
    name, is_mutable = "weak reference", False

    def get_state(self, value: Any) -> State:
        if type(value) not in weakref.ProxyTypes:
            return {"target": weakref.ref.__call__(value), "callback": value.__callback__}
        try:
            return {"target": value.__repr__.__self__}
        except ReferenceError:
            return {"target": None}

    def build_object(self, layout: Any, state: State) -> Any:
        target = set() if state["target"] is None else state["target"]  # a temporary set gives a dead reference
        return weakref.ref(target, state["callback"]) if "callback" in state else weakref.proxy(target)


class SentinelKind(Kind):
    name, is_mutable = "sentinel", False

    def build_object(self, layout: Any, state: State) -> Any:
        module_name, _, name = state["name"].partition(":")
        return getattr(importlib.import_module(module_name), name)


class DictViewKind(Kind):
    name, is_mutable = "dict view", False

    def get_state(self, value: Any) -> State:
        return {"dict": gc.get_referents(value)[0], "method": type(value).__name__.partition("_")[2]}

    def build_object(self, layout: Any, state: State) -> Any:
        return getattr(state["dict"], state["method"])()


class EnumMemberKind(Kind):
    name, is_mutable = "enum member", False

    def select_kind(self, value: Any) -> Kind | None:
        return None if is_importable(type(value)) else self

    def get_state(self, value: Any) -> State:
        return {CLASS_KEY: type(value), "value": value.value}

    def build_object(self, layout: Any, state: State) -> Any:
        return state[CLASS_KEY](state["value"])


MODULE, CLASS, FUNCTION, CELL = ModuleKind(), ClassKind(), FunctionKind(), CellKind()
METHOD, BUILTIN_METHOD, PARTIAL_FUNCTION = MethodKind(), BuiltinMethodKind(), PartialFunctionKind()
WEAK_REFERENCE, ENUM_MEMBER, DESCRIPTOR = WeakReferenceKind(), EnumMemberKind(), DescriptorKind()
SENTINEL, DICT_VIEW = SentinelKind(), DictViewKind()
