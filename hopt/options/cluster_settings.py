"""Converts cluster options into the settings that a study stores."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from hopt.errors import SettingError
from hopt.options.cluster_options import ClusterOptions
from hopt.store.resources import Resources
from hopt.store.settings import MailSettings, RuntimeSettings, StudySettings
from hopt.util.validation import parse_existing_path, validate_single_line

# An SBATCH_* variable would silently override the script, so hopt reads these variables as defaults and hides
# them from sbatch.
_INHERITED_SBATCH_OPTIONS = ("account", "partition", "qos", "constraint", "reservation", "clusters", "wckey")
_MAX_JOB_NAME_LENGTH = 200


def build_cluster_settings(
    options: ClusterOptions,
    name: str,
    display_name: str | None = None,
    sbatch_comments: Mapping[str, str] | None = None,
) -> StudySettings:
    """Return the study settings for ``options``, except for ``search`` and ``program``."""
    resources = _build_resources(options, display_name or name, sbatch_comments or {})
    sbatch_options = dict(resources.options)
    for option_name in sbatch_options.keys() & {"output", "error"}:  # relative to the launcher's working directory
        sbatch_options[option_name] = path = os.path.abspath(str(sbatch_options[option_name]))
        if "%" not in os.path.dirname(path):
            parse_existing_path(f"The sbatch option {option_name}", os.path.dirname(path))
    # hopt identifies its jobs by their working directory, so the user's chdir option becomes a `cd` in the job script.
    working_directory = os.path.abspath(str(sbatch_options.pop("chdir"))) if "chdir" in sbatch_options else ""
    interval_minutes = options.checkpoint_every_minutes
    return StudySettings(
        name=name,
        backend=options.backend,
        runtime=RuntimeSettings(
            working_directory=working_directory,
            python_cmd=(options.python_cmd or "").strip(),
            container=options.container,
            staged_archives=options.stage,
            should_log_stdout=options.enable_log_out,
            should_log_stderr=options.enable_log_err,
        ),
        resources=replace(resources, options=sbatch_options),
        mail=_build_mail_settings(options),
        trials_per_job=options.trials_per_job,
        gpus_per_worker=(resources.gpus_per_node or options.gpus or 0) * resources.node_count,
        margin_s=60 * options.minutes_to_checkpoint_before_walltime,
        checkpoint_interval_s=None if interval_minutes is None else max(1e-9, 60 * interval_minutes),
        max_allocations=options.max_allocations,
    )


def _build_resources(options: ClusterOptions, job_name: str, comments: Mapping[str, str]) -> Resources:
    inherited_options = {name: os.environ.get(f"SBATCH_{name.upper()}") for name in _INHERITED_SBATCH_OPTIONS}
    sbatch_options = {name: value for name, value in inherited_options.items() if value}
    sbatch_options["job-name"] = validate_single_line("job_name", job_name)[:_MAX_JOB_NAME_LENGTH]
    sbatch_options |= options.get_sbatch_options()
    resources = Resources(
        comments=dict(comments),
        modules=options.modules,
        setup_commands=options.setup,
        srun_options=options.srun_options,
    )
    return resources.override_options(sbatch_options.items()).override_options(options.options.items())


def _build_mail_settings(options: ClusterOptions) -> MailSettings:
    if not options.email:
        return MailSettings()
    if options.smtp_server and not re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", options.smtp_server):
        raise SettingError("smtp_server must be host or host:port. Set the password in HOPT_SMTP_PASSWORD.")
    return MailSettings(options.email, options.on_done, options.on_fail, options.smtp_server, options.smtp_user)
