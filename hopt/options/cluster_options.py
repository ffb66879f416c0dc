"""The cluster options. Each is declared once, here, and is then accepted in Python, study files and site profiles."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from hopt.errors import SettingError
from hopt.util.validation import (
    format_suggestion,
    parse_bool,
    parse_existing_path,
    parse_float,
    parse_int,
    validate_single_line,
)

BACKENDS = ("slurm", "local")


def _parse_text(name: str, value: Any) -> str | None:
    return validate_single_line(name, value) if value else None


def _parse_count(name: str, value: Any, minimum: int = 0) -> int | None:
    """Return ``value`` as an int. None and 0 both return None, which omits the sbatch option."""
    return None if value is None else parse_int(name, value, minimum) or None


def _parse_interval(name: str, value: Any) -> float | None:
    return None if value is None else parse_float(name, value, 0)


def _parse_margin(name: str, value: Any) -> float:
    return parse_float(name, value or 0, 0)


def _parse_backend(name: str, value: Any) -> str:
    if value not in BACKENDS:
        raise SettingError(f"There is no {name} {value!r}. {format_suggestion(value, BACKENDS)}")
    return str(value)


def _parse_container(name: str, value: Any) -> str | None:
    image = _parse_text(name, value)
    return image if not image or "://" in image or "#" in image else parse_existing_path(name, image)


def _parse_email(name: str, value: Any) -> str | None:
    if not value:
        return None
    address = validate_single_line(name, value).strip()
    if address.startswith("-") or not re.fullmatch(r"[\w.+*%@,'=-]+", address):
        raise SettingError(f"{address!r} is not a mail address. Write only the address, as in name@example.org.")
    return address


def _parse_setup_line(name: str, line: str) -> str:
    return line.replace("\r\n", "\n")


class OptionDefinition(NamedTuple):
    default: Any
    parse: Callable[[str, Any], Any] | None
    sbatch_option: str | None
    test_tube_alias: str | None
    environment_variable: str | None
    is_cumulative: bool

    def get_default(self) -> Any:
        return (self.environment_variable and os.environ.get(self.environment_variable)) or copy.copy(self.default)


def define_option(
    default: Any,
    parse: Callable[[str, Any], Any] | None = None,
    *,
    sbatch: str | None = None,
    test_tube: str | None = None,
    environment_variable: str | None = None,
    is_cumulative: bool = False,
) -> Any:
    """Declare a field of ``ClusterOptions``. A list or dict ``default`` makes it a list or a mapping option.

    ``parse(name, value)`` validates the value, or each item of a list. ``sbatch`` is the sbatch option that receives
    the value unless it is None. ``test_tube`` is an alias. ``environment_variable`` overrides ``default``. If
    ``is_cumulative``, the user's value extends the site profile's value instead of replacing it.
    """
    definition = OptionDefinition(default, parse, sbatch, test_tube, environment_variable, is_cumulative)
    return field(default_factory=definition.get_default, metadata={"definition": definition})


@dataclass(frozen=True)
class ClusterOptions:
    """Merged and validated options. docs/reference/cluster-options.rst describes each option."""

    # The resource request.
    partition: str | None = define_option(None, _parse_text, sbatch="partition")
    account: str | None = define_option(None, _parse_text, sbatch="account")
    qos: str | None = define_option(None, _parse_text, sbatch="qos")
    constraint: str | None = define_option(None, _parse_text, sbatch="constraint")
    job_time: str | int | None = define_option("15:00", sbatch="time")
    nodes: int | None = define_option(
        1, partial(_parse_count, minimum=1), sbatch="nodes", test_tube="per_experiment_nb_nodes"
    )
    tasks_per_node: int | None = define_option(1, partial(_parse_count, minimum=1), sbatch="ntasks-per-node")
    cpus: int | None = define_option(1, _parse_count, sbatch="cpus-per-task", test_tube="per_experiment_nb_cpus")
    memory: str | int | None = define_option(2000, sbatch="mem", test_tube="memory_mb_per_node")
    gpus: int | None = define_option(1, _parse_count, sbatch="gres", test_tube="per_experiment_nb_gpus")
    gpu_type: str | None = define_option(None, _parse_text)
    options: dict[str, Any] = define_option({}, is_cumulative=True)  # further sbatch options
    omit: list[str] = define_option([], is_cumulative=True)  # merged into options, with the value None
    srun_options: list[str] = define_option([])
    # The job's environment.
    modules: list[str] = define_option([], validate_single_line, is_cumulative=True)
    setup: list[str] = define_option([], _parse_setup_line, test_tube="commands", is_cumulative=True)
    python_cmd: str | None = define_option(None, _parse_text)
    freeze_code: bool = define_option(True, parse_bool)
    container: str | None = define_option(None, _parse_container)
    stage: list[str] = define_option([], parse_existing_path)
    backend: str = define_option("slurm", _parse_backend)
    trials_per_job: int = define_option(1, partial(parse_int, minimum=1, maximum=1024))
    enable_log_out: bool = define_option(True, parse_bool)
    enable_log_err: bool = define_option(True, parse_bool)
    # Checkpoints.
    minutes_to_checkpoint_before_walltime: float = define_option(5, _parse_margin)
    checkpoint_every_minutes: float | None = define_option(10, _parse_interval)
    max_allocations: int = define_option(10, partial(parse_int, minimum=1))
    # Mail.
    email: str | None = define_option(None, _parse_email)
    on_done: bool = define_option(False, parse_bool, test_tube="notify_on_end")
    on_fail: bool = define_option(False, parse_bool, test_tube="notify_on_fail")
    smtp_server: str | None = define_option(None, _parse_text, environment_variable="HOPT_SMTP_SERVER")
    smtp_user: str | None = define_option(None, _parse_text, environment_variable="HOPT_SMTP_USER")

    def get_sbatch_options(self) -> dict[str, Any]:
        """Return the sbatch options of the fields that declare ``sbatch``. The ``options`` field is excluded."""
        sbatch_options = {
            option.sbatch_option: getattr(self, name)
            for name, option in OPTION_DEFINITIONS.items()
            if option.sbatch_option
        }
        sbatch_options["gres"] = self.gpus and ":".join(filter(None, ["gpu", self.gpu_type, str(self.gpus)]))
        return {name: value for name, value in sbatch_options.items() if value is not None}


OPTION_DEFINITIONS: dict[str, OptionDefinition] = {
    option_field.name: option_field.metadata["definition"] for option_field in fields(ClusterOptions)
}
