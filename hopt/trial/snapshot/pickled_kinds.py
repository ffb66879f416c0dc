"""The kinds for objects that only their own pickle protocol can read, and the picklers that snapshots use."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from importlib import import_module
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from hopt.trial.snapshot.digests import create_hasher
from hopt.trial.snapshot.kind import Kind
from hopt.trial.snapshot.libraries import is_importable

MAX_ATOM_LENGTH = 4096


class _CodePickler(pickle.Pickler):
    """Also pickles modules, and the classes and functions that have no importable name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if isinstance(value, type | FunctionType) and not is_importable(value):
            return pickle.loads, (import_module("cloudpickle").dumps(value),)
        return NotImplemented


class _ReferencePickler(_CodePickler):
    get_reference: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.get_reference(value)


class _ReferenceUnpickler(pickle.Unpickler):
    load_reference: Callable[[Any], Any]

    def persistent_load(self, reference: Any) -> Any:
        return self.load_reference(reference)


def pickle_value(value: Any, get_reference: Callable[[Any], Any] | None = None) -> bytes:
    """Objects for which ``get_reference`` does not return None are replaced by its result."""
    file = io.BytesIO()
    if get_reference:
        pickler = _ReferencePickler(file, protocol=4)
        pickler.get_reference = get_reference
        pickler.dump(value)
    else:
        _CodePickler(file, protocol=4).dump(value)
    return file.getvalue()


def unpickle_value(data: bytes, load_reference: Callable[[Any], Any]) -> Any:
    unpickler = _ReferenceUnpickler(io.BytesIO(data))
    unpickler.load_reference = load_reference
    return unpickler.load()


class _DigestPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, ModuleType | type | FunctionType) and value is not int
        return (int, (id(value),)) if is_code else NotImplemented


class PickledKind(Kind):
    """An object that is replaced by a copy if its pickle has changed."""

    name, is_mutable, has_content = "pickled", False, True

    def get_digest(self, value: Any) -> Any:
        hasher = create_hasher()
        file: Any = SimpleNamespace(write=lambda data: hasher.update(pickle.PickleBuffer(data).raw()))
        _DigestPickler(file, protocol=5).dump(value)
        return hasher.digest()


class ImmutableKind(Kind):
    """An immutable object that may be large, so it is saved only if it is not in the baseline."""

    name, is_mutable = "immutable", False


class TextKind(ImmutableKind):
    name = "text"

    def select_kind(self, value: Any) -> Kind | None:
        return IMMUTABLE if len(value) > MAX_ATOM_LENGTH else None


PICKLED, IMMUTABLE, TEXT = PickledKind(), ImmutableKind(), TextKind()
