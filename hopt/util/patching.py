"""Wraps the functions of optional libraries, without importing a library that the program does not use."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the function ``name`` of ``owner`` by one that calls ``wrapper(original_function, *arguments)``."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(call_wrapper) if is_static else call_wrapper)


def call_after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call ``callback`` with the module ``module_name``: immediately if it is imported, or else after its import."""
    if module_name in sys.modules:
        callback(sys.modules[module_name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(module_name, callback))


class _ImportWatcher:
    def __init__(self, module_name: str, callback: Callable[[ModuleType], None]) -> None:
        self._module_name, self._callback = module_name, callback
        self._is_searching = False

    def find_spec(self, module_name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if module_name != self._module_name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(module_name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            wrap_attribute(spec.loader, "exec_module", self._execute_module)
        return spec

    def _execute_module(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._module_name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._callback(module)
