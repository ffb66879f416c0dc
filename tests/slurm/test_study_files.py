"""Commands as trials, containers, and the examples in configs/ on a real Slurm."""

import os
import shutil
import subprocess
import sys

import pytest
from project import REPOSITORY_ROOT, get_causes, get_warnings, read_markers, wait_for_completion
from slurm_test_cluster import wait_until

GLIBC_LIBRARIES = ("c.so.6", "m.so.6", "dl.so.2", "pthread.so.0", "util.so.1", "rt.so.1")


@pytest.fixture
def example_project(project):
    project.copy_example_configs()
    return project


def test_command_without_stop_signal_runs_from_snapshot_and_stops_permanently(project, slurm_cluster):
    script = project.write_file(
        "train.sh", "for i in $(seq 30); do echo loss=$1; [ $1 = 9 -a $i = 20 ] && sleep 600; sleep 0.02; done"
    )
    study_yaml = """
        command: sh train.sh {x}
        metric: loss
        space: {x: [4, 3, 2, 1, 0, 9]}
        log_path: runs
        search: {nb_workers: 1, early_stopping: true}
        cluster: {options: {hold: true}}
        """
    project.write_file("s.yaml", study_yaml)
    project.run_hopt("run", "s.yaml")
    script.write_text("exit 1")
    slurm_cluster.run_command("scontrol", "release", *slurm_cluster.list_jobs())
    study = wait_for_completion(project.open_study())
    assert [trial.state for trial in study.trials] == ["completed"] * 5 + ["stopped"]
    assert "stopped permanently" in get_warnings(study)


def test_shell_example_with_stop_signal_is_stopped_early_paused_and_resumed(example_project, slurm_cluster):
    # Trial 0 ranks first at every rung, and sends the walltime warning to its own job at epoch 30.
    warning_command = "scancel -b -s USR1 ${SLURM_ARRAY_JOB_ID}_0; until [[ $stop ]]; do sleep 0.1; done"
    inserted_line = f"  [[ $HOPT_TRIAL_NUMBER/$epoch == 0/30 ]] && {{ {warning_command}; }}\n"
    script = example_project.path / "configs/programs/descend.sh"
    script.write_text(script.read_text().replace("  if [[", f"{inserted_line}  if [["))
    example_project.run_hopt(
        "run",
        "configs/shell.yaml",
        "search.nb_workers=1",
        "search.nb_trials=12",
        "search.seed=0",
        "search.starting_points=[{rate: 0.4}, {rate: 0.5}, {rate: 1.0}]",
    )
    study = wait_for_completion(example_project.open_study("shell"))
    interrupted_trial, promoted_trial = study.trials[:2]
    assert "walltime" in get_causes(interrupted_trial)
    assert [step for step, _ in interrupted_trial.curve] == list(range(1, 51))
    # Trial 1 is promoted once a lower-ranked trial reaches its rung.
    assert get_causes(promoted_trial)[0] == "rung" and len(promoted_trial.attempts) > 1
    assert any(trial.state == "stopped" and len(trial.curve) < 25 for trial in study.trials)
    assert study.best.value == pytest.approx((study.best.params["rate"] - 0.3) ** 2 + 1 / 50, rel=1e-4)


def test_site_profile_example_when_selected_changes_job_script(example_project, slurm_cluster, monkeypatch):
    monkeypatch.setenv("HOPT_SITE", "configs/site.yaml")
    job_script = example_project.run_hopt("run", "configs/function.yaml", "--dry-run").stdout
    assert "--account=my-project" in job_script and "module load cuda" in job_script and "--mem" not in job_script


def test_rank_arguments_example_launched_from_python_runs_grid_on_two_nodes(example_project, slurm_cluster):
    example_project.run_python(REPOSITORY_ROOT / "scripts/examples/wait_for_grid.py")
    trials = example_project.open_study("rank_arguments").best_trials
    assert [trial.params["lr"] for trial in trials] == [0.1, 0.1, 0.001, 0.001]
    assert all(len(trial.attempts[0].nodes) == 2 and "ranks=2" in trial.log().read_text() for trial in trials)


def test_torchrun_example_on_two_nodes_trains_with_four_ranks(example_project, slurm_cluster):
    example_project.run_hopt("run", "configs/torchrun.yaml", "--wait")
    best_trial = example_project.open_study("torchrun").best
    assert best_trial.value < 1e-3 and "ranks=4" in best_trial.log().read_text()


@pytest.mark.parametrize("archive_format", ["gztar", "zip"])
def test_init_method_example_from_staged_archive_trains_and_cleans_up(
    example_project, slurm_cluster, archive_format, tmp_path
):
    archive = shutil.make_archive("programs", archive_format, "configs", "programs")
    shutil.rmtree("configs/programs")
    (scratch_directory := tmp_path / "scratch").mkdir()
    example_project.run_hopt(
        "run",
        "configs/init_method.yaml",
        f"cluster.stage={archive}",
        f"cluster.setup=export SLURM_TMPDIR={scratch_directory}",
        "--wait",
    )
    best_trial = example_project.open_study("init_method").best
    assert best_trial.value < 1e-3 and "ranks=2" in best_trial.log().read_text()
    assert not os.listdir(scratch_directory)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_paddle_example_in_separate_environment_computes_all_reduce(example_project, slurm_cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "paddle"], check=True)
    subprocess.run([tmp_path / "paddle/bin/pip", "install", "-q", "paddlepaddle"], check=True)
    setup_override = f"cluster.setup=source {tmp_path}/paddle/bin/activate"
    example_project.run_hopt("run", "configs/paddle.yaml", setup_override, "--wait")
    assert [trial.value for trial in example_project.open_study("paddle").trials] == [3, 30]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_trials_with_apptainer_image_run_and_resume_in_container(
    project, slurm_cluster, require_dependency, tmp_path, monkeypatch
):
    require_dependency(shutil.which("micromamba"), "micromamba, to install Apptainer")
    for prefix, packages in (("apptainer", "apptainer"), ("root/usr", "python=3.12 bash coreutils")):
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", tmp_path / prefix, "-c", "conda-forge", *packages.split()], check=True
        )
    image_root = tmp_path / "root"
    (image_root / "bin").symlink_to("usr/bin")
    (image_root / "usr/bin/sh").unlink(missing_ok=True)
    (image_root / "usr/bin/sh").symlink_to("bash")
    (image_root / "container_value").write_text("7")
    for library in ("lib64/ld-linux-x86-64.so.2", *(f"lib/x86_64-linux-gnu/lib{name}" for name in GLIBC_LIBRARIES)):
        (image_root / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{library}", image_root / library)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}/apptainer/bin")
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")  # Drops root's privileges, as for a regular user.
    project.run_command("apptainer", "build", tmp_path / "image.sif", image_root)
    program = """
    import shutil
    def train(hparams, trial):
        trial.track(state={})
        for step in trial.resumable(range(10**6)):
            append_marker(trial, (sys.version_info[:2], shutil.which("scontrol")))
            if trial.resumed:
                return int(open("/container_value").read())
            time.sleep(0.1)
    """
    study = project.launch_study(program, settings={"container": str(tmp_path / "image.sif")})
    wait_until(lambda: read_markers(study))
    slurm_cluster.preempt_node(study.trials[0].attempts[0].nodes[0])
    assert (wait_for_completion(study).best.value, get_causes(study.best)) == (7, ["preemption", "result"])
    assert read_markers(study)[0] == "((3, 12), None)"
    project.write_file(
        "c.yaml",
        f"command: sh -c 'echo v=$(cat /container_value)'\nmetric: v\nlog_path: runs\ncluster: {{container: {tmp_path}/image.sif}}",
    )
    project.run_hopt("run", "c.yaml", "--wait")
    assert project.open_study("c").best.value == 7
