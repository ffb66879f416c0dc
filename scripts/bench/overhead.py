"""Measures hopt's overhead per trial, per report and for reading a study, against Optuna's journal and torch.save."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from multiprocessing import Barrier, Process
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HOPT_BACKEND="local")
sys.path.append(str(Path(__file__).parents[1]))

import optuna
from optimizers import HoptOptimizer
from simulated_worker import SEARCH_SPACE, SimulatedWorker, create_study

from hopt import Study
from hopt.search.optuna_adapter import OptunaAdapter
from hopt.search.optuna_objects import create_default_sampler

BIN_DIRECTORY = Path(sys.executable).parent
SCRIPTS_DIRECTORY = Path(__file__).parents[1]
LAUNCH_TEMPLATE = """
from hopt import HyperOptArgumentParser, SlurmCluster
parser = HyperOptArgumentParser()
parser.opt_list("--index", options=range({trial_count}), tunable=True)
cluster = SlurmCluster(parser.parse_args([]), "runs")
cluster.checkpoint_every_minutes = {checkpoint_every_minutes}
cluster.optimize_parallel_cluster_cpu(train, job_name="s", nb_workers=1)
"""
# A child process inherits its parent's peak RSS, so each command is started from this minimal parent.
TIMER_PROGRAM = """
import resource, subprocess, sys, time
start_time = time.monotonic()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.monotonic() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
LOAD_JOURNAL_PROGRAM = """
import optuna, sys
storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(sys.argv[1]))
optuna.load_study(study_name="s", storage=storage)
"""
FIRST_TRIAL_PROGRAM = f"""
import os, sys
sys.path.append({str(SCRIPTS_DIRECTORY)!r})
import hopt.worker.worker, simulated_worker
simulated_worker.SimulatedWorker(sys.argv[1], f"{{os.getpid()}}@x").run_next_trial()
"""


def run_study(train_source, trial_count=1, checkpoint_every_minutes=10):
    """Run the ``train`` function of ``train_source`` on one local worker, with ``hparams.index`` as the trial number."""
    launch_source = LAUNCH_TEMPLATE.format(trial_count=trial_count, checkpoint_every_minutes=checkpoint_every_minutes)
    Path("s.py").write_text(train_source + launch_source)
    subprocess.run([sys.executable, "s.py"], check=True, capture_output=True)
    return Study("runs/s")


def measure_process(*argv, repeat_count=3):
    """Return the median wall time in seconds and the peak RSS in MB of the command ``argv``."""
    samples = [
        list(map(float, subprocess.check_output([sys.executable, "-c", TIMER_PROGRAM, *map(str, argv)]).split()))
        for _ in range(repeat_count)
    ]
    durations_s, peak_memories_mb = zip(*samples, strict=True)
    return statistics.median(durations_s), max(peak_memories_mb)


def print_row(title, hopt_value, peer_value, unit, row_suffix=""):
    ratio = max(hopt_value, peer_value) / min(hopt_value, peer_value)
    print(
        f"{title:46} hopt {hopt_value:9.4g} {unit}, peer {peer_value:9.4g} {unit}, {ratio:6.1f}x {row_suffix}",
        flush=True,
    )


def open_journal_study(path):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    return optuna.create_study(
        study_name="s", storage=storage, sampler=optuna.samplers.RandomSampler(), load_if_exists=True
    )


def evaluate_objective(trial):
    return sum(trial.suggest_float(name, 0, 1) for name in SEARCH_SPACE.shape)


def benchmark_trial_overhead():
    adam_step = (
        "model = torch.nn.Linear(8, 1); model(torch.ones(8)).backward(); torch.optim.Adam(model.parameters()).step()"
    )
    attempts = [trial.attempts[0] for trial in run_study(f"import torch\ndef train(hparams): {adam_step}", 100).trials]
    trial_ms = (attempts[-1].ended - attempts[0].started) * 1000 / 100
    new_interpreter_s, _ = measure_process(sys.executable, "-c", f"import torch; {adam_step}")
    print_row("Trial of one Adam step vs. new interpreter", trial_ms, new_interpreter_s * 1000, "ms")


def measure_trial_rate(worker_count, trial_count, create_worker_loop):
    """Return the trials per second of ``worker_count`` processes. ``create_worker_loop(worker_index)`` is not timed."""

    def run_worker(worker_index):
        run_loop = create_worker_loop(worker_index)
        barrier.wait()
        run_loop()

    barrier = Barrier(worker_count + 1)
    workers = [Process(target=run_worker, args=(worker_index,)) for worker_index in range(worker_count)]
    for worker in workers:
        worker.start()
    barrier.wait()
    start_time = time.monotonic()
    for worker in workers:
        worker.join()
    return trial_count / (time.monotonic() - start_time)


def compare_trial_rates(worker_count):
    study_path, journal_path = f"rate {worker_count}", f"rate {worker_count}.log"
    create_study(study_path, 2560)
    open_journal_study(journal_path)
    hopt_rate = measure_trial_rate(
        worker_count, 2560, lambda worker_index: SimulatedWorker(study_path, str(worker_index)).run_all_trials
    )
    peer_rate = measure_trial_rate(
        worker_count,
        640,
        lambda _: partial(open_journal_study(journal_path).optimize, evaluate_objective, 640 // worker_count),
    )
    print_row(f"Trials per second, {worker_count} workers", hopt_rate, peer_rate, "/s")


def benchmark_throughput():
    for worker_count in (1, 8, 32):
        compare_trial_rates(worker_count)


def create_large_journal(path, trial_count):
    """Write an Optuna journal that repeats the records of one real trial ``trial_count`` times."""
    open_journal_study(path).optimize(evaluate_objective, 1)
    study_record, *trial_records = map(json.loads, Path(path).read_text().splitlines())
    with open(path, "w") as file:
        print(json.dumps(study_record), file=file)
        for trial_number in range(trial_count):
            file.writelines(
                json.dumps({**record, "trial_id": trial_number} if "trial_id" in record else record) + "\n"
                for record in trial_records
            )


def create_large_study(path, trial_count):
    """Create a study with ``trial_count`` completed trials and 100 that have not started."""
    worker = SimulatedWorker(create_study(path, trial_count + 100), "first")
    original_fsync, os.fsync = os.fsync, lambda file: None  # The setup is not timed and need not be durable.
    for _ in range(trial_count):
        worker.run_next_trial()
    os.fsync = original_fsync
    worker.record_exit()


def benchmark_reading():
    for trial_count in (10_000, 100_000):
        study_path, journal_path = f"large {trial_count}", f"large {trial_count}.log"
        create_large_study(study_path, trial_count)
        create_large_journal(journal_path, trial_count)
        peer_duration_s, peer_mb = measure_process(
            sys.executable, "-c", LOAD_JOURNAL_PROGRAM, journal_path, repeat_count=1 if trial_count > 10_000 else 3
        )
        for title, argv in (
            ("hopt status", [BIN_DIRECTORY / "hopt", "status"]),
            ("First trial of a new worker", [sys.executable, "-c", FIRST_TRIAL_PROGRAM]),
        ):
            hopt_duration_s, hopt_mb = measure_process(*argv, study_path)
            print_row(
                f"{title}, {trial_count:,} trials",
                hopt_duration_s,
                peer_duration_s,
                "s",
                f"({hopt_mb:.0f} MB and {peer_mb:.0f} MB)",
            )


def benchmark_small_study_status():
    study = run_study("def train(hparams): return hparams.index", 20)
    open_journal_study("small.log").optimize(evaluate_objective, 20)
    peer_duration_s, _ = measure_process(
        BIN_DIRECTORY / "optuna", "best-trial", "--study-name", "s", "--storage", "small.log", repeat_count=11
    )
    hopt_duration_s, _ = measure_process(BIN_DIRECTORY / "hopt", "status", study.path, repeat_count=11)
    print_row("hopt status vs. optuna best-trial, 20 trials", hopt_duration_s, peer_duration_s, "s")


def benchmark_reports():
    """Measure microseconds per resumable step: without reports in trial 0, and with reports in trial 1."""
    train_source = """
import time, torch
def train(hparams, trial):
    trial.track(state={})
    start_time = time.perf_counter()
    for step in trial.resumable(range(100_000)):
        hparams.index and trial.report(0.5, step)
    return (time.perf_counter() - start_time) * 10
"""
    step_us, step_and_report_us = (trial.value for trial in run_study(train_source, 2).trials)
    optuna_trial, start_time = open_journal_study("reports.log").ask(), time.perf_counter()
    for step in range(1000):
        optuna_trial.report(0.5, step)
    peer_us = (time.perf_counter() - start_time) * 1000
    print_row("Report and resumable step", step_and_report_us, peer_us, "us", f"(step only: {step_us:.2f} us)")


def benchmark_checkpoint_stall():
    """Measure the median stall in seconds: of torch.save and fsync in trial 0, and of hopt's save in trial 1."""
    train_source = """
import os, statistics, time, torch
def train(hparams, trial):
    model, stall_durations_s = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16))), []
    trial.track(model=model)
    for step in trial.resumable(range(6)) if hparams.index else range(6):
        if step and not hparams.index:
            with open(trial.dir / "baseline.pt", "wb") as file:
                torch.save(model.state_dict(), file), file.flush(), os.fsync(file.fileno())
        stall_durations_s += [time.monotonic() - step_end_time] if step else []
        trial._state.checkpointer.wait_for_write()  # In real training the background write ends before the next checkpoint.
        step_end_time = time.monotonic()
    return statistics.median(stall_durations_s)
"""
    peer_duration_s, hopt_duration_s = (
        trial.value for trial in run_study(train_source, 2, checkpoint_every_minutes=0).trials
    )
    print_row("Training stall for a 1 GB checkpoint", hopt_duration_s, peer_duration_s, "s")


def benchmark_suggestion():
    optimizer = HoptOptimizer(SEARCH_SPACE, 0, optuna.samplers.RandomSampler(0), nb_trials=2000)
    for trial_number in range(1000):
        optimizer.report_value(trial_number, 1, 1, sum(optimizer.select_trial(0, 0)), 0)
    adapter = OptunaAdapter(optimizer.state, create_default_sampler(optimizer.state.settings.search, 0), None)
    durations_s = []
    for _ in range(11):
        start_time = time.perf_counter()
        adapter.suggest_params()
        durations_s.append(time.perf_counter() - start_time)
    print(f"Parameter suggestion at 1,000 trials: {statistics.median(durations_s):.3f} s")


BENCHMARKS = {
    "trial_overhead": benchmark_trial_overhead,
    "throughput": benchmark_throughput,
    "reading": benchmark_reading,
    "small_status": benchmark_small_study_status,
    "reports": benchmark_reports,
    "stall": benchmark_checkpoint_stall,
    "proposal": benchmark_suggestion,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="benchmarks to run (default: all)"
    )
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in parser.parse_args().rows:
            BENCHMARKS[name]()


if __name__ == "__main__":
    main()
