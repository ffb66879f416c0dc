"""A runner's one-time initialization: sets the CPU affinity, and imports libraries before the first fork."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import weakref
from contextlib import suppress

from hopt.store.settings import StudySettings
from hopt.trial.snapshot.libraries import list_user_modules
from hopt.util.host_resources import get_allowed_cpus

# These modules must be imported before their RNGs can be seeded, and are known to start no thread.
_ESSENTIAL_MODULES = ("numpy", "numpy.random", "torch", "torch._dynamo")


def configure_cpus(settings: StudySettings) -> None:
    """Bind to this rank's CPUs, and set the thread count for one trial before a library uses the node's CPU count."""
    requested_cpu_count: int | str | None = os.environ.get("SLURM_CPUS_PER_TASK")
    if "HOPT_CPUS" in os.environ:  # set by the local backend
        cpus = os.environ.pop("HOPT_CPUS").split(",")
        requested_cpu_count = len(cpus)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, map(int, cpus))
    if requested_cpu_count or settings.trials_per_job > 1:
        cpu_count = min(int(requested_cpu_count or sys.maxsize), len(get_allowed_cpus()))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cpu_count // settings.trials_per_job)))


def import_modules(module_names: list[str], is_essential_only: bool) -> None:
    # Without this variable, torch.cuda.is_available() initializes CUDA, which a forked child then cannot use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    selected_names = [name for name in module_names if not is_essential_only or name in _ESSENTIAL_MODULES]
    for module_name in ["hopt.hpc", *selected_names]:
        with suppress(Exception):  # the trial's import of the module raises again, with the trial's traceback
            importlib.import_module(module_name)
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # torch's finalizers would add 30 ms to each attempt
    list_user_modules()  # each attempt then examines only its own imports
    gc.freeze()  # otherwise a garbage collection in a child would copy every page


def is_fork_enabled() -> bool:
    return sys.platform == "linux" and os.environ.get("HOPT_START_METHOD") != "spawn"


def is_fork_safe() -> bool:
    """Whether CUDA is uninitialized and only one thread remains after the libraries' fork handlers have run."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    torch = sys.modules.get("torch")
    return len(os.listdir("/proc/self/task")) == 1 and not (torch and torch.cuda.is_initialized())
