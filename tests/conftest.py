"""Fixtures for all tests: an isolated environment, a user's project and a temporary Slurm cluster."""

import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from project import Project
from slurm_test_cluster import SlurmTestCluster, find_study_processes, is_cluster_supported

pytest.register_assert_rewrite("assertions")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "start_slurm_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.slurm)


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "HOPT_", "CUDA_", "MODULEPATH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    monkeypatch.setenv("HOPT_POLL_SECONDS", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def require_dependency():
    """A function that skips the test, or fails it in CI, unless ``is_available`` is true."""

    def check_dependency(is_available, description):
        if not is_available:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"requires {description}")

    return check_dependency


@pytest.fixture
def start_slurm_cluster(require_dependency, monkeypatch):
    """A function that starts a ``SlurmTestCluster`` with ``options`` and points ``SLURM_CONF`` at it."""
    require_dependency(is_cluster_supported(), "Slurm: run scripts/test.sh as root on Debian")
    clusters = []

    def start_cluster(**options):
        clusters.append(cluster := SlurmTestCluster(**options))
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        return cluster

    yield start_cluster
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def slurm_cluster(start_slurm_cluster):
    return start_slurm_cluster()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working directory. Teardown prints its studies' logs and kills their workers."""
    (directory := tmp_path / "workspace" / "project").mkdir(parents=True)
    monkeypatch.chdir(directory)
    yield Project(directory)
    for study_path in directory.glob("*/*/version_*"):
        for log_path in study_path.glob("logs/*.log"):
            print(f"--- {log_path}\n{log_path.read_text()[-3000:]}")
        for log_path in sorted(study_path.glob("trials/*/*.log"))[:6]:
            print(f"--- {log_path}\n{log_path.read_text(errors='replace')[-3000:]}")
        for process in find_study_processes(study_path)["worker"]:
            process.send_signal(signal.SIGKILL)


@pytest.fixture
def local_project(project, monkeypatch):
    """A project whose studies run on the local backend."""
    monkeypatch.setenv("HOPT_BACKEND", "local")
    return project
