"""The subcommands that query or modify a study while its Slurm jobs run."""

import itertools
import re
import shutil
import subprocess
import sys

from project import get_causes, load_program, read_markers, wait_for_completion, wait_for_progress
from slurm_test_cluster import wait_until

COUNTER_PROGRAM = load_program("counter")


def run_hopt_twice(project, *argv):
    """Run the subcommand twice, to check that it is idempotent."""
    for _ in range(2):
        project.run_hopt(*argv)


def test_read_commands_on_read_only_copy_need_neither_slurm_nor_unpickling(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM)
    wait_for_progress(study)
    shutil.copytree(study.path, copy_path := project.path / "copy", symlinks=True)
    (copy_path / "launch.pkl").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    project.run_hopt("cancel", shutil.copytree(copy_path, project.path / "other", symlinks=True))
    wait_for_progress(study)  # Cancelling a copy must not cancel the original's job.
    hopt_command = f"PATH=/nonexistent {sys.executable} -m hopt"
    shell_command = " && ".join(
        f"{hopt_command} {subcommand} copy" for subcommand in ("status", "logs", "export", "report", "ls")
    )
    output = project.run_command("unshare", "-m", "sh", "-c", f"mount --bind -o ro copy copy && {shell_command}").stdout
    assert "1 running" in output and not (project.path / "unpickled").exists()


def test_scale_extend_and_cancel_trial_while_workers_run_take_effect_once(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, {"x": list(range(9))}, nb_trials=4, nb_workers=1)
    wait_for_progress(study)
    assert re.search(r"Running\n.*\n  0 +n1 .* 1[45]m \d+s +0\n", project.run_hopt("status", study.path).stdout)
    run_hopt_twice(project, "scale", study.path, 3)
    for trial_number in range(3):
        wait_for_progress(study, trial_number)
    assert len(slurm_cluster.list_jobs()) == 3
    run_hopt_twice(project, "cancel", study.path, 1)
    wait_for_progress(study, 3)
    run_hopt_twice(project, "scale", study.path, 1)
    wait_until(lambda: len(slurm_cluster.list_jobs()) == 1)
    run_hopt_twice(project, "extend", study.path, "--trials", 6)
    run_hopt_twice(project, "resume", study.path)
    assert len(slurm_cluster.list_jobs()) == 1
    log_process = subprocess.Popen(["hopt", "logs", study.path, "5", "--follow"])
    project.run_hopt("status", study.path, "--check", expected_status=3)
    project.unblock_trials()
    assert [trial.value for trial in wait_for_completion(study).trials] == [1, None, 1, 1, 1, 1]
    assert study.trials[1].state == "cancelled" and log_process.wait() == 0
    assert all(len(set(steps := read_markers(study, trial_number))) == len(steps) for trial_number in range(6))
    run_hopt_twice(project, "extend", study.path, "--trials", 8)
    assert len(wait_for_completion(study).trials) == 8


def test_retry_with_more_memory_and_time_while_workers_run_respects_worker_limit(project, slurm_cluster):
    program = """
    def train(hparams, trial):
        print("step", trial.number)
        if hparams.x in (1, 2, 3) and os.environ["SLURM_MEM_PER_NODE"] == "2000":
            raise ValueError("insufficient memory")
        if hparams.x == 4:
            wait_for_file()
        return 1
    """
    study = project.launch_study(program, {"x": list(range(5))}, nb_workers=1)
    wait_until(lambda: len(study.trials) == 5)
    run_hopt_twice(project, "retry", study.path, "--memory", "3G", "--time", "20:00")
    project.run_hopt("clean", study.path, "--yes")
    project.unblock_trials()
    assert [get_causes(trial) for trial in wait_for_completion(study).trials] == [
        ["result"],
        *[["exception", "result"]] * 3,
        ["result"],
    ]
    job_info = slurm_cluster.get_job_info(study.trials[1].attempts[1].job)
    assert (job_info["MinMemoryNode"], job_info["TimeLimit"]) == ("3G", "00:20:00")
    intervals = sorted((attempt.started, attempt.ended) for trial in study.trials for attempt in trial.attempts)
    assert all(
        previous_interval[1] <= next_interval[0] for previous_interval, next_interval in itertools.pairwise(intervals)
    )
    assert "step 1" in project.run_hopt("logs", study.path, 1, "--follow").stdout


def test_doctor_on_slurm_reports_site_behaviour(project, slurm_cluster):
    results = project.run_hopt_json("doctor", "cluster.email=me@example.org", "cluster.modules=gcc")
    results_by_topic = {result["topic"]: result for result in results}
    topics = ("folder", "links", "requeue", "sbatch", "hopt", "torch")
    assert [results_by_topic[topic]["level"] for topic in topics] == ["ok"] * 6
    assert "10 s of grace" in results_by_topic["grace time"]["text"]
    assert all(result["remedy"] for result in results_by_topic.values())
    assert len(slurm_cluster.wait_for_empty_queue()) == 1
    assert "torch detects no GPU" in project.run_hopt("doctor", "cluster.gpus=1", expected_status=1).stdout
    output = project.run_hopt("doctor", "cluster.modules=nosuch", expected_status=1).stdout
    assert "module load nosuch" in " ".join(output.split())
    assert not list(project.path.iterdir())
