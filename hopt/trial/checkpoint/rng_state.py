"""Captures and restores random number generators (RNGs): global RNGs, and RNGs that the trial's variables refer to."""

from __future__ import annotations

import os
import random
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

RngStates = dict[str, Any]
"""Maps each RNG's name to its state. Checkpoints store the names."""

_MAX_SEARCH_DEPTH = 3
_MAX_CONTAINER_LENGTH = 100
_MAX_VISITED_OBJECTS = 5000
_LEAF_TYPES = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)

_entropy_rng: random.Random | None = None


def seed_global_rngs(seed: int) -> None:
    """Seed the global RNGs with ``seed``, so that forked attempts do not repeat their runner's random sequences."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
        _seed_numpy_entropy(numpy.random.bit_generator, seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _seed_numpy_entropy(bit_generator_module: Any, seed: int) -> None:
    """Give ``default_rng()`` the same seeds in every attempt, so that it splits a data set in the same way."""
    get_entropy, owner_pid = bit_generator_module.randbits, os.getpid()

    def get_random_bits(bit_count: int) -> int:
        is_seeded = os.getpid() == owner_pid  # forked workers must not repeat each other's seeds
        return _entropy_rng.getrandbits(bit_count) if _entropy_rng and is_seeded else get_entropy(bit_count)

    global _entropy_rng
    _entropy_rng, bit_generator_module.randbits = random.Random(f"entropy {seed}"), get_random_bits


def get_entropy_rng() -> random.Random | None:
    return _entropy_rng


def is_rng(value: Any) -> bool:
    value_type, numpy_random, torch = type(value), sys.modules.get("numpy.random"), sys.modules.get("torch")
    return bool(
        value_type is random.Random
        or (numpy_random and value_type in (numpy_random.Generator, numpy_random.RandomState))
        or (torch and value_type is torch.Generator)
    )


def find_rngs(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the RNGs within ``_MAX_SEARCH_DEPTH`` references of ``variables``, keyed by dotted attribute path."""
    rngs: dict[str, Any] = {}
    visited_ids: set[int] = set()
    search_queue = deque((name, value, 0) for name, value in variables.items() if not name.startswith("__"))
    while search_queue and len(visited_ids) < _MAX_VISITED_OBJECTS:
        path, value, depth = search_queue.popleft()
        if issubclass(type(value), _LEAF_TYPES) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if is_rng(value):
            rngs[path] = value
        elif depth < _MAX_SEARCH_DEPTH:
            search_queue.extend((f"{path}.{key}", child, depth + 1) for key, child in _list_children(value))
    return rngs


def _list_children(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in (list, tuple):
        return list(enumerate(value)) if len(value) <= _MAX_CONTAINER_LENGTH else []
    if type(value) is not dict:
        if type(value).__module__.startswith("hopt.") or not type(value).__dictoffset__:
            return []
        value = object.__getattribute__(value, "__dict__")  # bypasses the class's attribute hooks
    return (
        [item for item in value.items() if type(item[0]) in (str, int)] if len(value) <= _MAX_CONTAINER_LENGTH else []
    )


class RngStateManager:
    """Captures and restores the global and the registered RNGs."""

    def __init__(self) -> None:
        self._rngs: dict[str, Any] = {}

    def register_rngs(self, rngs: Mapping[str, Any]) -> None:
        self._rngs.update(rngs)

    def unregister_rngs(self, rng_names: Iterable[str]) -> None:
        for name in rng_names:
            self._rngs.pop(name, None)

    def capture_states(self) -> RngStates:
        states: RngStates = {name: _get_rng_state(rng) for name, rng in self._rngs.items()}
        states["<random>"] = random.getstate()
        if numpy := sys.modules.get("numpy"):
            states["<numpy>"] = numpy.random.get_state(legacy=False)
        if torch := sys.modules.get("torch"):
            states["<torch>"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                states["<cuda>"] = torch.cuda.get_rng_state_all()
        return states

    def restore_states(self, states: RngStates | None) -> None:
        for name, state in (states or {}).items():
            if name in self._rngs:
                _set_rng_state(self._rngs[name], state)
            elif name == "<random>":
                random.setstate(state)
            elif name == "<numpy>":
                import_module("numpy.random").set_state(state)
            elif name == "<torch>":
                import_module("torch").set_rng_state(state)
            elif name == "<cuda>" and (cuda := import_module("torch.cuda")).device_count():
                cuda.init()  # before initialization torch queues this state, and a queued manual_seed overwrites it
                cuda.set_rng_state_all(state[: cuda.device_count()])


def _get_rng_state(rng: Any) -> Any:
    if hasattr(rng, "bit_generator"):
        return rng.bit_generator.state
    return rng.getstate() if isinstance(rng, random.Random) else rng.get_state()


def _set_rng_state(rng: Any, state: Any) -> None:
    if hasattr(rng, "bit_generator"):
        rng.bit_generator.state = state
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)
