"""Trials with several ranks or processes, and the Lightning integration, on the local backend."""

import pytest
import torch
from project import load_program, read_markers, wait_for_completion


def test_sharded_state_after_interruption_resumes_exactly(local_project):
    options = {"settings": {"tasks_per_node": 2}, "seed": 0}
    program = load_program("distributed_training", IS_SHARDED=True)
    reference_trial = local_project.run_reference_study(program, {"lr": [1e-3]}, **options).best
    interrupting_program = load_program("distributed_training", IS_SHARDED=True, INTERRUPT_AT=(3, 4, 1))
    trial = local_project.run_study(interrupting_program, {"lr": [1e-3]}, **options).best
    assert len(trial.attempts) == 2 and trial.value == reference_trial.value
    assert len(list(trial.dir.glob("hopt-final-*.shards.d/*.distcp"))) == 2


@pytest.mark.parametrize(
    ("failing_statement", "expected_message"),
    [("raise KeyError('rank 2 only')", "KeyError: 'rank 2 only'"), ("os.abort()", "SIGABRT")],
)
def test_attempt_with_one_failed_rank_ends_with_its_error(local_project, failing_statement, expected_message):
    program = f"""
    def train(hparams, trial):
        trial.track(state={{}})
        for step in trial.resumable(range(3)):
            if step == 1 and trial.rank == 2:
                {failing_statement}
            if step == 1 and trial.rank == 0:
                wait_for_file()
    """
    study = wait_for_completion(local_project.launch_study(program, settings={"tasks_per_node": 3}), "failed")
    assert expected_message in study.trials[0].error
    assert ", rank 2" in local_project.run_hopt("logs", study.path, "--failed").stdout


def test_ranks_of_pruned_trial_stop_at_same_step(local_project):
    program = """
    import optuna
    SEARCH_OPTIONS = {"pruner": optuna.pruners.ThresholdPruner(upper=2.5)}
    def train(hparams, trial):
        trial.track(state={})
        for step in trial.resumable(range(9)):
            append_marker(trial, step)
            if trial.rank == 0:
                trial.report(step * hparams.x, step=step)
    """
    study = local_project.run_study(program, {"x": [0, 1]}, settings={"tasks_per_node": 2})
    assert [trial.state for trial in study.trials] == ["completed", "stopped"]
    assert sorted(read_markers(study, 1)) == sorted("00112233")


def test_report_from_spawned_process_reaches_pruner(local_project):
    program = """
    import multiprocessing, optuna
    SEARCH_OPTIONS = {"pruner": optuna.pruners.ThresholdPruner(upper=2.5)}
    def report_values(x, trial):
        for step in range(9):
            trial.report(step * x, step=step)
    def train(hparams, trial):
        child = multiprocessing.get_context("spawn").Process(target=report_values, args=(hparams.x, trial))
        child.start(), child.join()
    """
    study = local_project.run_study(program, {"x": [0.25, 1]})
    assert [(trial.state, trial.value) for trial in study.trials] == [("completed", 2), ("stopped", 3)]


def test_lightning_interrupted_within_or_between_epochs_resumes_exactly_and_reports(local_project):
    program = "from hopt.integrations.lightning import monitor\nmonitor('val_loss')\n"
    program += load_program("lightning_training")
    reference_trial, *resumed_trials = local_project.run_study(program, {"interrupt_at": [-1, 1, 3, 4, 6]}).trials
    assert [step for step, _ in reference_trial.curve] == [4, 8, 12]
    assert [(len(trial.attempts), trial.value, trial.curve) for trial in resumed_trials] == [
        (2, reference_trial.value, reference_trial.curve)
    ] * 4
    (final_checkpoint,) = reference_trial.dir.glob("hopt-final-*.lightning.d/trainer.ckpt")
    assert torch.load(final_checkpoint, weights_only=False)["global_step"] == 12


def test_ranks_started_by_lightning_pause_and_resume_with_the_attempt(local_project):
    program = load_program(
        "lightning_training", TRAINER_OPTIONS={"devices": 2, "accelerator": "cpu", "strategy": "ddp"}
    )
    reference_trial, resumed_trial = local_project.run_study(program, {"interrupt_at": [-1, 2]}, nb_workers=1).trials
    assert (len(resumed_trial.attempts), resumed_trial.value) == (2, reference_trial.value)
