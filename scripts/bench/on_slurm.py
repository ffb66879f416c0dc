"""Times complete studies on a real Slurm cluster: hopt, submitit, Hydra's launcher, test-tube and Optuna workers.

Each duration is measured from the start of the launcher to the end of the last trial. Requires root on Debian.
Hydra and test-tube are installed into .cache/peers, because Hydra requires an older OmegaConf.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from slurm_test_cluster import SlurmTestCluster, wait_until

PEER_VENV = Path(__file__).parents[2] / ".cache/peers"
DEFAULT_SCHEDULER_CONFIG = "SchedulerParameters=sched_interval=60,batch_sched_delay=3"
TRIAL_TEMPLATE = """
import os, sys, time
{imports}
def run_trial(index):
    {trial_body}
    open(f"{directory}/done/{{index}}", "w").close()
"""
ADAM_STEP = (
    "model = torch.nn.Linear(8, 1); model(torch.ones(8)).backward(); torch.optim.Adam(model.parameters()).step()"
)
TEST_TUBE_API_TEMPLATE = """
from PACKAGE import HyperOptArgumentParser, SlurmCluster
parser = HyperOptArgumentParser(strategy="grid_search")
parser.opt_list("--index", type=int, default=0, options=list(range({trial_count})), tunable=True)
cluster = SlurmCluster(parser.parse_args(), "runs", python_cmd=sys.executable)
cluster.per_experiment_nb_cpus = {cpu_count}
"""
LAUNCHER_TEMPLATES = {
    "hopt": TEST_TUBE_API_TEMPLATE.replace("PACKAGE", "hopt")
    + """cluster.trials_per_job = {trials_per_job}
cluster.optimize_parallel_cluster_cpu(lambda hparams: run_trial(hparams.index), nb_workers={job_count})
""",
    "submitit": """
import submitit
executor = submitit.AutoExecutor("runs")
executor.update_parameters(timeout_min=15, cpus_per_task={cpu_count}, slurm_array_parallelism={job_count})
executor.map_array(run_trial, range({trial_count}))
""",
    "hydra": """
import hydra
if __name__ == "__main__":
    overrides = ["hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task={cpu_count}", "hydra.launcher.array_parallelism={job_count}"]
    sys.argv[1:] = ["--multirun", "+index=range({trial_count})", *overrides]
    hydra.main(version_base=None)(lambda config: run_trial(config.index))()
""",
    "test-tube": TEST_TUBE_API_TEMPLATE.replace("PACKAGE", "test_tube")
    + """cluster.per_experiment_nb_gpus = 0
cluster.optimize_parallel_cluster_cpu(lambda hparams, _: run_trial(hparams.index), None, "peer")
""",
    "optuna workers": """
if "SLURM_JOB_ID" not in os.environ:
    sys.exit(os.system(f"sbatch --array=1-{job_count} -c {cpu_count} --wrap 'srun {{sys.executable}} {{__file__}}'"))
import optuna
def objective(trial):
    trial.suggest_float("x", 0, 1)
    run_trial(trial.number) if trial.number < {trial_count} else study.stop()
    return 0
storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("journal.log"))
study = optuna.create_study(study_name="s", storage=storage, sampler=optuna.samplers.RandomSampler(), load_if_exists=True)
study.optimize(objective)
""",
}
GRID_LAUNCHER_TEMPLATE = """
from hopt import HyperOptArgumentParser, SlurmCluster
parser = HyperOptArgumentParser()
for index in range(5):
    parser.opt_list(f"--p{{index}}", options=range(10), tunable=True)
SlurmCluster(parser.parse_args(), "runs").optimize_parallel_cluster_cpu(print, {trial_count})
"""


def install_peers():
    if not (PEER_VENV / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_VENV], check=True)
        # The .pth file lets the peers import torch from the current environment.
        (next(PEER_VENV.glob("lib/*/site-packages")) / "outer.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run(
            [PEER_VENV / "bin/pip", "install", "-q", "hydra-submitit-launcher", "test-tube==0.7.5"], check=True
        )
        (PEER_VENV / "ready").touch()


def start_launcher(launcher_name, directory, trial_count, trial_body, job_count, trials_per_job=1):
    """Write the launch script of ``launcher_name`` in ``directory`` and start it, with ``job_count`` concurrent jobs."""
    template_fields = {
        "trial_count": trial_count,
        "job_count": job_count,
        # test-tube has no concurrency limit, so it is limited by the CPUs per job: each node has 4.
        "cpu_count": 1 if job_count > 2 else 2 if trials_per_job == 1 else 4,
        "trials_per_job": trials_per_job,
    }
    trial_source = TRIAL_TEMPLATE.format(
        imports="import torch" * ("torch" in trial_body), trial_body=trial_body, directory=directory
    )
    launcher_source = LAUNCHER_TEMPLATES.get(launcher_name, GRID_LAUNCHER_TEMPLATE).format(**template_fields)
    (directory / "done").mkdir()
    (directory / "study.py").write_text(trial_source + launcher_source)
    python = PEER_VENV / "bin/python" if launcher_name in ("hydra", "test-tube") else sys.executable
    return subprocess.Popen([python, directory / "study.py"], cwd=directory, stdout=subprocess.DEVNULL)


def time_study(cluster, launcher_name, trial_count, trial_body, job_count, trials_per_job=1, is_launch_only=False):
    """Return the seconds until the last trial ends or, with ``is_launch_only``, until the launcher exits."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.monotonic()
        launcher = start_launcher(launcher_name, Path(directory), trial_count, trial_body, job_count, trials_per_job)
        if not is_launch_only:
            wait_until(lambda: len(os.listdir(f"{directory}/done")) == trial_count or launcher.poll(), 3600)
            duration_s = time.monotonic() - start_time
        assert launcher.wait() == 0
        if is_launch_only:
            duration_s = time.monotonic() - start_time
        cluster.reset()
        return duration_s


def print_comparison(title, durations_s):
    """Print each of ``durations_s`` and its ratio to the first duration."""
    print(title)
    baseline_duration_s = next(iter(durations_s.values()))
    for name, duration_s in durations_s.items():
        print(f"  {name:16} {duration_s:8.2f} s  {duration_s / baseline_duration_s:6.2f}x", flush=True)


def benchmark_sleep_trials(cluster):
    rng = random.Random(0)
    sleep_times_s = [round(math.exp(rng.uniform(math.log(0.2), math.log(4))), 3) for _ in range(64)]
    print_comparison(
        f"64 sleeping trials, 8 concurrent jobs ({sum(sleep_times_s) / 8:.1f} s of sleep per job)",
        {name: time_study(cluster, name, 64, f"time.sleep({sleep_times_s}[index])", 8) for name in LAUNCHER_TEMPLATES},
    )


def benchmark_adam_trials(cluster, peer_trial_count):
    trial_counts = {
        name: 200 if name in ("hopt", "optuna workers") else peer_trial_count for name in LAUNCHER_TEMPLATES
    }
    print_comparison(
        "200 trials of one Adam step, 2 concurrent jobs",
        {
            name: time_study(cluster, name, trial_count, ADAM_STEP, 2) * 200 / trial_count
            for name, trial_count in trial_counts.items()
        },
    )


def benchmark_launch(cluster):
    cases = [("grid", 100_000), ("grid", 10), ("hopt", 100_000), ("submitit", 500)]
    print_comparison(
        "Launch time, including interpreter startup",
        {
            f"{name} {trial_count}": time_study(cluster, name, trial_count, "pass", 64, is_launch_only=True)
            for name, trial_count in cases
        },
    )


def benchmark_trials_per_job(cluster):
    print_comparison(
        "16 trials of 4 s in one job",
        {
            f"trials_per_job={trials_per_job}": time_study(cluster, "hopt", 16, "time.sleep(4)", 1, trials_per_job)
            for trials_per_job in (4, 1)
        },
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--benchmarks",
        nargs="+",
        default=["sleep", "adam", "launch", "trials-per-job"],
        help="benchmarks to run: sleep, adam, launch or trials-per-job (default: all)",
    )
    parser.add_argument(
        "--peer-trials",
        type=int,
        default=200,
        help="number of Adam trials for peers that submit one job per trial; their time is scaled to 200 trials",
    )
    args = parser.parse_args()
    install_peers()
    os.environ["OMP_NUM_THREADS"] = "1"
    if "sleep" in args.benchmarks:
        with SlurmTestCluster(node_count=2, extra_config=DEFAULT_SCHEDULER_CONFIG) as cluster:
            os.environ.update(cluster.environment)
            benchmark_sleep_trials(cluster)
    with SlurmTestCluster(node_count=1, extra_config=DEFAULT_SCHEDULER_CONFIG) as cluster:
        os.environ.update(cluster.environment)
        if "adam" in args.benchmarks:
            benchmark_adam_trials(cluster, args.peer_trials)
        if "launch" in args.benchmarks:
            benchmark_launch(cluster)
        if "trials-per-job" in args.benchmarks:
            benchmark_trials_per_job(cluster)


if __name__ == "__main__":
    main()
