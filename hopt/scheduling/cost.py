"""A study's cost, in ``StudySettings.cost_unit``: the total elapsed time of its workers' allocations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hopt.store.settings import StudySettings
from hopt.store.state import StudyState


def compute_cost(settings: StudySettings, worker_time_s: float) -> float:
    return worker_time_s / 3600 * (settings.gpus_per_worker or 1)


def compute_worker_time_s(settings: StudySettings, cost: float) -> float:
    """The inverse of ``compute_cost``."""
    return cost / compute_cost(settings, 3600) * 3600


def compute_spent_hours(state: StudyState, now: float, lost_at: Mapping[str, float] | None = None) -> float:
    """Return the cost up to ``now``. ``lost_at`` maps the id of each lost worker to its end time."""
    worker_time_s = state.exited_worker_time_s
    for worker in state.active_workers.values():
        ended_at = min(now, worker.deadline or now, (lost_at or {}).get(worker.id, now))
        worker_time_s += max(0.0, ended_at - worker.registered_at)
    return compute_cost(state.settings, worker_time_s)


def compute_cumulative_costs(state: StudyState, timestamps: Sequence[float], now: float) -> list[float]:
    """Return the cost up to each of ``timestamps``, which must be in ascending order."""
    transitions = [(worker.registered_at, 1) for worker in state.workers.values()]
    transitions += [(worker.exited_at or now, -1) for worker in state.workers.values()]
    transitions.sort(reverse=True)
    costs, worker_time_s, worker_count, previous_time = [], 0.0, 0, 0.0
    for timestamp in timestamps:
        while transitions and transitions[-1][0] <= timestamp:
            transition_time, worker_count_change = transitions.pop()
            worker_time_s += worker_count * (transition_time - previous_time)
            worker_count, previous_time = worker_count + worker_count_change, transition_time
        costs.append(compute_cost(state.settings, worker_time_s + worker_count * (timestamp - previous_time)))
    return costs
