"""Replays recorded learning curves on a simulated clock, and computes an optimizer's scores and speed-up."""

import heapq
import math
from pathlib import Path

import numpy as np

WORKER_COUNT = 8
BUDGET = 32.0  # All costs in this module are in units of one average full training run.
STARTUP_COST = 0.005  # This cost is charged each time a trial starts or resumes.


class ReplayTask:
    """One table of recorded runs, with its parameters mapped to the unit cube."""

    def __init__(self, path):
        arrays = np.load(path)
        self.name, curve_lengths, is_log = Path(path).stem, arrays["n"], arrays["log"].astype(bool)
        points, low, high = (
            np.where(is_log, np.log(np.where(is_log, arrays[key], 1)), arrays[key]) for key in ("X", "lo", "hi")
        )
        self.unit_points = (points - low) / (high - low)
        self.parameter_names = [f"x{index}" for index in range(len(low))]
        self.planned_step_counts, self.run_count = arrays["planned"].tolist(), len(curve_lengths)
        costs = arrays["cost"] / arrays["cost"][np.arange(len(curve_lengths)), curve_lengths - 1].mean()
        self.cumulative_costs = [
            [0.0, *row[:length].tolist()] for row, length in zip(costs, curve_lengths, strict=True)
        ]
        self.curves = [row[:length].tolist() for row, length in zip(arrays["Y"], curve_lengths, strict=True)]
        scores = [min(filter(math.isfinite, curve), default=math.inf) for curve in self.curves]
        self.best_score, self.median_score = min(scores), float(np.median(scores))

    def create_run_factory(self):
        """Return a function that maps a point to the nearest unused run: (step count, cumulative costs, values)."""
        distance_penalties = np.zeros(len(self.unit_points))

        def start_nearest_run(point):
            run_index = int((((self.unit_points - point) ** 2).sum(1) + distance_penalties).argmin())
            distance_penalties[run_index] = math.inf
            return self.planned_step_counts[run_index], self.cumulative_costs[run_index], iter(self.curves[run_index])

        return start_nearest_run

    def compute_regret(self, score):
        """Scale ``score`` to a percentage: 0 at the table's best run and 100 at its median run."""
        return 100 * (score - self.best_score) / (self.median_score - self.best_score)


def simulate_search(task, optimizer):
    """Run ``optimizer`` on ``task`` and return its trace: the (total cost, score) of each improvement.

    ``optimizer.select_trial(worker_index, now)`` returns the point of a new trial, the number of a paused trial to
    resume, or None to release the worker.
    ``optimizer.report_value(trial_number, step, planned_step_count, value, now)`` returns whether the trial continues.
    """
    start_run, runs, completed_step_counts, event_queue, trace = task.create_run_factory(), [], [], [], []
    now = total_cost = 0.0

    def schedule_step(worker_index, trial_number, delay=0.0):
        costs, step = runs[trial_number][1], completed_step_counts[trial_number]
        heapq.heappush(event_queue, (now + delay + costs[step + 1] - costs[step], worker_index, trial_number))

    def assign_trial(worker_index):
        if len(runs) == task.run_count or (selection := optimizer.select_trial(worker_index, now)) is None:
            return
        if isinstance(selection, int):
            trial_number = selection
        else:
            trial_number = len(runs)
            runs.append(start_run(selection))
            completed_step_counts.append(0)
        schedule_step(worker_index, trial_number, STARTUP_COST)

    for worker_index in range(WORKER_COUNT):
        assign_trial(worker_index)
    while event_queue and (total_cost := total_cost + len(event_queue) * (event_queue[0][0] - now)) <= BUDGET + 1e-9:
        now, worker_index, trial_number = heapq.heappop(event_queue)
        planned_step_count, costs, values = runs[trial_number]
        value = next(values)
        completed_step_counts[trial_number] += 1
        step = completed_step_counts[trial_number]
        if value < (trace[-1][1] if trace else math.inf):
            trace.append((total_cost, value))
        if optimizer.report_value(trial_number, step, planned_step_count, value, now) and step < len(costs) - 1:
            schedule_step(worker_index, trial_number)
        else:
            assign_trial(worker_index)
    return trace


def get_final_scores(traces):
    return [trace[-1][1] for trace in traces]


def compute_median_score(traces):
    return float(np.median(get_final_scores(traces)))


def compute_speedup(hopt_traces, peer_traces):
    """Return the peer's median cost to reach its own median final score, divided by hopt's.

    A trace that never reaches that score is charged twice the budget.
    """
    target_score = float(np.quantile(get_final_scores(peer_traces), 0.5, method="higher"))

    def compute_median_cost(traces):
        return np.median(
            [next((cost for cost, score in trace if score <= target_score), 2 * BUDGET) for trace in traces]
        )

    return float(compute_median_cost(peer_traces) / compute_median_cost(hopt_traces))


def compute_mean_speedup(trace_pairs, resample_count=1000):
    """Return the geometric mean of the speed-up over tasks, and its 95% bootstrap interval over seeds.

    ``trace_pairs`` holds one (hopt traces, peer traces) pair for each task.
    """
    rng = np.random.default_rng(0)

    def resample_traces(traces):
        return [traces[index] for index in rng.integers(len(traces), size=len(traces))]

    def compute_geometric_mean(select_traces):
        speedups = [
            compute_speedup(select_traces(hopt_traces), select_traces(peer_traces))
            for hopt_traces, peer_traces in trace_pairs
        ]
        return math.exp(np.mean([math.log(speedup) for speedup in speedups]))

    bootstrap_means = [compute_geometric_mean(resample_traces) for _ in range(resample_count)]
    return compute_geometric_mean(list), np.percentile(bootstrap_means, [2.5, 97.5]).tolist()
