"""Makes the iterators of torch's ``DataLoader`` restorable, by recording how each pass over the data began.

A pass is repeated from its recorded start, which gives its worker processes the same seeds and the same indexes.
"""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from hopt.trial.snapshot.classification import register_kind
from hopt.trial.snapshot.graph_capture import capture_partial_state
from hopt.trial.snapshot.graph_restore import restore_snapshot
from hopt.trial.snapshot.graph_walk import Roots
from hopt.trial.snapshot.iterator_kinds import LOADER_ITERATOR_NAME
from hopt.trial.snapshot.kind import CLASS_KEY, UNSAVABLE, Kind, Priority, State
from hopt.trial.snapshot.nodes import Snapshot
from hopt.trial.snapshot.resource_kinds import list_global_rngs
from hopt.util.files import write_file_atomically
from hopt.util.patching import wrap_attribute

_MAX_START_OBJECT_COUNT = 300
_WORKER_STATE_TIMEOUT_S = 60
_MAP_STYLE = 0  # torch's _DatasetKind.Map

_restored_pass: State | None = None  # the state of the pass that is being repeated
_newest_worker_channel: _WorkerChannel | None = None  # a forked worker inherits its channel through this variable


def capture_start_state(value: Any) -> bytes:
    """Return the global RNG states, and the small attributes near ``value``, such as a sampler's epoch."""
    return capture_partial_state(Roots({**list_global_rngs(), "<start>": [value]}), None, _MAX_START_OBJECT_COUNT)


def restore_start_state(value: Any, start_state: bytes) -> None:
    restore_snapshot(Snapshot(start_state, []), Roots({**list_global_rngs(), "<start>": [value]}), None)


class _WorkerChannel:
    """Files through which persistent workers report their state at the start of each pass."""

    def __init__(self, initial_states: list[bytes] | None) -> None:
        self._directory, self._initial_states = Path(tempfile.mkdtemp(prefix="hopt-workers-")), initial_states
        self.pass_count = 0  # the main process and each worker count separately
        owner_pid, directory = os.getpid(), self._directory
        weakref.finalize(
            self, lambda: shutil.rmtree(directory, ignore_errors=True) if os.getpid() == owner_pid else None
        )

    def start_worker_pass(self, worker_index: int, dataset: Any) -> None:
        if self._initial_states and not self.pass_count:
            restore_start_state(dataset, self._initial_states[worker_index])
        self.pass_count += 1
        write_file_atomically(
            self._directory / str(worker_index), pickle.dumps((self.pass_count, capture_start_state(dataset)))
        )

    def read_worker_states(self, worker_count: int) -> list[bytes]:
        deadline, states = time.monotonic() + _WORKER_STATE_TIMEOUT_S, []
        for path in (self._directory / str(worker_index) for worker_index in range(worker_count)):
            while not path.exists() or (entry := pickle.loads(path.read_bytes()))[0] < self.pass_count:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"A DataLoader worker did not start within {_WORKER_STATE_TIMEOUT_S} s.")
                time.sleep(0.002)
            states.append(entry[1])
        return states


class _LoaderPass:
    """The record of one pass, stored in the iterator's attribute ``_hopt_pass``."""

    def __init__(self, loader: Any) -> None:
        # A loader can refer to its iterator, and a reference cycle would delay the exit of the workers.
        self._loader_reference, self._loader_copy = weakref.ref(loader), object.__new__(type(loader))
        vars(self._loader_copy).update(vars(loader), _iterator=None)
        self.worker_channel: _WorkerChannel | None = None
        self.start_pass(is_first=True)

    def get_loader(self) -> Any:
        loader = self._loader_reference()
        return self._loader_copy if loader is None else loader

    def start_pass(self, is_first: bool) -> None:
        restored = _restored_pass or {}
        self.is_repeated = bool(restored)
        self.is_first: bool = restored.get("is_first", is_first)
        self.start_state: bytes = restored.get("start_state") or capture_start_state(self.get_loader())
        # torch's samplers draw their seed at the first fetch. Another sampler may use the global RNGs at any fetch.
        self.first_fetch_state: bytes | None = restored.get("first_fetch_state")
        self.sampled_indexes: list[Any] = list(restored.get("sampled_indexes", ()))
        self.is_sampler_exhausted = False


class _RecordedSampler:
    """Wraps the sampler's iterator. During a repeated pass it returns the recorded indexes."""

    def __init__(self, iterator: Any) -> None:
        self.source: Iterator[Any] = iterator._sampler_iter
        self._pass: _LoaderPass = iterator._hopt_pass
        self._fetch_count, self._has_workers = 0, iterator._num_workers > 0
        samplers = (iterator._index_sampler, getattr(iterator._index_sampler, "sampler", iterator._index_sampler))
        self.is_custom = not all(type(sampler).__module__.startswith(("torch.", "accelerate.")) for sampler in samplers)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        loader_pass, fetch_index = self._pass, self._fetch_count
        if not fetch_index and not self._has_workers:
            if loader_pass.first_fetch_state:
                restore_start_state(loader_pass.get_loader(), loader_pass.first_fetch_state)
            else:
                loader_pass.first_fetch_state = capture_start_state(loader_pass.get_loader())
        self._fetch_count += 1
        try:
            indexes = next(self.source)
        except StopIteration:
            loader_pass.is_sampler_exhausted = True
            raise
        if not self.is_custom:
            return indexes
        if fetch_index == len(loader_pass.sampled_indexes):
            loader_pass.sampled_indexes.append(list(indexes) if type(indexes) is list else indexes)
        return loader_pass.sampled_indexes[fetch_index]


class LoaderIteratorKind(Kind):
    name, is_always_saved, is_stateful_iterator = LOADER_ITERATOR_NAME, True, True

    def select_kind(self, value: Any) -> Kind | None:
        if "_hopt_pass" not in vars(value):  # create_object has made it
            return self
        has_unreadable_workers = (
            value._persistent_workers and value._num_workers and not value._hopt_pass.worker_channel
        )
        return UNSAVABLE if has_unreadable_workers else self

    def get_state(self, value: Any) -> State:
        loader_pass, sampler = value._hopt_pass, value._sampler_iter
        state: State = {
            CLASS_KEY: type(value),
            "loader": loader_pass.get_loader(),
            "batch_count": value._num_yielded,
            "base_seed": value._base_seed,
            "is_exhausted": _is_exhausted(value),
            **{
                name: getattr(loader_pass, name)
                for name in ("is_first", "start_state", "first_fetch_state", "sampled_indexes")
            },
        }
        if isinstance(sampler, _RecordedSampler) and sampler.is_custom and not state["is_exhausted"]:
            state["iterator", "sampler"] = sampler.source
        if value._dataset_kind != _MAP_STYLE and not value._num_workers:
            state["iterator", "dataset"] = value._dataset_fetcher.dataset_iter
        return state

    def get_child_priority(self, value: Any, key: Any) -> Priority:
        return Priority.REPLAYED if key in self.get_read_only_keys({key: None}) else Priority.REQUIRED

    def get_read_only_keys(self, state: State) -> Collection[Any]:
        return [key for key in state if type(key) is tuple and key[0] == "iterator"]

    def create_object(self, cls: Any, layout: Any) -> Any:
        iterator = object.__new__(cls)
        iterator._shutdown = True
        return iterator

    def get_hidden_state(self, value: Any) -> Any:
        """Return the states with which persistent workers began this pass, or else will begin the next one."""
        if not (channel := value._hopt_pass.worker_channel):
            return None
        if _is_exhausted(value):
            resume_message = sys.modules["torch.utils.data._utils.worker"]._ResumeIteration(value._shared_seed)
            for index_queue in value._index_queues:
                index_queue.put(resume_message)
            for _ in value._index_queues:
                value._get_data()
            channel.pass_count += 1
        return channel.read_worker_states(value._num_workers)

    def advance_iterator(self, value: Any, state: State, hidden_state: Any) -> None:
        global _restored_pass
        current_state = self.get_state(value) if "_hopt_pass" in vars(value) else {}
        is_same_pass = (
            current_state.get("loader") is state["loader"]
            and all(current_state[key] == state[key] for key in ("start_state", "base_seed"))
            and (hidden_state is None or value._hopt_pass.is_repeated)
            and current_state["batch_count"] <= state["batch_count"]
            and (current_state["first_fetch_state"] == state["first_fetch_state"])
            and (len(current_state["sampled_indexes"]) == len(state["sampled_indexes"]))
        )
        if is_same_pass and all(current_state[key] == state[key] for key in ("batch_count", "is_exhausted")):
            return
        if not is_same_pass or state["is_exhausted"]:
            if getattr(value, "_num_workers", 0):
                value._shutdown_workers()
            vars(value).clear()
            restore_start_state(state["loader"], state["start_state"])
            _restored_pass = state | {"worker_states": hidden_state}
            try:
                is_stateful = type(value).__module__.startswith("torchdata.")
                value.__init__(state["loader"], *[None] * is_stateful)
            finally:
                _restored_pass = None
        if state["is_exhausted"]:
            value._num_yielded = state["batch_count"]
            next(value, None)  # this stops the workers, unless they are persistent
        else:
            skip_batches(value, state["batch_count"] - value._num_yielded)


def _is_exhausted(iterator: Any) -> bool:
    """Whether the iterator of a map-style data set has no further batch."""
    has_outstanding_batches = iterator._num_workers and iterator._rcvd_idx < iterator._send_idx
    return bool(iterator._hopt_pass.is_sampler_exhausted and not has_outstanding_batches)


def skip_batches(iterator: Any, batch_count: int) -> None:
    # Worker processes have their own RNGs, which reach the right state only by loading the batches.
    if (
        not iterator._num_workers
        and iterator._dataset_kind == _MAP_STYLE
        and isinstance(iterator._sampler_iter, _RecordedSampler)
    ):
        iterator._num_yielded += batch_count
        iterator = iterator._sampler_iter
    for _ in islice(iterator, batch_count):
        pass


def install_loader_hooks(dataloader_module: Any) -> None:
    base_class, utilities = dataloader_module._BaseDataLoaderIter, dataloader_module._utils
    register_kind(base_class, LOADER_ITERATOR)
    wrap_attribute(base_class, "__init__", _initialize_iterator)
    wrap_attribute(base_class, "_reset", _reset_iterator)
    wrap_attribute(dataloader_module._DatasetKind, "create_fetcher", _create_fetcher)
    wrap_attribute(utilities.signal_handling, "_set_worker_signal_handlers", _set_worker_signal_handlers)


def _initialize_iterator(
    initialize: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    global _newest_worker_channel
    loader_pass = iterator._hopt_pass = _LoaderPass(loader)
    initialize(iterator, loader, *args, **kwargs)
    if _restored_pass:
        iterator._base_seed = _restored_pass["base_seed"]
        if not loader_pass.is_first:  # only the first pass of persistent workers draws a seed
            restore_start_state(loader, loader_pass.start_state)
    _newest_worker_channel = None
    if loader.persistent_workers and loader.num_workers and _is_forking(loader):
        initial_states = _restored_pass["worker_states"] if _restored_pass else None
        loader_pass.worker_channel = _newest_worker_channel = _WorkerChannel(initial_states)
    _record_sampler(iterator)


def _reset_iterator(reset: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    if not first_iter:
        iterator._hopt_pass.start_pass(is_first=False)
    if channel := iterator._hopt_pass.worker_channel:
        channel.pass_count += 1
    reset(iterator, loader, first_iter)
    _record_sampler(iterator)


def _record_sampler(iterator: Any) -> None:
    if type(iterator).__module__.startswith("torch.") and iterator._dataset_kind == _MAP_STYLE:
        iterator._sampler_iter = _RecordedSampler(iterator)
        if _restored_pass and _restored_pass["is_exhausted"]:
            iterator._sampler_iter.source = iter(())


def _is_forking(loader: Any) -> bool:
    import multiprocessing

    context = loader.multiprocessing_context
    start_method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return (start_method or multiprocessing.get_all_start_methods()[0]) == "fork"


def _create_fetcher(create_fetcher: Callable[..., Any], kind: int, dataset: Any, *args: Any) -> Any:
    if _newest_worker_channel and (worker_info := sys.modules["torch.utils.data"].get_worker_info()):
        _newest_worker_channel.start_worker_pass(worker_info.id, dataset)
    return create_fetcher(kind, dataset, *args)


def _set_worker_signal_handlers(set_handlers: Callable[[], None]) -> None:
    """Make a worker exit on SIGTERM only from its parent. Slurm signals every process, but the step must finish."""
    set_handlers()
    if sys.platform != "linux":
        return
    parent_pid = os.getppid()

    def wait_for_parent_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_parent_signal, daemon=True).start()


LOADER_ITERATOR = LoaderIteratorKind()
