"""Tests the store on two clients of a real NFS server while workers receive SIGKILL and SIGSTOP.

The script also counts the NFS calls per trial of 100 reports, for hopt and for Optuna's journal. --count-only skips
the fault test. Run the script with `scripts/test.sh --nfs`.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from multiprocessing import Process
from pathlib import Path

from simulated_worker import SimulatedWorker, create_study

from hopt import Study
from hopt.backends import create_backend
from hopt.backends.base import JobPhase, JobStatus
from hopt.jobs.reconciliation import record_lost_job
from hopt.store.enums import AttemptEndCause, TrialState, WorkerExitReason
from hopt.store.event_log import CORRUPT_EVENT_TYPE, EventLog
from hopt.store.events import build_study_changed
from hopt.store.store import Store

FAULT_TEST_TRIAL_COUNT = 2000
CALL_COUNT_TRIAL_COUNT = 200
WORKER_COUNT = 8
MAX_SUSPENDED_WORKERS = 3
LAUNCH_SCRIPT = """
import sys
from hopt import HyperOptArgumentParser, SlurmCluster
def train(hparams, trial):
    for step in range(100):
        trial.report(hparams.x0 + step, step=step)
parser = HyperOptArgumentParser(strategy="random_search")
for index in range(6):
    parser.opt_range(f"--x{index}", low=0, high=1, tunable=True)
cluster = SlurmCluster(parser.parse_args([]), sys.argv[1])
cluster.backend = "local"
cluster.optimize_parallel_cluster_cpu(train, int(sys.argv[2]), "counted", nb_workers=4)
"""


def run_simulated_worker(study_path, worker_id):
    SimulatedWorker(study_path, worker_id).run_all_trials()


def mark_worker_lost(store, worker_id):
    if worker_id in store.refresh().active_workers:
        record_lost_job(store, store.state.jobs[worker_id], JobStatus(JobPhase.ENDED, WorkerExitReason.PREEMPTION))


def run_study_with_faults(study_paths):
    """Complete a study while killing and suspending its workers, and return how often each signal was sent.

    ``study_paths`` holds the path of the same study on each of the two clients.
    """
    rng, store = random.Random(0), Store(create_study(study_paths[0], FAULT_TEST_TRIAL_COUNT))
    workers, suspended_ids, signal_counts = {}, [], Counter()

    def list_active_workers():
        return [
            worker_id for worker_id, worker in workers.items() if worker.is_alive() and worker_id not in suspended_ids
        ]

    while store.refresh().trial_counts[TrialState.COMPLETED] < FAULT_TEST_TRIAL_COUNT:
        while len(active_ids := list_active_workers()) < WORKER_COUNT:
            worker_id = str(len(workers))
            workers[worker_id] = Process(target=run_simulated_worker, args=(study_paths[len(workers) % 2], worker_id))
            workers[worker_id].start()
            if len(store.refresh().trials) == FAULT_TEST_TRIAL_COUNT:
                break
        time.sleep(rng.uniform(0.1, 0.6))
        if (
            active_ids
            and (target_id := rng.choice(active_ids)) in store.refresh().active_workers
            and workers[target_id].is_alive()
        ):
            fault_signal = rng.choice([signal.SIGKILL, signal.SIGSTOP])
            os.kill(workers[target_id].pid, fault_signal)
            signal_counts[fault_signal.name] += 1
            if fault_signal == signal.SIGSTOP:
                suspended_ids.append(target_id)
            mark_worker_lost(store, target_id)
        if len(suspended_ids) > MAX_SUSPENDED_WORKERS:
            os.kill(workers[suspended_ids.pop(0)].pid, signal.SIGCONT)
    for worker_id in suspended_ids:
        os.kill(workers[worker_id].pid, signal.SIGCONT)
    for worker in workers.values():
        worker.join()
        assert worker.exitcode in (0, -signal.SIGKILL)
    return signal_counts


def check_fault_tolerance(mount_name):
    """Check that both clients of ``mount_name`` read exactly one result for each trial after a run with faults."""
    study_paths = [Path(f"/mnt/{mount_name}/{client}/check-{mount_name}") for client in "ab"]
    signal_counts = run_study_with_faults(study_paths)
    for study_path in study_paths:
        events = []
        EventLog(study_path / "events", events.append).refresh()
        result_counts = Counter(
            (event["trial"], *event["values"]) for event in events if event.get("cause") == AttemptEndCause.RESULT
        )
        assert result_counts == Counter((trial_number, trial_number) for trial_number in range(FAULT_TEST_TRIAL_COUNT))
        assert not [event for event in events if event["type"] == CORRUPT_EVENT_TYPE]
    reassigned_count = sum(
        event.get("cause") == AttemptEndCause.PREEMPTION and event["type"] == "ended" for event in events
    )
    assert signal_counts.total() >= 10
    print(
        f"{mount_name}: {FAULT_TEST_TRIAL_COUNT} trials completed with one result each; "
        f"signals sent: {dict(signal_counts)}; trials reassigned: {reassigned_count}",
        flush=True,
    )


def run_journal_worker(journal_path, trial_count):
    import optuna

    def evaluate_objective(trial):
        values = [trial.suggest_float(f"x{index}", 0, 1) for index in range(6)]
        for step in range(100):
            trial.report(values[0] + step, step)
        return values[0]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal_path))
    optuna.create_study(
        study_name="s", storage=storage, sampler=optuna.samplers.RandomSampler(), load_if_exists=True
    ).optimize(evaluate_objective, trial_count)


def read_rpc_call_count():
    """Return the number of calls that the NFS server has received."""
    lines = Path("/proc/net/rpc/nfsd").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("rpc")).split()[1])


def count_hopt_calls():
    """Return hopt's NFS calls per trial, with four workers on each of the two clients."""
    (script_path := Path("/run/project/counted.py")).parent.mkdir()
    script_path.write_text(LAUNCH_SCRIPT)
    initial_call_count = read_rpc_call_count()
    launcher = subprocess.Popen(
        [sys.executable, script_path, "/mnt/v4/a/runs", str(CALL_COUNT_TRIAL_COUNT)],
        cwd=script_path.parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while not os.path.exists("/mnt/v4/a/runs/counted/version_0/job.sh"):
        time.sleep(0.2)
    second_client_store = Store(Path("/mnt/v4/b/runs/counted/version_0"))
    second_client_store.append_event(build_study_changed(nb_workers=WORKER_COUNT))
    create_backend(second_client_store).submit_workers(4)
    launcher.wait()
    calls_per_trial = (read_rpc_call_count() - initial_call_count) / CALL_COUNT_TRIAL_COUNT
    assert Study(second_client_store.path).get_status().trial_counts[TrialState.COMPLETED] == CALL_COUNT_TRIAL_COUNT
    assert len(second_client_store.refresh().workers) >= WORKER_COUNT
    return calls_per_trial


def count_journal_calls():
    """Return the NFS calls per trial of Optuna's journal, with four workers on each of the two clients."""
    initial_call_count = read_rpc_call_count()
    workers = [
        Process(target=run_journal_worker, args=(f"/mnt/v4/{'ab'[index % 2]}/journal.log", 2))
        for index in range(WORKER_COUNT)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return (read_rpc_call_count() - initial_call_count) / (2 * WORKER_COUNT)


def main():
    os.environ.update(HOME="/run", OMP_NUM_THREADS="1")
    if "--count-only" not in sys.argv:
        for mount_name in ("v4", "v3nolock"):
            check_fault_tolerance(mount_name)
    hopt_calls_per_trial, journal_calls_per_trial = count_hopt_calls(), count_journal_calls()
    print(
        f"NFS calls per trial of 100 reports: hopt {hopt_calls_per_trial:.0f}, "
        f"Optuna's journal {journal_calls_per_trial:.0f}, "
        f"ratio {journal_calls_per_trial / hopt_calls_per_trial:.1f}"
    )


if __name__ == "__main__":
    main()
