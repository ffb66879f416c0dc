"""Workers as processes on this machine, with no queue and no time limit."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from hopt.backends.base import Allocation, Backend, JobPhase, JobStatus, RunnerCommand
from hopt.backends.job_script import render_worker_body
from hopt.errors import SchedulerError
from hopt.store.enums import WorkerExitReason
from hopt.store.records import JobRecord
from hopt.util.files import make_temporary_path, write_file_atomically
from hopt.util.host_resources import get_allowed_cpus, get_partition

_child_processes: list[subprocess.Popen[bytes]] = []


class LocalBackend(Backend):
    def submit_workers(self, job_count: int, excluded_nodes: Collection[str] = ()) -> list[str]:
        store, settings = self.store, self.store.settings
        if socket.gethostname() in excluded_nodes:
            raise SchedulerError("The local backend does not support excluded_nodes.")
        if "MODULEPATH" not in os.environ:  # without a module system, the script's modules cannot be loaded
            settings = replace(settings, resources=replace(settings.resources, modules=[]))
        script_path = store.path / "job.sh"
        body = render_worker_body(store.path, settings, store.state.settings_version)
        write_file_atomically(script_path, "\n".join(["#!/bin/bash", *body]))
        job_ids = []
        for _ in range(job_count):
            with open(make_temporary_path(store.job_log_directory), "ab") as log_file:
                # In its own session a worker outlives the terminal, and Ctrl-C reaches only the launcher.
                process = subprocess.Popen(
                    ["bash", script_path],
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    start_new_session=True,
                )
            _child_processes.append(process)
            job_ids.append(_format_job_id(process.pid))
            os.replace(log_file.name, store.get_job_log_path(job_ids[-1]))
        return job_ids

    def query_job_statuses(self, jobs: Sequence[JobRecord]) -> dict[str, JobStatus]:
        _child_processes[:] = [process for process in _child_processes if process.poll() is None]
        running_status, crashed_status = JobStatus(JobPhase.RUNNING), JobStatus(JobPhase.ENDED, WorkerExitReason.CRASH)
        return {
            job.id: running_status if self._is_process_running(job) else crashed_status
            for job in jobs
            if _is_job_on_this_host(job)
        }

    def cancel_jobs(self, jobs: Sequence[JobRecord]) -> None:
        for job in self._filter_owned_jobs(jobs):
            if _is_job_on_this_host(job) and self._is_process_running(job):
                with suppress(ProcessLookupError):
                    os.kill(_get_pid(job), signal.SIGTERM)

    def get_allocation(self) -> Allocation:
        return Allocation(_format_job_id(os.getpid()), 0, [socket.gethostname()])

    def build_runner_commands(self, runner_argv: list[str], worker_index: int) -> list[RunnerCommand]:
        settings = self.store.settings
        world_size = settings.resources.node_count * settings.resources.tasks_per_node
        commands = []
        for rank in range(world_size):
            cpus = get_partition(get_allowed_cpus(), worker_index * world_size + rank, settings.nb_workers * world_size)
            # All ranks share one node, regardless of node_count, because LOCAL_RANK must select a distinct GPU.
            env = {"HOPT_LOCAL_RANK_INFO": f"{rank} {world_size} {worker_index}", "HOPT_CPUS": ",".join(cpus)}
            if settings.gpu_ids:
                env["CUDA_VISIBLE_DEVICES"] = settings.gpu_ids[worker_index % len(settings.gpu_ids)]
            commands.append((runner_argv, env))
        return commands

    def _is_process_running(self, job: JobRecord) -> bool:
        import psutil

        try:
            process = psutil.Process(_get_pid(job))
            argv = process.cmdline()  # briefly empty while the shell execs the worker
            is_worker = not argv or self.store.settings.id in argv or argv[-1].endswith("/job.sh")
            return is_worker and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def _format_job_id(pid: int) -> str:
    return f"{pid}@{socket.gethostname()}"


def _get_pid(job: JobRecord) -> int:
    return int(job.id.partition("@")[0])


def _is_job_on_this_host(job: JobRecord) -> bool:
    return job.id == _format_job_id(_get_pid(job))
