"""Multi-node trials and the framework integrations under preemption and walltime limits."""

import pytest
from assertions import assert_same_weights
from project import get_causes, load_program, read_markers, wait_for_completion, wait_for_progress
from slurm_test_cluster import wait_until


@pytest.mark.parametrize(("tasks_per_node", "tolerance"), [(1, 0), (2, 1e-4)])
def test_ddp_on_two_nodes_after_preemption_and_walltime_matches_uninterrupted_run(
    project, slurm_cluster, tasks_per_node, tolerance
):
    program = load_program("distributed_training")
    options = {
        "settings": {"per_experiment_nb_nodes": 2, "tasks_per_node": tasks_per_node},
        "strategy": "random_search",
        "nb_trials": 1,
        "seed": 0,
    }
    reference_trial = project.run_reference_study(program, {"lr": (1e-4, 1e-3)}, **options).best
    study = project.launch_study(program, {"lr": (1e-4, 1e-3)}, **options)
    slurm_cluster.preempt_node(wait_for_progress(study).nodes[1])
    wait_until(lambda: len(study.trials[0].attempts) == 2)
    slurm_cluster.run_command("scontrol", "update", f"JobId={wait_for_progress(study).job}", "TimeLimit=1")
    wait_until(lambda: len(study.trials[0].attempts) == 3)
    project.unblock_trials()
    (trial,) = wait_for_completion(study).trials
    assert get_causes(trial) == ["preemption", "walltime", "result"]
    assert read_markers(study) == list(map(str, range(80)))
    assert_same_weights(trial, reference_trial, rtol=tolerance, atol=tolerance)
    assert trial.value == pytest.approx(reference_trial.value, rel=tolerance, abs=0)
    for rank in range(2 * tasks_per_node):
        assert f"rank={rank} lr={trial.params['lr']}" in trial.log(0, rank).read_text()
    replica_checkpoint = next(trial.dir.glob("hopt-final-*.rank-1.*"))
    assert replica_checkpoint.stat().st_size < trial.checkpoint.stat().st_size / 2


def test_unmodified_lightning_script_after_preemption_matches_uninterrupted_run(project, slurm_cluster):
    program = load_program("lightning_training", EPOCH_COUNT=15)
    reference_trial = project.run_reference_study(program, {"interrupt_at": [-1]}).best
    study = project.launch_study(program, {"interrupt_at": [-1]})
    slurm_cluster.preempt_node((attempt := wait_for_progress(study, marker_count=6)).nodes[0])
    (trial,) = wait_for_completion(study).trials
    assert (get_causes(trial), read_markers(study)) == (["preemption", "result"], list(map(str, range(60))))
    assert trial.value == reference_trial.value
    assert slurm_cluster.get_job_info(attempt.job)["Restarts"] == "1" and not list(project.path.glob("hpc_ckpt*"))


def test_huggingface_trainer_after_preemption_matches_uninterrupted_run(project, slurm_cluster):
    program = load_program("huggingface_training")
    reference_trial = project.run_reference_study(program).best
    study = project.launch_study(program)
    slurm_cluster.preempt_node(wait_for_progress(study, marker_count=7).nodes[0])
    (trial,) = wait_for_completion(study).trials
    assert (get_causes(trial), read_markers(study)) == (["preemption", "result"], list(map(str, range(50))))
    assert (trial.value, trial.curve) == (reference_trial.value, reference_trial.curve) and len(trial.curve) == 10
