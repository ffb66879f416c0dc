"""Interruptions and faults on a real Slurm, and the mail that each fault sends or suppresses."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from assertions import assert_no_repeated_steps, assert_same_weights
from project import (
    HOLD_SETTINGS,
    MAIL_SETTINGS,
    REPOSITORY_ROOT,
    get_causes,
    get_warnings,
    load_program,
    read_markers,
    wait_for_completion,
    wait_for_progress,
)
from slurm_test_cluster import find_study_processes, wait_until

COUNTER_PROGRAM = load_program("counter")
FREQUENT_CHECKPOINT_SETTINGS = {"checkpoint_every_minutes": 0.005}
TWO_FAILURES_PROGRAM = """
def train(hparams, trial):
    if hparams.x < 2:
        raise ValueError("invalid $(x)")
    wait_for_file()
    return 1
"""


def disable_commands(project, *commands):
    """Return setup lines after which ``commands`` fail in a job, as on a site that restricts its compute nodes."""
    for command in commands:
        project.write_file(f"disabled/{command}", "#!/bin/sh\necho not allowed here >&2; exit 1").chmod(0o755)
    return [f"export PATH={project.path}/disabled:$PATH"]


def send_walltime_warning(slurm_cluster, job_id):
    slurm_cluster.run_command("scancel", "-b", "-s", "USR1", job_id)


def set_job_end_time(slurm_cluster, job_id, remaining_s):
    slurm_cluster.run_command("scontrol", "update", f"JobId={job_id}", f"EndTime=now+{remaining_s}")


def wait_for_resume(study, trial_number=0):
    """Wait until a resumed attempt of trial ``trial_number`` makes progress, and return that attempt."""
    wait_until(lambda: len(study.trials[trial_number].attempts) >= 2)
    return wait_for_progress(study, trial_number)


@pytest.mark.parametrize("should_send_user_signal", [False, True])
@pytest.mark.parametrize("partition", ["main", "abrupt", "scavenge", "sudden"])
def test_preemption_in_any_mode_loses_no_step(project, start_slurm_cluster, partition, should_send_user_signal):
    is_slurm_22 = " 22." in subprocess.run(["slurmd", "-V"], capture_output=True, text=True).stdout
    user_signal_config = (
        "SlurmctldParameters=preempt_send_user_signal" if is_slurm_22 else "PreemptParameters=send_user_signal"
    )
    slurm_cluster = start_slurm_cluster(node_count=2, extra_config=user_signal_config * should_send_user_signal)
    program = load_program("torch_training", EPOCH_COUNT=4, INITIAL_STEP_DELAY_S=1)
    reference_study = project.run_reference_study(program, seed=1)
    study = project.launch_study(program, settings={**MAIL_SETTINGS, "partition": partition}, seed=1)
    slurm_cluster.preempt_node(wait_for_progress(study).nodes[0])
    (trial,) = wait_for_completion(study).trials
    assert get_causes(trial) == ["preemption", "result"]
    assert read_markers(study) == list(map(str, range(80)))
    assert_same_weights(trial, reference_study.best)
    (mail,) = slurm_cluster.wait_for_empty_queue()
    assert "done: 1/1 completed" in mail and "Failed" not in mail


def test_preemption_that_kills_a_running_squeue_is_recorded_as_preemption(project, slurm_cluster):
    # With send_user_signal, SIGTERM follows SIGUSR1 within milliseconds. A blocking squeue extends that interval.
    wrapper = f"""#!/bin/sh
    mv {project.path}/block_squeue {project.path}/squeue_blocked 2>/dev/null && exec sleep 600
    exec {shutil.which("squeue")} "$@"
    """
    project.write_file("bin/squeue", wrapper).chmod(0o755)
    setup_lines = [f"export PATH={project.path}/bin:$PATH HOPT_POLL_SECONDS=600"]
    study = project.launch_study(COUNTER_PROGRAM, settings={"partition": "abrupt", "commands": setup_lines})
    attempt = wait_for_progress(study)
    (project.path / "block_squeue").touch()
    send_walltime_warning(slurm_cluster, attempt.job)
    wait_until((project.path / "squeue_blocked").exists)
    slurm_cluster.preempt_node(attempt.nodes[0])
    wait_for_resume(study)
    project.unblock_trials()
    assert get_causes(wait_for_completion(study).trials[0]) == ["preemption", "result"]


@pytest.mark.parametrize("cancel_method", ["scancel", "hopt cancel", "scancel during grace"])
def test_cancel_by_any_method_neither_requeues_nor_mails_until_resume(project, slurm_cluster, cancel_method):
    # The file `busy` keeps the trial inside a step during the grace time, so scancel precedes the worker's requeue.
    program = COUNTER_PROGRAM.replace(
        "time.sleep(0.05)",
        "time.sleep(0.05)\n        while os.path.exists('busy'): append_marker(trial, ''); time.sleep(0.1)",
    )
    study = project.launch_study(program, settings=MAIL_SETTINGS)
    attempt = wait_for_progress(study)
    if cancel_method == "scancel during grace":
        (project.path / "busy").touch()
        wait_until(lambda: "" in read_markers(study))
        slurm_cluster.preempt_node(attempt.nodes[0])
        wait_until(lambda: slurm_cluster.get_job_info(attempt.job)["PreemptTime"] != "None")
    if cancel_method == "hopt cancel":
        project.run_hopt("cancel", study.path)
    else:
        slurm_cluster.run_command("scancel", attempt.job)
    (project.path / "busy").unlink(missing_ok=True)
    assert slurm_cluster.wait_for_empty_queue() == []
    assert slurm_cluster.get_job_info(attempt.job)["Restarts"] == "0"
    assert study.get_status(0).state == "cancelled"
    assert (study.trials[0].state, get_causes(study.trials[0])) == ("paused", ["cancel"])
    project.unblock_trials()
    project.run_hopt("resume", study.path, "--wait")
    steps = list(filter(None, read_markers(study)))
    assert steps == list(map(str, range(len(steps))))
    assert len(slurm_cluster.wait_for_empty_queue()) == 1


def test_walltime_of_one_array_task_requeues_only_that_task(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, {"x": [0, 1, 2]})
    job_ids = [wait_for_progress(study, trial_number).job for trial_number in range(3)]
    # One task's job id equals the array's id, so a requeue by that id would requeue all tasks.
    (trial_number,) = [
        index
        for index, job_id in enumerate(job_ids)
        if slurm_cluster.get_job_info(job_id)["JobId"] == job_id.split("_")[0]
    ]
    set_job_end_time(slurm_cluster, job_ids[trial_number], remaining_s=1)
    wait_for_resume(study, trial_number)
    restart_counts = [slurm_cluster.get_job_info(job_id)["Restarts"] for job_id in job_ids]
    assert restart_counts == [str(int(index == trial_number)) for index in range(3)]
    project.unblock_trials()
    assert get_causes(wait_for_completion(study).trials[trial_number]) == ["walltime", "result"]
    assert_no_repeated_steps(study, trial_number)


def test_walltime_without_warning_signal_resumes_trial(project, slurm_cluster, monkeypatch):
    monkeypatch.setenv("HOPT_POLL_SECONDS", "600")
    study = project.launch_study(COUNTER_PROGRAM, settings={"minutes_to_checkpoint_before_walltime": 0})
    set_job_end_time(slurm_cluster, wait_for_progress(study).job, remaining_s=1)
    wait_for_resume(study)
    project.unblock_trials()
    assert get_causes(wait_for_completion(study).best) == ["walltime", "result"]
    assert_no_repeated_steps(study)


def test_trial_with_long_epochs_pauses_at_last_safe_point_before_walltime(project, slurm_cluster):
    program = """
    def train(hparams, trial):
        trial.track(state={})
        for epoch in trial.resumable(range(2)):
            append_marker(trial, epoch)
            time.sleep(0 if trial.resumed else 30)
    """
    study = project.run_study(program, settings={"job_time": 1, "minutes_to_checkpoint_before_walltime": 0.1})
    assert (get_causes(study.trials[0]), read_markers(study)) == (["walltime", "result"], ["0", "1"])


def test_node_loss_repeats_only_steps_since_last_checkpoint(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, settings={**MAIL_SETTINGS, **FREQUENT_CHECKPOINT_SETTINGS})
    attempt = wait_for_progress(study, marker_count=30)
    processes = [process for role_processes in find_study_processes(study.path).values() for process in role_processes]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            if process.is_running():
                process.send_signal(signal_number)
        if signal_number == signal.SIGSTOP:
            slurm_cluster.set_node_down(attempt.nodes[0])
    assert wait_for_resume(study).nodes != attempt.nodes
    project.unblock_trials()
    assert get_causes(wait_for_completion(study).best) == ["node_loss", "result"]
    assert study.best.value == 1 and len(read_markers(study)) - len(set(read_markers(study))) < 15
    assert ["Failed" in mail for mail in slurm_cluster.wait_for_empty_queue()] == [False]


def test_lost_worker_is_replaced_by_peer_worker(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, {"x": [0, 1]}, settings=FREQUENT_CHECKPOINT_SETTINGS)
    job_ids = {wait_for_progress(study, trial_number, 15).job for trial_number in range(2)}
    find_study_processes(study.path)["worker"][0].kill()
    wait_until(
        lambda: (
            len(study.get_status(0).running_trials) == 2
            and {trial.attempts[-1].job for trial in study.trials} != job_ids
        )
    )
    project.unblock_trials()
    assert [trial.value for trial in wait_for_completion(study).trials] == [1, 1]


def test_study_with_last_worker_killed_stalls_until_resume(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, settings=FREQUENT_CHECKPOINT_SETTINGS)
    wait_for_progress(study, marker_count=15)
    find_study_processes(study.path)["worker"][0].kill()
    assert f"hopt resume {study.path}" in get_warnings(wait_for_completion(study, "stalled"))
    assert study.trials[0].state == "paused"
    project.unblock_trials()
    resume_processes = [subprocess.Popen(["hopt", "resume", study.path]) for _ in range(3)]
    assert [process.wait() for process in resume_processes] == [0, 0, 0]
    assert wait_for_completion(study).best.value == 1
    assert len(slurm_cluster.list_jobs("-t", "all")) == 2


def test_recovery_job_with_mail_enabled_replaces_last_worker(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, settings={**MAIL_SETTINGS, **FREQUENT_CHECKPOINT_SETTINGS})
    wait_for_progress(study, marker_count=15)
    find_study_processes(study.path)["worker"][0].kill()
    wait_for_resume(study)
    project.unblock_trials()
    (mail,) = slurm_cluster.wait_for_empty_queue()
    assert "done: 1/1" in mail


def test_suspended_worker_with_running_job_keeps_its_trial(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, {"x": [0, 1]})
    for trial_number in range(2):
        wait_for_progress(study, trial_number)
    suspended_worker = find_study_processes(study.path)["worker"][0]
    suspended_worker.suspend()
    project.unblock_trials()
    # The peer worker completes its trial, queries the status of the suspended worker's job, and exits.
    wait_until(lambda: len(slurm_cluster.list_jobs()) == 1)
    suspended_worker.resume()
    assert [get_causes(trial) for trial in wait_for_completion(study).trials] == [["result"], ["result"]]


@pytest.mark.parametrize("disabled_commands", [["scontrol"], ["scontrol", "sbatch"]])
def test_worker_without_requeue_submits_replacement_job_or_stalls(project, slurm_cluster, disabled_commands):
    settings = {**MAIL_SETTINGS, "commands": disable_commands(project, *disabled_commands)}
    study = project.launch_study(COUNTER_PROGRAM, settings=settings)
    send_walltime_warning(slurm_cluster, (first_attempt := wait_for_progress(study)).job)
    if "sbatch" in disabled_commands:
        (mail,) = slurm_cluster.wait_for_empty_queue()
        assert "stalled" in mail and "Failed" in mail
        assert "neither requeue its job" in get_warnings(wait_for_completion(study, "stalled"))
        study.resume()
    assert wait_for_resume(study).job != first_attempt.job
    project.unblock_trials()
    assert_no_repeated_steps(wait_for_completion(study))
    mails = slurm_cluster.wait_for_empty_queue()
    assert sum("done: 1/1" in mail for mail in mails) == ("sbatch" not in disabled_commands)


@pytest.mark.parametrize(
    ("loop_header", "settings", "attempt_count", "expected_message"),
    [
        ("trial.track(state={})\n    for _ in trial.resumable([0]): ", {}, 2, "no progress in 2 full allocations"),
        ("", {"max_allocations": 3}, 3, "cannot observe its progress"),
    ],
    ids=["resumable", "non-resumable"],
)
def test_trial_without_progress_fails_with_reason(
    project, slurm_cluster, loop_header, settings, attempt_count, expected_message
):
    program = f"def train(hparams, trial):\n    {loop_header}append_marker(trial, 'started'); wait_for_file()"
    study = project.launch_study(program, settings=settings)
    for marker_count in range(1, attempt_count + 1):
        wait_until(lambda marker_count=marker_count: len(read_markers(study)) == marker_count)
        set_job_end_time(slurm_cluster, study.trials[0].attempts[-1].job, remaining_s=4)
    (trial,) = wait_for_completion(study, "failed").trials
    assert get_causes(trial) == ["walltime"] * attempt_count and expected_message in trial.error


def test_function_with_custom_checkpoints_runs_until_each_walltime_and_completes(project, slurm_cluster):
    program = """
    def train(hparams, trial):
        append_marker(trial, trial.resumed)
        if len((trial.dir / "markers").read_text().split()) < 3:
            wait_for_file()
    """
    study = project.launch_study(program)
    for marker_count in (1, 2):
        wait_until(lambda marker_count=marker_count: len(read_markers(study)) == marker_count)
        set_job_end_time(slurm_cluster, study.trials[0].attempts[-1].job, remaining_s=4)
    assert read_markers(wait_for_completion(study)) == ["False", "True", "True"]


def test_trial_without_auto_resubmit_runs_past_margin_and_fails_at_walltime(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, enable_auto_resubmit=False)
    send_walltime_warning(slurm_cluster, (attempt := wait_for_progress(study)).job)
    wait_until(lambda: study.trials[0].checkpoint)
    wait_for_progress(study, marker_count=10)
    set_job_end_time(slurm_cluster, attempt.job, remaining_s=4)
    (trial,) = wait_for_completion(study, "failed").trials
    assert get_causes(trial) == ["walltime"] and "enable_auto_resubmit" in trial.error
    assert slurm_cluster.get_job_info(attempt.job)["Restarts"] == "0"


def test_faulty_node_is_excluded_and_fails_no_trial(project, slurm_cluster):
    program = """
    def train(hparams, trial):
        if os.environ["SLURMD_NODENAME"] == "n2":
            pathlib.Path("unblock").touch()
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        wait_for_file()
        time.sleep(0.3)
        return hparams.x
    """
    settings = {**MAIL_SETTINGS, "per_experiment_nb_cpus": 4}
    study = project.run_study(program, {"x": list(range(24))}, settings=settings, nb_workers=4)
    assert [trial.value for trial in study.trials] == list(range(24))
    assert 2 <= sum(attempt.nodes == ["n2"] for trial in study.trials for attempt in trial.attempts) <= 3
    assert "succeeded elsewhere: n2" in get_warnings(study)
    assert "--exclude=n2" in (study.path / "job.sbatch").read_text()
    assert ["Failed" in mail for mail in slurm_cluster.wait_for_empty_queue()] == [False]


def test_device_error_is_retried_once_on_another_node(project, slurm_cluster):
    study = project.launch_study("def train(hparams): raise OSError(5, 'Input/output error')")
    first_attempt, second_attempt = wait_for_completion(study, "failed").trials[0].attempts
    assert first_attempt.cause == second_attempt.cause == "device_error"
    assert first_attempt.nodes != second_attempt.nodes


def test_sbatch_timeout_after_acceptance_does_not_duplicate_workers(project, start_slurm_cluster, monkeypatch):
    slurm_cluster = start_slurm_cluster(extra_config="MessageTimeout=4")
    controller_pid = (slurm_cluster.directory / "run/slurmctld.pid").read_text().strip()
    # The wrapper runs the real sbatch, and suspends slurmctld during the first call.
    wrapper = f"""\
        #!/bin/sh
        [ -e {project.path}/called ] || kill -STOP {controller_pid}; touch {project.path}/called
        {shutil.which("sbatch")} "$@"; status=$?
        echo $status >>{project.path}/statuses; kill -CONT {controller_pid}; exit $status
        """
    project.write_file("bin/sbatch", wrapper).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path}/bin:{os.environ['PATH']}")
    study = project.launch_study(COUNTER_PROGRAM, {"x": [0, 1]})
    project.unblock_trials()
    assert [trial.value for trial in wait_for_completion(study).trials] == [1, 1]
    assert (project.path / "statuses").read_text().split()[0] == "1"
    assert len(slurm_cluster.list_jobs("-t", "all")) == 2


def test_controller_outage_interrupts_no_trial(project, start_slurm_cluster):
    slurm_cluster = start_slurm_cluster(extra_config="MessageTimeout=2")
    study = project.launch_study(COUNTER_PROGRAM, {"x": [0, 1, 2, 3]}, nb_workers=2)
    for trial_number in range(2):
        wait_for_progress(study, trial_number)
    slurm_cluster.stop_controller()
    assert project.run_hopt_json("status", study.path)["state"] == "running"
    wait_for_progress(study, marker_count=100)
    project.unblock_trials()
    wait_until(lambda: study.get_status(600).state == "done")
    slurm_cluster.start_controller()
    assert [get_causes(trial) for trial in study.trials] == [["result"]] * 4


def test_status_with_held_job_shows_reason(project, slurm_cluster):
    study = project.launch_study(COUNTER_PROGRAM, settings=HOLD_SETTINGS)
    output = project.run_hopt("status", study.path).stdout
    assert "queued" in output and "JobHeldUser" in output and "scontrol release" in output


def test_job_id_reused_by_another_job_is_neither_counted_nor_cancelled(project, start_slurm_cluster):
    start_slurm_cluster()
    study = project.launch_study(COUNTER_PROGRAM, settings=HOLD_SETTINGS)
    new_cluster = start_slurm_cluster()  # Its job ids restart from 1.
    new_cluster.run_command("sbatch", "--array=0-0", "--hold", "-o", "/dev/null", "--wrap", "true")
    assert new_cluster.list_jobs() == ["1_0"] == [job.id for job in study._store.state.live_jobs]
    assert study.state == "stalled"
    study.cancel()
    assert new_cluster.list_jobs() == ["1_0"]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"modules": ["nosuch"]}, "`module load nosuch` failed"),
        ({"python_cmd": "/nonexistent/python"}, "/nonexistent/python"),
        ({"srun_options": ["--no-such-option"]}, "no-such-option"),
    ],
)
def test_startup_failure_appears_in_status_and_mail(project, slurm_cluster, settings, expected_message):
    study = project.launch_study(COUNTER_PROGRAM, {"x": [0, 1]}, settings={**MAIL_SETTINGS, **settings})
    (mail,) = slurm_cluster.wait_for_empty_queue()
    assert "stalled" in mail and "Failed" in mail
    status = project.run_hopt_json("status", study.path)
    assert status["state"] == "stalled" and expected_message in " ".join(status["notices"])


def test_study_directory_not_shared_with_nodes_appears_in_status_and_mail(project, slurm_cluster):
    # runs/ is mounted in the launcher's private mount namespace, so the nodes cannot access it.
    script = project.write_launcher(COUNTER_PROGRAM, settings=MAIL_SETTINGS)
    (project.path / "runs").mkdir()
    wait_command = "while squeue -h | grep -q .; do sleep 0.2; done"
    shell_command = f"mount -t tmpfs private runs && {sys.executable} {script} && {wait_command} && hopt status runs/s"
    output = " ".join(project.run_command("unshare", "-m", "sh", "-c", shell_command).stdout.split())
    assert "stalled" in output and "check that the nodes can access the study directory" in output
    (mail,) = slurm_cluster.wait_for_empty_queue()
    assert "stalled" in mail and "Failed" in mail


def test_mail_with_failed_trials_reports_first_failure_immediately_and_counts_at_end(project, slurm_cluster):
    project.launch_study(TWO_FAILURES_PROGRAM, {"x": [0, 1, 2]}, settings=MAIL_SETTINGS, nb_workers=1)
    (failure_mail,) = wait_until(slurm_cluster.read_mails)
    assert "trial 0 failed: ValueError" in failure_mail and "Failed" in failure_mail
    project.unblock_trials()
    _, final_mail = slurm_cluster.wait_for_empty_queue()
    assert "done: 1/3 completed, 2 failed" in final_mail and "Ended" in final_mail


def test_mail_without_sbatch_on_nodes_reports_first_failure_at_end(project, slurm_cluster):
    settings = {**MAIL_SETTINGS, "commands": disable_commands(project, "sbatch")}
    study = project.launch_study(TWO_FAILURES_PROGRAM, {"x": [0, 1, 2]}, settings=settings, nb_workers=1)
    wait_until(lambda: len(study.trials) == 3)
    assert slurm_cluster.read_mails() == []
    project.unblock_trials()
    final_mail, failure_mail = slurm_cluster.wait_for_empty_queue()
    assert "done: 1/3 completed, 2 failed" in final_mail
    assert "trial 0 failed" in failure_mail and "Failed" in failure_mail


def test_aborted_study_mails_failure_and_no_success(project, slurm_cluster):
    program = "def train(hparams): 1 / 0"
    study = project.launch_study(program, {"x": list(range(50))}, settings=MAIL_SETTINGS, nb_workers=1)
    mails = slurm_cluster.wait_for_empty_queue()
    assert len(mails) == 2 and all("Failed" in mail for mail in mails)
    assert sum("failed: 0/50 completed, 5 failed" in mail for mail in mails) == 1
    assert slurm_cluster.get_job_info(study.trials[0].attempts[0].job)["ExitCode"] == "1:0"


def test_chaos_script_with_25_faults_completes(project, start_slurm_cluster):
    result = project.run_python(REPOSITORY_ROOT / "scripts/chaos.py", "--trials", 120, "--faults", 25)
    assert "completed under 25 faults" in result.stdout
