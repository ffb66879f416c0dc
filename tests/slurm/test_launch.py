"""Launching a search on a real Slurm: the jobs that are submitted, the trials that run and the rejected input."""

import json
import os
import re
import sys

import pytest
from assertions import assert_same_weights
from project import (
    HOLD_SETTINGS,
    MAIL_SETTINGS,
    get_causes,
    get_warnings,
    load_program,
    read_markers,
    wait_for_completion,
)
from slurm_test_cluster import wait_until

COUNTER_PROGRAM = load_program("counter")
RECORDING_PROGRAM = """
def train(hparams, trial):
    append_marker(trial, json.dumps(vars(hparams)))
    wait_for_file()
    return hparams.x
"""


def test_trial_across_three_allocations_is_bit_identical_and_sends_one_mail(project, slurm_cluster):
    # Only the third allocation's step delay lets the trial complete.
    program = load_program("torch_training")
    program += "def get_step_delay_s(trial):\n    return 0 if os.environ.get('SLURM_RESTART_COUNT') == '2' else 0.8\n"
    settings = {**MAIL_SETTINGS, "job_time": 1, "minutes_to_checkpoint_before_walltime": 0.4}
    study = project.launch_study(program, settings=settings, seed=3)
    reference_study = project.run_reference_study(program, seed=3)
    (trial,) = wait_for_completion(study).trials
    assert get_causes(trial) == ["walltime", "walltime", "result"]
    assert read_markers(study) == list(map(str, range(200)))
    assert_same_weights(trial, reference_study.best)
    assert trial.curve == reference_study.best.curve
    (mail,) = slurm_cluster.wait_for_empty_queue()
    assert "done: 1/1 completed" in mail and "Ended" in mail


@pytest.mark.parametrize("strategy", ["grid_search", "random_search", "optuna"])
def test_search_with_eight_workers_runs_requested_trials_in_one_array(project, slurm_cluster, strategy):
    space = {"x": [1, 2, 3, 4], "y": list(range(6))} if strategy == "grid_search" else {"x": (0, 1)}
    study = project.launch_study(RECORDING_PROGRAM, space, strategy=strategy, nb_trials=24, nb_workers=8, seed=1)
    assert len(slurm_cluster.list_jobs()) == 8
    wait_until(lambda: len(study.trials) == 8)
    project.unblock_trials()
    trials = wait_for_completion(study).trials
    assert [trial.state for trial in trials] == ["completed"] * 24
    recorded_params = [[json.loads(line) for line in read_markers(study, trial.number)] for trial in trials]
    assert recorded_params == [[trial.params] for trial in trials]
    assert len({str(trial.params) for trial in trials}) == 24
    assert len({trial.attempts[0].job for trial in trials}) == 8
    assert len(set(slurm_cluster.list_jobs("-t", "all", output_format="%F"))) == 1
    assert study.best.value == min(trial.params["x"] for trial in trials)


@pytest.mark.parametrize("launch_mode", ["script", "module", "editable"])
def test_code_edited_while_jobs_are_pending_affects_no_trial(project, slurm_cluster, launch_mode):
    package_path = "../library/src/helper" if launch_mode == "editable" else "helper"
    project.write_file(f"{package_path}/__init__.py", "VALUE = 1")
    project.write_file(f"{package_path}/lazy.py", "VALUE = 10")
    project.write_file("data/numbers.csv", "100")
    project.write_file("../outside.csv", "1000")
    program = """
    import helper
    def train(hparams, trial):
        from helper import lazy
        directory = pathlib.Path(__file__).resolve().parent
        paths = [directory / "data/numbers.csv", pathlib.Path("data/numbers.csv"), directory.parent / "outside.csv"]
        return 0.5 + helper.VALUE + lazy.VALUE + sum(int(path.read_text()) for path in paths)
    """
    script, python = project.write_launcher(program, settings=HOLD_SETTINGS), sys.executable
    if launch_mode == "editable":
        # Install with setuptools' import hook, in a virtual environment that inherits the test environment's packages.
        project.write_file(
            "../library/setup.py",
            "import setuptools; setuptools.setup(name='helper', packages=['helper'], package_dir={'helper': 'src/helper'})",
        )
        project.run_python("-m", "venv", "--without-pip", "../env")
        python = project.path.parent / "env/bin/python"
        (site_packages,) = python.parent.parent.glob("lib/*/site-packages")
        outer_site_packages = next(entry for entry in sys.path if entry.endswith("site-packages"))
        (site_packages / "outer.pth").write_text(f"import site; site.addsitedir({outer_site_packages!r})")
        project.run_command(python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "-e", "../library")
    project.run_command(python, *(["-m", "s"] if launch_mode == "module" else [script]))
    script.write_text(script.read_text().replace("0.5", "0.25"))
    project.write_file(f"{package_path}/__init__.py", "VALUE = 2")
    (project.path / package_path / "lazy.py").unlink()
    slurm_cluster.run_command("scontrol", "release", ",".join(slurm_cluster.list_jobs()))
    study = wait_for_completion(project.open_study())
    assert study.best.value == 1211.5
    copied_names = [
        name
        for directory, _, file_names in os.walk(study.path / "code")
        for name in file_names
        if not os.path.islink(f"{directory}/{name}")
    ]
    assert "lazy.py" in copied_names and "numbers.csv" not in copied_names


def test_settings_with_shell_metacharacters_reach_slurm_verbatim(project, slurm_cluster):
    comment = 'a "b" #c \\d $(touch injected) `x`'
    settings = {
        "partition": "abrupt",
        "account": "lab",
        "per_experiment_nb_cpus": 2,
        "per_experiment_nb_gpus": 2,
        "gpu_type": "k80",
        "memory_mb_per_node": "1.5G",
        "job_time": 90,
        "modules": ["gcc", "cuda"],
        "commands": ["export GREETING=hello"],
        "slurm_commands": [("comment", comment, "two\nlines")],
        "log_path": "runs 100%j",
    }
    program = """
    def train(hparams, trial):
        append_marker(trial, [os.environ[name] for name in ("LOADED_TEST_MODULES", "GREETING", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK")])
    """
    script = project.write_launcher(program, settings=settings, name="it's $(mine)", device="gpu")
    project.run_command("env", "SBATCH_TIMELIMIT=1", "SBATCH_NO_REQUEUE=1", "SQUEUE_STATES=CF", sys.executable, script)
    study = wait_for_completion(project.open_study("../runs 100%j/it's $(mine)"))
    assert read_markers(study) == [str(["gcc:cuda", "hello", "0,1", "2"])]
    job_id = study.trials[0].attempts[0].job
    job_info = slurm_cluster.get_job_info(job_id)
    expected = {
        "Partition": "abrupt",
        "Account": "lab",
        "TimeLimit": "01:30:00",
        "MinMemoryNode": "1.50G",
        "Requeue": "1",
    }
    assert {name: job_info[name] for name in expected} == expected
    assert slurm_cluster.list_jobs("-t", "all", "-j", job_id, output_format="%j|%k") == [f"it's $(mine)|{comment}"]
    assert (study.path / "logs" / f"{job_id}.log").exists()
    assert not list(project.path.rglob("injected"))


def test_job_script_submitted_manually_completes_study(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, settings={"slurm_commands": [("begin", "now+1hour", "")]})
    assert study.state == "queued"
    slurm_cluster.run_command("scancel", *slurm_cluster.list_jobs())
    assert project.run_hopt_json("status", study.path)["state"] == "cancelled"
    project.unblock_trials()
    slurm_cluster.run_command("sbatch", "--begin=now", study.path / "job.sbatch")
    wait_until(lambda: study.state == "done")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"settings": {"job_time": "1h"}}, "cannot parse the job_time '1h'"),
        ({"space": {"x": []}}, "'x' needs a list of at least one option"),
        ({"space": {"x": (2, 1)}}, "reversed"),
        ({"settings": {"partition": "mian"}}, "no partition 'mian'. Did you mean 'main'?"),
        ({"settings": {"log_path": "/proc/nonexistent"}}, "cannot be written under /proc/nonexistent"),
        ({"settings": {"partition": "short", "job_time": 10}}, "time limit of 00:02:00"),
        ({"settings": {"per_experiment_nb_nodes": 5}}, "needs 5 nodes"),
        ({"settings": {"memory_mb_per_node": "9T", **MAIL_SETTINGS}}, "Memory specification can not be satisfied"),
    ],
)
def test_launch_with_invalid_input_fails_without_jobs_or_files(project, slurm_cluster, options, expected_message):
    script = project.write_launcher(RECORDING_PROGRAM, **options)
    assert expected_message in project.run_python(script, expected_status=1).stderr
    assert slurm_cluster.list_jobs() == []
    assert not list(project.path.glob("runs/*"))


def test_checkpoint_margin_exceeding_job_time_is_reduced(project, slurm_cluster):
    project.unblock_trials()
    study = project.run_study(COUNTER_PROGRAM, settings={"job_time": 2})
    assert "shortened to 0.5" in get_warnings(study)
    assert re.search(r"--signal=B:USR1@30\n", (study.path / "job.sbatch").read_text())
    assert get_causes(study.best) == ["result"]


def test_study_under_submit_limit_completes_all_trials(project, start_slurm_cluster):
    slurm_cluster = start_slurm_cluster(has_accounting=True, extra_config="AccountingStorageEnforce=limits")
    slurm_cluster.run_command("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=10")
    wait_until(lambda: "MaxSubmitJobs=10" in slurm_cluster.run_command("scontrol", "show", "assoc_mgr"))
    project.unblock_trials()
    study = project.run_study(RECORDING_PROGRAM, {"x": list(range(200))}, settings=MAIL_SETTINGS)
    assert sorted(trial.value for trial in study.trials) == list(range(200))
    assert "allow 8 of the 64 requested workers" in get_warnings(study)
    assert len(slurm_cluster.wait_for_empty_queue()) == 1


@pytest.mark.parametrize(("max_array_size", "expected_worker_count"), [(5, 5), (0, 8)])
def test_study_under_array_limit_completes_all_trials(
    project, start_slurm_cluster, max_array_size, expected_worker_count
):
    start_slurm_cluster(extra_config=f"MaxArraySize={max_array_size}")
    study = project.launch_study(RECORDING_PROGRAM, {"x": list(range(200))})
    project.unblock_trials()
    assert sorted(trial.value for trial in wait_for_completion(study).trials) == list(range(200))
    assert f"allow {expected_worker_count} of the 64 requested workers" in get_warnings(study)


def test_trials_per_job_of_four_shares_one_allocation_and_its_gpus(project, slurm_cluster):
    program = """
    def train(hparams, trial):
        append_marker(trial, os.environ["CUDA_VISIBLE_DEVICES"])
        wait_for_file()
    """
    settings = {"trials_per_job": 4, "per_experiment_nb_cpus": 4, "per_experiment_nb_gpus": 2}
    study = project.launch_study(program, {"x": list(range(16))}, settings=settings, nb_workers=1, device="gpu")
    wait_until(lambda: all(read_markers(study, trial_number) for trial_number in range(4)))
    assert [read_markers(study, trial_number) for trial_number in range(5)] == [["0"], ["1"], ["0"], ["1"], []]
    project.unblock_trials()
    assert len({trial.attempts[0].job for trial in wait_for_completion(study).trials}) == 1
    assert len(study.trials) == 16
