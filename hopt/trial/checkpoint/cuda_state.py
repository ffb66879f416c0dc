"""CUDA state that neither a tensor nor the CUDA generator holds: queued kernels, and cuDNN's dropout state."""

from __future__ import annotations

import sys
from typing import Any

from hopt.util.patching import wrap_attribute

has_dropout_rnn = False


def _get_initialized_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def synchronize_devices() -> None:
    """Wait for all streams. A copy to or from the CPU waits only for the current stream."""
    if cuda := _get_initialized_cuda():
        for device_index in range(cuda.device_count()):
            if cuda.memory_reserved(device_index):  # synchronizing an unused device would create a context on it
                cuda.synchronize(device_index)


def watch_rnn_construction(rnn_module: Any) -> None:
    """Set ``has_dropout_rnn`` when an RNN with dropout between its layers is created."""

    def initialize_rnn(initialize: Any, rnn: Any, *args: Any, **kwargs: Any) -> None:
        global has_dropout_rnn
        initialize(rnn, *args, **kwargs)
        has_dropout_rnn = has_dropout_rnn or bool(rnn.dropout and rnn.num_layers > 1)

    wrap_attribute(rnn_module.RNNBase, "__init__", initialize_rnn)


def reset_cudnn_dropout() -> None:
    """Make cuDNN seed its RNN dropout from the CUDA generator at the next call, as it does after a resume.

    cuDNN's dropout state cannot be read, but torch discards that state whenever the generator's state is set.
    """
    if cuda := _get_initialized_cuda():
        cuda.set_rng_state_all(cuda.get_rng_state_all())
