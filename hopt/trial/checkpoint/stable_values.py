"""Values that the code before a loop must get again in a resumed attempt, such as a seed taken from the clock."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from hopt.store.trial_directory import STABLE_VALUES_NAME
from hopt.trial.context import AttemptContext
from hopt.util.files import write_file_atomically
from hopt.util.patching import wrap_attribute

_MAX_VALUE_COUNT = 1000


class StableValues:
    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._call_counts: Counter[str] = Counter()
        self._is_modified = False

    @property
    def _path(self) -> Path:
        return self._context.trial_directory.get_replay_path(STABLE_VALUES_NAME, self._context.rank_and_world_size[0])

    @cached_property
    def _values(self) -> dict[str, Any]:
        is_resumed = len(self._context.valid_attempts) > 1 and self._path.exists()
        first_attempt, values = json.loads(self._path.read_bytes()) if is_resumed else (None, {})
        return values if first_attempt == self._context.spec.first_valid_attempt else {}

    def resolve_value(self, name: str, value: Any) -> Any:
        """Return what the same call returned in an earlier attempt, or else ``value``, which must be JSON data."""
        self._call_counts[name] += 1
        key = f"{name} {self._call_counts[name]}"
        if key not in self._values and len(self._values) < _MAX_VALUE_COUNT:
            self.set_value(key, value)
        return self._values.get(key, value)

    def get_value(self, key: str) -> Any:
        return self._values.get(key)

    def set_value(self, key: str, value: Any) -> None:
        self._values[key], self._is_modified = value, True

    def write_values(self) -> None:
        if self._is_modified:
            write_file_atomically(self._path, json.dumps([self._context.spec.first_valid_attempt, self._values]))
            self._is_modified = False


def stabilize_seeds(module: Any, function_name: str, resolve_seed: Callable[[str, int], int]) -> None:
    """Pass the integer seeds of the function ``function_name`` through ``resolve_seed``, with the caller's location."""

    def set_seed(set_original_seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is int:
            frame = sys._getframe(2)
            location = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            args = (resolve_seed(f"{module.__name__} seed at {location}", args[0]),)
        return set_original_seed(*args, **kwargs)

    wrap_attribute(module, function_name, set_seed)
    function = getattr(module, function_name)
    function.__module__, function.__qualname__ = module.__name__, function_name  # pickle finds it by these names
