"""Mail through Slurm's job notifications, which have no body and contain the job name in the subject."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hopt.backends.job_script import render_job_body
from hopt.backends.slurm.backend import SlurmBackend
from hopt.backends.slurm.output_parser import get_array_id, parse_job_id
from hopt.backends.slurm.sbatch_script import SbatchOptions, render_mail_script
from hopt.errors import SchedulerError, SubmitLimitError, TransientSchedulerError
from hopt.store.records import JobRecord


def send_mail_by_job(backend: SlurmBackend, subject: str, is_success: bool) -> None:
    """Mail ``subject`` through a job that exits immediately: with status 0 if ``is_success``, and otherwise 1."""
    options: SbatchOptions = {"job-name": _to_job_name(subject), "mail-type": "END" if is_success else "FAIL"}
    _submit_mail_job(backend, options, [f"exit {int(not is_success)}", ""])


def send_mail_at_exit(backend: SlurmBackend, subject: str) -> None:
    """Make Slurm mail ``subject`` when the current job exits. Exit status 0 is reported as a success."""
    job_id, address = backend.get_allocation().job_id, backend.store.settings.mail.address
    job_updates = ("MailType=END,FAIL,ARRAY_TASKS", f"MailUser={address}", f"Name={_to_job_name(subject)}")
    backend.run_command("scontrol", "update", f"JobId={job_id}", *job_updates)


def submit_recovery_job(backend: SlurmBackend, dependencies: Sequence[JobRecord]) -> str:
    """Submit a job that runs after all of ``dependencies`` have ended, and whose failure triggers a mail."""
    store = backend.store
    options: SbatchOptions = {
        "job-name": _to_job_name(f"hopt {store.settings.name} stalled: see hopt status"),
        "dependency": "afterany:" + ":".join(sorted({get_array_id(job.id) for job in dependencies})),
        "mail-type": "FAIL",  # without END, cancelling the job sends no mail
    }
    body = render_job_body(store.path, store.settings, ["sentinel", str(store.path), store.settings.id])
    return _submit_mail_job(backend, options, body)


def _submit_mail_job(backend: SlurmBackend, options: SbatchOptions, body: list[str]) -> str:
    store = backend.store
    options = options | {"mail-user": str(store.settings.mail.address)}

    def submit_job(is_minimal: bool) -> str:
        script = render_mail_script(store.path, store.settings.resources, options, body, is_minimal)
        return parse_job_id(backend.run_command("sbatch", "--parsable", stdin=script))

    try:
        return submit_job(is_minimal=True)
    except (TransientSchedulerError, SubmitLimitError):
        raise
    except SchedulerError:  # some partitions accept only jobs with a worker's resources
        return submit_job(is_minimal=False)


def _to_job_name(subject: str) -> str:
    """Replace the shell metacharacters in ``subject``, because some mail programs pass it to a shell."""
    return re.sub(r"[^\w .,:=+/@-]", "_", subject)[:200]
