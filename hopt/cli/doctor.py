"""``hopt doctor``: checks what a site supports, by running one diagnostic job with the user's settings."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hopt.backends.base import JobPhase
from hopt.backends.slurm.backend import SlurmBackend
from hopt.backends.slurm.commands import run_command
from hopt.backends.slurm.output_parser import PARTITIONS_ARGV, parse_partitions
from hopt.backends.slurm.partition_limits import validate_partition_limits
from hopt.backends.slurm.sbatch_script import render_diagnostic_script
from hopt.errors import HoptError, SchedulerError
from hopt.store.enums import StringEnum
from hopt.store.records import JobRecord
from hopt.store.settings import MailSettings, StudySettings
from hopt.store.store import Store
from hopt.store.study_directory import StudyDirectory
from hopt.util.files import list_directory, read_last_lines, write_file_atomically

JobReport = dict[str, Any]
"""The content of the file that the diagnostic job writes."""

_JOB_REPORT_NAME = "probe.json"
_JSON_TOPICS = {"directory": "folder"}  # Maps a topic to its different name in the public JSON format.
_IMPORT_HINTS = {
    "hopt": "Trials use the launcher's copy; processes that they spawn may need it installed.",
    "torch": "If the trials need it, load its module or activate its environment in the setup commands.",
}


class DiagnosticLevel(StringEnum):
    OK = "ok"
    NOTE = "note"
    FAIL = "FAIL"


_OK, _NOTE, _FAIL = DiagnosticLevel.OK, DiagnosticLevel.NOTE, DiagnosticLevel.FAIL


@dataclass(frozen=True)
class DiagnosticResult:
    level: DiagnosticLevel
    topic: str
    text: str
    hint: str = "No action is needed."

    def to_dict(self) -> dict[str, str]:
        """Return the object that ``--json`` prints. The keys and the topics are a public format."""
        topic = _JSON_TOPICS.get(self.topic, self.topic)
        return {"level": self.level.value, "topic": topic, "text": self.text, "remedy": self.hint}


def run_diagnostics(settings: StudySettings, log_path: Path, timeout_s: float) -> list[DiagnosticResult]:
    """Run the diagnostic job in a temporary study under ``log_path``."""
    if not shutil.which("sbatch"):
        raise HoptError("There is no sbatch on this machine. Run `hopt doctor` on a cluster's login node.")
    log_path.mkdir(parents=True, exist_ok=True)
    directory = StudyDirectory(os.path.realpath(tempfile.mkdtemp(prefix=".hopt-doctor-", dir=log_path)))
    try:
        runtime = replace(
            settings.runtime,
            python_executable=settings.runtime.python_executable or sys.executable,
            working_directory=settings.runtime.working_directory or os.getcwd(),
        )
        replace(settings, backend="slurm", runtime=runtime).save(directory.settings_path)
        directory.job_log_directory.mkdir()
        store = Store(directory.path)
        try:
            validate_partition_limits(settings.resources)
            report = _run_diagnostic_job(store, timeout_s)
        except HoptError as error:
            hint = "Fix this in the study or in the site profile, and run `hopt doctor` again."
            return [DiagnosticResult(_FAIL, "job", str(error), hint)]
        return [
            *_check_file_system(store, report),
            *_check_job_control(report),
            *_check_python(store.settings, report),
            *_check_site_configuration(store.settings, report),
        ]
    finally:
        shutil.rmtree(directory.path, ignore_errors=True)


def _run_diagnostic_job(store: Store, timeout_s: float) -> JobReport:
    backend = SlurmBackend(store)
    write_file_atomically(store.job_script_path, render_diagnostic_script(store.path, store.settings))
    job = JobRecord(backend.submit_script(store.job_script_path), str(store.path))
    print(f"Waiting for job {job.id}...", file=sys.stderr, flush=True)
    try:
        _wait_for_job_report(backend, job, timeout_s)
    except BaseException:
        with suppress(SchedulerError):
            backend.cancel_jobs([job])
        raise
    return json.loads((store.path / _JOB_REPORT_NAME).read_bytes())


def _wait_for_job_report(backend: SlurmBackend, job: JobRecord, timeout_s: float) -> None:
    store, started_at, next_query_s, status = backend.store, time.monotonic(), 2.0, None
    while _JOB_REPORT_NAME not in list_directory(store.path):
        if (elapsed_s := time.monotonic() - started_at) > timeout_s:
            reason = status and status.scheduler_reason
            raise HoptError(f"The job did not finish in {timeout_s:g} s (Slurm's reason: {reason}).")
        if status and status.phase == JobPhase.ENDED:
            if log_lines := read_last_lines(store.get_job_log_path(job.id), 3):
                raise HoptError(f"The job failed: {' | '.join(log_lines)}")
            raise HoptError(f"The job wrote no log: the nodes cannot access {store.path.parent}.")
        if elapsed_s > next_query_s:
            status, next_query_s = backend.query_job_statuses([job]).get(job.id), elapsed_s + min(60, elapsed_s)
        time.sleep(0.2)


def _check_file_system(store: Store, report: JobReport) -> Iterator[DiagnosticResult]:
    yield DiagnosticResult(_OK, "directory", f"{report['nodes'][0]} can access {store.path.parent}.")
    if "link_error" in report:
        text = f"Hard links fail in that directory: {report['link_error']}."
        yield DiagnosticResult(_FAIL, "links", text, "Choose a log_path on another file system.")
    else:
        yield DiagnosticResult(_OK, "links", "Hard links work in that directory.")


def _check_job_control(report: JobReport) -> Iterator[DiagnosticResult]:
    is_requeue_allowed, is_sbatch_allowed = "Requeue=1" in report.get("scontrol", ""), "sbatch" in report
    stall_hint = "When a study stalls, run `hopt resume`."
    if is_requeue_allowed:
        yield DiagnosticResult(_OK, "requeue", "A job can requeue itself.")
    else:
        text = f"A job cannot requeue itself. {report.get('scontrol_error', '')}".strip()
        hint = "hopt submits a replacement job instead." if is_sbatch_allowed else stall_hint
        yield DiagnosticResult(_NOTE, "requeue", text, hint)
    if is_sbatch_allowed:
        yield DiagnosticResult(_OK, "sbatch", "A node can submit jobs.")
    else:
        text = f"A node cannot submit jobs. {report.get('sbatch_error')}".strip()
        hint = "hopt requeues the job instead." if is_requeue_allowed else stall_hint
        yield DiagnosticResult(_NOTE, "sbatch", text, hint)


def _check_python(settings: StudySettings, report: JobReport) -> Iterator[DiagnosticResult]:
    if "step_error" in report:
        text = f"Python does not start in a job step: {report['step_error']}"
        yield DiagnosticResult(_FAIL, "python", text, "Check python_cmd and srun_options.")
        return
    for package, hint in _IMPORT_HINTS.items():
        if package in report:
            yield DiagnosticResult(_OK, package, f"The job imports version {report[package]}.")
        else:
            yield DiagnosticResult(_NOTE, package, f"{report.get(f'{package}_error')}.".strip(), hint)
    if not settings.gpus_per_worker:
        yield DiagnosticResult(_NOTE, "gpus", "No GPU was requested.", "To test GPUs, add cluster.gpus=1.")
    elif report.get("gpus"):
        yield DiagnosticResult(_OK, "gpus", f"torch detects {report['gpus']}.")
    else:
        level = _FAIL if "torch" in report else _NOTE
        yield DiagnosticResult(level, "gpus", "torch detects no GPU.", "Use a CUDA build of torch, and its modules.")


def _check_site_configuration(settings: StudySettings, report: JobReport) -> Iterator[DiagnosticResult]:
    try:
        config = dict(re.findall(r"^(\w+) *= (.*)$", run_command("scontrol", "show", "config"), re.MULTILINE))
        partitions = parse_partitions(run_command(*PARTITIONS_ARGV))
    except SchedulerError as error:
        yield DiagnosticResult(_NOTE, "limits", str(error), "See the site's documentation for its limits.")
        return
    match = re.search(r"Partition=(\S+)", report.get("scontrol", ""))
    partition_name = match[1] if match else str(settings.resources.options.get("partition"))
    partition = partitions.get(partition_name, {})
    if partition.get("PreemptMode") == "OFF":
        yield DiagnosticResult(_OK, "grace time", f"Jobs in {partition_name} are not preempted.")
    else:
        yield DiagnosticResult(
            _NOTE,
            "grace time",
            f"A preempted job has {partition.get('GraceTime', '?')} s of grace time, and then "
            f"{config.get('KillWait')} until it is killed.",
            "One step and one checkpoint save must fit in that time; otherwise decrease checkpoint_every_minutes.",
        )
    yield DiagnosticResult(
        _OK,
        "limits",
        f"Jobs in {partition_name} have the time limit {partition.get('MaxTime', '?')}, and arrays can have "
        f"{config.get('MaxArraySize')} tasks.",
        "hopt adjusts the number of workers to the site's limits; keep job_time within the time limit.",
    )
    yield _check_mail(settings.mail, config.get("MailProg", ""))


def _check_mail(mail: MailSettings, mail_program: str) -> DiagnosticResult:
    if mail.address:
        text = f"This job requested a mail to {mail.address} at its end, which Slurm sends through {mail_program}."
        return DiagnosticResult(_NOTE, "mail", text, "If Slurm's mail does not arrive, set smtp_server.")
    text = f"Slurm sends mail through {mail_program}."
    return DiagnosticResult(_NOTE, "mail", text, "To receive a test mail, add cluster.email=ADDRESS.")
