"""A Gaussian-process sampler that learns from unfinished trials.

Each trial is reduced to one score, whatever its progress, so the model has one row for each trial and no input for
progress. Scores are ranks, so the model is invariant to the metric's scale and to outliers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from hopt.search.gaussian_process import Array, GaussianProcess

STARTUP_TRIAL_COUNT = 12  # the number of trials with a result that the model requires
MAX_MODEL_ROWS = 160  # bounds the run time of suggest_point
MAX_PENDING_POINTS = 64
CANDIDATE_COUNT = 512
BETA_SHAPE = 2.0  # the shape of random points' beta distribution: users center a range on the likely values
PERTURBATION_SCALES = (0.02, 0.06, 0.18)  # standard deviations of the candidates near top points
PINNING_PROBABILITY = 0.3  # the probability that a suggested point has one parameter fixed at a random value


def compute_scores(curves: Sequence[Sequence[float]]) -> Array:
    """Score each trial from its entry in ``curves``: its losses at successive rungs. Lower is better; inf is worst.

    Trials are ranked by the first rung. The trials that reached a later rung then redistribute their ranks by that
    rung's values. Only values at equal progress are compared, so longer training alone does not improve a score.
    """
    _, value_indexes, tie_counts = np.unique([curve[0] for curve in curves], return_inverse=True, return_counts=True)
    ranks = (tie_counts.cumsum() - (tie_counts - 1) / 2)[value_indexes]
    for rung_index in range(1, max(map(len, curves))):
        row_indexes = np.array([row_index for row_index, curve in enumerate(curves) if len(curve) > rung_index])
        sort_order = np.lexsort((ranks[row_indexes], [curves[row_index][rung_index] for row_index in row_indexes]))
        ranks[row_indexes[sort_order]] = np.sort(ranks[row_indexes])
    # The logarithm separates the top trials and compresses the low-ranked ones, whose order is noise.
    return np.log((ranks - 0.5) / len(ranks))


class Axis:
    """Maps one parameter to and from [0, 1]. Each discrete value corresponds to an interval."""

    def __init__(self, distribution: BaseDistribution) -> None:
        self.distribution = distribution
        self.category_count = len(distribution.choices) if isinstance(distribution, CategoricalDistribution) else 0
        self.low, self.high, self.step, self.is_log = 0.0, self.category_count - 1.0, 1.0, False
        if isinstance(distribution, (FloatDistribution, IntDistribution)):
            self.low, self.high = distribution.low, distribution.high
            self.step, self.is_log = distribution.step or 0.0, distribution.log
        bounds = np.array([self.low - self.step / 2, self.high + self.step / 2])
        self.start, self.end = np.log(bounds) if self.is_log else bounds

    def to_unit_interval(self, value: Array) -> Array:
        return ((np.log(value) if self.is_log else value) - self.start) / (self.end - self.start)

    def from_unit_interval(self, unit: Array) -> Array:
        value = self.start + unit * (self.end - self.start)
        value = np.exp(value) if self.is_log else value
        if self.step:
            value = self.low + self.step * np.round((value - self.low) / self.step)
        return np.clip(value, self.low, self.high)

    def to_features(self, unit: Array) -> Array:
        """Return the feature columns of ``unit``. Discrete values are rounded first, to match the evaluated point."""
        if self.category_count:  # the distance between two categories equals half of a numeric range
            return np.eye(self.category_count)[self.from_unit_interval(unit).astype(int)] * 0.35
        return (self.to_unit_interval(self.from_unit_interval(unit)) if self.step else unit)[:, None]


def suggest_point(
    axes: Sequence[Axis],
    points: Array,
    curves: Sequence[Sequence[float]],
    pending_points: Array,
    rng: np.random.Generator,
) -> Array:
    """Return the next point in the unit cube. ``pending_points`` belong to running trials with no result yet."""
    is_categorical = np.array([axis.category_count > 0 for axis in axes])
    # Categories have no center, and a range of a few values is sampled uniformly.
    is_uniform = [axis.category_count or axis.high - axis.low < 4 * axis.step for axis in axes]
    beta_shape = np.where(is_uniform, 1.0, BETA_SHAPE)

    def encode_points(unit_points: Array) -> Array:
        return np.hstack([axis.to_features(unit_points[:, index]) for index, axis in enumerate(axes)])

    def perturb_points(centers: Array) -> Array:
        shifted_points = centers + rng.choice(PERTURBATION_SCALES, (len(centers), 1)) * rng.standard_normal(
            centers.shape
        )
        # A small shift never changes a category or a coarse integer, so about one axis is also resampled.
        is_resampled = rng.random(centers.shape) < 1 / (len(axes) + 1)
        return np.where(
            is_resampled, rng.random(centers.shape), np.where(is_categorical, centers, shifted_points.clip(0, 1))
        )

    has_enough_data = len(curves) >= STARTUP_TRIAL_COUNT and math.isfinite(min(curve[0] for curve in curves))
    if not has_enough_data or np.ptp(scores := compute_scores(curves)) == 0:
        return rng.beta(beta_shape, beta_shape)
    row_indexes = np.argsort(scores, kind="stable")
    if len(row_indexes) > MAX_MODEL_ROWS:  # the best rows locate the optimum, and a sample of the other rows bounds it
        half_count = MAX_MODEL_ROWS // 2
        row_indexes = np.r_[row_indexes[:half_count], rng.choice(row_indexes[half_count:], half_count, replace=False)]
    # The prior mean is worse than average, or the search would concentrate on the unexplored corners.
    scores = (scores[row_indexes] - np.quantile(scores[row_indexes], 0.7)) / (scores[row_indexes].std() or 1)
    model_inputs = encode_points(np.r_[points[row_indexes], pending_points[-MAX_PENDING_POINTS:]])
    model = GaussianProcess(
        model_inputs, scores, np.repeat(np.arange(len(axes)), [axis.category_count or 1 for axis in axes])
    )
    used_points = {row.tobytes() for row in encode_points(np.r_[points, pending_points])}

    def compute_acquisition(unit_points: Array) -> Array:
        features = encode_points(unit_points)
        used_mask = [row.tobytes() in used_points for row in features]
        return np.where(used_mask, -np.inf, model.compute_expected_improvement(features))

    top_points = points[row_indexes[: min(max(3, len(points) // 8), 10)]]
    random_candidates = rng.beta(beta_shape, beta_shape, (CANDIDATE_COUNT // 2, len(axes)))
    candidates = np.r_[random_candidates, perturb_points(rng.choice(top_points, CANDIDATE_COUNT // 2))]
    # With rank scores a densely sampled region appears optimal, so the model alone would stay in the first good
    # category. Pinning one parameter at a random value, and optimizing the others, explores the other categories.
    is_pinned = np.arange(len(axes)) == (rng.integers(len(axes)) if rng.random() < PINNING_PROBABILITY else -1)
    pinned_values = rng.random(len(axes))
    candidates = np.where(is_pinned, pinned_values, candidates)
    top_candidates = candidates[np.argsort(-compute_acquisition(candidates))[:4]]
    refined_candidates = perturb_points(rng.choice(top_candidates, CANDIDATE_COUNT // 4))
    candidates = np.where(is_pinned, pinned_values, np.r_[top_candidates, refined_candidates])
    return candidates[compute_acquisition(candidates).argmax()]


class CurveSampler(optuna.samplers.BaseSampler):
    """An Optuna sampler for one objective, which also learns from trials that are paused, pruned or still running.

    It compares the k-th intermediate values of trials with each other, so all trials must report at the same steps.
    A NaN intermediate value ranks a trial last.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)  # optuna.pkl stores this attribute's name

    def reseed_rng(self) -> None:
        self._rng = np.random.default_rng()

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        self._raise_error_if_multi_objective(study)
        # Optuna's intersection_search_space skips RUNNING trials, which include the paused ones.
        trials = study.get_trials(deepcopy=False)
        spaces = [
            other_trial.distributions
            for other_trial in trials
            if other_trial.params and _get_loss_curve(other_trial, 1)
        ]
        return {
            name: distribution
            for name, distribution in (sorted(spaces[0].items()) if spaces else ())
            if not distribution.single() and all(name in space for space in spaces)
        }

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._sample_params(study, search_space) if search_space else {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        # A conditional parameter is modeled separately, from the trials that have it.
        return self._sample_params(study, {param_name: param_distribution})[param_name]

    def _sample_params(self, study: optuna.Study, space: dict[str, BaseDistribution]) -> dict[str, Any]:
        sign = -1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
        trials = [trial for trial in study.get_trials(deepcopy=False) if space.items() <= trial.distributions.items()]
        axes = {name: Axis(distribution) for name, distribution in space.items()}
        columns = [
            axis.to_unit_interval(
                np.array([axis.distribution.to_internal_repr(trial.params[name]) for trial in trials])
            )
            for name, axis in axes.items()
        ]
        points, curves = np.column_stack(columns), [_get_loss_curve(trial, sign) for trial in trials]
        has_result = np.array([bool(curve) for curve in curves], dtype=bool)
        is_running = np.array([trial.state == TrialState.RUNNING for trial in trials], dtype=bool)
        pending_points = points[is_running & ~has_result]
        point = suggest_point([*axes.values()], points[has_result], [*filter(None, curves)], pending_points, self._rng)
        return {
            name: axis.distribution.to_external_repr(float(axis.from_unit_interval(unit_value)))
            for (name, axis), unit_value in zip(axes.items(), point, strict=True)
        }


def _get_loss_curve(trial: FrozenTrial, sign: int) -> list[float]:
    values = [value for _, value in sorted(trial.intermediate_values.items())]
    if trial.state == TrialState.COMPLETE:
        values += trial.values or ()
    return [sign * value for value in values] if all(map(math.isfinite, values)) else [math.inf]
