"""The only module that executes Slurm's commands, and that maps their error messages to exception classes."""

from __future__ import annotations

import os
import re
import shlex
import subprocess

from hopt.errors import (
    CommandKilledError,
    CommandNotFoundError,
    InvalidJobArrayError,
    SchedulerError,
    SubmitLimitError,
    TransientSchedulerError,
    UnknownJobError,
)

_PRESERVED_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_REMOVED_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "SACCT_")
_COMMAND_TIMEOUT_S = 180  # a controller whose job table is full blocks sbatch for two minutes
_ERROR_CLASSES = {
    r"Submit\w*Limit": SubmitLimitError,
    r"Invalid job array": InvalidJobArrayError,
    r"Invalid job id": UnknownJobError,
    r"timed out|Unable to contact|[Tt]emporarily una|Unexpected message|Zero Bytes|Connection re|standby mode": (
        TransientSchedulerError
    ),
}


def run_command(*argv: str, cluster: str | None = None, stdin: str = "") -> str:
    """Run ``argv`` and return its stdout. A failure raises a ``SchedulerError`` that contains Slurm's message."""
    env = _build_environment() | ({"SLURM_CLUSTERS": cluster} if cluster else {})
    try:
        process = subprocess.run(
            argv,
            env=env,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_S,
            check=False,
        )
    except OSError as error:
        raise CommandNotFoundError(f"{argv[0]} cannot be run on this machine: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise TransientSchedulerError(f"{argv[0]} timed out after {_COMMAND_TIMEOUT_S} s.") from None
    if process.returncode < 0:
        raise CommandKilledError(f"`{shlex.join(argv)}` was terminated by signal {-process.returncode}.")
    if process.returncode:
        output = " ".join((process.stderr or process.stdout).split())
        matching_classes = (
            error_class for pattern, error_class in _ERROR_CLASSES.items() if re.search(pattern, output)
        )
        raise next(matching_classes, SchedulerError)(
            f"`{shlex.join(argv)}` exited with status {process.returncode}: {output}"
        )
    return process.stdout


def _build_environment() -> dict[str, str]:
    """Return this process's environment without Slurm's input and job variables.

    Those variables would override the sbatch file, filter jobs out of a query, or pass this job's array index, task
    count and GPUs to a new job.
    """
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _PRESERVED_VARIABLES or not name.startswith(_REMOVED_PREFIXES)
    }
    if "SLURM_JOB_ID" in os.environ:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    return env
