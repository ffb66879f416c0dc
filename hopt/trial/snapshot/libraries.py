"""Distinguishes the trial's own code from libraries, and lists the library classes that snapshots leave alone."""

from __future__ import annotations

import operator
import sys
import sysconfig
from functools import cache, partial
from itertools import takewhile
from types import ModuleType
from typing import Any

# Logs, progress bars, trackers, locks, connections, file readers and compilers: no result depends on their state.
_EXTERNAL_PREFIXES = tuple(
    f"{prefix}."
    for prefix in """
    hopt optuna submitit logging loguru structlog absl warnings tqdm rich progressbar alive_progress fastprogress
    matplotlib plotly wandb mlflow tensorboard tensorboardX comet_ml neptune aim clearml dvclive trackio swanlab sacred
    visdom _thread threading _queue asyncio _asyncio concurrent joblib multiprocessing.pool multiprocessing.context
    multiprocessing.synchronize filelock socket _socket ssl http urllib3 requests httpx boto3 botocore fsspec psutil
    sqlite3 h5py tables lmdb zarr mmap tarfile zipfile tempfile _csv.writer csv.DictWriter safetensors os._Environ
    argparse.ArgumentParser typing contextlib _contextvars _abc functools._lru_cache_wrapper builtins.traceback
    builtins.frame builtins.PyCapsule builtins.safe_open builtins.Environment builtins.Transaction
    numba triton jaxlib jax._src.custom_derivatives torch._C torch._dynamo torch._inductor torch._ops torch._library
    torch.Stream torch.Event torch.ScriptMethod torch.jit.ScriptFunction torch.cuda.streams torch.cuda.graphs
    torch.backends torch.distributed torch.profiler torch.autograd.profiler torch.utils.tensorboard accelerate.tracking
    accelerate.state.PartialState accelerate.state.AcceleratorState transformers.integrations.integration_utils
    transformers.trainer_utils.TrainerMemoryTracker
    """.split()  # noqa: SIM905
) + tuple(
    f"{package}.{suffix}."
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
    for suffix in (
        "loggers",
        "profilers",
        "callbacks.progress",
        "plugins.environments",
        "strategies.launchers",
        "trainer.connectors.signal_connector",
    )
)

# These libraries keep all state in attributes, and their __getstate__ and state_dict methods omit some of it.
_FRAMEWORK_PACKAGES = frozenset(
    """
    torch torchdata torchmetrics lightning lightning_fabric lightning_utilities pytorch_lightning transformers
    accelerate datasets omegaconf
    """.split()  # noqa: SIM905
)
_NON_USER_PACKAGES = _FRAMEWORK_PACKAGES | sys.stdlib_module_names | {"hopt", "tqdm", "rich", "setuptools", "numpy"}
_STDLIB_PATH = sysconfig.get_path("stdlib")

_user_module_names: dict[str, None] = {"__main__": None}  # runpy replaces __main__ without moving its entry
_last_examined_name = ""


def get_type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_external_class(cls: type) -> bool:
    """Whether ``cls`` or one of its base classes matches ``_EXTERNAL_PREFIXES``. Mixin base classes do not count."""
    bases = (base for base in cls.__mro__ if base is cls or base.__module__ not in ("typing", "contextlib"))
    return any(
        f"{get_type_name(base)}.".startswith(_EXTERNAL_PREFIXES) and not is_user_module_name(base.__module__)
        for base in bases
    )


def is_framework_module_name(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _FRAMEWORK_PACKAGES


def is_library_frame(frame: Any) -> bool:
    """Whether ``frame`` belongs to a framework or to the standard library. A user's installed package is neither."""
    package_name = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package_name in _NON_USER_PACKAGES and not is_user_module_name(package_name)


def is_user_module_name(module_name: Any) -> bool:
    return module_name == "__main__" or is_user_module(sys.modules.get(module_name))


def is_user_module(module: Any) -> bool:
    """Whether ``module`` is a source file outside the standard library and the installed packages."""
    if not issubclass(type(module), ModuleType):
        return False
    variables = object.__getattribute__(module, "__dict__")  # a lazy module would import on attribute access
    return _is_user_file(variables.get("__name__"), variables.get("__file__"))


def list_user_modules() -> dict[str, Any]:
    """Return the imported modules of the trial's code. Only modules that are new since the last call are examined."""
    global _last_examined_name
    new_names = list(takewhile(partial(operator.ne, _last_examined_name), reversed(sys.modules)))
    _last_examined_name = new_names[0] if new_names else _last_examined_name
    _user_module_names.update(dict.fromkeys(name for name in new_names[::-1] if is_user_module(sys.modules.get(name))))
    return {name: module for name in _user_module_names if is_user_module(module := sys.modules.get(name))}


@cache
def _is_user_file(module_name: Any, path: Any) -> bool:
    if not isinstance(path, str) or not path.endswith(".py") or path.endswith("/hopt/boot.py"):
        return False
    package_name = str(module_name).partition(".")[0]
    if package_name in _NON_USER_PACKAGES and package_name not in sys.stdlib_module_names:
        return False
    return not (path.startswith(_STDLIB_PATH) or "/site-packages/" in path or "/dist-packages/" in path)


def has_own_state_dict(value: Any) -> bool:
    """Whether ``value`` has ``state_dict`` methods that may cover more than its attributes."""
    cls = type(value)
    methods = [getattr(cls, name, None) for name in ("load_state_dict", "set_extra_state")]
    return hasattr(cls, "state_dict") and any(
        method and not is_framework_module_name(getattr(method, "__module__", None)) for method in methods
    )


def find_by_name(module_name: str, qualified_name: str) -> Any:
    """Return the object ``qualified_name`` of the imported module ``module_name``; None if there is none."""
    value: Any = sys.modules.get(module_name)
    for attribute_name in qualified_name.split("."):
        value = getattr(value, attribute_name, None)
    return value


def is_importable(value: Any) -> bool:
    """Whether the class or function ``value`` can be found by its name."""
    return find_by_name(getattr(value, "__module__", ""), getattr(value, "__qualname__", "")) is value


def find_sentinel_name(value: Any) -> str | None:
    """Return "module:name" if ``value``, an object without attributes, is a constant of a library."""
    cls: Any = type(value)
    if cls is not object and not (cls.__dictoffset__ and cls.__new__ is object.__new__):
        return None
    for module_name in list(sys.modules) if cls is object else [cls.__module__]:
        module = sys.modules.get(module_name)
        if type(module) is ModuleType and not is_user_module_name(module_name):
            for name in (name for name, other in list(vars(module).items()) if other is value):
                return f"{module_name}:{name}"
    return None
