"""Maps each object to its kind. An *atom* has none: it is immutable, and a snapshot stores it by value or by name."""

from __future__ import annotations

import argparse
import copyreg
import io
import random
import struct
import threading
import types
import weakref
from enum import Enum
from functools import partial
from typing import Any

from hopt.trial.snapshot import array_kinds, code_kinds, iterator_kinds, object_kinds, resource_kinds
from hopt.trial.snapshot.frames import FRAME, FrameScope
from hopt.trial.snapshot.kind import EXTERNAL, UNSAVABLE, Kind
from hopt.trial.snapshot.libraries import get_type_name, is_external_class, is_framework_module_name
from hopt.trial.snapshot.pickled_kinds import IMMUTABLE, PICKLED, TEXT

_HEAP_TYPE_FLAG, _NATIVE_TYPE_FLAGS = 1 << 9, 1 << 7 | 1 << 8
_PICKLE_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")

_kinds_by_class: dict[type, Kind | None] = {
    **dict.fromkeys((type(None), bool, int, float, complex, range, slice, type(...))),
    **dict.fromkeys((str, bytes), TEXT),
    **dict.fromkeys(weakref.ProxyTypes, code_kinds.WEAK_REFERENCE),
    **dict.fromkeys((types.MethodDescriptorType, types.WrapperDescriptorType)),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), code_kinds.BUILTIN_METHOD),
    **dict.fromkeys((types.CodeType, types.MappingProxyType), EXTERNAL),
    **dict.fromkeys((types.GenericAlias, types.UnionType, object), IMMUTABLE),
    **dict.fromkeys((type(threading.Lock()), type(threading.RLock())), resource_kinds.LOCK),
    **dict.fromkeys((property, staticmethod, classmethod), code_kinds.DESCRIPTOR),
    types.FunctionType: code_kinds.FUNCTION,
    types.MethodType: code_kinds.METHOD,
    types.CellType: code_kinds.CELL,
    types.GeneratorType: iterator_kinds.GENERATOR,
    random.SystemRandom: EXTERNAL,
    FrameScope: FRAME,
}

# The first class of an object's method resolution order that is listed here determines its kind. The keys are names,
# so that no library is imported.
KINDS_BY_TYPE_NAME: dict[str, Kind | None] = {
    **dict.fromkeys(
        """
        numpy.generic numpy.dtype numpy.ufunc torch.dtype torch.device torch.Size torch.layout torch.memory_format
        pathlib.PurePath pathlib._local.PurePath datetime.date datetime.time datetime.timedelta decimal.Decimal
        fractions.Fraction re.Pattern uuid.UUID
        """.split()  # noqa: SIM905
    ),
    **dict.fromkeys(("jax.Array", "jaxlib._jax.ArrayImpl", "jax._src.prng.PRNGKeyArray"), IMMUTABLE),
    **dict.fromkeys(("pyarrow.lib._Tabular", "pyarrow.lib._PandasConvertible", "pyarrow.lib.Schema"), IMMUTABLE),
    **dict.fromkeys(
        ("random.Random", "numpy.random.mtrand.RandomState", "numpy.random.bit_generator.BitGenerator"),
        resource_kinds.RNG,
    ),
    **dict.fromkeys(
        ("threading.Thread", "multiprocessing.process.BaseProcess", "subprocess.Popen"), resource_kinds.WORKER
    ),
    **dict.fromkeys(
        (
            "torch.nn.parallel.distributed.DistributedDataParallel",
            "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel",
            "torch._dynamo.eval_frame.OptimizedModule",
        ),
        array_kinds.MODULE_WRAPPER,
    ),
    **dict.fromkeys(("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items"), code_kinds.DICT_VIEW),
    "threading.Condition": resource_kinds.CONDITION,
    "tqdm.std.tqdm": resource_kinds.PROGRESS_BAR,
    **dict.fromkeys(("logging.Logger", "typing._GenericAlias"), IMMUTABLE),
    "torch._C.Generator": resource_kinds.RNG,
    "numpy.random._generator.Generator": resource_kinds.NUMPY_GENERATOR,
    "numpy.ndarray": array_kinds.ARRAY,
    "torch.Tensor": array_kinds.TENSOR,
    "torch.storage.UntypedStorage": array_kinds.STORAGE,
    "torch.jit._script.ScriptModule": array_kinds.SCRIPT_MODULE,
    # These classes have state, although some of their subclasses are defined in external modules.
    "torch.nn.modules.module.Module": object_kinds.INSTANCE,
    "torch.optim.optimizer.Optimizer": object_kinds.INSTANCE,
    "torch.amp.grad_scaler.GradScaler": object_kinds.INSTANCE,
    get_type_name(argparse.Namespace): object_kinds.INSTANCE,
}


class _CustomPickleKind(Kind):
    """Selects the kind for an instance of a Python class that defines how it is pickled."""

    name = "custom pickle"

    def select_kind(self, value: Any) -> Kind | None:
        cls = type(value)
        if any(getattr(cls, name) is not getattr(object, name) for name in _PICKLE_METHODS[:2]):
            return PICKLED
        # A state that only omits attributes, such as open files, reveals nothing that the attributes lack.
        state, attributes = value.__getstate__(), getattr(value, "__dict__", {})
        is_subset = isinstance(state, dict) and all(
            child is None or child is attributes.get(name) or name == "_sklearn_version"
            for name, child in state.items()
        )
        return object_kinds.INSTANCE if is_subset else PICKLED


_CUSTOM_PICKLE = _CustomPickleKind()


def get_kind(value: Any) -> Kind | None:
    """Return the kind of ``value``; None for an atom."""
    cls = type(value)
    try:
        kind = _kinds_by_class[cls]
    except KeyError:
        kind = _kinds_by_class[cls] = _classify_class(cls)
    try:
        return kind and kind.select_kind(value)
    except Exception:
        return UNSAVABLE


def register_kind(cls: type, kind: Kind) -> None:
    """Use ``kind`` for the instances of ``cls`` and of its subclasses."""
    KINDS_BY_TYPE_NAME[get_type_name(cls)] = kind


def _classify_class(cls: type) -> Kind | None:
    for base, kind in (
        (type, code_kinds.CLASS),
        (types.ModuleType, code_kinds.MODULE),
        (Enum, code_kinds.ENUM_MEMBER),
        (weakref.ref, code_kinds.WEAK_REFERENCE),
        (partial, code_kinds.PARTIAL_FUNCTION),
    ):
        if issubclass(cls, base):
            return kind
    for type_name in map(get_type_name, cls.__mro__):
        if type_name in KINDS_BY_TYPE_NAME:
            return KINDS_BY_TYPE_NAME[type_name]
    if is_external_class(cls):
        return EXTERNAL
    if issubclass(cls, io.IOBase):
        is_in_memory = issubclass(cls, io.StringIO | io.BytesIO)
        return PICKLED if is_in_memory else resource_kinds.FILE if cls.__module__ == "_io" else EXTERNAL
    native_base = _find_native_base(cls)
    if container_kind := object_kinds.CONTAINER_KINDS.get(native_base) or object_kinds.TUPLE_KINDS.get(native_base):
        return container_kind
    if hasattr(cls, "__next__") and cls.__module__ in iterator_kinds.BUILTIN_ITERATOR_MODULES:
        return iterator_kinds.BUILTIN_ITERATOR
    if native_base not in (object, types.SimpleNamespace):
        return PICKLED
    owners = [base for base in cls.__mro__ if base not in native_base.__mro__ and vars(base).keys() & _PICKLE_METHODS]
    has_custom_pickle = owners and not is_framework_module_name(owners[0].__module__)
    return _CUSTOM_PICKLE if has_custom_pickle else object_kinds.INSTANCE


def _find_native_base(cls: type) -> type:
    """Return the first base class that is implemented in C, and may therefore have state outside its attributes."""
    for base in cls.__mro__:
        if base.__module__ == "typing":  # Generic has no state, but is implemented in C from Python 3.12 on
            continue
        is_static = not base.__flags__ & _HEAP_TYPE_FLAG or base.__flags__ & _NATIVE_TYPE_FLAGS
        if is_static or getattr(base.__new__, "__self__", None) is base:
            pointer_count = len(copyreg._slotnames(cls)) + 2  # type: ignore[attr-defined]
            has_hidden_fields = cls.__basicsize__ > object.__basicsize__ + pointer_count * struct.calcsize("P")
            return cls if base is object and has_hidden_fields else base
    return object
