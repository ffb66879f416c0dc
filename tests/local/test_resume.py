"""A resumed trial equals an uninterrupted trial, for every safe point and type of interruption."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from assertions import assert_same_weights
from project import get_causes, get_warnings, load_program, read_markers, wait_for_completion, wait_for_progress
from slurm_test_cluster import find_study_processes, wait_until


@pytest.mark.parametrize(
    ("loop_structure", "loader_worker_count", "loader_seed", "signal_name"),
    [
        ("nested", 2, None, "SIGTERM"),
        ("nested", 0, None, "SIGTERM"),
        ("nested", 0, None, "SIGKILL"),
        ("gradient accumulation", 2, 1, "SIGTERM"),
        ("two inner loops with break", 1, None, "SIGTERM"),
        ("non-resumable outer loop", 0, 1, "SIGTERM"),
    ],
)
def test_resume_at_any_safe_point_matches_uninterrupted_run(
    local_project, loop_structure, loader_worker_count, loader_seed, signal_name
):
    program = load_program(
        "self_interrupting",
        LOOP_STRUCTURE=loop_structure,
        LOADER_WORKER_COUNT=loader_worker_count,
        LOADER_SEED=loader_seed,
        SIGNAL_NAME=signal_name,
    )
    settings = {"checkpoint_every_minutes": 0 if signal_name == "SIGKILL" else 10}
    study = local_project.run_study(program, {"interrupt_at": list(range(16))}, settings=settings)
    reference_trial, *resumed_trials = study.trials
    safe_point_count = len(read_markers(study))
    assert [len(trial.attempts) for trial in resumed_trials[: safe_point_count - 2]] == [2] * (safe_point_count - 2)
    for trial in resumed_trials:
        assert (trial.value, trial.curve) == (reference_trial.value, reference_trial.curve), trial.number
        assert_same_weights(trial, reference_trial)
        assert signal_name == "SIGKILL" or read_markers(study, trial.number) == read_markers(study)


def test_completed_trial_keeps_only_final_checkpoint(local_project):
    program = load_program("self_interrupting")
    trial = local_project.run_study(program, {"interrupt_at": [0]}, settings={"checkpoint_every_minutes": 0}).best
    assert list(trial.dir.glob("hopt-*")) == [trial.checkpoint]
    assert torch.load(trial.checkpoint, weights_only=True)["state"]["total_loss"] == trial.value


@pytest.mark.parametrize(
    ("corrupting_statement", "repeated_step_count", "expected_message"),
    [
        ("os.truncate(paths[1], 10)", 1, "resumes from the previous checkpoint"),
        (
            "paths[1].write_bytes(paths[1].read_bytes().replace(b'K\\x06', b'K\\x07'))",
            1,
            "resumes from the previous checkpoint",
        ),
        ("[os.truncate(path, 0) for path in paths]", 6, "restarts from the beginning"),
    ],
)
def test_resume_with_corrupt_checkpoint_falls_back_and_warns(
    local_project, corrupting_statement, repeated_step_count, expected_message
):
    program = f"""
    def train(hparams, trial):
        state = {{"step_count": 0}}
        trial.track(state=state)
        for step in trial.resumable(range(8)):
            if step == 6 and not os.path.exists("killed"):
                pathlib.Path("killed").touch()
                paths = sorted(trial.dir.glob("hopt-checkpoint-*"))
                assert len(paths) == 2
                {corrupting_statement}
                os.kill(os.getpid(), signal.SIGKILL)
            state["step_count"] += 1
            append_marker(trial, step)
        return state["step_count"]
    """
    study = local_project.run_study(program, settings={"checkpoint_every_minutes": 0})
    assert (study.best.value, len(read_markers(study))) == (8, 8 + repeated_step_count)
    assert expected_message in get_warnings(study)


def test_study_on_full_disk_keeps_last_checkpoint_and_resumes_when_space_is_freed(local_project, require_dependency):
    require_dependency(os.geteuid() == 0, "root, to mount a small tmpfs")
    program = """
    import torch
    def train(hparams, trial):
        model, state = torch.nn.Linear(600, 600), {"step_count": 0}
        trial.track(model=model, state=state)
        for step in trial.resumable(range(8)):
            if step == 3 and not trial.resumed:
                trial._state.checkpointer._checkpoint_io.wait_for_write()
                os.system("cat /dev/zero > runs/filler; touch disk_full")
            if step == 6 and not trial.resumed:
                os.system("cat /dev/zero >> runs/filler")
                os.kill(os.getpid(), signal.SIGKILL)
            state["step_count"] += 1
            os.system("cat /dev/zero >> runs/filler" if step > 2 and not trial.resumed else "")
        return state["step_count"]
    """
    script = local_project.write_launcher(program, settings={"checkpoint_every_minutes": 0})
    (local_project.path / "runs").mkdir()
    # The worker's log is on the full disk too, so the crash is detected by the exit of the attempt's process.
    free_space_command = (
        "until [ -e disk_full ]; do sleep 0.1; done; "
        'until [ $(pgrep -fc "runner $PWD/run[s]") = 1 ]; do sleep 0.1; done; rm runs/filler'
    )
    shell_command = (
        "mount -t tmpfs -o size=12m small runs && "
        f"{{ ({free_space_command}) & {sys.executable} {script}; }} && cp -a runs runs_copy"
    )
    local_project.run_command("unshare", "-m", "sh", "-c", shell_command)
    study = local_project.open_study("../runs_copy/s")
    assert (study.state, study.best.value, get_causes(study.best)) == ("done", 8, ["crash", "result"])
    assert "corrupt" not in get_warnings(study)


def test_trial_with_final_checkpoint_and_lost_worker_is_not_rerun(local_project):
    program = """
    import atexit
    def train(hparams, trial):
        trial.track(state={})
        append_marker(trial, "ran")
        atexit.register(lambda: (append_marker(trial, "saved"), wait_for_file()))
        return 4
    """
    launcher = subprocess.Popen([sys.executable, local_project.write_launcher(program)])
    wait_until((local_project.path / "runs/s/version_0/trials/0/markers").exists)
    study = local_project.open_study()
    wait_until(lambda: "saved" in read_markers(study))
    find_study_processes(study.path)["worker"][0].kill()
    assert launcher.wait() == 0
    study = wait_for_completion(local_project.open_study())
    assert (read_markers(study), study.best.value) == (["ran", "saved"], 4)
    assert get_causes(study.best) == ["node_loss", "result"]


def restore_default_sigint_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell starts background commands, such as CI, with SIGINT ignored.


def test_local_study_after_sigint_pauses_and_can_be_resumed(local_project):
    launcher = subprocess.Popen(
        [sys.executable, local_project.write_launcher(load_program("counter"))],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=restore_default_sigint_handler,
    )
    wait_until((local_project.path / "runs/s/version_0/trials/0/markers").exists)
    wait_for_progress(study := local_project.open_study())
    os.killpg(launcher.pid, signal.SIGINT)
    assert b"Traceback" not in launcher.communicate()[1] and launcher.returncode == 130
    assert (study.state, study.trials[0].state) == ("cancelled", "paused")
    wait_until(lambda: not any(find_study_processes(study.path).values()))
    local_project.unblock_trials()
    study.resume()
    assert wait_for_completion(study).best.value == 1
    assert read_markers(study) == list(map(str, range(len(read_markers(study)))))


def test_tracked_dict_after_resume_preserves_aliases_and_keeps_copies_separate(local_project):
    program = """
    import numpy
    def train(hparams, trial):
        weights, steps = numpy.zeros(1), []
        state = {"weights": weights, "inner": {"steps": steps}, "best": weights}
        trial.track(state=state)
        for step in trial.resumable(range(6)):
            weights += 1
            steps.append(step)
            if step == 1:
                state["best"] = weights.copy()
            if step in (2, 4):
                os.kill(os.getpid(), signal.SIGTERM)
        append_marker(trial, (weights[0].item(), state["best"][0].item(), state["inner"]["steps"]))
    """
    assert read_markers(local_project.run_study(program)) == ["(6.0, 2.0, [0, 1, 2, 3, 4, 5])"]


def test_trial_that_catches_its_interruption_has_partial_result_discarded(local_project):
    program = """
    def train(hparams, trial):
        state = {"step_count": 0}
        trial.track(state=state)
        try:
            for step in trial.resumable(range(5)):
                state["step_count"] += 1
                if step == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
        except:
            pass
        return state["step_count"]
    """
    assert local_project.run_study(program).best.value == 5


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("trial.exclude_from_checkpoint([1])", "needs names of variables"),
        ("trial.track(epoch=3)", "Put it in a dict"),
        ("trial.report('high')", "needs a number"),
        ("trial.track(s={}); list(zip(trial.resumable([1, 2]), trial.resumable([1, 2])))", "resumable(zip(a, b))"),
    ],
)
def test_trial_api_when_misused_fails_with_hint(local_project, statement, expected_message):
    study = local_project.launch_study(f"def train(hparams, trial): {statement}")
    assert expected_message in wait_for_completion(study, "failed").trials[0].error
