"""Compares hopt, hopt with TPE and default Optuna on a training problem with categorical and integer parameters.

Each trial trains a network on scikit-learn's digits. Time is simulated by curve_replay.py, with one step per epoch.
"""

import argparse
import math
import os
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import optuna
import torch
from curve_replay import BUDGET, compute_mean_speedup, get_final_scores, simulate_search
from optimizers import HoptOptimizer, OptunaOptimizer
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from hopt.search.space import Choice, Range, Space

EPOCH_COUNT = 50
TRAIN_SAMPLE_COUNT = 1200
SEARCH_SPACE = Space(
    [
        Range("lr", 1e-5, 1.0, is_log=True),
        Range("weight_decay", 1e-7, 1e-1, is_log=True),
        Range("dropout", 0.0, 0.8),
        Range("width", 8, 128, is_log=True, is_integer=True),
        Range("layers", 1, 3, is_integer=True),
        Choice("activation", ["ReLU", "Tanh", "Sigmoid"]),
        Choice("optimizer", ["SGD", "Adam", "RMSprop"]),
    ]
)
OPTIMIZER_FACTORIES = {
    "hopt": lambda seed: HoptOptimizer(SEARCH_SPACE, seed, budget_hours=BUDGET),
    "hopt-tpe": lambda seed: HoptOptimizer(
        SEARCH_SPACE, seed, optuna.samplers.TPESampler(seed=seed), budget_hours=BUDGET
    ),
    "optuna-default": lambda seed: OptunaOptimizer(SEARCH_SPACE, seed, optuna.pruners.MedianPruner()),
}


class DigitsTask:
    """A task for ``simulate_search`` that trains each run instead of replaying it."""

    run_count = math.inf

    def __init__(self):
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        permutation = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self.pixels, self.labels = pixels[permutation].float() / 16, labels[permutation]

    def create_run_factory(self):
        cumulative_costs = [epoch / EPOCH_COUNT for epoch in range(EPOCH_COUNT + 1)]

        def start_run(point):
            params = SEARCH_SPACE.point_to_params(dict(zip(SEARCH_SPACE.shape, point, strict=True)))
            return EPOCH_COUNT, cumulative_costs, self.train_model(**params)

        return start_run

    def train_model(self, lr, weight_decay, dropout, width, layers, activation, optimizer):
        """Yield the validation loss after each epoch."""
        hidden_layers = [
            [nn.Linear(width if index else 64, width), getattr(nn, activation)(), nn.Dropout(dropout)]
            for index in range(layers)
        ]
        model = nn.Sequential(*(module for layer in hidden_layers for module in layer), nn.Linear(width, 10))
        optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr, weight_decay=weight_decay)
        while True:
            model.train()
            for batch in torch.randperm(TRAIN_SAMPLE_COUNT).split(240):
                optimizer.zero_grad()
                cross_entropy(model(self.pixels[batch]), self.labels[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                logits = model.eval()(self.pixels[TRAIN_SAMPLE_COUNT:])
                validation_loss = cross_entropy(logits, self.labels[TRAIN_SAMPLE_COUNT:]).item()
            yield validation_loss


def run_search(optimizer_name, seed):
    torch.manual_seed(seed)
    return simulate_search(DigitsTask(), OPTIMIZER_FACTORIES[optimizer_name](seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=11, help="number of seeds")
    seeds = range(parser.parse_args().seeds)
    with ProcessPoolExecutor() as pool:
        traces_by_name = {name: list(pool.map(run_search, [name] * len(seeds), seeds)) for name in OPTIMIZER_FACTORIES}
    for name, traces in traces_by_name.items():
        final_losses = get_final_scores(traces)
        speedup, (low, high) = compute_mean_speedup([(traces_by_name["hopt"], traces)])
        standard_error = np.std(final_losses, ddof=1) / math.sqrt(len(final_losses))
        print(
            f"{name:15} final loss {np.mean(final_losses):.4f} +- {standard_error:.4f}; "
            f"hopt's speed-up {speedup:.2f} ({low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    main()
