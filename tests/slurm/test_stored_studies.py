"""A study that an earlier release queued on Slurm resumes from its checkpoints after an upgrade."""

from types import SimpleNamespace

import pytest
import torch
from project import get_causes, read_markers, wait_for_completion
from stored_studies import load_training_module, open_optuna_study

QUEUED_JOB_ID = 2


def train_reference_model(study, trial, output_directory):
    """Train with the number and the parameters of ``trial``, without hopt, and return the weights."""
    tracked_objects = {}
    trial_stub = SimpleNamespace(
        number=trial.number,
        dir=output_directory,
        track=tracked_objects.update,
        resumable=iter,
        report=lambda value, step: None,
    )
    load_training_module(study).train(SimpleNamespace(**trial.params), trial_stub)
    return tracked_objects["model"].state_dict()


@pytest.mark.parametrize("submission", ["resume", "stored job script"])
def test_optuna_study_submitted_resumes_from_checkpoints_and_completes(
    project, start_slurm_cluster, tmp_path, submission
):
    # The stored job script gets the job id that the event log records as queued. For resume, that job is lost.
    job_id = 100 if submission == "resume" else QUEUED_JOB_ID
    slurm_cluster = start_slurm_cluster(node_count=1, extra_config=f"FirstJobId={job_id}")
    study = open_optuna_study(project)
    if submission == "resume":
        assert study.state == "stalled" and study.resume() == 1
    else:
        assert slurm_cluster.run_command("sbatch", "--parsable", study.path / "job.sbatch") == str(QUEUED_JOB_ID)
    trials = wait_for_completion(study).trials
    promoted_trial, interrupted_trial = trials[1], trials[3]
    assert len(trials) == 5 and {trial.state for trial in trials} <= {"completed", "stopped"}
    assert get_causes(interrupted_trial) == ["cancel", "result"] and get_causes(promoted_trial)[-1] == "result"
    assert interrupted_trial.attempts[-1].job == f"{job_id}_0"
    assert (study.best.number, study.best.value) == (3, 1 / 25)
    for trial in (promoted_trial, interrupted_trial):
        # The markers of the stored attempts are in the archive, so a restart would repeat them.
        assert read_markers(study, trial.number) == list(map(str, range(75)))
        assert [step for step, _ in trial.curve] == list(range(25))
        weights = torch.load(trial.checkpoint, weights_only=False)["model"]
        torch.testing.assert_close(weights, train_reference_model(study, trial, tmp_path), rtol=0, atol=0)
