"""The contract with Optuna's private members. These tests fail if the installed Optuna changes a member."""

import optuna
import pytest
from optuna.distributions import FloatDistribution

from hopt.search.optuna_internals import TPE_CACHE_ATTR_PREFIX, MutableStorage, list_nested_samplers, reseed_sampler

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

DISTRIBUTIONS = {"x": FloatDistribution(0, 1), "y": FloatDistribution(0, 1)}


def create_trial(value):
    return optuna.trial.create_trial(value=value, params={"x": value, "y": 0.5}, distributions=DISTRIBUTIONS)


def create_study(sampler=None):
    storage = MutableStorage()
    study = optuna.create_study(storage=storage, sampler=sampler)
    for trial_number, value in enumerate([0.3, 0.1, 0.2]):
        storage.put_trial(trial_number, create_trial(value))
    return study, storage


def test_replacing_finished_trial_updates_trials_and_best_trial():
    study, storage = create_study()
    assert study.best_trial.number == 1
    storage.put_trial(1, create_trial(0.9))
    assert [(trial.number, trial.value) for trial in study.trials] == [(0, 0.3), (1, 0.9), (2, 0.2)]
    assert study.best_trial.number == 2


def test_truncated_trial_number_is_reused():
    study, storage = create_study()
    storage.truncate_trials(study.ask(DISTRIBUTIONS).number)
    assert len(study.trials) == 3
    storage.put_trial(3, create_trial(0.05))
    assert (study.best_trial.number, study.ask(DISTRIBUTIONS).number) == (3, 4)


def test_tpe_system_attrs_all_have_cache_prefix():
    study, storage = create_study(optuna.samplers.TPESampler(n_startup_trials=1, seed=0))
    system_attrs = storage.get_trial(study.ask(DISTRIBUTIONS).number).system_attrs
    assert system_attrs and all(name.startswith(TPE_CACHE_ATTR_PREFIX) for name in system_attrs)


def test_reseeding_reaches_wrapped_cma_es_generator():
    def sample_value(should_reseed):
        cma_es = optuna.samplers.CmaEsSampler(seed=0)
        sampler = optuna.samplers.PartialFixedSampler({}, cma_es)
        assert list_nested_samplers(sampler) == [sampler, cma_es]
        if should_reseed:
            reseed_sampler(sampler)
        return create_study(sampler)[0].ask(DISTRIBUTIONS).params["x"]

    assert sample_value(False) == sample_value(False) != sample_value(True)
