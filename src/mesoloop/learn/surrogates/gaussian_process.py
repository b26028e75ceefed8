"""A Gaussian process at one set of hyperparameters, with an error for each point and censored observations."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from mesoloop.core.estimate import Estimate
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.hyperparameters import HyperparameterPosterior, NormalPrior
from mesoloop.learn.surrogates.kernel import Features, Kernel
from mesoloop.learn.surrogates.transforms import OutputTransform

type Indices = NDArray[np.intp]
JITTER = 1e-10
MAX_TUNING_POINTS = 200  # the process is then conditioned on all points
MAX_SITE_VARIANCE = 1e6  # of a bound that the other data already satisfy
DEFAULT_NOISE_PRIOR = np.log(1e-3), 5.0
MAX_NOISE_RATIO = 25  # of a noise variance to the median one
CHUNK_SIZE = 2000  # points predicted at a time, to bound the memory


@dataclass(frozen=True)
class Observations:
    """The training data of a process, with one row for each trial."""

    points: Points
    values: FloatArray
    errors: FloatArray  # 0 where none is stated
    censoring: Indices  # 1 for a lower bound, -1 for an upper bound, else 0

    @classmethod
    def from_estimates(cls, points: Points, estimates: Sequence[Estimate]) -> Observations:
        return cls(
            points,
            np.array([estimate.value for estimate in estimates]),
            np.array([estimate.error or 0.0 for estimate in estimates]),
            np.array([{None: 0, "lower": 1, "upper": -1}[estimate.bound] for estimate in estimates]),
        )

    def select_rows(self, rows: Indices) -> Observations:
        return Observations(self.points[rows], self.values[rows], self.errors[rows], self.censoring[rows])

    def get_design_indices(self) -> Indices:
        """Return the index of each row's design, which is equal for replicates."""
        return np.unique(self.points, axis=0, return_inverse=True)[1]

    def get_tuning_rows(self, is_last_level: NDArray[np.bool]) -> Indices:
        """Return evenly spaced rows. The last fidelity level gets half of MAX_TUNING_POINTS if it has as many rows."""
        last_rows, cheap_rows = np.flatnonzero(is_last_level), np.flatnonzero(~is_last_level)
        last_count = min(len(last_rows), max(MAX_TUNING_POINTS // 2, MAX_TUNING_POINTS - len(cheap_rows)))
        cheap_count = min(len(cheap_rows), MAX_TUNING_POINTS - last_count)
        groups = (last_rows, last_count), (cheap_rows, cheap_count)
        return np.sort(np.hstack([rows[np.linspace(0, len(rows) - 1, count).astype(int)] for rows, count in groups]))


class GaussianProcess:
    """Fit `observations` at the mode of the hyperparameters' posterior.

    The process is defined on a latent scale: the output is transformed, cheap fidelity levels are aligned with the
    last, and all values are standardized. `default_unit` is the latent unit if the values are all equal and have no
    errors. The optimization starts from `initial_theta`, or else from the prior's mean.

    Attributes:
        theta: The kernel's parameters, then the log of `inferred_noise`.
        targets: The latent observations. A bound is replaced by its expectation-propagation site.
        stated_variances: The latent variances of the stated errors.
        likelihood: The log marginal likelihood of the untransformed values.
    """

    def __init__(
        self,
        observations: Observations,
        kernel: Kernel,
        transform: OutputTransform,
        default_unit: float | None = None,
        initial_theta: FloatArray | None = None,
    ) -> None:
        self.observations = observations
        self.kernel = kernel
        self.transform = transform
        self.points = observations.points
        self._features = kernel.compute_features(self.points)

        transformed = transform.apply(observations.values)
        self._level_scales, self._level_shifts = kernel.levels.fit_alignment(self.points, transformed)
        levels = kernel.levels.get_indices(self.points)
        transformed = self._level_scales[levels] * transformed + self._level_shifts[levels]
        derivatives = self._level_scales[levels] * transform.compute_derivative(observations.values)
        weights = compute_outlier_weights((observations.errors * derivatives) ** 2)
        self.offset = transformed[0] + np.average(transformed - transformed[0], weights=weights)
        deviation = np.sqrt(np.average((transformed - self.offset) ** 2, weights=weights))
        fallback_unit = default_unit or np.abs(transformed).max() or 1.0
        self.unit = deviation or np.abs(observations.errors * derivatives).max() or fallback_unit
        derivatives = derivatives / self.unit
        self._observed = (transformed - self.offset) / self.unit
        self.stated_variances = (observations.errors * derivatives) ** 2 + JITTER

        is_censored = observations.censoring != 0
        self.targets = self._observed.copy()
        self._variances = self.stated_variances + 0.25 * is_censored
        self.theta = np.append(kernel.prior_mean, np.log(1e-2)) if initial_theta is None else initial_theta
        for _ in range(3 if is_censored.any() else 1):
            self.theta = self.create_hyperparameter_posterior(DEFAULT_NOISE_PRIOR).find_mode(self.theta)
            prior_covariance = self._compute_cross_covariance(self._features).T
            for _ in range(8 if is_censored.any() else 0):
                self._update_censored_sites(prior_covariance)
        self._condition_on_targets(prior_covariance)
        self.likelihood = (
            -0.5 * self._whitened @ self._whitened
            - np.log(self._factor.diagonal()).sum()
            + 0.5 * np.log(self._variances[is_censored] + 1).sum()
            + np.log(derivatives[~is_censored]).sum()
        )

    @property
    def inferred_noise(self) -> float:
        """The latent variance beyond the stated errors."""
        return float(np.exp(self.theta[-1]))

    @property
    def is_scored(self) -> NDArray[np.bool]:
        """Whether each row counts in cross-validation: it is uncensored, and at the last fidelity level."""
        return (self.observations.censoring == 0) & self.kernel.levels.is_last(self.observations.points)

    def create_hyperparameter_posterior(self, noise_prior: NormalPrior) -> HyperparameterPosterior:
        rows = self.observations.get_tuning_rows(self.kernel.levels.is_last(self.observations.points))
        evaluate_kernel = self.kernel.create_evaluator(self.points[rows])
        return HyperparameterPosterior(
            self.kernel, evaluate_kernel, self.targets[rows], self._variances[rows], noise_prior
        )

    def replace_hyperparameters(self, theta: FloatArray) -> Self:
        """Return a copy that is conditioned on the same data with the hyperparameters `theta`."""
        process = copy.copy(self)
        process.theta = theta
        process._condition_on_targets(process._compute_cross_covariance(self._features).T)
        return process

    def compute_observation_covariance(self, theta: FloatArray) -> FloatArray:
        """Return the prior covariance of the targets, noise included, at the hyperparameters `theta`."""
        covariance = self.kernel.compute_covariance(theta[:-1], self._features, self._features)
        return covariance + np.diag(self._variances + np.exp(theta[-1]))

    def _factorize_covariance(self, prior_covariance: FloatArray) -> FloatArray:
        covariance = prior_covariance + np.diag(self._variances + self.inferred_noise)
        return linalg.cholesky(covariance, lower=True, check_finite=False)

    def _condition_on_targets(self, prior_covariance: FloatArray) -> None:
        self._factor = self._factorize_covariance(prior_covariance)
        self._whitened = linalg.solve_triangular(self._factor, self.targets, lower=True)

    def _update_censored_sites(self, prior_covariance: FloatArray) -> None:
        """Run one damped sweep of expectation propagation over the bounds."""
        rows = np.flatnonzero(self.observations.censoring)
        signs = self.observations.censoring[rows]
        factor = self._factorize_covariance(prior_covariance)
        inverse = linalg.cho_solve((factor, True), np.eye(len(self.targets))[:, rows])
        precision = inverse[rows, np.arange(len(rows))]
        cavity_mean = self.targets[rows] - self.targets @ inverse / precision
        cavity_variance = np.maximum(1 / precision - self._variances[rows], JITTER)
        total_variance = cavity_variance + self.stated_variances[rows]
        z = signs * (cavity_mean - self._observed[rows]) / np.sqrt(total_variance)
        hazard = np.sqrt(2 / np.pi) / special.erfcx(-np.minimum(z, 8) / np.sqrt(2))
        shrinkage = np.clip(hazard * (hazard + z), 1e-300, 1)
        site_variance = np.clip(total_variance / shrinkage - cavity_variance, JITTER, MAX_SITE_VARIANCE)
        site_mean = cavity_mean + signs * hazard / np.sqrt(total_variance) * (cavity_variance + site_variance)
        old_precision = 0.3 / self._variances[rows]
        new_precision = 0.7 / site_variance
        damped_precision = old_precision + new_precision
        self.targets[rows] = (old_precision * self.targets[rows] + new_precision * site_mean) / damped_precision
        self._variances[rows] = 1 / damped_precision

    def to_output(self, latent: FloatArray) -> FloatArray:
        return self.transform.invert(self.offset + self.unit * latent)

    def undo_alignment(self, points: Points, latent: FloatArray, variance: Any = 0) -> tuple[FloatArray, FloatArray]:
        """Convert a latent mean and variance so that `to_output` gives the values of each point's own level."""
        levels = self.kernel.levels.get_indices(points)
        scales = self._level_scales[levels]
        shifts = (self._level_shifts[levels] + (scales - 1) * self.offset) / self.unit
        return (latent - shifts) / scales, variance / scales**2

    def compute_output_scale(self, values: FloatArray) -> FloatArray:
        """Return the size of one latent unit in the output's units, at the output `values`."""
        return self.unit / self.transform.compute_derivative(np.asarray(values, float))

    def _compute_cross_covariance(self, features: Features) -> FloatArray:
        return self.kernel.compute_covariance(self.theta[:-1], features, self._features).T

    def compute_covariance(self, points: Points) -> FloatArray:
        """Return the prior covariance of the observations (rows) with `points` (columns)."""
        return self._compute_cross_covariance(self.kernel.compute_features(points))

    def compute_squared_distances(self, points: Points) -> FloatArray:
        """Return the prior variance of the difference between each observation (rows) and each of `points`."""
        variances = self.kernel.compute_variance(self.theta[:-1], self._features)
        features = self.kernel.compute_features(points)
        point_variances = self.kernel.compute_variance(self.theta[:-1], features)
        return variances[:, None] + point_variances - 2 * self._compute_cross_covariance(features)

    def predict_mean(self, points: Points) -> FloatArray:
        """Return the latent mean, which costs far less than the variance."""
        weights = linalg.solve_triangular(self._factor, self._whitened, lower=True, trans="T", check_finite=False)
        return np.hstack([weights @ self.compute_covariance(chunk) for chunk in split_chunks(points)])

    def predict_latent(self, points: Points, joint: bool = False) -> tuple[FloatArray, FloatArray]:
        """Return the mean of the noise-free process, and its variance or, with `joint`, its covariance."""
        if len(points) > CHUNK_SIZE and not joint:
            means, variances = zip(*map(self.predict_latent, split_chunks(points)), strict=True)
            return np.hstack(means), np.hstack(variances)
        features = self.kernel.compute_features(points)
        cross_covariance = self._compute_cross_covariance(features)
        projection = linalg.solve_triangular(self._factor, cross_covariance, lower=True, check_finite=False)
        mean = self._whitened @ projection
        if joint:
            return mean, self.kernel.compute_covariance(self.theta[:-1], features, features) - projection.T @ projection
        explained_variance = np.einsum("ij,ij->j", projection, projection)
        variance = self.kernel.compute_variance(self.theta[:-1], features) - explained_variance
        return mean, np.maximum(variance, 0)

    def predict_stated_variance(self, points: Points) -> FloatArray:
        """Return the latent variance that a new measurement would state: a mean over similar points of its level."""
        is_uncensored = self.observations.censoring == 0
        rows = np.flatnonzero(is_uncensored) if is_uncensored.any() else np.arange(len(is_uncensored))
        log_variances = np.log(self.stated_variances[rows])
        if not np.ptp(log_variances):
            return np.full(len(points), np.exp(log_variances[0]))
        covariance = self.compute_covariance(points)[rows]
        get_levels = self.kernel.levels.get_indices
        is_same_level = get_levels(self.points[rows])[:, None] == get_levels(points)
        weights = ((covariance - covariance.min(axis=0)) ** 4 + 1e-30) * np.where(is_same_level, 1, 1e-100)
        return np.exp(log_variances @ weights / weights.sum(axis=0))

    def predict_noise(self, points: Points) -> FloatArray:
        return self.predict_stated_variance(points) + self.inferred_noise

    def condition_on_pending(self, points: Points) -> Self:
        """Return a copy conditioned on its own means at `points`, which lowers the variances and keeps the means."""
        cross_covariance = self.compute_covariance(points)
        projection = linalg.solve_triangular(self._factor, cross_covariance, lower=True).T
        covariance = self.predict_latent(points, joint=True)[1] + np.diag(self.predict_noise(points))
        process = copy.copy(self)
        process._factor = np.block(
            [[self._factor, np.zeros_like(cross_covariance)], [projection, linalg.cholesky(covariance, lower=True)]]
        )
        process._whitened = np.append(self._whitened, np.zeros(len(points)))
        process.points = np.vstack([self.points, points])
        process._features = self.kernel.compute_features(process.points)
        return process

    def compute_held_out_residuals(self, groups: Sequence[Indices]) -> tuple[FloatArray, FloatArray]:
        """Return the latent residuals, and their variances, when each group of rows is predicted from all other rows.

        The hyperparameters stay fixed. The results follow the order of the concatenated `groups`.
        """
        inverse = linalg.cho_solve((self._factor, True), np.eye(len(self.targets)))
        weights = inverse @ self.targets
        residuals, variances = [], []
        for rows in groups:
            covariance = np.linalg.inv(inverse[np.ix_(rows, rows)])
            residuals.append(covariance @ weights[rows])
            variances.append(covariance.diagonal())
        return np.concatenate(residuals), np.concatenate(variances)


def compute_outlier_weights(noise_variances: FloatArray) -> FloatArray:
    """Return 1 for each row, or less if its noise is so large that it would dominate a mean square."""
    if not noise_variances.any():
        return np.ones(len(noise_variances))
    max_variance = MAX_NOISE_RATIO * np.median(noise_variances[noise_variances > 0])
    return max_variance / np.maximum(noise_variances, max_variance)


def split_chunks(points: Points) -> list[Points]:
    return [points[start : start + CHUNK_SIZE] for start in range(0, max(len(points), 1), CHUNK_SIZE)]
