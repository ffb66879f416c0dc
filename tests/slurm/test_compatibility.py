"""Slurm scripts in the style of existing test-tube code."""

import os
import sys

from project import get_causes, read_markers, read_values, wait_for_completion, wait_for_progress
from slurm_test_cluster import wait_until


def install_fake_conda(project, environment_name):
    """Make `source activate <environment_name>` prepend to PATH a python3 that sets ACTIVE_ENV."""
    wrapper = f'#!/bin/sh\nACTIVE_ENV={environment_name} exec {sys.executable} "$@"'
    project.write_file(f"envs/{environment_name}/python3", wrapper).chmod(0o755)
    project.write_file("conda/bin/activate", f"export PATH={project.path}/envs/$1:$PATH")
    # The directory is second in PATH, after the launcher's virtual environment and its `activate` script.
    os.environ["PATH"] = os.environ["PATH"].replace(":", f":{project.path}/conda/bin:", 1)


def test_script_with_mail_conda_and_large_memory_gets_requested_job(project, slurm_cluster):
    install_fake_conda(project, "research")
    project.run_test_tube_script("""
        def main(hparams, cluster):
            record_values(hparams.depth, hparams.gpus, os.environ["ACTIVE_ENV"], cluster.per_experiment_nb_gpus, hparams.hpc_exp_number)
        parser.add_argument("--gpus", default=1)
        hparams = parser.parse_args()
        cluster = SlurmCluster(hyperparam_optimizer=hparams, log_path="runs")
        cluster.notify_job_status(email="me@example.org", on_done=True, on_fail=True)
        cluster.add_command("source activate research")
        cluster.per_experiment_nb_gpus = hparams.gpus
        cluster.per_experiment_nb_cpus = 1
        cluster.per_experiment_nb_nodes = 1
        cluster.job_time = "48:00:00"
        cluster.minutes_to_checkpoint_before_walltime = 5
        cluster.memory_mb_per_node = 250000
        cluster.optimize_parallel_cluster_gpu(main, nb_trials=20, job_name="vae")
        """, "--gpus", "2")  # fmt: skip
    study = wait_for_completion(project.open_study("vae"))
    assert read_values(study) == [[(2, "2", "research", "2", 0)], [(4, "2", "research", "2", 1)]]
    job_info = slurm_cluster.get_job_info(study.trials[0].attempts[0].job)
    assert (job_info["TimeLimit"], job_info["MinMemoryNode"]) == ("2-00:00:00", "250000M")
    assert job_info["TresPerNode"][-5:] == "gpu:2"
    assert len(slurm_cluster.wait_for_empty_queue()) == 1


def test_script_with_all_node_memory_gpu_type_and_partition_gets_requested_job(project, slurm_cluster):
    install_fake_conda(project, "dialog")
    project.write_file("../external/extra.py", "NAME = 'extra'")
    project.run_test_tube_script("""
        def main(hparams, *args):
            import extra
            record_values(hparams.depth, os.environ["RANK"], extra.NAME, os.environ["CUDA_VISIBLE_DEVICES"])
        cluster = SlurmCluster(hyperparam_optimizer=parser.parse_args(), log_path="runs")
        cluster.per_experiment_nb_gpus = 1
        cluster.per_experiment_nb_nodes = 2
        cluster.per_experiment_nb_cpus = 2
        cluster.job_time = "0-01:59:59"
        cluster.gpu_type = "k80"
        cluster.memory_mb_per_node = 0
        cluster.add_command("source activate dialog")
        cluster.add_command("export PYTHONPATH=$PYTHONPATH:$PWD/../external")
        cluster.add_slurm_cmd(cmd="partition", value="scavenge", comment="preemptible nodes")
        cluster.optimize_parallel_cluster_gpu(main, nb_trials=2, job_name="chat_grid_search", job_display_name="chat")
        """)  # fmt: skip
    study = wait_for_completion(project.open_study("chat_grid_search"))
    assert list(map(sorted, read_values(study))) == [[(depth, rank, "extra", "0") for rank in "01"] for depth in (2, 4)]
    job_info = slurm_cluster.get_job_info(study.trials[0].attempts[0].job)
    actual = [job_info[name] for name in ("JobName", "Partition", "NumNodes", "MinMemoryNode", "TimeLimit")]
    assert actual == ["chat", "scavenge", "2", "0", "02:00:00"]


def test_cpu_script_with_modules_and_removed_keyword_gets_requested_job(project, slurm_cluster):
    install_fake_conda(project, "custom")
    project.run_test_tube_script("""
        def train(hparams):
            record_values(hparams.depth, os.environ["LOADED_TEST_MODULES"], os.environ["WORLD_SIZE"],
                          os.environ["ACTIVE_ENV"], os.environ["HOPT_JOB_NAME"])
        cluster = SlurmCluster(hyperparam_optimizer=parser.parse_args(), log_path="runs", python_cmd="python3", test_tube_exp_name="x")
        cluster.notify_job_status(email="me@example.org", on_done=True, on_fail=True)
        cluster.load_modules(["python-3", "anaconda3"])
        cluster.add_command("source activate custom")
        cluster.per_experiment_nb_cpus = 4
        cluster.per_experiment_nb_nodes = 3
        cluster.optimize_parallel_cluster_cpu(train, nb_trials=24, job_name="first", job_display_name="short_name")
        """)  # fmt: skip
    study = wait_for_completion(project.open_study("first"))
    assert read_values(study) == [[(depth, "python-3:anaconda3", "3", "custom", "short_name")] * 3 for depth in (2, 4)]
    job_info = slurm_cluster.get_job_info(study.trials[0].attempts[0].job)
    assert (job_info["NumCPUs"], "TresPerNode" in job_info) == ("12", False)


def test_script_with_lambda_tasks_and_conflicting_memory_option_gets_requested_job(project, slurm_cluster):
    project.run_test_tube_script(r"""
        def main(hparams, system, cluster):
            record_values(hparams.depth, hparams.model, system, os.environ["SLURM_PROCID"], os.environ["MASTER_ADDRESS"] in os.environ["SLURM_JOB_NODELIST"])
        parser.add_argument("--model", default="unet")
        params = parser.parse_args()
        params.model += "_3d"
        cluster = SlurmCluster(hyperparam_optimizer=params, log_path="runs", python_cmd="python")
        cluster.per_experiment_nb_gpus = 2
        cluster.per_experiment_nb_nodes = 2
        cluster.per_experiment_nb_cpus = 0
        cluster.job_time = "06:00:00"
        cluster.minutes_to_checkpoint_before_walltime = 2
        cluster.memory_mb_per_node = 2 * 2 * 500
        cluster.add_slurm_cmd("ntasks-per-node", value=2, comment="#task per node")
        cluster.add_slurm_cmd("cpus-per-task", value=2, comment="#cpu per task/gpu")
        cluster.add_slurm_cmd("mem-per-cpu", value=500, comment="memory per cpu")
        cluster.add_command("module load gcc cuda openmpi")
        cluster.add_command("export SLURM_JOB_NODELIST=$(scontrol show hostnames $SLURM_JOB_NODELIST | tr '\\n' ' ')")
        cluster.add_command("export SLURM_NODELIST=$SLURM_JOB_NODELIST")
        cluster.add_command("nodes=$(scontrol show hostnames $SLURM_JOB_NODELIST)")
        cluster.add_command("export MASTER_ADDRESS=$(echo $SLURM_JOB_NODELIST | cut -d' ' -f1)")
        cluster.optimize_parallel_cluster_gpu(
            lambda hparams, cluster: main(hparams, "system", cluster), nb_trials=2, enable_auto_resubmit=False, job_name=params.model
        )
        """)  # fmt: skip
    study = wait_for_completion(project.open_study("unet_3d"))
    assert list(map(sorted, read_values(study))) == [
        [(depth, "unet_3d", "system", rank, True) for rank in "0123"] for depth in (2, 4)
    ]
    job_info = slurm_cluster.get_job_info(study.trials[0].attempts[0].job)
    assert (job_info["NumTasks"], job_info["CPUs/Task"], job_info["MinMemoryCPU"]) == ("4", "2", "500M")


def test_checkpoint_callbacks_after_walltime_and_preemption_restore_consistent_weights(project, slurm_cluster):
    program = """
    import torch
    def train(hparams, cluster):
        # Each optimizer step subtracts 1 from every weight, so weights saved between steps are all equal.
        weights = [torch.nn.Parameter(torch.zeros(())) for _ in range(3000)]
        optimizer, path = torch.optim.SGD(weights, 1, foreach=False), cluster.dir / "weights.pt"
        def load_weights(path):
            saved_values = torch.load(path)
            append_marker(cluster, f"loaded {len(set(saved_values))}")
            for weight, value in zip(weights, saved_values):
                weight.data.fill_(value)
        cluster.set_checkpoint_save_function(lambda path: torch.save([weight.item() for weight in weights], path), kwargs={"path": path})
        cluster.set_checkpoint_load_function(load_weights, kwargs={"path": path})
        for weight in weights:
            weight.grad = torch.ones(())
        while not os.path.exists("unblock"):
            append_marker(cluster, int(-weights[0].item()))
            optimizer.step()
    """
    study = project.launch_study(program, settings={"partition": "abrupt"})
    slurm_cluster.run_command("scancel", "-b", "-s", "USR1", wait_for_progress(study).job)
    wait_until(lambda: "loaded 1" in read_markers(study))
    slurm_cluster.preempt_node(wait_for_progress(study).nodes[0])
    wait_until(lambda: read_markers(study).count("loaded 1") == 2)
    project.unblock_trials()
    assert get_causes(wait_for_completion(study).trials[0]) == ["walltime", "preemption", "result"]
    steps = [marker for marker in read_markers(study) if marker != "loaded 1"]
    assert steps == list(map(str, range(len(steps))))


def test_script_rerun_with_reordered_or_timestamped_job_names_matches_each_optimize_call(project, slurm_cluster):
    project.run_test_tube_script("""
        for name in ["a", "b", "c"][:: -1 if "HOPT_TRIAL_DIR" in os.environ else 1] + [f"d{time.time()}"]:
            cluster = SlurmCluster(parser.parse_args(), "runs")
            cluster.add_slurm_cmd("hold")
            cluster.optimize_parallel_cluster_cpu(functools.partial(lambda name, hparams: record_values(name[0]), name), 1, name)
        """)  # fmt: skip
    slurm_cluster.run_command("scontrol", "release", ",".join(slurm_cluster.list_jobs()))
    study_names = sorted(path.name for path in project.path.glob("runs/*"))
    actual = [read_values(wait_for_completion(project.open_study(name))) for name in study_names]
    assert actual == [[[(letter,)]] for letter in "abcd"]
