"""Installs hopt's hooks in the libraries that a trial imports."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from hopt.trial.checkpoint.cuda_state import watch_rnn_construction
from hopt.trial.checkpoint.stable_values import stabilize_seeds
from hopt.trial.snapshot.data_loaders import install_loader_hooks
from hopt.util.patching import call_after_import


@cache
def install_library_hooks(resolve_seed: Callable[[str, int], int]) -> None:
    for module_name, function_name in (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")):
        call_after_import(module_name, partial(stabilize_seeds, function_name=function_name, resolve_seed=resolve_seed))
    call_after_import("torch.utils.data.dataloader", install_loader_hooks)
    call_after_import("torch.nn.modules.rnn", watch_rnn_construction)
