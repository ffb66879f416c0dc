"""A Gaussian process with one length scale for each parameter, and its expected improvement."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

Array = NDArray[np.float64]


class GaussianProcess:
    """``x`` has one row for each value in ``y``, then rows for pending points.

    ``parameter_indexes`` maps each column of ``x`` to its parameter.
    """

    def __init__(self, x: Array, y: Array, parameter_indexes: NDArray[np.intp]) -> None:
        self._observation_count = observation_count = len(y)
        self._length_scales, self._signal_variance, noise_variance = _fit_kernel(
            x[:observation_count], y, parameter_indexes
        )
        # Pending points reduce the variance near them without changing the mean, so concurrent suggestions differ.
        self._scaled_x = x / self._length_scales
        covariance = self._signal_variance * _compute_matern_kernel(self._scaled_x, self._scaled_x)[
            0
        ] + noise_variance * np.eye(len(x))
        self._inverse_cholesky = linalg.lapack.dtrtri(linalg.cholesky(covariance, lower=True), lower=True)[0]
        self._weights = self._inverse_cholesky[:observation_count, :observation_count] @ y
        # The incumbent is the best posterior mean, because the best observation is biased by noise.
        self._incumbent = (
            y - noise_variance * self._inverse_cholesky[:observation_count, :observation_count].T @ self._weights
        ).min()

    def compute_expected_improvement(self, x: Array) -> Array:
        kernel_matrix = _compute_matern_kernel(x / self._length_scales, self._scaled_x)[0]
        projection = self._signal_variance * kernel_matrix @ self._inverse_cholesky.T
        std = np.sqrt(np.maximum(self._signal_variance - (projection * projection).sum(1), 1e-9))
        z_score = (self._incumbent - projection[:, : self._observation_count] @ self._weights) / std
        return std * (z_score * special.ndtr(z_score) + np.exp(-z_score * z_score / 2) / math.sqrt(2 * math.pi))


def _compute_matern_kernel(left_points: Array, right_points: Array) -> tuple[Array, Array]:
    """Return the Matern 5/2 kernel of scaled points, and the factor that its gradient needs."""
    distance = np.sqrt(
        5
        * np.maximum(
            (left_points * left_points).sum(1)[:, None]
            + (right_points * right_points).sum(1)
            - 2 * left_points @ right_points.T,
            0,
        )
    )
    exponential_term = np.exp(-distance)
    return (1 + distance + distance * distance / 3) * exponential_term, 5 / 3 * (1 + distance) * exponential_term


def _fit_kernel(x: Array, y: Array, parameter_indexes: NDArray[np.intp]) -> tuple[Array, float, float]:
    """Return MAP estimates of each column's length scale, and of the signal and noise variances."""
    # The priors are log-normal. With more parameters, each is expected to have less effect.
    parameter_count = parameter_indexes[-1] + 1
    prior_mean = np.log([*[max(0.4, parameter_count / 20)] * parameter_count, 1.0, 0.2])

    def compute_loss_and_gradient(log_hyperparameters: Array) -> tuple[float, Array]:
        scaled_x, (signal_variance, noise_variance) = (
            x * np.exp(-log_hyperparameters[parameter_indexes]),
            np.exp(log_hyperparameters[-2:]),
        )
        kernel_matrix, gradient_factor = _compute_matern_kernel(scaled_x, scaled_x)
        cholesky = linalg.cholesky(signal_variance * kernel_matrix + noise_variance * np.eye(len(y)), lower=True)
        inverse_covariance = linalg.lapack.dpotri(cholesky, lower=True)[0]
        inverse_covariance += np.tril(inverse_covariance, -1).T
        alpha = inverse_covariance @ y
        residual = inverse_covariance - np.outer(alpha, alpha)
        weights = signal_variance * residual * gradient_factor
        column_gradients = weights.sum(1) @ (scaled_x * scaled_x) - (scaled_x * (weights @ scaled_x)).sum(0)
        length_gradients = np.bincount(parameter_indexes, column_gradients)
        gradient = np.r_[
            length_gradients,
            signal_variance * (residual * kernel_matrix).sum() / 2,
            noise_variance * residual.trace() / 2,
        ]
        deviation = log_hyperparameters - prior_mean
        return (y @ alpha + deviation @ deviation) / 2 + np.log(cholesky.diagonal()).sum(), gradient + deviation

    # Each fit starts from the prior and runs few iterations, so no state is kept between suggestions.
    options, bounds = {"maxiter": 12, "ftol": 5e-3}, [(-7, 4)] * len(prior_mean)
    log_hyperparameters = optimize.minimize(
        compute_loss_and_gradient, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    return (
        np.exp(log_hyperparameters[parameter_indexes]),
        math.exp(log_hyperparameters[-2]),
        math.exp(log_hyperparameters[-1]),
    )
