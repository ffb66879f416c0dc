"""All accesses to Optuna's private members. A contract test checks those members against the installed version."""

from __future__ import annotations

from typing import Any

import optuna
from optuna.trial import FrozenTrial

# TPE caches a trial's parameters under this prefix. No other worker needs the cached values.
TPE_CACHE_ATTR_PREFIX = "tpe:relative_params"


def list_nested_samplers(sampler: Any) -> list[Any]:
    """Return ``sampler`` and the sampler that it wraps, as ``PartialFixedSampler`` does."""
    return [sampler, sampler._base_sampler] if hasattr(sampler, "_base_sampler") else [sampler]


def reseed_sampler(sampler: optuna.samplers.BaseSampler) -> None:
    sampler.reseed_rng()
    for nested_sampler in list_nested_samplers(sampler):
        # CmaEsSampler.reseed_rng skips this generator, because Optuna's workers have different trial numbers.
        if hasattr(nested_sampler, "_cma_rng"):
            nested_sampler._cma_rng.rng.seed()


class MutableStorage(optuna.storages.InMemoryStorage):
    """A one-study storage in which finished trials can change, because hopt promotes and retries them."""

    def put_trial(self, number: int, trial: FrozenTrial) -> None:
        """Store ``trial`` as trial ``number``: replace the existing trial, or append if ``number`` is new."""
        if number > self._max_trial_id:
            self.create_new_trial(0)
        trial.number = trial._trial_id = number
        self._set_trial(number, trial)

    def truncate_trials(self, trial_count: int) -> None:
        del self._studies[0].trials[trial_count:]
        self._max_trial_id = trial_count - 1

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        self._studies[study_id].best_trial_id = None  # put_trial does not maintain this cache
        for trial in self.get_all_trials(study_id, deepcopy=False):
            self._update_cache(trial._trial_id, study_id)
        return super().get_best_trial(study_id)
