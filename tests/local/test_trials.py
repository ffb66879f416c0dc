"""Trial outcomes, retries, process isolation and SMTP mail, on the local backend."""

import ast
import email
import email.policy
import subprocess
import sys

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from project import MAIL_SETTINGS, find_free_port, get_causes, get_warnings, read_markers, wait_for_completion

from hopt.runner.failure_classifier import classify_exit_status

# Maps the body of a training function to the trial's state, the causes of its attempts and a substring of its error.
EXPECTED_OUTCOMES = {
    "return 0.5": ("completed", ["result"], None),
    "trial.report(0.5); sys.exit(0)": ("completed", ["result"], None),
    "return": ("completed", ["result"], None),
    "return {'loss': 0}": ("completed", ["result"], None),
    "return float('nan')": ("failed", ["result"], "not a finite number"),
    "return -float('inf')": ("failed", ["result"], "not a finite number"),
    "raise KeyError('missing')": ("failed", ["exception"], "Traceback"),
    "sys.exit(3)": ("failed", ["exception"], "SystemExit: 3"),
    "os._exit(0)": ("failed", ["crash"] * 4, "status 0 before"),
    "os.abort()": ("failed", ["crash"] * 4, "SIGABRT"),
    "bytearray(10**15)": ("failed", ["host_memory"] * 2, "--memory"),
    "raise RuntimeError('CUDA out of memory. Tried')": ("failed", ["cuda_memory"] * 2, "CUDA out of memory"),
    "raise RuntimeError('NCCL error in: x')": ("failed", ["device_error"] * 2, "NCCL"),
    "trial.resumed or os.kill(os.getpid(), 9); return 0.75": ("completed", ["crash", "result"], None),
    "SlurmCluster().optimize_parallel_cluster_cpu(train)": ("failed", ["exception"], "cannot launch"),
}
TWO_FAILURES_PROGRAM = """
def train(hparams, trial):
    print(os.environ.get("HOPT_SMTP_PASSWORD"))
    if hparams.x < 2:
        raise ValueError("first line\\nBcc: other@example.org")
    return hparams.x
"""


def test_trial_for_each_outcome_has_expected_state_causes_and_error(local_project):
    program = "def train(hparams, trial):\n" + "".join(
        f"    if hparams.x == {index}: {statement}\n" for index, statement in enumerate(EXPECTED_OUTCOMES)
    )
    study = local_project.run_study(program, {"x": list(range(len(EXPECTED_OUTCOMES)))})
    for trial, (statement, expected) in zip(study.trials, EXPECTED_OUTCOMES.items(), strict=True):
        expected_state, expected_causes, expected_message = expected
        assert (trial.state, get_causes(trial)) == (expected_state, expected_causes), statement
        assert trial.error is None if expected_message is None else expected_message in trial.error, statement
    assert [trial.value for trial in study.best_trials] == [0.5, 0.5, 0.75]


def test_sigkill_is_classified_as_host_memory_only_after_oom_kill():
    causes = [classify_exit_status(-9, is_oom_killed).cause for is_oom_killed in (True, False)]
    assert causes == ["host_memory", "crash"]


def test_study_with_five_initial_failures_aborts_and_retry_uses_current_code(local_project):
    study = local_project.launch_study("def train(hparams): return 1 / 0", {"x": list(range(20))}, nb_workers=1)
    assert len(wait_for_completion(study, "failed").trials) == 5
    assert f"`hopt retry {study.path} --current-code`" in get_warnings(study)
    assert "ZeroDivisionError" in get_warnings(study)
    local_project.write_launcher("def train(hparams): return hparams.x", {"x": list(range(20))}, nb_workers=1)
    local_project.run_hopt("retry", study.path, "--current-code", "--wait")
    assert [trial.value for trial in study.trials] == list(range(20))
    assert [attempt.code for attempt in study.trials[0].attempts] == [0, 1]


def test_optuna_trial_without_value_fails(local_project):
    study = local_project.launch_study("def train(hparams): pass", {"x": (0, 1)}, strategy="optuna", nb_trials=2)
    assert "Return or report the objective value" in wait_for_completion(study, "failed").trials[0].error


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_random_state_differs_by_trial_and_is_reproducible_by_seed(local_project, monkeypatch, start_method):
    monkeypatch.setenv("HOPT_START_METHOD", start_method)
    program = """
    import random, numpy
    def train(hparams, trial):
        append_marker(trial, (hparams.x, random.random(), numpy.random.rand()))
    """
    studies = [
        local_project.run_study(program, {"x": (0, 1)}, strategy="random_search", nb_trials=3, seed=seed)
        for seed in (1, 1, 2)
    ]
    samples = [
        [ast.literal_eval(read_markers(study, trial_number)[0]) for trial_number in range(3)] for study in studies
    ]
    assert samples[0] == samples[1]
    assert len({value for sample in (*samples[0], *samples[2]) for value in sample}) == 18


def test_attempts_forked_from_runner_have_torch_preloaded_and_share_no_state(local_project):
    program = """
    def train(hparams, trial):
        append_marker(trial, "torch._dynamo" in sys.modules)
        import torch
        sys.attempt_count = getattr(sys, "attempt_count", 0) + 1
        globals()["unclosed_file"] = open(trial.dir / "unclosed", "w")
        unclosed_file.write("flushed")
        return sys.attempt_count
    """
    study = local_project.run_study(program, {"x": [0, 1, 2]}, nb_workers=1)
    assert [(trial.value, read_markers(study, trial.number)) for trial in study.trials] == [(1, ["True"])] * 3
    assert (study.best.dir / "unclosed").read_text() == "flushed"


def test_library_that_starts_thread_is_not_preloaded(local_project, monkeypatch):
    local_project.write_file(
        "site/pandas.py", "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    monkeypatch.setenv("PYTHONPATH", str(local_project.path / "site"))
    program = """
    def train(hparams, trial):
        append_marker(trial, ("pandas" in sys.modules, sys.orig_argv[-3]))
        import pandas
    """
    assert read_markers(local_project.run_study(program)) == ["(False, 'runner')"]


def test_import_of_hopt_loads_neither_torch_nor_optuna():
    code = "import sys, hopt.worker.worker; from hopt import *; print({'torch', 'optuna', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_launch_without_sbatch_suggests_local_backend(project):
    script = project.write_launcher("def train(hparams): open('trained', 'w')")
    stderr = project.run_command("env", "PATH=/nonexistent", sys.executable, script, expected_status=1).stderr
    assert "HOPT_BACKEND=local" in stderr and sorted(path.name for path in project.path.iterdir()) == ["s.py"]


def test_study_without_file_locks_completes(local_project, monkeypatch):
    local_project.write_file(
        "site/sitecustomize.py",
        "import fcntl\ndef raise_error(*args): raise OSError(524, 'no locks')\nfcntl.flock = fcntl.lockf = raise_error",
    )
    monkeypatch.setenv("PYTHONPATH", str(local_project.path / "site"))
    study = local_project.run_study("def train(hparams): return hparams.x", {"x": list(range(120))}, nb_workers=4)
    assert [trial.value for trial in study.trials] == list(range(120))


def test_local_workers_get_disjoint_gpus_and_cpus(local_project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")
    program = """
    def train(hparams, trial):
        append_marker(trial, (os.environ["CUDA_VISIBLE_DEVICES"], sorted(os.sched_getaffinity(0))))
        pathlib.Path(f"started {trial.number}").touch()
        wait_for_file(f"started {1 - trial.number % 2}")
    """
    study = local_project.run_study(
        program, {"x": [0, 1, 2]}, settings={"per_experiment_nb_gpus": 2}, nb_workers=3, device="gpu"
    )
    (gpus_0, cpus_0), (gpus_1, cpus_1) = (
        ast.literal_eval(read_markers(study, trial_number)[0]) for trial_number in (0, 1)
    )
    assert {gpus_0, gpus_1} == {"4,5", "6,7"} and set(cpus_0).isdisjoint(cpus_1)


class RecordingSmtpHandler:
    def __init__(self):
        self.messages = []

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


def test_smtp_mail_contains_best_trials_and_traceback_and_no_password_is_stored(local_project, monkeypatch):
    def authenticate_login(server, session, envelope, mechanism, credentials):
        return AuthResult(success=(credentials.login, credentials.password) == (b"me", b"test-password"))

    options = {"authenticator": authenticate_login, "auth_required": True, "auth_require_tls": False}
    server = Controller(handler := RecordingSmtpHandler(), hostname="127.0.0.1", port=find_free_port(), **options)
    server.start()
    monkeypatch.setenv("HOPT_SMTP_PASSWORD", "test-password")
    monkeypatch.setenv("SOME_TOKEN", "test-password")
    settings = {**MAIL_SETTINGS, "smtp_server": f"127.0.0.1:{server.port}", "smtp_user": "me"}
    try:
        study = local_project.run_study(TWO_FAILURES_PROGRAM, {"x": [0, 1, 2, 3]}, settings=settings, nb_workers=1)
    finally:
        server.stop()
    failure_mail, final_mail = handler.messages
    assert "trial 0 failed" in failure_mail["Subject"] and "Traceback" in failure_mail.get_content()
    assert failure_mail["Bcc"] is None
    assert "done: 2/4 completed, 2 failed" in final_mail["Subject"]
    assert "trial 2: 2.0  {'x': 2}" in final_mail.get_content()
    assert not [path for path in study.path.rglob("*") if path.is_file() and b"test-password" in path.read_bytes()]


def test_smtp_failure_warns_without_failing_study(local_project):
    settings = {**MAIL_SETTINGS, "smtp_server": f"127.0.0.1:{find_free_port()}"}
    study = local_project.run_study(TWO_FAILURES_PROGRAM, {"x": [0, 2]}, settings=settings)
    assert "Connection refused" in get_warnings(study)
