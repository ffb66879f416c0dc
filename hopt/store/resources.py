"""The resources that one job requests from the scheduler, as sbatch options."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from hopt.errors import SettingError
from hopt.util.validation import validate_single_line

_LONG_OPTION_NAMES = {
    "A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "D": "chdir", "d": "dependency",
    "e": "error", "G": "gpus", "J": "job-name", "L": "licenses", "M": "clusters", "N": "nodes", "n": "ntasks",
    "o": "output", "p": "partition", "q": "qos", "t": "time", "w": "nodelist", "x": "exclude",
    "tasks-per-node": "ntasks-per-node",
}  # fmt: skip

_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
# sbatch rejects two options of one group, or accepts contradictory values.
_EXCLUSIVE_GROUPS = (
    _MEMORY_OPTIONS,
    {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"ntasks", "ntasks-per-node", "ntasks-per-gpu"},
    {"requeue", "no-requeue"},
)

_RESERVED_OPTIONS = {
    "array": "hopt's own array contains the workers, each of which runs many trials. To repeat every trial, make the "
    "repeat a parameter: parser.opt_list('--seed', type=int, options=[0, 1, 2], tunable=True).",
    "signal": "hopt's watchdog uses the warning signal. Set minutes_to_checkpoint_before_walltime for its timing; "
    "to handle it, use trial.resumable or set_checkpoint_save_function, or stop_signal for a command.",
    "wrap": "hopt writes the job's command itself. Pass shell lines to add_command.",
    "wait": "the launcher must record the jobs first. Call wait() on the study that it returns.",
    "test-only": "it would queue no job. Pass dry_run=True.",
}


@dataclass(frozen=True)
class Resources:
    """One job's sbatch options (``True`` for a flag), and the lines that set up its environment."""

    options: dict[str, str | bool] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    setup_commands: list[str] = field(default_factory=list, metadata={"key": "commands"})
    # The sbatch options for which hopt must not add a default.
    omitted_options: list[str] = field(default_factory=list, metadata={"key": "omitted"})
    srun_options: list[str] = field(default_factory=list)

    def override_options(self, overrides: Iterable[tuple[str, Any]]) -> Resources:
        """Return a copy in which ``overrides`` replace the options that they conflict with. None removes an option."""
        requested_options = {normalize_option_name(name): value for name, value in overrides}
        added_options = {name: value for name, value in requested_options.items() if is_option_set(value)}
        removed_names = requested_options.keys() | get_conflicting_options(added_options)
        options = {name: value for name, value in self.options.items() if name not in removed_names}
        for name, value in added_options.items():
            if name in _RESERVED_OPTIONS:
                raise SettingError(f"The sbatch option {name!r} cannot be set: {_RESERVED_OPTIONS[name]}")
            if name in _MEMORY_OPTIONS:
                options = {
                    other_name: text for other_name, text in options.items() if other_name not in _MEMORY_OPTIONS
                }
            options[name] = _parse_option_value(name, value)
        omitted_options = sorted({*self.omitted_options, *requested_options} - added_options.keys())
        return replace(self, options=options, omitted_options=omitted_options)

    @property
    def time_limit_s(self) -> float:
        """The requested time limit; infinite if unlimited or left to the partition's default."""
        return parse_time_limit_s(self.options["time"]) if "time" in self.options else math.inf

    @property
    def node_count(self) -> int:
        return self._get_int_option("nodes", 1)

    @property
    def tasks_per_node(self) -> int:
        return self._get_int_option("ntasks-per-node", math.ceil(self._get_int_option("ntasks", 1) / self.node_count))

    @property
    def cpus_per_task(self) -> int:
        return self._get_int_option("cpus-per-task", 1)

    @property
    def gpus_per_node(self) -> int:
        return (
            self._count_gpus("gres")
            or self._count_gpus("gpus-per-node")
            or self._count_gpus("gpus-per-task") * self.tasks_per_node
            or math.ceil(self._count_gpus("gpus") / self.node_count)
        )

    def _count_gpus(self, option_name: str) -> int:
        entries = str(self.options.get(option_name, "0")).split(",")
        entries = [entry for entry in entries if option_name != "gres" or entry.split(":")[0] == "gpu"]
        return sum(int(suffix) if (suffix := entry.split(":")[-1]).isdigit() else 1 for entry in entries)

    def _get_int_option(self, option_name: str, default: int) -> int:
        digits = re.match(r"[0-9]+", str(self.options.get(option_name, "")))
        return max(1, int(digits[0])) if digits else default


def is_option_set(value: Any) -> bool:
    """Whether ``value`` sets an sbatch option: None and False omit the option, but 0 and the empty string do not."""
    return value is not None and value is not False


def get_conflicting_options(option_names: Iterable[str]) -> set[str]:
    """Return ``option_names`` and the options that are mutually exclusive with any of them."""
    unique_names = set(option_names)
    return unique_names.union(*(group for group in _EXCLUSIVE_GROUPS if group & unique_names))


def normalize_option_name(name: str) -> str:
    """Return the long form of the sbatch option ``name``, which may be short, abbreviated or long."""
    stripped_name = str(name).strip().lstrip("-").rstrip("=").replace("_", "-")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", stripped_name):
        raise SettingError(f"{name!r} is not the name of an sbatch option. Pass the name and the value separately.")
    known_names = {*_LONG_OPTION_NAMES.values(), *_RESERVED_OPTIONS}.union(*_EXCLUSIVE_GROUPS)
    matching_names = [known_name for known_name in known_names if known_name.startswith(stripped_name)]
    is_abbreviation = len(matching_names) == 1 and len(stripped_name) > 3
    return _LONG_OPTION_NAMES.get(stripped_name, matching_names[0] if is_abbreviation else stripped_name)


def _parse_option_value(name: str, value: Any) -> str | bool:
    if name == "time":
        parse_time_limit_s(value)
    if value is True or value == "":
        return True
    text = validate_single_line(f"The value of the sbatch option {name!r}", value).strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]  # test-tube wrote values verbatim, so existing scripts quote their values
    return _parse_memory_size(text) if name in _MEMORY_OPTIONS else text


def _parse_memory_size(text: str) -> str:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    if not match:
        raise SettingError(f"{text!r} is not an amount of memory. Write megabytes (24000), or a unit ('24G').")
    if "." not in match[1]:
        return match[1] + match[2]
    return str(math.ceil(float(match[1]) * 1024 ** ("KMGT".index(match[2] or "M") - 1)))  # sbatch rejects fractions


def parse_time_limit_s(value: Any) -> float:
    """Parse ``value`` as Slurm does: a bare number is minutes, zero is unlimited, and seconds round up."""
    text = str(value).strip()
    if text.upper() in ("-1", "UNLIMITED", "INFINITE"):
        return math.inf
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", text):
        raise SettingError(
            f"Slurm cannot parse the job_time {value!r}. Write minutes (90), 'MM:SS', 'HH:MM:SS' or 'D-HH:MM:SS'."
        )
    return math.ceil(parse_duration_s(text) / 60) * 60 or math.inf


def parse_duration_s(text: str) -> int:
    """Parse ``text`` in one of Slurm's duration formats."""
    days, _, time_of_day = text.rpartition("-")
    components = [int(component) for component in time_of_day.split(":")]
    units_s = (3600, 60, 1) if days or len(components) == 3 else (60, 1)
    return int(days or 0) * 86_400 + sum(value * unit_s for value, unit_s in zip(components, units_s, strict=False))


def clamp_margin_s(margin_s: float, time_limit_s: float) -> float:
    """Return ``margin_s``, or ``time_limit_s / 4`` if ``margin_s`` exceeds 80% of ``time_limit_s``."""
    return margin_s if margin_s <= 0.8 * time_limit_s else time_limit_s / 4
