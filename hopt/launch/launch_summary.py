"""The text that a launch and a dry run print about a study."""

from __future__ import annotations

import math
from dataclasses import replace

from hopt.scheduling.cost import compute_cost
from hopt.search.point_sequence import PointSequence
from hopt.search.space import Space
from hopt.store.settings import MAX_TRIALS, StudySettings
from hopt.util.formatting import format_count

_PREVIEW_TRIAL_COUNT = 5


def format_summary(settings: StudySettings) -> list[str]:
    """Return lines that describe the search, its space and an upper bound on its cost."""
    search, cost_unit = settings.search, settings.cost_unit
    is_budget_limited = search.nb_trials == MAX_TRIALS and search.budget_hours
    trials_text = (
        "trials until budget_hours is exhausted" if is_budget_limited else format_count(search.nb_trials, "trial")
    )
    early_stopping_text = ", with early stopping" if search.rungs else ""
    lines = [f"{settings.name}: {search.strategy}, {trials_text}{early_stopping_text}, seed {search.seed}"]
    lines += [f"  {dimension.name}: {dimension}" for dimension in Space.from_json(search.space).dimensions]
    max_cost = compute_cost(settings, settings.resources.time_limit_s) * search.nb_trials
    if search.budget_hours:
        lines.append(f"The cost is at most {search.budget_hours:g} {cost_unit}, plus the last trials' time to stop.")
    elif settings.backend == "slurm" and math.isfinite(max_cost):
        lines.append(
            f"The cost is at most {max_cost:,.4g} {cost_unit} if no trial exceeds job_time. "
            "budget_hours sets a hard limit."
        )
    return lines


def format_first_trials(settings: StudySettings) -> list[str]:
    points, title = PointSequence(settings.search), "The first trials:"
    if points.is_sampled(_PREVIEW_TRIAL_COUNT - 1):
        points = PointSequence(replace(settings.search, strategy="random_search"))
        title = "Example trials (the sampler chooses the actual ones):"
    trial_count = int(min(_PREVIEW_TRIAL_COUNT, settings.search.nb_trials, points.space.size))
    return [
        title,
        *(
            f"  {point_index}: {points.space.point_to_params(points.get_point(point_index))}"
            for point_index in range(trial_count)
        ),
    ]
