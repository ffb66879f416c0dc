"""Injects faults into a study on a temporary Slurm cluster, and checks that no result is lost or duplicated.

    python scripts/chaos.py [--trials 500] [--faults 200] [--seed 0]        (requires root on Debian)

The seed determines the order of the faults. The job, node or process that each fault targets depends on timing.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from slurm_test_cluster import SlurmTestCluster, find_study_processes, wait_until

from hopt import Study
from hopt.store.enums import AttemptEndCause
from hopt.store.event_log import EventLog

LAUNCH_SCRIPT = """
import os, random, sys, time
from hopt import HyperOptArgumentParser, SlurmCluster

def train(hparams, trial):
    state = {"value": 0.0}
    trial.track(state=state)
    for epoch in trial.resumable(range(4)):
        for step in trial.resumable(range(5)):
            state["value"] = 0.9 * state["value"] + hparams.x * random.random()
            time.sleep(0 if os.path.exists("faults_done") else 0.25)
        trial.report(state["value"], step=epoch)

parser = HyperOptArgumentParser(strategy="random_search")
parser.opt_range("--x", low=0, high=1, tunable=True)
cluster = SlurmCluster(parser.parse_args([]), "runs")
cluster.partition, cluster.per_experiment_nb_cpus, cluster.checkpoint_every_minutes = "main,abrupt,scavenge", 2, 0.005
cluster.notify_job_status("me@example.org", on_done=True, on_fail=True)
cluster.optimize_parallel_cluster_cpu(train, int(sys.argv[2]), sys.argv[1], nb_workers=8, seed=0)
"""
TARGET_ROLES = ("worker", "srun", "runner", "attempt")
FAULTS = [
    *["preempt", "requeue", "walltime signal"] * 2,
    "timeout",
    "node down",
    "restart controller",
    *(f"{action} {role}" for role in TARGET_ROLES for action in ("kill", "stop")),
]
COMPLETING_TIMEOUT_S = 30


class FaultInjector:
    def __init__(self, cluster, study, seed):
        self.cluster, self.study, self.rng = cluster, study, random.Random(seed)
        self.pending_recoveries = []  # Each item is a due time and a function that reverts a fault.
        self.completing_start_times = {}  # Maps a squeue row to the time it was first seen as COMPLETING.

    def inject_fault(self, fault):
        """Inject ``fault``. Return False if it has no target or fewer than two jobs are running."""
        cluster, (action, _, role) = self.cluster, fault.partition(" ")
        running_jobs = [row.split() for row in cluster.list_jobs("-t", "R", "-n", "chaos", output_format="%i %N")]
        if len(running_jobs) < 2:
            return False
        job_id, node = self.rng.choice(running_jobs)
        if role in TARGET_ROLES:
            return self.signal_process(role, action)
        if fault == "preempt":
            cluster.preempt_node(node)
        elif fault == "node down":
            cluster.set_node_down(node)
            self.schedule_recovery(
                lambda: cluster.run_command("scontrol", "update", f"NodeName={node}", "State=resume", check=False)
            )
        elif fault == "restart controller":
            cluster.stop_controller()
            cluster.start_controller()
        else:
            commands = {
                "requeue": ("scontrol", "requeue", job_id),
                "walltime signal": ("scancel", "-b", "-s", "USR1", job_id),
                "timeout": ("scontrol", "update", f"JobId={job_id}", "EndTime=now+1"),
            }
            cluster.run_command(*commands[fault])
        return True

    def signal_process(self, role, action):
        if not (processes := find_study_processes(self.study.path)[role]):
            return False
        process = self.rng.choice(processes)
        process.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        if action == "stop":
            self.schedule_recovery(process.resume)
        return True

    def schedule_recovery(self, revert_fault):
        self.pending_recoveries.append((time.monotonic() + self.rng.uniform(1, 15), revert_fault))

    def restart_stuck_nodes(self):
        """Restart each node that has had a COMPLETING job for more than ``COMPLETING_TIMEOUT_S``.

        Slurm can leave a job in that state indefinitely after its node was set down.
        """
        now, rows = time.monotonic(), self.cluster.list_jobs("-t", "CG", output_format="%i %N")
        self.completing_start_times = {row: self.completing_start_times.get(row, now) for row in rows}
        stuck_rows = [
            row for row, start_time in self.completing_start_times.items() if now - start_time > COMPLETING_TIMEOUT_S
        ]
        for node in {row.split()[-1] for row in stuck_rows}:
            print(f"Restarting node {node}, which has a job stuck in COMPLETING: {rows}", flush=True)
            self.cluster.restart_node(node)
            self.completing_start_times = {}

    def run_recoveries(self, max_due_time):
        """Restart stuck nodes, and revert the faults whose due time is at most ``max_due_time``."""
        with contextlib.suppress(RuntimeError):
            self.restart_stuck_nodes()
        for due_time, revert_fault in list(self.pending_recoveries):
            if due_time <= max_due_time:
                self.pending_recoveries.remove((due_time, revert_fault))
                with contextlib.suppress(psutil.Error):
                    revert_fault()

    def inject_faults(self, fault_count):
        """Inject ``fault_count`` faults in shuffled rounds of FAULTS, and return how often each was injected."""
        order_rng, injected_counts = random.Random(self.rng.random()), Counter()
        round_count = fault_count // len(FAULTS) + 1
        faults = [fault for _ in range(round_count) for fault in order_rng.sample(FAULTS, len(FAULTS))]
        for fault in faults[:fault_count]:

            def try_inject_fault(fault=fault):
                self.run_recoveries(max_due_time=time.monotonic())
                assert not self.study.get_status(600).store.state.outcome, (
                    f"The study ended after {injected_counts.total()} of {fault_count} faults. Increase --trials."
                )
                with contextlib.suppress(RuntimeError, psutil.Error):  # The target exited after it was selected.
                    return self.inject_fault(fault)

            wait_until(try_inject_fault, 300, f"a target for the fault {fault!r}")
            injected_counts[fault] += 1
            time.sleep(self.rng.uniform(0.5, 2.5))
        self.run_recoveries(max_due_time=float("inf"))
        return injected_counts


def get_trial_results(study):
    return [(trial.params, trial.value, trial.curve) for trial in study.trials]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="number of trials in the study")
    parser.add_argument("--faults", type=int, default=200, help="number of faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="seed for the order of the faults")
    args = parser.parse_args()
    os.chdir(working_directory := Path(tempfile.mkdtemp(prefix="hopt-chaos-")))
    Path("chaos.py").write_text(LAUNCH_SCRIPT)
    with SlurmTestCluster() as cluster:
        os.environ.update(cluster.environment, HOPT_POLL_SECONDS="3")
        subprocess.run([sys.executable, "chaos.py", "chaos", str(args.trials)], check=True)
        injector = FaultInjector(cluster, study := Study("runs/chaos"), args.seed)
        injected_counts = injector.inject_faults(args.faults)
        Path("faults_done").touch()
        wait_until(
            lambda: injector.run_recoveries(max_due_time=0) or not cluster.list_jobs(), 600, "the last job to end"
        )
        mails = cluster.wait_for_empty_queue()
        wait_until(lambda: not any(find_study_processes(study.path).values()), 60, "the last process to exit")
    subprocess.run(
        [sys.executable, "chaos.py", "uninterrupted", str(args.trials)],
        env=os.environ | {"HOPT_BACKEND": "local"},
        check=True,
        capture_output=True,
    )
    events = []
    EventLog(study.path / "events", events.append).refresh()
    end_events = [event for event in events if event["type"] == "ended"]
    print(f"Faults: {dict(injected_counts)}")
    print(f"Attempt end causes: {dict(Counter(event['cause'] for event in end_events))}")
    print(f"Mail: {mails}")
    print(f"Working directory: {working_directory}")
    assert Counter(event["trial"] for event in end_events if event["cause"] == AttemptEndCause.RESULT) == Counter(
        range(args.trials)
    )
    assert get_trial_results(study) == get_trial_results(Study("runs/uninterrupted"))
    assert len(mails) == 1 and "done" in mails[0]
    print(
        f"{args.trials} trials completed under {injected_counts.total()} faults with one result each, "
        "equal to the results of an uninterrupted run."
    )


if __name__ == "__main__":
    main()
