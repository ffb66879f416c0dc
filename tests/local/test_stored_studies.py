"""Backward compatibility: opening the studies and loading the pickles that earlier releases stored."""

import copy
import pickle
import sys

import lightning
import optuna
import pytest
from project import get_causes, wait_for_completion
from stored_studies import load_training_module, open_optuna_study

from hopt import Experiment, HoptError, Study
from hopt.search.sampler import CurveSampler


def test_random_search_study_resumed_keeps_stored_values_and_completes(project):
    project.extract_stored_study("format-1.tar.gz")
    study = Study(project.path / "stored")
    stored_trials = [(trial.state, trial.params, trial.value, len(trial.curve)) for trial in study.trials]
    assert stored_trials == [
        ("completed", {"x": 0.793923336966, "kind": "a"}, 3.8713976596809685, 6),
        ("paused", {"x": 0.813573915113, "kind": "a"}, None, 3),
    ]
    study.resume()
    completed_trial, paused_trial, new_trial = wait_for_completion(study).trials
    assert get_causes(paused_trial) == ["cancel", "result"]
    assert [step for step, _ in paused_trial.curve] == list(range(6))
    assert [trial.value for trial in (completed_trial, paused_trial, new_trial)] == [
        3.8713976596809685,
        2.4986317294667764,
        2.0082607486312383,
    ]


@pytest.fixture
def study(project, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")  # Hides the Slurm commands.
    return open_optuna_study(project)


def test_optuna_study_opened_has_its_stored_values(study):
    assert study.state == "queued"
    assert [(trial.state, trial.params, trial.value, get_causes(trial)) for trial in study.trials] == [
        ("completed", {"x": 0.4, "lr": 0.5}, 0.05000000000000001, ["result"]),
        ("paused", {"x": 0.8, "lr": 0.25}, 0.75, ["rung", "rung"]),
        ("paused", {"x": 0.9, "lr": 0.5}, 1.36, ["rung"]),
        ("paused", {"x": 0.3, "lr": 0.25}, None, ["cancel"]),
    ]
    assert [trial.curve for trial in study.trials] == [
        [(epoch, (x - 0.3) ** 2 + 1 / (epoch + 1)) for epoch in range(epoch_count)]
        for x, epoch_count in [(0.4, 25), (0.8, 2), (0.9, 1), (0.3, 10)]
    ]
    assert all(trial.checkpoint.suffix == ".pt" for trial in study.trials)


def test_optuna_study_objects_unpickle_with_their_attributes(study, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "training", training := load_training_module(study))
    function, hparams, *_ = pickle.loads(pickle.loads((study.path / "launch.pkl").read_bytes())["call"])
    assert function is training.train and isinstance(hparams.callback, lightning.Callback)
    assert [trial.params["x"] for trial in hparams.earlier_study.best_trials] == [0.793923336966, 0.813573915113]

    with hparams.experiment as experiment:
        experiment.log({"loss": 0.25})
    reopened_experiment = Experiment("experiments", "stored", version=0)
    assert ([row["loss"] for row in reopened_experiment.metrics], reopened_experiment.tags) == (
        [0.5, 0.25],
        {"model": "linear"},
    )

    cluster = hparams.cluster
    grid = copy.copy(cluster.hyperparam_optimizer).generate_trials()
    assert len(grid) == 20 and {(trial.lr, trial.depth) for trial in grid} == {(0.25, 3), (0.5, 3)}
    cluster.account = "added"
    with pytest.raises(HoptError, match="Did you mean 'partition'"):
        cluster.partiton = "main"
    cluster.optimize_parallel_cluster_cpu(function, dry_run=True)
    options = ["partition=abrupt", "time=1:30:00", "mem=3000", "comment=pickled", "account=added"]
    expected_lines = {"export GREETING=hello", *(f"#SBATCH --{option}" for option in options)}
    assert expected_lines <= set(capsys.readouterr().out.splitlines())


def test_optuna_study_pickled_sampler_keeps_its_seed(study):
    def sample_values(sampler):
        optuna_study = optuna.create_study(sampler=sampler)
        return [optuna_study.ask().suggest_float("x", 0, 1) for _ in range(3)]

    sampler, pruner = pickle.loads((study.path / "optuna.pkl").read_bytes())
    assert pruner is None and sample_values(sampler) == sample_values(CurveSampler(7))
