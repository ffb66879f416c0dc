"""A study's settings, and their serialization as ``study.json``. The file is written once; changes are events."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from hopt.errors import HoptError
from hopt.store.resources import Resources
from hopt.util.files import write_file_atomically

FORMAT_VERSION = 1
MAX_TRIALS = 1_000_000
MAX_WORKERS = 10_000

T = TypeVar("T")
Point = dict[str, float]
"""A trial's coordinates in the search space: a number for each range, an option's index for each list."""


def _define_field(default: Any, key: str) -> Any:
    """Declare a field that study.json stores under ``key``. Every other field is stored under its own name."""
    if callable(default):
        return field(default_factory=default, metadata={"key": key})
    return field(default=default, metadata={"key": key})


@dataclass(frozen=True)
class SearchSettings:
    strategy: str = "grid_search"
    space: list[dict[str, Any]] = field(default_factory=list)
    directions: list[Literal["minimize", "maximize"]] = field(default_factory=lambda: ["minimize"])
    seed: int = 0
    nb_trials: int = 1
    budget_hours: float | None = None
    starting_points: list[Point] = field(default_factory=list)
    rungs: list[float] = field(default_factory=list)  # fractions of the trial length; empty disables early stopping
    trial_length: float | str | None = None
    has_pruner: bool = False
    should_abort_on_failures: bool = _define_field(True, "gives_up")

    def to_loss(self, value: float | None, objective_index: int = 0) -> float:
        """Return ``value`` with the sign under which lower is better; infinity for None."""
        if value is None:
            return float("inf")
        return value if self.directions[objective_index] == "minimize" else -value


@dataclass(frozen=True)
class RuntimeSettings:
    """The interpreter, code and environment with which attempts run, for every kind of program."""

    working_directory: str = _define_field("", "cwd")
    python_executable: str = _define_field("", "python")  # the launcher's interpreter
    python_cmd: str = ""
    code_roots: list[str] = _define_field(list, "project")  # the directories in the code snapshot
    import_path: list[str] = field(default_factory=list)
    preload_modules: list[str] = _define_field(list, "preload")
    env: dict[str, str] = field(default_factory=dict)
    container: str | None = None
    staged_archives: list[str] = _define_field(list, "stage")
    should_log_stdout: bool = _define_field(True, "log_out")
    should_log_stderr: bool = _define_field(True, "log_err")


@dataclass(frozen=True)
class ProgramSpec:
    """The program that an attempt runs. There is one subclass for each kind of program."""

    kind: ClassVar[str]
    fixed_params: dict[str, Any] = _define_field(dict, "fixed")
    metric_names: list[str] = _define_field(list, "metrics")


@dataclass(frozen=True)
class CommandProgram(ProgramSpec):
    """A study file's ``command``."""

    kind = "command"
    argv: list[str] = field(default_factory=list)
    stop_signal: str | None = None


@dataclass(frozen=True)
class FunctionProgram(ProgramSpec):
    """A study file's ``function``, which each attempt imports."""

    kind = "function"
    function_name: str = _define_field("", "function")  # package.module:name


@dataclass(frozen=True)
class OptimizeCallProgram(ProgramSpec):
    """A function that was passed to an optimize call."""

    function_name: str = _define_field("", "function")
    launcher_id: str = _define_field("", "launcher")  # shared by all studies that one process launches
    call_occurrence: int = _define_field(1, "occurrence")  # the 1-based index among calls with this job name
    should_store_return_value: bool = _define_field(False, "keeps_return_value")


@dataclass(frozen=True)
class PickledProgram(OptimizeCallProgram):
    """A function that is serialized in launch.pkl."""

    kind = "pickle"


@dataclass(frozen=True)
class ScriptProgram(OptimizeCallProgram):
    """A launcher script that each attempt re-executes up to the optimize call."""

    kind = "script"
    argv: list[str] = field(default_factory=list)  # the script's path, or "-m" and a module; then its arguments
    call_index: int = _define_field(0, "ordinal")  # the index among all of the script's optimize calls
    earlier_study_paths: list[str | None] = _define_field(list, "earlier_studies")  # one for each earlier call


_PROGRAM_CLASSES = {cls.kind: cls for cls in (CommandProgram, FunctionProgram, PickledProgram, ScriptProgram)}


@dataclass(frozen=True)
class MailSettings:
    address: str | None = None
    on_done: bool = False
    on_fail: bool = False
    smtp_server: str | None = None
    smtp_user: str | None = None


@dataclass(frozen=True)
class StudySettings:
    name: str = "study"
    id: str = ""
    created_at: float = _define_field(0.0, "created")
    backend: str = "local"
    search: SearchSettings = field(default_factory=SearchSettings)
    program: ProgramSpec = field(default_factory=CommandProgram)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)
    resources: Resources = field(default_factory=Resources)
    mail: MailSettings = field(default_factory=MailSettings)
    nb_workers: int = 1
    trials_per_job: int = 1
    gpus_per_worker: int = 0
    gpu_ids: list[str] = field(default_factory=list)  # the local backend's GPUs, one entry for each worker
    margin_s: float = 300.0
    checkpoint_interval_s: float | None = _define_field(600.0, "checkpoint_every_s")
    should_auto_resubmit: bool = _define_field(True, "auto_resubmit")
    max_allocations: int = 10
    first_exp_number: int = 0

    @property
    def stop_signal(self) -> str | None:
        """The signal on which a command saves a checkpoint and exits; None for every other program."""
        return self.program.stop_signal if isinstance(self.program, CommandProgram) else None

    @property
    def cost_unit(self) -> str:
        return "GPU-hours" if self.gpus_per_worker else "worker-hours"

    def save(self, path: Path) -> None:
        stored_fields = _serialize_settings(self)
        for section_name in ("search", "resources", "mail"):
            stored_fields[section_name] = _serialize_settings(stored_fields[section_name])
        # Format 1 has one object for the program and its runtime.
        stored_fields["program"] = {
            "kind": self.program.kind,
            **_serialize_settings(self.program),
            **_serialize_settings(stored_fields.pop("runtime")),
        }
        write_file_atomically(path, json.dumps({"format": FORMAT_VERSION, **stored_fields}, indent=1))

    @classmethod
    def load(cls, path: Path) -> StudySettings:
        try:
            stored_fields = json.loads(path.read_bytes())
            if (format_version := stored_fields["format"]) > FORMAT_VERSION:
                raise HoptError(
                    f"{path.parent} has format {format_version}, and this hopt reads up to format {FORMAT_VERSION}. "
                    "Upgrade hopt."
                )
            sections = {
                "search": _deserialize_settings(SearchSettings, stored_fields["search"]),
                "program": _deserialize_settings(
                    _PROGRAM_CLASSES[stored_fields["program"]["kind"]], stored_fields["program"]
                ),
                "runtime": _deserialize_settings(RuntimeSettings, stored_fields["program"]),
                "resources": _deserialize_settings(Resources, stored_fields["resources"]),
                "mail": _deserialize_settings(MailSettings, stored_fields["mail"]),
            }
            return _deserialize_settings(cls, stored_fields | sections)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise HoptError(f"{path} is corrupt or is not a hopt study ({error}). Restore it from a backup.") from None


def _get_stored_keys(settings_class: Any) -> dict[str, str]:
    return {definition.name: definition.metadata.get("key", definition.name) for definition in fields(settings_class)}


def _serialize_settings(settings: Any) -> dict[str, Any]:
    return {key: getattr(settings, name) for name, key in _get_stored_keys(settings).items()}


def _deserialize_settings(settings_class: type[T], stored_fields: dict[str, Any]) -> T:
    keys_by_field_name = _get_stored_keys(settings_class)
    return settings_class(
        **{name: stored_fields[key] for name, key in keys_by_field_name.items() if key in stored_fields}
    )
