"""Workers as Slurm jobs."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hopt.backends.base import Allocation, Backend, JobPhase, JobStatus, RunnerCommand
from hopt.backends.slurm import commands
from hopt.backends.slurm.output_parser import (
    SACCT_ARGV,
    SQUEUE_ARGV,
    get_array_id,
    parse_job_id,
    parse_sacct,
    parse_squeue,
)
from hopt.backends.slurm.sbatch_script import render_worker_script
from hopt.errors import (
    CommandKilledError,
    InvalidJobArrayError,
    SchedulerError,
    SubmitLimitError,
    TransientSchedulerError,
    UnknownJobError,
)
from hopt.store.enums import JobState, WorkerExitReason
from hopt.store.records import JobRecord
from hopt.util.files import write_file_atomically

_BACKOFF_DELAYS_S = (1, 2, 4, 8, 15)
_MAX_NON_ARRAY_JOBS = 8


class SlurmBackend(Backend):
    sigterm_exit_reason = WorkerExitReason.PREEMPTION

    def submit_workers(self, job_count: int, excluded_nodes: Collection[str] = ()) -> list[str]:
        array_size = job_count
        while array_size:
            try:
                array_id = self._submit_worker_script(array_size, excluded_nodes)
            except InvalidJobArrayError:
                match = re.search(r"MaxArraySize\s*=\s*(\d+)", self.run_command("scontrol", "show", "config"))
                array_size = int(match[1]) if match and int(match[1]) < array_size else array_size // 2
            except SubmitLimitError:
                if array_size == 1:
                    raise
                array_size //= 2
            else:
                return [f"{array_id}_{task_index}" for task_index in range(array_size)]
        job_ids = [self._submit_worker_script(0, excluded_nodes)]  # the site has disabled arrays
        with suppress(SchedulerError):
            while len(job_ids) < min(job_count, _MAX_NON_ARRAY_JOBS):
                job_ids.append(self._submit_worker_script(0, excluded_nodes, unrecorded_job_ids=job_ids))
        return job_ids

    def _submit_worker_script(
        self, array_size: int, excluded_nodes: Collection[str], unrecorded_job_ids: Sequence[str] = ()
    ) -> str:
        store, state = self.store, self.store.state
        excluded_nodes = {*excluded_nodes, *state.excluded_nodes}
        script = render_worker_script(store.path, store.settings, array_size, state.settings_version, excluded_nodes)
        write_file_atomically(store.job_script_path, script)
        # Another process can overwrite the script concurrently, so the array size is also on the command line.
        options = [f"--array=0-{array_size - 1}"] if array_size else []
        known_array_ids = {get_array_id(job_id) for job_id in (*state.jobs, *unrecorded_job_ids)}
        last_error = None
        for delay_s in (0, *_BACKOFF_DELAYS_S):
            time.sleep(delay_s)
            try:
                # sbatch can time out although the controller accepted the job.
                accepted_id = self._find_unknown_array(known_array_ids) if last_error else None
                return accepted_id or self.submit_script(store.job_script_path, *options)
            except TransientSchedulerError as error:
                last_error = error
        raise TransientSchedulerError(f"Slurm does not respond; try again later. {last_error}")

    def _find_unknown_array(self, known_array_ids: Collection[str]) -> str | None:
        for job_id, (working_directory, _) in parse_squeue(self.run_command(*SQUEUE_ARGV, "--me")).items():
            is_unknown = working_directory == str(self.store.path) and get_array_id(job_id) not in known_array_ids
            if is_unknown and not self._is_from_deleted_study(job_id):
                return get_array_id(job_id)
        return None

    def _is_from_deleted_study(self, job_id: str) -> bool:
        """Whether ``job_id`` belongs to an earlier study that had this study's path."""
        try:
            return self.store.settings.id not in self.run_command("scontrol", "write", "batch_script", job_id, "-")
        except SchedulerError:
            return job_id not in self.store.refresh().jobs

    def submit_script(self, script_path: Path, *options: str) -> str:
        return parse_job_id(self.run_command("sbatch", "--parsable", *options, str(script_path)))

    def query_job_statuses(self, jobs: Sequence[JobRecord]) -> dict[str, JobStatus]:
        if not jobs:
            return {}
        is_single_task = len(jobs) == 1 and jobs[0].state == JobState.ACTIVE
        job_filter = jobs[0].id if is_single_task else ",".join(sorted({get_array_id(job.id) for job in jobs}))
        try:
            rows = parse_squeue(self._run_squeue(f"--jobs={job_filter}"))
        except UnknownJobError:
            rows = {}
        except SchedulerError:
            return {}
        if any(job.id not in rows for job in jobs):
            with suppress(SchedulerError):  # many sites have no accounting
                rows = parse_sacct(self.run_command(*SACCT_ARGV, f"--jobs={job_filter}")) | rows
        statuses = {}
        for job in jobs:
            # A task that was cancelled before it started has only its array's row.
            row = rows.get(job.id) or rows.get(get_array_id(job.id))
            # Slurm reuses job ids, so the working directory must match as well.
            statuses[job.id] = row[1] if row and row[0] == job.working_directory else JobStatus(JobPhase.ENDED)
        return statuses

    def _run_squeue(self, job_option: str) -> str:
        try:
            return self.run_command(*SQUEUE_ARGV, job_option)
        except CommandKilledError:
            # Slurm sends SIGTERM to every process of a job, including the squeue that queries a signal's cause.
            return self.run_command(*SQUEUE_ARGV, job_option)

    def cancel_jobs(self, jobs: Sequence[JobRecord]) -> None:
        statuses = self.query_job_statuses(jobs)
        if jobs and not statuses:
            raise SchedulerError("The status of the study's jobs could not be queried from Slurm.")
        if job_ids := [job.id for job in self._filter_owned_jobs(jobs) if statuses[job.id].phase != JobPhase.ENDED]:
            self.run_command("scancel", *job_ids)

    def get_allocation(self) -> Allocation:
        from submitit.slurm.slurm import SlurmJobEnvironment

        # job_id is ARRAY_TASK in an array, where the last task's SLURM_JOB_ID would denote the entire array.
        # hostnames does not call scontrol, which some sites do not install on their nodes.
        job = SlurmJobEnvironment()
        # Setup lines in test-tube scripts export SLURM_JOB_NODELIST with spaces, at which submitit does not split.
        nodes = list(dict.fromkeys(" ".join(job.hostnames).split()))
        return Allocation(job.job_id, int(os.environ.get("SLURM_RESTART_COUNT", "0")), nodes)

    def build_runner_commands(self, runner_argv: list[str], worker_index: int) -> list[RunnerCommand]:
        # During a preemption's grace time Slurm signals steps but not the batch process, so even one rank is a step.
        srun_argv = ["srun", "--export=ALL", "--kill-on-bad-exit=1", "--input=all"]
        if cpu_count := os.environ.get("SLURM_CPUS_PER_TASK"):
            srun_argv.append(f"--cpus-per-task={cpu_count}")  # not inherited before Slurm 23.11
        # An attempt's OOM kill must not terminate its runner (Slurm 24.11 and later).
        env = {"SLURM_OOM_KILL_STEP": "0"}
        return [([*srun_argv, *self.store.settings.resources.srun_options, *runner_argv], env)]

    def requeue_job(self, job_id: str, is_terminating: bool) -> None:
        # Without "Incomplete", scontrol also requeues a job that its owner has just cancelled.
        self.run_command("scontrol", "requeue", *(() if is_terminating else ("Incomplete",)), job_id)

    def release_held_jobs(self, statuses: dict[str, JobStatus]) -> None:
        # Slurm holds a requeued job permanently if it starts on a node where its previous run is still terminating.
        held_job_ids = [
            job_id
            for job_id, status in statuses.items()
            if status.scheduler_reason.replace("_", " ") == "launch failed requeued held"
        ]
        if held_job_ids:
            with suppress(SchedulerError):
                self.run_command("scontrol", "release", ",".join(held_job_ids))

    def run_command(self, *argv: str, stdin: str = "") -> str:
        """Run the Slurm command ``argv`` against the study's cluster."""
        cluster = str(self.store.settings.resources.options.get("clusters", ""))
        return commands.run_command(*argv, cluster=cluster, stdin=stdin)
