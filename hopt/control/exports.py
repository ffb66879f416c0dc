"""Exports a study as CSV, JSON, HTML, a pandas DataFrame, or an Optuna study or journal."""

from __future__ import annotations

import csv
import io
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hopt.control.status import StudyStatus
from hopt.control.views import TrialView
from hopt.errors import HoptError, SettingError, require_extra
from hopt.store.enums import TrialState
from hopt.util.files import make_temporary_path, remove_file, write_file_atomically

if TYPE_CHECKING:
    import optuna
    import pandas

PATH_COLUMNS = ("dir", "checkpoint")  # HTML tables omit these columns.
_FORMATS_BY_NAME = {"csv": "csv", "json": "json", "journal": "journal", "log": "journal"}
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_MAX_HTML_ROWS = 20


def build_rows(status: StudyStatus, trials: list[TrialView] | None = None) -> list[dict[str, Any]]:
    """Return one flat record for each of ``trials``; by default, for every trial."""
    rows, objective_count = [], len(status.store.settings.search.directions)
    for trial in status.trials if trials is None else trials:
        attempts, value, checkpoint = trial.attempts, trial.value, trial.checkpoint
        value_columns = {"value": value}
        if objective_count > 1:
            value_columns = {f"value_{index}": value and value[index] for index in range(objective_count)}
        leading_columns = {"number": trial.number, "state": trial.state, **value_columns}
        trailing_columns = {
            "attempts": len(attempts),
            "seconds": round(sum((attempt.ended or status.snapshot_time) - attempt.started for attempt in attempts), 3),
            "dir": status.store.get_trial_path(trial.number),
            "checkpoint": checkpoint and str(checkpoint),
            "error": attempts[-1].error if trial.state == TrialState.FAILED else None,
        }
        param_columns = {
            f"param_{name}" if name in leading_columns or name in trailing_columns else name: param_value
            for name, param_value in trial.params.items()
        }
        rows.append(leading_columns | param_columns | trailing_columns)
    return rows


def to_dataframe(status: StudyStatus) -> pandas.DataFrame:
    with require_extra("report"):
        import pandas
    return pandas.DataFrame(build_rows(status))


def to_json(status: StudyStatus) -> str:
    return json.dumps({**status.to_dict(), "trials": [trial.to_dict() for trial in status.trials]})


def to_csv(status: StudyStatus) -> str:
    rows, buffer = build_rows(status), io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["number", "state", "value"]
    writer = csv.writer(buffer)
    writer.writerow(map(_to_csv_cell, columns))
    writer.writerows([_to_csv_cell(row.get(name)) for name in columns] for row in rows)
    return buffer.getvalue()


def _to_csv_cell(value: Any) -> Any:
    if isinstance(value, str):  # the apostrophe prevents a spreadsheet from evaluating the text as a formula
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value
    return json.dumps(value) if isinstance(value, list | dict) else value


def to_html(status: StudyStatus) -> str:
    import html  # A module-level import would slow `hopt status`.

    best_trials = status.get_best_trials(_MAX_HTML_ROWS)
    first_trials = map(status.create_view, status.store.state.trials[: 2 * _MAX_HTML_ROWS])
    trials = best_trials + [trial for trial in first_trials if trial not in best_trials]
    rows = build_rows(status, trials[:_MAX_HTML_ROWS])
    columns = [name for name in (rows[0] if rows else ()) if name not in PATH_COLUMNS]
    cells = [[f"<th>{html.escape(name)}</th>" for name in columns]]
    cells += [
        [f"<td>{html.escape('' if row.get(name) is None else str(row[name]))}</td>" for name in columns] for row in rows
    ]
    counts_text = ", ".join(
        f"{trial_count} {state}" for state, trial_count in status.trial_counts.items() if trial_count
    )
    caption = html.escape(f"{status.store.settings.name}: {status.state}. {counts_text}")
    return f"<table><caption>{caption}</caption>{''.join('<tr>' + ''.join(row) + '</tr>' for row in cells)}</table>"


def build_optuna_trials(status: StudyStatus, should_include_curves: bool = True) -> list[optuna.trial.FrozenTrial]:
    from hopt.search.optuna_conversion import OptunaConverter

    converter, trials = OptunaConverter(status.points.space), []
    should_read_curves = should_include_curves and len(status.store.settings.search.directions) == 1
    for record in status.store.state.trials:
        curve = status.create_view(record).curve if should_read_curves else []
        intermediate_values = {int(step): math.nan if value is None else value for step, value in curve if step >= 0}
        trials.append(converter.to_frozen_trial(record, status.points.get_trial_point(record), intermediate_values))
    return trials


def to_optuna(status: StudyStatus, storage: Any = None, should_include_curves: bool = True) -> optuna.Study:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    settings = status.store.settings
    study = optuna.create_study(storage=storage, study_name=settings.name, directions=settings.search.directions)
    optuna.logging.set_verbosity(verbosity)
    study.add_trials(build_optuna_trials(status, should_include_curves))
    return study


def write_export(status: StudyStatus, path: Path, format_name: str | None) -> None:
    """Write the study's trials to ``path``. Without ``format_name``, the extension of ``path`` selects the format."""
    export_format = _FORMATS_BY_NAME.get(format_name or path.suffix[1:].lower())
    if not export_format:
        raise SettingError(
            f"There is no export format {format_name or path.suffix!r}. Use the extension .csv, .json or, for a "
            "journal, .log."
        )
    if not path.parent.is_dir():
        raise HoptError(f"There is no directory {path.parent}. Create it, or export to another path.")
    if export_format == "journal":
        _write_journal(status, path)
    else:
        write_file_atomically(path, to_csv(status) if export_format == "csv" else to_json(status))


def _write_journal(status: StudyStatus, path: Path) -> None:
    from optuna.storages import JournalStorage
    from optuna.storages.journal import BaseJournalBackend, JournalFileBackend

    class InMemoryJournalBackend(BaseJournalBackend):
        """A journal backend that buffers records, because ``JournalFileBackend`` locks and syncs on every append."""

        def __init__(self) -> None:
            self.logs: list[dict[str, Any]] = []

        def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
            return self.logs[log_number_from:]

        def append_logs(self, logs: list[dict[str, Any]]) -> None:
            self.logs += json.loads(json.dumps(logs))

    to_optuna(status, JournalStorage(buffer := InMemoryJournalBackend()))
    temporary_path = make_temporary_path(path.parent.absolute())
    try:
        JournalFileBackend(temporary_path).append_logs(buffer.logs)
        os.replace(temporary_path, path)
    finally:
        remove_file(temporary_path)
