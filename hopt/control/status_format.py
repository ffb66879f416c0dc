"""Formats a status as one screen of text, 80 columns wide. rich is not used: its import would slow ``hopt status``."""

from __future__ import annotations

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from hopt.control.status import StudyPhase, StudyStatus
from hopt.control.views import TrialView
from hopt.store.settings import MAX_TRIALS
from hopt.util.formatting import format_count

SCREEN_WIDTH = 80
_BAR_WIDTH = 30
_MAX_ROWS = 5
_MAX_WARNINGS = 8
_MAX_TRIALS_PER_FAILURE_GROUP = 6
_PENDING_REASON_HINTS = {
    "BeginTime": " (Slurm delays a requeued job by about two minutes)",
    "Priority": " (other jobs have a higher priority)",
    "Resources": " (waiting for free nodes)",
}
# ANSI SGR codes.
_BOLD, _RED, _GREEN, _YELLOW, _CYAN, _GRAY = "1", "31", "32", "33", "36", "90"
_PHASE_COLORS = {
    StudyPhase.QUEUED: _CYAN,
    StudyPhase.RUNNING: _CYAN,
    StudyPhase.DONE: _GREEN,
    StudyPhase.FAILED: _RED,
    StudyPhase.CANCELLED: _YELLOW,
    StudyPhase.STALLED: _RED,
}


def format_status(status: StudyStatus) -> str:
    should_use_color = sys.stdout.isatty() and "NO_COLOR" not in os.environ

    def apply_style(text: str, *codes: str) -> str:
        return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if should_use_color else text

    settings, color = status.store.settings, _PHASE_COLORS[status.state]
    title = truncate_text(f"{settings.name}/{status.store.path.name}", 45)
    filled_width = int(_BAR_WIDTH * status.progress)
    if should_use_color:
        bar = apply_style("━" * filled_width, color) + apply_style("━" * (_BAR_WIDTH - filled_width), _GRAY)
    else:
        bar = f"[{'#' * filled_width}{'.' * (_BAR_WIDTH - filled_width)}]"
    lines = [
        f"{apply_style(title, _BOLD)}  {apply_style(status.state, _BOLD, color)}  {settings.search.strategy}",
        f"{bar}  {_format_progress(status)}",
        *wrap_text(format_trial_counts(status)),
        *wrap_text(format_cost(status)),
    ]
    for heading, section_lines in _format_sections(status):
        lines += ["", apply_style(heading, _BOLD), *section_lines] if section_lines else []
    return "\n".join(lines)


def _format_sections(status: StudyStatus) -> Iterator[tuple[str, list[str]]]:
    directions = status.store.settings.search.directions
    best_heading = f"{'Best' if len(directions) == 1 else 'Pareto front'} ({', '.join(directions)})"
    yield best_heading, _format_best_trials(status.get_best_trials(_MAX_ROWS))
    yield "Running", _format_running_trials(status)
    yield "Pending", _format_pending_jobs(status)
    yield "Failed", _format_failures(status)
    yield "Warnings", [line for text in status.warnings[-_MAX_WARNINGS:] for line in wrap_text(text, "  ", "    ")]


def _format_progress(status: StudyStatus) -> str:
    nb_trials = status.store.settings.search.nb_trials
    total_suffix = "" if nb_trials == MAX_TRIALS else f" of {nb_trials:,}"
    return f"{status.progress:.0%}  ({len(status.store.state.trials):,}{total_suffix} trials started)"


def format_trial_counts(status: StudyStatus) -> str:
    return ", ".join(f"{trial_count:,} {state}" for state, trial_count in status.trial_counts.items() if trial_count)


def format_cost(status: StudyStatus) -> str:
    settings, spent_hours, remaining_s = status.store.settings, status.spent_hours, status.remaining_s
    precision = 0 if spent_hours >= 100 else 2 if spent_hours >= 0.1 else 4
    budget_suffix = f" of {settings.search.budget_hours:g}" if settings.search.budget_hours else ""
    parts = [f"{spent_hours:,.{precision}f}{budget_suffix} {settings.cost_unit} spent"]
    if status.live_workers:
        parts.append(format_count(len(status.live_workers), "worker"))
    if remaining_s:
        parts.append(f"about {format_duration(remaining_s)} remaining")
    return ", ".join(parts)


def _format_best_trials(trials: Sequence[TrialView]) -> list[str]:
    """Format ``trials`` as a table. Parameters that differ come first, because the last columns may not fit."""
    all_params = [trial.params for trial in trials]

    def is_constant(name: str) -> bool:
        return len({str(params.get(name)) for params in all_params}) == 1

    param_names = sorted(all_params[0] if all_params else (), key=is_constant)
    rows = [
        [trial.number, trial.value, *(params.get(name) for name in param_names)]
        for trial, params in zip(trials, all_params, strict=True)
    ]
    return format_table(["trial", "value", *param_names], rows)


def _format_running_trials(status: StudyStatus) -> list[str]:
    store, trials, rows = status.store, status.running_trials, []
    for trial in trials[: 2 * _MAX_ROWS]:
        attempt = trial.attempts[-1]
        worker = store.state.workers.get(attempt.worker_id)
        nodes = worker.nodes if worker else ["?"]
        node_label = nodes[0] + (f" +{len(nodes) - 1}" if len(nodes) > 1 else "")
        attempt_indexes = range(trial.first_valid_attempt, len(trial.attempts))
        step, value = store.get_trial_directory(trial.number).read_last_report(attempt_indexes) or (None, None)
        elapsed_text = format_duration(status.snapshot_time - attempt.started_at)
        remaining_text = format_duration(worker.deadline - status.snapshot_time) if worker and worker.deadline else None
        rows.append([trial.number, node_label, step, value, elapsed_text, remaining_text, len(trial.attempts) - 1])
    footer = [f"  and {len(trials) - len(rows):,} more"] if len(trials) > len(rows) else []
    return format_table(["trial", "node", "step", "value", "elapsed", "job ends in", "attempt"], rows) + footer


def _format_pending_jobs(status: StudyStatus) -> list[str]:
    return [
        line
        for reason, job_count in status.pending_job_counts.items()
        for line in wrap_text(f"{job_count} x {reason}{_PENDING_REASON_HINTS.get(reason, '')}", "  ")
    ]


def _format_failures(status: StudyStatus) -> list[str]:
    lines, groups = [], status.failure_groups
    for cause, error, trial_numbers in groups[:_MAX_ROWS]:
        numbers_text = format_numbers(trial_numbers, _MAX_TRIALS_PER_FAILURE_GROUP)
        is_plural = len(trial_numbers) > 1
        lines += wrap_text(
            f"{len(trial_numbers):,} x {cause}: {'trials' if is_plural else 'trial'} {numbers_text}", "  "
        )
        lines += wrap_text(f"e.g. {error}" if is_plural else error, "    ")
    return lines + ([f"  and {len(groups) - _MAX_ROWS} more error groups"] if len(groups) > _MAX_ROWS else [])


def format_table(header: list[str], rows: list[list[Any]], max_column_width: int = 24) -> list[str]:
    """Return ``header`` and ``rows`` as aligned lines. Columns beyond ``SCREEN_WIDTH`` are replaced by their count."""
    if not rows:
        return []
    cells = [[truncate_text(format_value(value), max_column_width) for value in row] for row in (header, *rows)]
    widths = [max(len(row[column_index]) for row in cells) for column_index in range(len(header))]
    max_width = SCREEN_WIDTH
    while sum(widths) + 2 * len(widths) > max_width:
        widths.pop()
        max_width = SCREEN_WIDTH - 6  # Reserve space for the count of omitted columns.
    lines = ["".join(f"  {text:<{width}}" for text, width in zip(row, widths, strict=False)) for row in cells]
    lines[0] += f"  +{len(header) - len(widths)}" if len(widths) < len(header) else ""
    return [line.rstrip() for line in lines]


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return "-" if value is None else json.dumps(value) if isinstance(value, dict) else str(value)


def format_numbers(numbers: Sequence[int], max_count: int) -> str:
    return ", ".join(map(str, numbers[:max_count])) + (", ..." if len(numbers) > max_count else "")


def format_duration(duration_s: float) -> str:
    minutes, seconds = divmod(max(0, round(duration_s)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def truncate_text(text: str, width: int) -> str:
    text = sanitize_text(text[: width + 1])
    return text if len(text) <= width else text[: width - 2] + ".."


def sanitize_text(text: str) -> str:
    """Replace non-printable characters with spaces, so that a value or an error cannot inject terminal escapes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def wrap_text(text: str, indent: str = "", subsequent_indent: str | None = None) -> list[str]:
    """Wrap ``text`` to ``SCREEN_WIDTH``. A command in backticks is not split if it fits, so that it can be copied."""
    text = sanitize_text(text).replace(f" {os.getcwd()}/", " ")
    text = re.sub(r"`[^`]{1,72}`", lambda match: match[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        text, SCREEN_WIDTH, initial_indent=indent, subsequent_indent=subsequent_indent or indent, break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]
