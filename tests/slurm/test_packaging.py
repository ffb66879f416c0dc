"""hopt as it is installed from a wheel, a source distribution or a git URL."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from project import REPOSITORY_ROOT, get_causes, wait_for_completion


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's package files, with built distributions in dist/."""
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(REPOSITORY_ROOT / "hopt", directory / "hopt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.rst"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    for arguments in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "all"],
    ):
        subprocess.run(["git", *arguments], cwd=directory, check=True)
    subprocess.run([sys.executable, "-m", "build", directory], check=True, capture_output=True)
    return directory


def find_interpreter(version):
    candidates = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    return candidates[0] or pytest.skip(f"requires Python {version}")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("python_version", "source", "extra_packages"),
    [
        (None, "dist/*.whl", ["hydra-core"]),
        *(
            pytest.param(python_version, source, [], marks=pytest.mark.slow)
            for python_version in ("3.10", "3.13")
            for source in ("dist/*.whl", "dist/*.tar.gz", "git")
        ),
    ],
)
def test_installed_package_without_torch_runs_studies(
    project, slurm_cluster, repository, tmp_path, python_version, source, extra_packages
):
    interpreter = find_interpreter(python_version) if python_version else sys.executable
    project.run_command(interpreter, "-m", "venv", tmp_path / "env")
    python_executable, hopt_executable = tmp_path / "env/bin/python", tmp_path / "env/bin/hopt"
    package = f"git+{repository.as_uri()}" if source == "git" else next(repository.glob(source))
    project.run_command(python_executable, "-m", "pip", "install", "--quiet", "--no-compile", package, *extra_packages)
    assert project.run_command(python_executable, "-c", "import torch", expected_status=1)
    assert len(list(tmp_path.glob("env/lib/*/site-packages/hopt/report/page.*"))) == 2
    program = """
    def train(hparams, trial):
        state = {"step_count": 0}
        trial.track(state=state)
        for step in trial.resumable(range(10)):
            state["step_count"] += 1
            if (trial.number, step) == (0, 0):
                os.system("scancel -b -s USR1 $SLURM_ARRAY_JOB_ID'_'$SLURM_ARRAY_TASK_ID")
                trial._context.runner_client.wait_for_stop_request(300)
            trial.report(hparams.x + state["step_count"])
    """
    script = project.write_launcher(program, {"x": (0, 1)}, strategy="optuna", nb_trials=14, nb_workers=2)
    project.run_command(python_executable, script)
    study = wait_for_completion(project.open_study())
    assert get_causes(study.trials[0])[0] in ("walltime", "rung") and study.best.value == study.best.params["x"] + 10
    assert str(study.best.value) in project.run_command(hopt_executable, "best", study.path).stdout
    project.write_file(
        "c.yaml",
        "command: echo v={x} $UNSET\nmetric: v\nspace: {x: [2, 1]}\ncluster: {job_time: 12:00}\nlog_path: runs",
    )
    project.run_command(hopt_executable, "run", "c.yaml", "--wait")
    assert project.open_study("c").best.value == 1
