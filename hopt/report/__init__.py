"""A self-contained HTML report of a study, which opens offline."""

from __future__ import annotations

import html
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from hopt.control.exports import PATH_COLUMNS, build_rows
from hopt.control.status import StudyStatus
from hopt.control.status_format import format_cost, format_trial_counts
from hopt.control.study import Study
from hopt.errors import HoptError, require_extra
from hopt.report.figures import build_figures
from hopt.util.files import write_file_atomically

MAX_ROWS = 20_000


def write_report(study: Study, path: Path) -> None:
    with require_extra("report"):
        from plotly.offline import get_plotlyjs
    if not path.absolute().parent.is_dir():
        raise HoptError(f"There is no directory {path.parent}. Create it, or write the report to another path.")
    status = study.get_status()
    settings = status.store.settings
    # Trial data is embedded only as JSON, and page.js inserts it only as text, so it cannot inject markup.
    report_json = json.dumps({"figures": build_figures(status), **_build_trial_table(status)}, allow_nan=False)
    summary = f"{settings.search.strategy} · {format_trial_counts(status) or 'no trial yet'} · {format_cost(status)}"
    page = Template(files(__name__).joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(f"{settings.name}/{study.path.name}"),
        state=status.state.value,
        summary=html.escape(summary),
        warnings="".join(f"<li>{html.escape(warning)}</li>" for warning in status.warnings),
        data=report_json.replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=files(__name__).joinpath("page.js").read_text("utf-8"),
    )
    write_file_atomically(path, page)


def _build_trial_table(status: StudyStatus) -> dict[str, Any]:
    """Return the columns and rows of the trials, best first, without the columns that are empty."""
    best_trials = status.get_best_trials(MAX_ROWS)
    best_numbers = {trial.number for trial in best_trials}
    trials = best_trials + [trial for trial in status.trials if trial.number not in best_numbers]
    rows = build_rows(status, trials[:MAX_ROWS])
    columns = [name for name in (rows[0] if rows else ()) if name not in PATH_COLUMNS]
    columns = [name for name in columns if any(row.get(name) is not None for row in rows)]
    return {"columns": columns, "rows": [[row.get(name) for name in columns] for row in rows]}
