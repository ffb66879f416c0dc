"""Optuna's samplers and pruners, pause-and-promote early stopping, and budgets."""

import json
import math
import random
import sys

import numpy
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from project import REPOSITORY_ROOT, get_causes, get_warnings, load_program, read_markers, wait_for_completion

from hopt import HoptError
from hopt.options.search_options import SearchOptions
from hopt.scheduling import early_stopping
from hopt.scheduling.cost import compute_spent_hours
from hopt.search.sampler import CurveSampler
from hopt.search.space import Range, Space

sys.path.append(str(REPOSITORY_ROOT / "scripts/bench"))
import curve_replay
import optimizers

CURVE_PROGRAM = load_program("learning_curve")
NON_RESUMABLE_PROGRAM = """
def train(hparams, trial):
    for epoch in range(40):
        trial.report(hparams.x + 1 / (epoch + 1), step=epoch)
"""


@pytest.mark.parametrize(
    "sampler",
    [
        "TPESampler(seed=1)",
        "RandomSampler(seed=1)",
        "CmaEsSampler(seed=1, popsize=4)",
        "NSGAIISampler(seed=1, population_size=6)",
        "GPSampler(seed=1)",
    ],
)
def test_seeded_optuna_sampler_on_several_workers_suggests_distinct_params(local_project, sampler):
    program = f"""
    import optuna
    SEARCH_OPTIONS = {{"sampler": optuna.samplers.{sampler}}}
    def train(hparams, trial):
        pathlib.Path(f"started {{trial.number}}").touch()
        wait_for_file("started 2")
        return hparams.x + hparams.y
    """
    study = local_project.run_study(program, {"x": (0, 1), "y": (0, 1)}, strategy="optuna", nb_trials=16, nb_workers=3)
    assert [trial.state for trial in study.trials] == ["completed"] * 16
    assert len({str(trial.params) for trial in study.trials[:6]}) == 6


@pytest.mark.parametrize(
    "pruner", ["MedianPruner(2)", "SuccessiveHalvingPruner(1)", "HyperbandPruner(1, 40)", "PercentilePruner(25, 2)"]
)
def test_optuna_pruner_on_several_workers_compares_all_trials(local_project, pruner):
    program = f"import optuna\nSEARCH_OPTIONS = {{'pruner': optuna.pruners.{pruner}}}\n{NON_RESUMABLE_PROGRAM}"
    program += "        if trial.number == 0: break"
    trials = local_project.run_study(program, {"x": list(range(16))}, nb_workers=2).trials
    # A trial that overlaps the pruner's startup trials can be stopped as late as its last report.
    assert sum(trial.state == "stopped" and len(trial.curve) < 40 for trial in trials) >= 6


@pytest.mark.parametrize(
    ("create_options", "expected_message"),
    [
        (lambda: {"sampler": optuna.samplers.GridSampler({})}, "GridSampler cannot be used"),
        (lambda: {"sampler": optuna.samplers.TPESampler}, "must be an instance"),
        (lambda: {"pruner": optuna.pruners.MedianPruner(), "early_stopping": True}, "pruner or early_stopping"),
        (lambda: {"direction": ["minimize"] * 2, "early_stopping": True}, "one objective"),
        (lambda: {"starting_points": [{"x": 2}]}, "outside the range"),
        (lambda: {"starting_points": [{"y": 0}]}, "not tunable"),
    ],
)
def test_search_options_when_invalid_raise_specific_error(create_options, expected_message):
    with pytest.raises(HoptError, match=expected_message):
        SearchOptions(nb_trials=9, **create_options()).build_settings("optuna", Space([Range("x", 0, 1)]))


def test_sampler_that_raises_stalls_study_with_its_error(local_project):
    program = f"""
import optuna
class FailingSampler(optuna.samplers.RandomSampler):
    def sample_independent(self, *args):
        raise ValueError("sampling failed")
SEARCH_OPTIONS = {{"sampler": FailingSampler()}}
{NON_RESUMABLE_PROGRAM}"""
    study = local_project.launch_study(program, {"x": (0, 1)}, strategy="optuna", nb_trials=4)
    assert "ValueError: sampling failed" in get_warnings(wait_for_completion(study, "stalled"))


def test_early_stopping_with_checkpoints_completes_top_trials_and_repeats_no_step(local_project):
    study = local_project.run_study(
        CURVE_PROGRAM,
        {"x": (0, 1)},
        strategy="random_search",
        early_stopping=True,
        nb_trials=60,
        seed=0,
        starting_points=[{"x": 0.9}],
    )
    trials = study.trials
    assert trials[0].params == {"x": 0.9} and {trial.state for trial in trials} == {"completed", "stopped"}
    assert all(read_markers(study, trial.number) == list(map(str, range(len(trial.curve)))) for trial in trials)
    assert sum(len(trial.curve) for trial in trials) < 60 * 50 / 2
    assert study.best.params == min((trial.params for trial in trials), key=lambda params: abs(params["x"] - 0.3))
    assert all(bool(trial.checkpoint) == (trial.state == "completed") for trial in trials)


def test_grid_search_without_early_stopping_option_stops_no_trial(local_project):
    for is_enabled, expected_state_count in ((None, 1), (True, 2)):
        study = local_project.run_study(CURVE_PROGRAM, {"x": [x / 12 for x in range(12)]}, early_stopping=is_enabled)
        assert len({trial.state for trial in study.trials}) == expected_state_count
        assert study.best.params == {"x": 1 / 3}


@pytest.mark.parametrize(
    ("trial_length", "expected_message"), [(None, "trial_length is unknown"), (40, "they save no checkpoints")]
)
def test_early_stopping_without_length_or_checkpoints_stops_permanently_and_warns(
    local_project, trial_length, expected_message
):
    study = local_project.run_study(
        NON_RESUMABLE_PROGRAM, {"x": list(range(12))}, early_stopping=True, trial_length=trial_length, nb_workers=1
    )
    assert expected_message in get_warnings(study)
    assert [get_causes(trial) for trial in study.trials[-3:]] == [["stop"]] * 3


def test_best_trials_with_several_objectives_are_the_pareto_front(local_project):
    program = "def train(hparams): return hparams.x, hparams.x - hparams.y"
    study = local_project.run_study(
        program, {"x": (0, 1), "y": (0, 1)}, strategy="optuna", nb_trials=20, direction=["minimize", "maximize"]
    )
    pareto_front = sorted(trial.number for trial in study.to_optuna().best_trials)
    assert sorted(trial.number for trial in study.best_trials) == pareto_front
    assert sorted(trial["number"] for trial in local_project.run_hopt_json("best", study.path)) == pareto_front
    assert 0 < len(pareto_front) < 20


def test_study_with_learn_from_samples_near_earlier_optimum(local_project):
    program = "def train(hparams): return abs(hparams.x - 0.9)"
    earlier_study = local_project.run_study(
        program, {"x": (0, 1)}, strategy="random_search", nb_trials=40, name="earlier", seed=0
    )
    study = local_project.run_study(
        program,
        {"x": (0.1, 1)},
        strategy="optuna",
        nb_trials=9,
        nb_workers=1,
        seed=0,
        learn_from=str(earlier_study.path),
    )
    assert len(study.trials) == 9 and sorted(trial.value for trial in study.trials)[4] < 0.08


def test_exhausted_budget_pauses_trials_until_extended(local_project):
    program = load_program("learning_curve", INITIAL_EPOCH_DELAY_S=1)
    study = wait_for_completion(local_project.launch_study(program, {"x": [0, 1]}, budget_hours=6 / 3600), "failed")
    assert [get_causes(trial) for trial in study.trials] == [["budget"]] * 2 and "--budget-hours" in get_warnings(study)
    study.extend(budget_hours=1)
    wait_for_completion(study)
    assert [read_markers(study, trial_number) for trial_number in (0, 1)] == [list(map(str, range(50)))] * 2


def test_curve_sampler_in_optuna_study_with_mixed_parameters_finds_optimum():
    def evaluate_objective(trial):
        category, depth = trial.suggest_categorical("category", list("abcd")), trial.suggest_int("depth", 1, 9)
        lr = trial.suggest_float("lr", 1e-6, 1, log=True)
        return -((category != "c") + abs(depth - 7) + abs(math.log10(lr) + 2))

    study = optuna.create_study(sampler=CurveSampler(0), direction="maximize")
    study.optimize(evaluate_objective, 60)
    assert (study.best_params["category"], study.best_params["depth"]) == ("c", 7) and study.best_value > -0.3


class SyntheticTask(curve_replay.ReplayTask):
    def __init__(self, seed):
        rng, self.run_count = random.Random(seed), 900
        self.unit_points = numpy.array([[rng.random()] for _ in range(self.run_count)])
        self.planned_step_counts = [rng.choice([5, 30, 100]) for _ in self.unit_points]
        self.cumulative_costs = [
            [step / step_count * total_cost for step in range(step_count + 1)]
            for step_count in self.planned_step_counts
            for total_cost in [rng.uniform(0.5, 1.5)]
        ]
        self.curves = [
            [x + rng.random() / 9 + 1 / (1 + step) for step in range(step_count)]
            for (x,), step_count in zip(self.unit_points, self.planned_step_counts, strict=True)
        ]


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([2.0, 5.0, 20.0, None]), st.integers(1, 150))
def test_search_within_any_budget_completes_a_trial_and_bounds_waiting_trials(seed, budget_hours, trial_count):
    optimizer = optimizers.HoptOptimizer(
        optimizers.create_unit_cube(["x"]),
        seed,
        optuna.samplers.RandomSampler(seed),
        budget_hours=budget_hours,
        nb_trials=trial_count,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curve_replay, "BUDGET", math.inf)
        curve_replay.simulate_search(SyntheticTask(seed), optimizer)
    state = optimizer.state
    assert state.trial_counts["completed"] and not state.active_workers
    assert compute_spent_hours(state, 0) <= (budget_hours or math.inf) * 1.02
    assert len(state.trials) == trial_count or budget_hours
    assert len(state.waiting_trials) <= early_stopping.MAX_WAITING_PER_RUNG * len(early_stopping.RUNG_FRACTIONS)


def test_search_benchmark_on_synthetic_curves_prints_speedup_and_regret(project):
    def pad_rows(rows):
        return [row + [math.nan] * (100 - len(row)) for row in rows]

    task = SyntheticTask(0)
    arrays = {
        "X": task.unit_points,
        "Y": pad_rows(task.curves),
        "n": task.planned_step_counts,
        "planned": task.planned_step_counts,
        "cost": pad_rows([row[1:] for row in task.cumulative_costs]),
    }
    numpy.savez("synthetic.npz", names=["x"], lo=[0.0], hi=[1.0], log=[False], **arrays)
    script = REPOSITORY_ROOT / "scripts/bench/search.py"
    results = json.loads(project.run_python(script, "--curves", ".", "--seeds", "1", "--json").stdout)
    assert results["speedup"].keys() >= {"optuna-default", "optuna-best"} and 0 <= results["regret"]["hopt"] < 100
