"""The kinds for random number generators (RNGs), open files and locks."""

from __future__ import annotations

import os
import pickle
import random
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

from hopt.trial.snapshot.kind import CLASS_KEY, EXTERNAL, MISSING, UNSAVABLE, Kind, State
from hopt.trial.snapshot.libraries import find_by_name
from hopt.trial.snapshot.object_kinds import PartialKind


class RngKind(Kind):
    """An RNG is always saved, because an unseeded one starts differently in each process."""

    name, is_always_saved = "rng", True

    def get_state(self, value: Any) -> State:
        rng_state: Any
        if isinstance(value, random.Random):
            rng_state = random.Random.getstate(value)
        elif hasattr(value, "manual_seed"):
            import ctypes

            tensor = value.get_state()
            rng_state = ctypes.string_at(tensor.data_ptr(), len(tensor))
        elif hasattr(value, "get_state"):
            rng_state = value.get_state(legacy=False)
        else:  # the seed sequence counts the generators that it has spawned
            return {
                CLASS_KEY: type(value),
                "state": _pickle_state(value.state),
                "seeds": _pickle_state(value._seed_seq),
            }
        return {CLASS_KEY: type(value), "state": _pickle_state(rng_state)}

    def set_state(self, value: Any, state: State) -> None:
        rng_state = pickle.loads(state["state"])
        if isinstance(value, random.Random):
            random.Random.setstate(value, rng_state)
        elif hasattr(value, "manual_seed"):
            torch = sys.modules["torch"]
            value.set_state(torch.frombuffer(bytearray(rng_state), dtype=torch.uint8))
        elif hasattr(value, "set_state"):
            value.set_state(rng_state)
        else:
            if (seed_sequence := pickle.loads(state["seeds"])) is not None:
                type(value).__init__(value, seed_sequence)
            value.state = rng_state

    def get_layout(self, value: Any) -> Any:
        return str(value.device) if hasattr(value, "manual_seed") else None

    def create_object(self, cls: Any, layout: Any) -> Any:
        return cls(layout) if layout else cls()


def _pickle_state(value: Any) -> bytes:
    return pickle.dumps(value, protocol=4)


class NumpyGeneratorKind(Kind):
    name, is_mutable = "numpy generator", False

    def get_state(self, value: Any) -> State:
        return {CLASS_KEY: type(value), "bit_generator": value.bit_generator}

    def build_object(self, layout: Any, state: State) -> Any:
        return state[CLASS_KEY](state["bit_generator"])


def list_global_rngs() -> dict[str, Any]:
    """Return the global RNGs of the imported libraries. Snapshots store the keys."""
    rngs = {"<random>": random._inst}
    if "numpy.random" in sys.modules:
        rngs["<numpy>"] = find_by_name("numpy.random.mtrand", "_rand")
    if torch := sys.modules.get("torch"):
        rngs["<torch>"] = torch.default_generator
        rngs |= {f"<cuda {index}>": rng for index, rng in enumerate(torch.cuda.default_generators)}
    return rngs


def load_global_rng(key: str) -> Any:
    """Return the global RNG ``key``, after initializing its library; ``MISSING`` if this machine lacks its device."""
    if key == "<numpy>":
        import_module("numpy.random")
    elif key == "<torch>":
        import_module("torch")
    elif key.startswith("<cuda ") and (cuda := import_module("torch.cuda")).device_count():
        cuda.init()
    return list_global_rngs().get(key, MISSING)


class FileKind(Kind):
    """An open file. Its content is left alone, but reading and writing continue at the saved offset."""

    name = "file"

    def get_state(self, value: Any) -> State:
        with suppress(OSError, ValueError):  # a pipe, a closed file, or a text file that is being iterated
            value.flush()
            if "a" not in getattr(value, "mode", "") and value.fileno() > 2:
                return {"offset": value.tell()}
        return {}

    def set_state(self, value: Any, state: State) -> None:
        if "offset" in state and not value.closed:
            value.flush()
            if not value.writable() or state["offset"] <= os.fstat(value.fileno()).st_size:
                value.seek(state["offset"])

    def get_layout(self, value: Any) -> Any:
        path = getattr(value, "name", None)
        return _FileLayout(path if isinstance(path, str) else None, getattr(value, "mode", "r"), value.closed)

    def create_object(self, cls: Any, layout: Any) -> Any:
        if layout.path is None:
            return MISSING
        if layout.path in ("<stdout>", "<stderr>"):
            return getattr(sys, layout.path[1:-1])
        mode = layout.mode.replace("w", "a").replace("x", "a")
        file = open(os.devnull if layout.is_closed else layout.path, mode)  # noqa: SIM115
        if layout.is_closed:
            file.close()
        return file


class _FileLayout:
    """Any two layouts are equal, because a file's path may differ between attempts. Snapshots store this class."""

    def __init__(self, path: str | None, mode: str, is_closed: bool) -> None:
        self.path, self.mode, self.is_closed = path, mode, is_closed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FileLayout)


class LockKind(Kind):
    name = "lock"

    def get_layout(self, value: Any) -> Any:
        return "RLock" if "RLock" in type(value).__name__ else "Lock"

    def create_object(self, cls: Any, layout: Any) -> Any:
        return getattr(threading, layout)()


class ConditionKind(Kind):
    """A condition variable, such as those of a ``queue.Queue``."""

    name, is_mutable = "condition", False

    def get_state(self, value: Any) -> State:
        return {"_lock": value._lock}

    def build_object(self, layout: Any, state: State) -> Any:
        return threading.Condition(state["_lock"])


class WorkerKind(Kind):
    """A thread or a child process. While it runs, it has state that cannot be read."""

    name = "worker"

    def select_kind(self, value: Any) -> Kind | None:
        is_running = value.poll() is None if hasattr(value, "poll") else value.is_alive()
        return UNSAVABLE if is_running else EXTERNAL


RNG, NUMPY_GENERATOR, FILE, LOCK, WORKER = RngKind(), NumpyGeneratorKind(), FileKind(), LockKind(), WorkerKind()
CONDITION = ConditionKind()
PROGRESS_BAR = PartialKind("progress bar", ("n", "last_print_n"), must_be_restored=False)  # a loop may read its count
