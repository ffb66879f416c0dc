"""Compares hopt's default search with its peers by the GPU-hours needed to reach a score, on recorded learning curves.

The performance page of the documentation describes the method and the file format of the curves.
"""

import argparse
import json
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
from curve_replay import (
    BUDGET,
    ReplayTask,
    compute_mean_speedup,
    compute_median_score,
    compute_speedup,
    get_final_scores,
    simulate_search,
)
from optimizers import HoptOptimizer, OptunaOptimizer, RandomOptimizer, SyneTuneOptimizer, create_unit_cube
from optuna import pruners, samplers

OPTIMIZER_FACTORIES = {
    "hopt": lambda task, seed: HoptOptimizer(create_unit_cube(task.parameter_names), seed, budget_hours=BUDGET),
    "hopt-tpe": lambda task, seed: HoptOptimizer(
        create_unit_cube(task.parameter_names), seed, samplers.TPESampler(seed=seed), budget_hours=BUDGET
    ),
    "random": RandomOptimizer,
    "optuna-default": lambda task, seed: OptunaOptimizer(
        create_unit_cube(task.parameter_names), seed, pruners.MedianPruner()
    ),
    "optuna-hyperband": lambda task, seed: OptunaOptimizer(
        create_unit_cube(task.parameter_names), seed, pruners.HyperbandPruner(1, max(task.planned_step_counts))
    ),
    "optuna-halving": lambda task, seed: OptunaOptimizer(
        create_unit_cube(task.parameter_names), seed, pruners.SuccessiveHalvingPruner(1)
    ),
    "syne-tune": SyneTuneOptimizer,
}
PLOTTED_OPTIMIZERS = ("hopt", "optuna-default", "optuna-best", "syne-tune", "random")
load_task = cache(ReplayTask)


def run_search(optimizer_name, task_path, seed, cache_directory):
    """Return the search's trace and, for hopt, the value of ``study.best`` under the key "best_trial_value"."""
    cache_path = cache_directory and cache_directory / f"{optimizer_name} {task_path.stem} {seed}.json"
    if cache_path and cache_path.exists():
        return json.loads(cache_path.read_text())
    warnings.simplefilter("ignore")
    optimizer = OPTIMIZER_FACTORIES[optimizer_name](load_task(task_path), seed)
    result = {
        "trace": simulate_search(load_task(task_path), optimizer),
        "best_trial_value": optimizer.get_best_trial_value() if "hopt" in optimizer_name else None,
    }
    if cache_path:
        cache_path.write_text(json.dumps(result))
    return result


def collect_traces(results, task_count):
    """Return the traces, indexed like ``results`` by optimizer name, task and seed.

    "optuna-best" is added: for each task, the traces of the Optuna configuration with the best median score.
    """
    traces = {
        name: [[result["trace"] for result in task_results] for task_results in results_by_task]
        for name, results_by_task in results.items()
    }
    if optuna_names := [name for name in traces if name.startswith("optuna-")]:
        traces["optuna-best"] = [
            min((traces[name][task_index] for name in optuna_names), key=compute_median_score)
            for task_index in range(task_count)
        ]
    return traces


def summarize_results(tasks, results, traces):
    task_summaries = {task.name: {"speedup": {}, "regret": {}} for task in tasks}
    summary = {"speedup": {}, "interval": {}, "regret": {}, "tasks": task_summaries}
    scores = {name: list(map(get_final_scores, traces_by_task)) for name, traces_by_task in traces.items()}
    scores["hopt-best-trial"] = [
        [result["best_trial_value"] for result in task_results] for task_results in results["hopt"]
    ]
    for name, scores_by_task in scores.items():
        for task, final_scores in zip(tasks, scores_by_task, strict=True):
            task_summaries[task.name]["regret"][name] = float(np.mean(task.compute_regret(np.array(final_scores))))
        summary["regret"][name] = float(
            np.mean([task_summary["regret"][name] for task_summary in task_summaries.values()])
        )
    for name in (name for name in traces if name != "hopt"):
        trace_pairs = list(zip(traces["hopt"], traces[name], strict=True))
        summary["speedup"][name], summary["interval"][name] = compute_mean_speedup(trace_pairs)
        for task, trace_pair in zip(tasks, trace_pairs, strict=True):
            task_summaries[task.name]["speedup"][name] = compute_speedup(*trace_pair)
    return summary


def print_summary(summary):
    print(f"{'':17} {'speed-up (95%)':20} regret   by task: {', '.join(summary['tasks'])}")
    for name, regret in summary["regret"].items():
        speedup_text = (
            "{:.2f} ({:.2f} to {:.2f})".format(summary["speedup"][name], *summary["interval"][name])
            if name in summary["speedup"]
            else ""
        )
        cells = [
            f"{task_summary['speedup'].get(name, 1):5.2f}x {task_summary['regret'][name]:4.1f}%"
            for task_summary in summary["tasks"].values()
        ]
        print(f"{name:17} {speedup_text:20} {regret:5.1f}%  ", " |".join(cells))


def get_best_score(trace, max_cost):
    return min((score for cost, score in trace if cost <= max_cost), default=np.inf)


def plot_regret(tasks, traces, output_path):
    import matplotlib.pyplot as plt

    figure, axes_grid = plt.subplots(
        1, len(tasks), figsize=(2.7 * len(tasks), 3.1), layout="constrained", squeeze=False, sharey=True
    )
    costs = np.linspace(0.5, BUDGET, 64)
    for task_index, (task, axes) in enumerate(zip(tasks, axes_grid[0], strict=True)):
        for name in (name for name in PLOTTED_OPTIMIZERS if name in traces):
            scores = [[get_best_score(trace, cost) for cost in costs] for trace in traces[name][task_index]]
            regrets = task.compute_regret(np.median(scores, axis=0))
            axes.plot(costs, regrets, label=name, linewidth=2.5 if name == "hopt" else 1.2)
        axes.set(xlabel="GPU-hours (1 per training run)", ylim=(0, 70))
        axes.set_title(task.name, fontsize=9)
    axes_grid[0][0].set_ylabel("median regret of the best score (%)")
    axes_grid[0][0].legend(fontsize=8)
    figure.savefig(output_path, dpi=90)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, required=True, help="directory of .npz files, one for each task")
    parser.add_argument(
        "--seeds",
        type=int,
        default=21,
        help="number of seeds; use an odd number, or a median may average a measured cost with the penalty cost",
    )
    parser.add_argument("--first-seed", type=int, default=0, help="first of the consecutive seeds")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument("--methods", nargs="+", choices=OPTIMIZER_FACTORIES, help="optimizers to compare with hopt")
    parser.add_argument("--keep", type=Path, help="directory in which to cache the result of each search")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="number of parallel processes")
    parser.add_argument("--plot", type=Path, help="image file in which to plot regret against cost")
    return parser.parse_args()


def main():
    args = parse_arguments()
    if not (task_paths := sorted(args.curves.glob("*.npz"))):
        sys.exit(f"The --curves directory {args.curves} contains no .npz file.")
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    default_names = [
        name for name in OPTIMIZER_FACTORIES if name != "hopt-tpe" and (name != "syne-tune" or find_spec("syne_tune"))
    ]
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with ProcessPoolExecutor(args.jobs) as pool:
        futures = {
            name: [[pool.submit(run_search, name, path, seed, args.keep) for seed in seeds] for path in task_paths]
            for name in dict.fromkeys(["hopt", *(args.methods or default_names)])
        }
        results = {
            name: [[future.result() for future in task_futures] for task_futures in futures_by_task]
            for name, futures_by_task in futures.items()
        }
    tasks = list(map(load_task, task_paths))
    traces = collect_traces(results, len(tasks))
    summary = summarize_results(tasks, results, traces)
    if args.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)
    if args.plot:
        plot_regret(tasks, traces, args.plot)


if __name__ == "__main__":
    main()
