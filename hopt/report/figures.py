"""The report's figures, as Plotly JSON. Each has a title, and either traces or a note that explains their absence."""

from __future__ import annotations

import html
import math
import warnings
from collections import defaultdict
from itertools import accumulate
from typing import Any, TypeVar

from hopt.control.status import StudyStatus
from hopt.control.status_format import format_value, truncate_text
from hopt.scheduling.cost import compute_cumulative_costs
from hopt.search.point_sequence import PointSequence
from hopt.search.ranking import get_trial_value
from hopt.search.space import Choice, Dimension
from hopt.store.enums import AttemptEndCause, TrialState
from hopt.store.records import AttemptRecord, TrialRecord

T = TypeVar("T")
Figure = dict[str, Any]

_MAX_MARKERS = 3000
_MAX_CURVES = 150
_MAX_CURVE_POINTS = 300
_MAX_COORDINATE_LINES = 250
_MAX_PARAMETERS = 12
_MAX_IMPORTANCE_TRIALS = 1000
_MAX_TIMELINE_ATTEMPTS = 20_000
_MAX_TIMELINE_JOBS = 64
_BLUE, _GRAY, _ORANGE = "#2563eb", "#a8b0bd", "#ea580c"
_TIMELINE_COLORS = {
    "completed": "#16a34a",
    "running": _BLUE,
    "paused at a rung": "#93c5fd",
    "stopped early": _GRAY,
    "walltime": "#eab308",
    "preemption": "#9333ea",
    "cancelled": "#475569",
    "failed or lost": "#dc2626",
}
_TIMELINE_LABELS = {
    None: "running",
    AttemptEndCause.RUNG: "paused at a rung",
    AttemptEndCause.STOP: "stopped early",
    AttemptEndCause.BUDGET: "stopped early",
    AttemptEndCause.WALLTIME: "walltime",
    AttemptEndCause.PREEMPTION: "preemption",
    AttemptEndCause.CANCEL: "cancelled",
    AttemptEndCause.SCALE: "cancelled",
}


def build_figures(status: StudyStatus) -> list[Figure]:
    search = status.store.settings.search
    # Completed trials rank before all other trials, regardless of their values.
    ranked_trials = [trial for trial in status.store.state.trials if get_trial_value(trial) is not None]
    ranked_trials.sort(key=lambda trial: (trial.state != TrialState.COMPLETED, search.to_loss(get_trial_value(trial))))
    return [
        {"title": "Best value against cost", **_build_cost_figure(status)},
        {"title": "Learning curves", **_build_curves_figure(status, ranked_trials)},
        {"title": "Parallel coordinates", **_build_coordinates_figure(status.points, ranked_trials)},
        {"title": "Parameter importance", **_build_importance_figure(status.points, ranked_trials)},
        {"title": "Attempts on each worker", "isWide": True, **_build_timeline_figure(status)},
    ]


def _build_cost_figure(status: StudyStatus) -> Figure:
    state, settings = status.store.state, status.store.settings
    trials = sorted((trial for trial in state.trials if trial.values), key=_get_end_time)
    if not trials:
        return {"note": "No trial has completed with a value yet."}
    costs = compute_cumulative_costs(state, [_get_end_time(trial) for trial in trials], status.snapshot_time)
    values = [get_trial_value(trial) or 0.0 for trial in trials]
    best_values = list(accumulate(values, min if settings.search.directions[0] == "minimize" else max))
    improved_indexes = [
        index for index in range(len(trials)) if not index or best_values[index] != best_values[index - 1]
    ]
    marker_indexes = sorted({*improved_indexes, *range(0, len(trials), math.ceil(len(trials) / _MAX_MARKERS))})
    marker_trace = {
        "x": [costs[index] for index in marker_indexes],
        "y": [values[index] for index in marker_indexes],
        "text": [f"trial {trials[index].number}" for index in marker_indexes],
        "name": "completed trial",
        "mode": "markers",
        "marker": {"color": _GRAY, "size": 7 if len(trials) < 300 else 3},
    }
    best_trace = {
        "x": [*(costs[index] for index in improved_indexes), max(costs[-1], status.spent_hours)],
        "y": [*(best_values[index] for index in improved_indexes), best_values[-1]],
        "name": "best so far",
        "mode": "lines",
        "line": {"shape": "hv", "color": _BLUE},
    }
    xaxis = {"title": {"text": settings.cost_unit}, "rangemode": "tozero"}
    return {"data": [marker_trace, best_trace], "layout": {"xaxis": xaxis, "yaxis": _build_value_axis(values)}}


def _get_end_time(trial: TrialRecord) -> float:
    return trial.attempts[-1].ended_at or 0


def _build_curves_figure(status: StudyStatus, ranked_trials: list[TrialRecord]) -> Figure:
    all_trials = ranked_trials + [trial for trial in status.store.state.trials if get_trial_value(trial) is None]
    trials = _subsample_items(all_trials, _MAX_CURVES)
    traces: list[Figure] = []
    for trial in reversed(trials):
        if curve := _subsample_items(status.create_view(trial).curve, _MAX_CURVE_POINTS):
            is_best = trial is trials[0] and bool(trial.values)
            color = _ORANGE if is_best else _BLUE if trial.state == TrialState.COMPLETED else _GRAY
            traces.append(
                {
                    "x": [step for step, _ in curve],
                    "y": [value[0] if isinstance(value, list) else value for _, value in curve],
                    "showlegend": is_best,
                    "name": f"{'best: ' * is_best}trial {trial.number}",
                    "mode": "lines" if len(curve) > 1 else "markers",
                    "line": {"color": color, "width": 3 if is_best else 1},
                    "opacity": 1 if is_best else 0.6,
                }
            )
    if not traces:
        return {"note": "No trial has reported a value. Call trial.report to record learning curves."}
    values = [value for trace in traces for value in trace["y"] if value is not None]
    return {
        "data": traces,
        "layout": {"xaxis": {"title": {"text": "step"}}, "yaxis": _build_value_axis(values)},
        "note": "Blue: completed trials. Gray: other trials." + _format_sample_note(len(trials), len(all_trials)),
    }


def _build_coordinates_figure(points: PointSequence, ranked_trials: list[TrialRecord]) -> Figure:
    """Return the parallel coordinates figure.

    The figure uses line traces, because Plotly's ``parcoords`` requires WebGL, which remote desktops often lack.
    """
    dimensions = [dimension for dimension in points.space.dimensions if dimension.size > 1][:_MAX_PARAMETERS]
    if not (ranked_trials and dimensions):
        return {"note": "This figure requires a tunable parameter and a trial with a value."}
    trials, traces = _subsample_items(ranked_trials, _MAX_COORDINATE_LINES), []
    for rank, trial in reversed(list(enumerate(trials))):
        point, normalized_rank = points.get_trial_point(trial), 1 - rank / max(1, len(trials) - 1)
        color = _ORANGE if not rank else f"rgba(37,99,235,{0.75 * normalized_rank**3 + 0.06:.2f})"
        normalized_coordinates = [
            _normalize_coordinate(dimension, point[dimension.name]) if dimension.name in point else None
            for dimension in dimensions
        ]
        traces.append(
            {
                "y": [*normalized_coordinates, normalized_rank],
                "mode": "lines",
                "line": {"color": color, "width": 1 if rank else 3},
                "name": f"trial {trial.number}: {format_value(get_trial_value(trial))}",
                "hoverinfo": "name",
                "showlegend": False,
            }
        )
    return {
        "data": traces,
        "layout": _build_coordinates_layout(dimensions, get_trial_value(trials[0])),
        "note": "Orange: the best trial. Darker lines rank higher."
        + _format_sample_note(len(trials), len(ranked_trials)),
    }


def _build_coordinates_layout(dimensions: list[Dimension], best_value: float | None) -> Figure:
    ticks = [(x, y, text) for x, dimension in enumerate(dimensions) for y, text in _get_axis_ticks(dimension)]
    ticks += [(len(dimensions), 1, f"best: {format_value(best_value)}"), (len(dimensions), 0, "worst")]
    label_style = {"showarrow": False, "bgcolor": "#ffffffd0", "font": {"size": 11}}
    annotations = [{"x": x, "y": y, "text": _format_label(text, 16), **label_style} for x, y, text in ticks]
    axis_names = [*(_format_label(dimension.name, 18) for dimension in dimensions), "rank"]
    xaxis = {
        "tickvals": list(range(len(axis_names))),
        "ticktext": axis_names,
        "gridcolor": "#475569",
        "zeroline": False,
        "range": [-0.3, len(axis_names) - 0.7],
    }
    return {"xaxis": xaxis, "yaxis": {"visible": False}, "annotations": annotations, "margin": {"l": 10}}


def _normalize_coordinate(dimension: Dimension, coordinate: float) -> float:
    """Map ``coordinate`` to the range from 0 to 1."""
    if isinstance(dimension, Choice):
        return coordinate / (len(dimension.options) - 1)
    transform = math.log if dimension.is_log else float
    return (transform(coordinate) - transform(dimension.low)) / (transform(dimension.high) - transform(dimension.low))


def _get_axis_ticks(dimension: Dimension) -> list[tuple[float, str]]:
    if isinstance(dimension, Choice):
        indexes = _subsample_items(list(range(len(dimension.options))), 8)
        return [(_normalize_coordinate(dimension, index), format_value(dimension.options[index])) for index in indexes]
    return [(_normalize_coordinate(dimension, value), f"{value:.3g}") for value in dimension.to_grid(5).options]


def _build_importance_figure(points: PointSequence, ranked_trials: list[TrialRecord]) -> Figure:
    if len(ranked_trials) < 8 or sum(dimension.size > 1 for dimension in points.space.dimensions) < 2:
        return {"note": "This figure requires two tunable parameters and eight trials with a value."}
    importances = list(_compute_importances(points, ranked_trials).items())[:_MAX_PARAMETERS][::-1]
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [float(importance) for _, importance in importances],
        "marker": {"color": _BLUE},
        "showlegend": False,
    }
    yaxis = {
        "tickvals": list(range(len(importances))),
        "ticktext": [_format_label(name, 24) for name, _ in importances],
        "automargin": True,
    }
    return {
        "data": [trace],
        "layout": {"xaxis": {"tickformat": ".0%"}, "yaxis": yaxis},
        "note": "Optuna's PED-ANOVA, on the trials' ranks.",
    }


def _compute_importances(points: PointSequence, ranked_trials: list[TrialRecord]) -> dict[str, float]:
    """Return each parameter's importance for the trials' ranks.

    Ranks replace values because most trials never complete. A trial that was stopped earlier ranks lower.
    """
    import optuna

    from hopt.search.optuna_conversion import OptunaConverter

    def get_sort_key(trial: TrialRecord) -> tuple[bool, int]:
        result_count = 0 if trial.values else len(trial.pruner_results or trial.rung_results)
        return trial.state != TrialState.COMPLETED, -result_count

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    converter, study = OptunaConverter(points.space), optuna.create_study()
    for rank, trial in enumerate(_subsample_items(sorted(ranked_trials, key=get_sort_key), _MAX_IMPORTANCE_TRIALS)):
        rank_record = TrialRecord(rank, TrialState.COMPLETED, values=[rank])
        study.add_trial(converter.to_frozen_trial(rank_record, points.get_trial_point(trial), {}))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return optuna.importance.get_param_importances(study)


def _build_timeline_figure(status: StudyStatus) -> Figure:
    """Return a figure with one row for each job and one bar for each attempt."""
    workers = status.store.state.workers
    job_ids = list(dict.fromkeys(worker.job_id for worker in workers.values()))
    row_indexes_by_job = {job_id: row_index for row_index, job_id in enumerate(job_ids[:_MAX_TIMELINE_JOBS])}
    attempts = [
        attempt
        for trial in status.store.state.trials
        for attempt in trial.attempts
        if attempt.worker_id in workers and workers[attempt.worker_id].job_id in row_indexes_by_job
    ]
    if not attempts:
        return {"note": "No trial has started yet."}
    origin_time = min(worker.registered_at for worker in workers.values())
    span_s = max(attempt.ended_at or status.snapshot_time for attempt in attempts) - origin_time
    unit, unit_s = ("hours", 3600) if span_s > 7200 else ("minutes", 60) if span_s > 120 else ("seconds", 1)
    bar_gap = 0.002 * span_s / unit_s  # The gap between bars is also their minimum length, which keeps them visible.
    bars_by_label: defaultdict[str, dict[str, list[Any]]] = defaultdict(lambda: {"x": [], "y": [], "text": []})
    for attempt in attempts[:_MAX_TIMELINE_ATTEMPTS]:
        label, row_index = _get_timeline_label(attempt), row_indexes_by_job[workers[attempt.worker_id].job_id]
        start, end = (
            (attempt.started_at - origin_time) / unit_s,
            ((attempt.ended_at or status.snapshot_time) - origin_time) / unit_s,
        )
        bars_by_label[label]["x"] += [round(start, 4), round(max(end - bar_gap, start + bar_gap), 4), None]
        bars_by_label[label]["y"] += [row_index, row_index, None]
        bars_by_label[label]["text"] += [f"trial {attempt.trial_number}: {attempt.cause or 'running'}"] * 2 + [None]
    bar_width = 18 if len(row_indexes_by_job) <= 12 else 8
    traces = [
        {
            **bars_by_label[label],
            "name": label,
            "mode": "lines",
            "hoverinfo": "text",
            "line": {"color": color, "width": bar_width},
        }
        for label, color in _TIMELINE_COLORS.items()
        if label in bars_by_label
    ]
    is_truncated = len(job_ids) > _MAX_TIMELINE_JOBS or len(attempts) > _MAX_TIMELINE_ATTEMPTS
    note = f"The first {_MAX_TIMELINE_JOBS} jobs and {_MAX_TIMELINE_ATTEMPTS:,} attempts." if is_truncated else ""
    return {"data": traces, "layout": _build_timeline_layout(list(row_indexes_by_job), unit, bar_width), "note": note}


def _get_timeline_label(attempt: AttemptRecord) -> str:
    if attempt.cause == AttemptEndCause.RESULT and not attempt.error:
        return "completed"
    return _TIMELINE_LABELS.get(attempt.cause, "failed or lost")


def _build_timeline_layout(job_ids: list[str], time_unit: str, bar_width: int) -> Figure:
    yaxis = {
        "tickvals": list(range(len(job_ids))),
        "ticktext": [_format_label(job_id, 20) for job_id in job_ids],
        "automargin": True,
        "range": [len(job_ids) - 0.4, -0.6],
        "zeroline": False,
        "showgrid": False,
    }
    return {
        "xaxis": {"title": {"text": f"{time_unit} since the first worker started"}},
        "yaxis": yaxis,
        "showlegend": True,
        "height": 130 + (bar_width + 8) * len(job_ids),
    }


def _build_value_axis(values: list[float]) -> Figure:
    is_log = bool(values) and min(values) > 0 and max(values) > 30 * min(values)
    return {
        "title": {"text": "value"},
        "type": "log" if is_log else "linear",
        "automargin": True,
        "exponentformat": "e",
    }


def _subsample_items(items: list[T], max_count: int) -> list[T]:
    """Return at most ``max_count`` evenly spaced ``items``, including the first and the last."""
    if len(items) <= max_count:
        return items
    return [items[round(index * (len(items) - 1) / (max_count - 1))] for index in range(max_count)]


def _format_sample_note(drawn_count: int, total_count: int) -> str:
    return f" {drawn_count:,} of {total_count:,} trials are drawn." if drawn_count < total_count else ""


def _format_label(text: str, width: int) -> str:
    """Truncate and escape ``text``: Plotly interprets some HTML tags, including links."""
    return html.escape(truncate_text(text, width), quote=False)
