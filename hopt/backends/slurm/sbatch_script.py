"""Renders sbatch files that a user can read and submit manually."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from hopt.backends.job_script import render_job_body, render_worker_body
from hopt.errors import SettingError
from hopt.store.resources import Resources
from hopt.store.settings import StudySettings
from hopt.store.study_directory import StudyDirectory
from hopt.util.validation import validate_single_line

SbatchOptions = dict[str, str | bool]

_SITE_OPTIONS = ("partition", "account", "qos", "constraint", "reservation", "clusters", "wckey", "export")
_MAX_SIGNAL_LEAD_S = 65_535  # sbatch's limit for --signal
_WORKER_HEADER = (
    "# Each task of this array is a worker, which runs trials until none remains.",
    "# hopt overwrites this file whenever it submits workers.",
)


def render_worker_script(
    study_path: Path,
    settings: StudySettings,
    array_size: int,
    settings_version: int = 0,
    excluded_nodes: Collection[str] = (),
) -> str:
    """Return the workers' sbatch script.

    With ``array_size`` 0 the script has no array directive, for sites that disable arrays.
    """
    resources = settings.resources
    defaults: SbatchOptions = {
        "output": _format_log_directory(study_path) + ("/%A_%a.log" if array_size else "/%j.log"),
        "open-mode": "append",
        "chdir": str(study_path),
    }
    if array_size:
        defaults["array"] = f"0-{array_size - 1}"
    if "no-requeue" not in resources.options:
        defaults["requeue"] = True
    if settings.margin_s >= 1:
        defaults["signal"] = f"B:USR1@{min(_MAX_SIGNAL_LEAD_S, round(settings.margin_s))}"
    overridden_names = {*resources.options, *resources.omitted_options} - {"chdir", "array"}
    options = resources.options | {name: value for name, value in defaults.items() if name not in overridden_names}
    if excluded_nodes:
        options["exclude"] = ",".join(filter(None, [str(options.get("exclude", "")), *sorted(excluded_nodes)]))
    body = render_worker_body(study_path, settings, settings_version)
    return _render_script(options, body, _WORKER_HEADER, resources.comments)


def render_mail_script(
    study_path: Path, resources: Resources, extra_options: SbatchOptions, body: list[str], is_minimal: bool
) -> str:
    """Return the sbatch script of a job that only triggers Slurm's mail.

    Unless ``is_minimal``, the job requests a worker's ``resources``.
    """
    options = {name: value for name, value in resources.options.items() if name in _SITE_OPTIONS or not is_minimal}
    for name in ("error", "dependency", "begin", "hold", "requeue"):
        options.pop(name, None)
    if is_minimal:
        options["time"] = _get_short_time_limit(resources)
    options |= {
        "output": _format_log_directory(study_path) + "/notice.log",
        "open-mode": "append",
        "chdir": str(StudyDirectory(study_path).job_log_directory),
    }
    return _render_script(options | extra_options, body)


def render_diagnostic_script(study_path: Path, settings: StudySettings) -> str:
    """Return the sbatch script of ``hopt doctor``: a worker's resources, with ``_get_short_time_limit``."""
    resources = settings.resources
    options = resources.options | {
        "job-name": "hopt-doctor",
        "time": _get_short_time_limit(resources),
        "output": _format_log_directory(study_path) + "/%j.log",
        "chdir": str(study_path),
    }
    if settings.mail.address:
        options |= {"mail-type": "END,FAIL", "mail-user": settings.mail.address}
    if "no-requeue" not in resources.options and "requeue" not in resources.omitted_options:
        options["requeue"] = True
    return _render_script(options, render_job_body(study_path, settings, ["probe", str(study_path)]))


def _get_short_time_limit(resources: Resources) -> str:
    return str(int(min(5, resources.time_limit_s / 60)))


def _render_script(
    options: SbatchOptions, body: list[str], header: Collection[str] = (), comments: Mapping[str, str] | None = None
) -> str:
    lines = ["#!/bin/bash", *header]
    for name, value in options.items():
        lines += [f"# {line}" for line in (comments or {}).get(name, "").splitlines()]
        argument = "" if value is True else f"={_quote_value(validate_single_line(name, value))}"
        lines.append(f"#SBATCH --{name}{argument}")
    return "\n".join([*lines, "", *body])


def _quote_value(value: str) -> str:
    """Quote ``value`` for a directive, where ``$`` is literal, ``#`` starts a comment and backslashes escape."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _format_log_directory(study_path: Path) -> str:
    """Return the job log directory, escaped for sbatch's filename patterns."""
    log_directory = str(StudyDirectory(study_path).job_log_directory)
    if "\\" in log_directory:
        raise SettingError(
            f"Slurm cannot write logs under {log_directory}, because the path contains a backslash. Choose another "
            "log_path."
        )
    return log_directory.replace("%", "%%")
