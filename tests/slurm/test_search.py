"""Pause-and-promote early stopping across Slurm jobs."""

from assertions import assert_same_weights
from project import get_causes, load_program, wait_for_completion
from slurm_test_cluster import wait_until


def test_trial_promoted_on_another_worker_under_preemption_and_budget_matches_uninterrupted_run(project, slurm_cluster):
    program = load_program("torch_training", EPOCH_COUNT=25, SAMPLE_COUNT=32, LOADER_WORKER_COUNT=0)
    program += "def get_step_delay_s(trial):\n    return 0.04\n"
    budget_hours = 200 / 3600
    study = project.launch_study(
        program,
        {"lr": (1e-4, 0.03)},
        strategy="optuna",
        settings={"partition": "abrupt", "per_experiment_nb_cpus": 4},
        device="gpu",
        budget_hours=budget_hours,
        nb_workers=2,
        seed=0,
    )
    wait_until(lambda: len(study.trials) > 5)
    slurm_cluster.preempt_node("n1")
    trials = wait_for_completion(study).trials
    assert any(worker.exit_reason == "preemption" for worker in study._store.state.workers.values())
    assert study.get_status().spent_hours <= budget_hours * 1.1 and len(study.best.curve) == 25
    migrated_trial = next(
        trial
        for trial in trials
        if trial.state == "completed"
        and "rung" in get_causes(trial)
        and len({attempt.job for attempt in trial.attempts}) > 1
    )
    # The reference needs the same trial number and seed, so the trials with lower numbers return immediately.
    reference_program = program.replace(
        "def train(hparams, trial):\n",
        "def train(hparams, trial):\n"
        f"    if trial.number < {migrated_trial.number}: return 9\n"
        f"    hparams.lr = {migrated_trial.params['lr']!r}\n",
    )
    reference_study = project.run_reference_study(
        reference_program, {"lr": list(range(migrated_trial.number + 1))}, seed=0
    )
    assert_same_weights(migrated_trial, reference_study.trials[migrated_trial.number])
