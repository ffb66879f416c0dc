"""Runs Optuna's sampler and pruner in a subprocess, because either can be slow, import torch or be user code."""

from __future__ import annotations

import os
import pickle
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from hopt.errors import HoptError
from hopt.protocol.messages import (
    Message,
    MessageDecoder,
    OptunaFailure,
    PruningDecision,
    PruningRequest,
    Suggestion,
    SuggestionRequest,
    decode_message,
    encode_message,
    truncate_text,
)
from hopt.search.point_sequence import hash_to_int
from hopt.store.store import Store
from hopt.store.warm_start_file import deserialize_warm_start_trials
from hopt.util.files import BOOT_PATH

if TYPE_CHECKING:
    from hopt.search.optuna_adapter import OptunaAdapter

_MAX_START_COUNT = 3  # process starts per request
_POLL_INTERVAL_S = 0.2

Reply = TypeVar("Reply", Suggestion, PruningDecision)


class OptunaProcess:
    """The worker's client of the Optuna process. A request returns None as soon as ``is_interrupted`` returns True."""

    def __init__(self, store: Store, worker_id: str, is_interrupted: Callable[[], bool]) -> None:
        self._argv = [sys.executable, str(BOOT_PATH), "advisor", str(store.path), worker_id]
        self._is_interrupted = is_interrupted
        self._process: subprocess.Popen[bytes] | None = None

    def start_process(self) -> subprocess.Popen[bytes]:
        if not self._process:
            # The job's CPUs and GPUs are reserved for trials.
            env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._argv, stdin=pipe, stdout=pipe, bufsize=0, env=env)
        return self._process

    def suggest_params(self) -> Suggestion | None:
        return self._send_request(SuggestionRequest(), Suggestion)

    def evaluate_report(self, trial_number: int) -> PruningDecision | None:
        return self._send_request(PruningRequest(trial_number), PruningDecision)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _send_request(self, request: Message, reply_type: type[Reply]) -> Reply | None:
        for _ in range(_MAX_START_COUNT):
            process, decoder = self.start_process(), MessageDecoder()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(encode_message(request))
            while True:
                if not select.select([process.stdout], [], [], _POLL_INTERVAL_S)[0]:
                    if self._is_interrupted():
                        self.close()
                        return None
                    continue
                if not (data := process.stdout.read(1 << 16)):
                    break
                for reply in decoder.decode_messages(data):
                    if isinstance(reply, OptunaFailure):
                        raise HoptError(f"The sampler or pruner raised {reply.error}")
                    if isinstance(reply, reply_type):
                        return reply
            self.close()
        raise HoptError(f"The sampler's process exited unexpectedly {_MAX_START_COUNT} times in a row.")


def main(study_path: str, worker_id: str) -> None:
    reply_pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # the sampler's own output must not mix with the replies
    for signal_number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)  # this process exits when its stdin is closed
    try:
        store = Store(study_path)
        adapter = _create_adapter(store, worker_id)
        for request in map(decode_message, sys.stdin.buffer):
            store.refresh()
            if isinstance(request, PruningRequest):
                reply_pipe.write(encode_message(PruningDecision(*adapter.evaluate_report(request.trial_number))))
            else:
                reply_pipe.write(encode_message(Suggestion(*adapter.suggest_params())))
    except Exception as error:
        traceback.print_exc()
        reply_pipe.write(encode_message(OptunaFailure(truncate_text(f"{type(error).__name__}: {error}"))))


def _create_adapter(store: Store, worker_id: str) -> OptunaAdapter:
    from hopt.search.optuna_adapter import OptunaAdapter
    from hopt.search.optuna_internals import reseed_sampler
    from hopt.search.optuna_objects import create_default_sampler

    settings, sampler, pruner = store.settings, None, None
    if store.optuna_objects_path.exists():
        sys.path += map(store.open_code_snapshot(store.state.code_version).map_path, settings.runtime.import_path)
        sampler, pruner = pickle.loads(store.optuna_objects_path.read_bytes())
    # Only the study's first worker uses the seed, because the other workers would repeat its suggestions.
    is_first_worker = worker_id == next(iter(store.state.workers))
    if sampler is None:
        seed = hash_to_int(32, settings.search.seed, is_first_worker or worker_id)
        sampler = create_default_sampler(settings.search, seed)
    elif not is_first_worker:
        reseed_sampler(sampler)
    has_warm_start = store.warm_start_path.exists()
    warm_start_trials = deserialize_warm_start_trials(store.warm_start_path.read_bytes()) if has_warm_start else []
    return OptunaAdapter(store.state, sampler, pruner, warm_start_trials)
