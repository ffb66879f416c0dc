"""Measures how hopt's costs change with ten times the trials, workers, reports, log size or nodes of a baseline."""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process, Value
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from overhead import BIN_DIRECTORY, measure_process
from simulated_worker import create_study
from slurm_test_cluster import SlurmTestCluster

from hopt import Study
from hopt.backends import create_backend
from hopt.protocol.attempt_spec import RankOutcome
from hopt.protocol.messages import AttemptExited
from hopt.store.enums import AttemptEndCause, StudyOutcome
from hopt.store.events import build_submission_claimed
from hopt.store.store import Store
from hopt.worker import slots, worker

LAUNCH_TEMPLATE = """
import sys, time
from hopt import HyperOptArgumentParser, SlurmCluster
def train(hparams, trial):
    for step in range({report_count}):
        trial.report(hparams.x, step)
    sys.stdout.write("x" * {log_bytes})
    time.sleep({sleep_duration_s})
parser = HyperOptArgumentParser(strategy="random_search")
parser.opt_range("--x", low=0, high=1, tunable=True)
cluster = SlurmCluster(parser.parse_args([]), "runs")
cluster.per_experiment_nb_cpus = {cpu_count}
cluster.optimize_parallel_cluster_cpu(train, {trial_count}, "s", nb_workers={worker_count})
"""
BASELINE_SIZES = {
    "trial_count": 100,
    "worker_count": 4,
    "report_count": 100,
    "log_bytes": 100_000,
    "sleep_duration_s": 0,
    "cpu_count": 1,
}
TRIALS_PER_WORKER = 3
TRIAL_DURATION_S = 20


def write_launch_script(**size_overrides):
    Path("s.py").write_text(LAUNCH_TEMPLATE.format(**BASELINE_SIZES | size_overrides))


def count_inodes(directory):
    return len(
        {
            os.lstat(f"{parent}/{name}").st_ino
            for parent, directory_names, file_names in os.walk(directory)
            for name in directory_names + file_names
        }
    )


def measure_local_study(title, **size_overrides):
    """Time a local study, then run it again under strace to count the system calls on paths inside the study."""
    write_launch_script(**size_overrides)
    duration_s, peak_memory_mb = measure_process(sys.executable, "s.py", repeat_count=1)
    subprocess.run(
        ["strace", "-f", "--seccomp-bpf", "-e", "trace=%file", "-o", "strace.log", sys.executable, "s.py"],
        check=True,
        capture_output=True,
    )
    study = Study("runs/s")
    call_count = sum(str(study.path) in line for line in Path("strace.log").read_text().splitlines())
    status_duration_s, _ = measure_process(BIN_DIRECTORY / "hopt", "status", study.path)
    print(
        f"{title:14} {duration_s:5.1f} s, {peak_memory_mb:3.0f} MB, {call_count:6} file calls, "
        f"{count_inodes(study.path):5} inodes, status {status_duration_s:.2f} s",
        flush=True,
    )


def benchmark_study_size():
    measure_local_study("baseline")
    size_names_by_label = {
        "trials": "trial_count",
        "workers": "worker_count",
        "reports": "report_count",
        "log_bytes": "log_bytes",
    }
    for label, size_name in size_names_by_label.items():
        measure_local_study(f"10x {label}", **{size_name: 10 * BASELINE_SIZES[size_name]})


class FakeRunnerGroup:
    """Simulates sleeping trials inside the worker process, because 1,000 real runners would not fit in memory."""

    is_ready, has_exited, world_size = True, False, 1

    def __init__(self, backend, worker_index):
        self.sequence_number, self.end_time = None, 0

    def get_addresses(self):
        return []

    def reserve_ports(self):
        return [], 0, 0

    def close(self):
        pass

    def send_message(self, message):
        self.sequence_number, self.end_time = message.spec.sequence_number, time.monotonic() + TRIAL_DURATION_S

    def receive_messages(self, timeout_s, wakeup_fd):
        is_idle = self.sequence_number is None
        time.sleep(max(0, timeout_s if is_idle else min(timeout_s, self.end_time - time.monotonic())))
        if is_idle or time.monotonic() < self.end_time:
            return []
        sequence_number, self.sequence_number = self.sequence_number, None
        return [AttemptExited(sequence_number, 0, RankOutcome(AttemptEndCause.RESULT, [1.0]), time.time())]


def run_worker(study_path, peak_memory_mb):
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    slots.RunnerGroup = FakeRunnerGroup
    # The local backend recognizes a worker by its command line, but a forked process has that of its parent.
    type(create_backend(Store(study_path)))._is_process_running = lambda self, job: True
    worker.main(str(study_path), "0", "0")
    peak_memory_mb.value = max(peak_memory_mb.value, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def get_children_cpu_time_s():
    cpu_times = os.times()
    return cpu_times.children_user + cpu_times.children_system


def measure_workers(worker_count):
    """Run ``worker_count`` processes with the real worker loop and fake runners on one study."""
    trial_count = TRIALS_PER_WORKER * worker_count
    study_path, peak_memory_mb = create_study(Path(f"workers {worker_count}").resolve(), trial_count), Value("d", 0)
    # Without a pending submission, the first worker to start would submit jobs for all other workers.
    Store(study_path).append_event(build_submission_claimed(token="", job_count=worker_count))
    start_time, initial_cpu_time_s = time.monotonic(), get_children_cpu_time_s()
    processes = [Process(target=run_worker, args=(study_path, peak_memory_mb)) for _ in range(worker_count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    store, cpu_time_s = Store(study_path), get_children_cpu_time_s() - initial_cpu_time_s
    assert store.state.outcome == StudyOutcome.DONE
    assert [len(trial.attempts) for trial in store.state.trials] == [1] * trial_count
    print(
        f"{worker_count:5} workers: {time.monotonic() - start_time:5.0f} s, {cpu_time_s / worker_count:.2f} CPU s and "
        f"{peak_memory_mb.value:.0f} MB per worker, {store.event_log.event_count} events, "
        f"{count_inodes(study_path)} inodes",
        flush=True,
    )


def benchmark_worker_count():
    for worker_count in (100, 1000):
        measure_workers(worker_count)


def create_command_wrappers():
    """Create a wrapper in ./bin for each Slurm command. Every call appends a line to ./commands."""
    Path("bin").mkdir()
    for command in ("sbatch", "squeue", "scontrol", "scancel", "sacct", "srun"):
        wrapper_path = Path("bin", command)
        wrapper_path.write_text(
            f'#!/bin/sh\necho {command} >>{os.getcwd()}/commands\nexec {shutil.which(command)} "$@"\n'
        )
        wrapper_path.chmod(0o755)


def measure_nodes(node_count):
    """Run one worker on each of ``node_count`` nodes of a real Slurm cluster, and count the Slurm commands."""
    trial_count = TRIALS_PER_WORKER * node_count
    write_launch_script(
        trial_count=trial_count, worker_count=node_count, sleep_duration_s=TRIAL_DURATION_S, cpu_count=4
    )
    Path("commands").write_text("")
    with SlurmTestCluster(node_count=node_count) as cluster:
        os.environ.update(cluster.environment)
        launch_environment = os.environ | {"PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}", "HOPT_BACKEND": "slurm"}
        start_time = time.monotonic()
        subprocess.run([sys.executable, "s.py"], env=launch_environment, check=True, capture_output=True)
        study = Study("runs/s")
        assert study.wait() == "done" and len(study.best_trials) == trial_count
        used_nodes = {node for trial in study.trials for node in trial.attempts[0].nodes}
        duration_s, command_count = time.monotonic() - start_time, len(Path("commands").read_text().split())
        print(f"{len(used_nodes):4} nodes: {duration_s:4.0f} s, {command_count} Slurm commands", flush=True)


def benchmark_node_count():
    create_command_wrappers()
    for node_count in (20, 200):
        measure_nodes(node_count)


BENCHMARKS = {"growth": benchmark_study_size, "workers": benchmark_worker_count, "nodes": benchmark_node_count}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="benchmarks to run (default: all)"
    )
    with tempfile.TemporaryDirectory() as directory:
        os.makedirs(project_directory := f"{directory}/a/b/c/project")
        os.chdir(project_directory)
        for name in parser.parse_args().rows:
            BENCHMARKS[name]()


if __name__ == "__main__":
    main()
