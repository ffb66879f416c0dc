"""The default sampler, and the validation and serialization of user-supplied samplers and pruners."""

from __future__ import annotations

import io
import threading
from typing import Any

import cloudpickle
import optuna

from hopt.errors import SettingError
from hopt.search.optuna_internals import list_nested_samplers
from hopt.store.settings import SearchSettings

_UNSUPPORTED_SAMPLERS = {
    "GridSampler": "it repeats points when workers call it concurrently. Use strategy='grid_search'",
    "BruteForceSampler": "it repeats points when workers call it concurrently. Use strategy='grid_search'",
    "QMCSampler": "each worker would repeat its sequence from the start. Use strategy='random_search'",
}


def create_default_sampler(search: SearchSettings, seed: int) -> optuna.samplers.BaseSampler:
    """Return a ``CurveSampler``; TPE with several objectives or a pruner, where no gain over TPE was measured."""
    if len(search.directions) > 1 or search.has_pruner:
        return optuna.samplers.TPESampler(seed=seed)
    from hopt.search.sampler import CurveSampler

    return CurveSampler(seed)


def validate_optuna_objects(sampler: Any, pruner: Any) -> None:
    for name, value, base_class in (
        ("sampler", sampler, optuna.samplers.BaseSampler),
        ("pruner", pruner, optuna.pruners.BasePruner),
    ):
        if value is not None and not isinstance(value, base_class):
            raise SettingError(f"{name} must be an instance of one of Optuna's {name}s, not {value!r}.")
    for nested_sampler in list_nested_samplers(sampler):
        for class_name in (base_class.__name__ for base_class in type(nested_sampler).__mro__):
            if class_name in _UNSUPPORTED_SAMPLERS:
                raise SettingError(f"{class_name} cannot be used: {_UNSUPPORTED_SAMPLERS[class_name]}.")
    if isinstance(pruner, optuna.pruners.WilcoxonPruner):
        raise SettingError("WilcoxonPruner cannot be used: it needs steps in arbitrary order, and hopt's steps ascend.")


def serialize_optuna_objects(sampler: Any, pruner: Any) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:  # the genetic samplers contain a lock
            return (threading.Lock, ()) if type(value) is type(threading.Lock()) else super().reducer_override(value)

    try:
        Pickler(buffer := io.BytesIO()).dump((sampler, pruner))
    except Exception as error:
        raise SettingError(
            f"The sampler and the pruner must be pickled for the workers, which failed: {error}"
        ) from None
    return buffer.getvalue()
