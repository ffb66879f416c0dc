"""Makes Lightning's file loggers continue in the same directory and with the same history after a pause."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hopt.trial.attempt_state import get_attempt_state
from hopt.trial.snapshot.classification import register_kind
from hopt.trial.snapshot.kind import State
from hopt.trial.snapshot.object_kinds import PartialKind
from hopt.util.files import write_file_atomically
from hopt.util.patching import wrap_attribute


class _CsvWriterKind(PartialKind):
    """A new writer deletes its file, so the file's content is part of the state."""

    def get_state(self, value: Any) -> State:
        path = Path(value.metrics_file_path)
        return {**super().get_state(value), "file": path.read_bytes() if path.is_file() else None}

    def set_state(self, value: Any, state: State) -> None:
        super().set_state(value, {name: child for name, child in state.items() if name != "file"})
        if state["file"] is not None:
            write_file_atomically(value.metrics_file_path, state["file"])


_CSV_WRITER = _CsvWriterKind("lightning csv writer", ("metrics", "metrics_keys"))
_CSV_LOGGER = PartialKind("lightning csv logger", ("_experiment",))


def install_logger_hooks(loggers_module: Any) -> None:
    csv_logs = loggers_module.csv_logs
    register_kind(csv_logs.ExperimentWriter, _CSV_WRITER)
    register_kind(csv_logs.CSVLogger, _CSV_LOGGER)
    for logger_class in (csv_logs.CSVLogger, loggers_module.TensorBoardLogger):
        if hasattr(logger_class, "_get_next_version"):
            wrap_attribute(logger_class, "_get_next_version", _get_stable_version)


def _get_stable_version(get_next_version: Callable[[Any], int], logger: Any) -> int:
    """Return the version that an earlier attempt chose at this position of the program, or else choose one."""
    state = get_attempt_state()
    if not state or state.context.rank_and_world_size[0]:
        return get_next_version(logger)
    position = state.loops.describe_position() if state.loops else [0]
    name = f"{type(logger).__name__} {logger.name} at {position}"
    version = state.stable_values.resolve_value(name, get_next_version(logger))
    state.stable_values.write_values()  # an attempt that is killed before its first checkpoint has used the version
    return int(version)
