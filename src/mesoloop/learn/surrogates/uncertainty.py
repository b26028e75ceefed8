"""Calibrated predictive uncertainty.

The variance of a Gaussian process at its best hyperparameters is too small, for three reasons, and each has a remedy:

- The hyperparameters are uncertain. The squared error is averaged over samples from their posterior.
- Part of the inferred noise may be real variation that the kernel does not resolve. It belongs to the mean.
- The model may be wrong: kinks, outliers, unequal noise. Variances are scaled so that they cover the residuals of
  cross-validation, as in normalized conformal prediction.
"""

from dataclasses import dataclass

import numpy as np

from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.gaussian_process import DEFAULT_NOISE_PRIOR, JITTER, GaussianProcess, split_chunks
from mesoloop.learn.surrogates.validation import Z_95, HeldOutPredictions

# Of the log of the noise variance. The default prior favors interpolation, which treats a noisy value as exact.
UNSTATED_NOISE_PRIOR = np.log(0.1), 2.5
MIN_INITIAL_NOISE = 0.03
MIN_SAMPLE_COUNT = 4
MAX_SAMPLE_COUNT = 16
MAX_ENSEMBLE_ROWS = 4000  # samples times observations, to bound the time
PRIOR_REPLICATE_COUNT = 2  # degrees of freedom of the lack-of-fit fraction that is assumed without replicates
MIN_NEIGHBOR_COUNT = 15
LOCAL_WEIGHT = 2 / 3  # of the neighbors' mean score, against the mean of all scores
VARIANCE_REGULARIZATION = 0.5  # fraction of the mean variance that is added, so that no tiny variance sets the quantile
FULL_CALIBRATION_VARIANCE = 0.25  # relative to the median held-out variance


@dataclass(frozen=True)
class PredictiveDistribution:
    """Predictions on the latent scale, one for each point. The variances are mean squared errors about `median`."""

    median: FloatArray  # at the best hyperparameters
    ensemble_mean: FloatArray  # averaged over the hyperparameters
    mean_variance: FloatArray
    measurement_variance: FloatArray
    skew_shift: FloatArray  # from the median of the measurements to their mean; 0 on a linear scale


class ResidualCalibration:
    """Local variance factors that make a normal 95% interval cover 95% of the `held_out` residuals."""

    def __init__(self, process: GaussianProcess, held_out: HeldOutPredictions) -> None:
        self._process = process
        self._rows = held_out.rows
        self.median_variance = max(float(np.median(held_out.variances)), JITTER)
        variances = held_out.variances + held_out.noise
        self._added_variance = VARIANCE_REGULARIZATION * np.average(variances, weights=held_out.weights)
        self._scores = np.abs(held_out.residuals) / np.sqrt(variances + self._added_variance) + JITTER

        designs = process.observations.get_design_indices()[self._rows]
        design_count = len(np.unique(designs))
        self._neighbor_count = max(MIN_NEIGHBOR_COUNT, int(2 * np.sqrt(len(designs))))
        self._is_local = design_count > 2 * self._neighbor_count
        local_scales = self._compute_local_scales(process.points[self._rows], designs[:, None] == designs)
        self._mean_local_scale = local_scales.mean()
        level = min(1.0, 0.95 * (1 + 1 / design_count))
        self._quantile, self._plain_quantile = np.quantile(self._scores / local_scales, [level, 0.95])

    def _compute_local_scales(self, points: Points, is_excluded: np.ndarray | bool = False) -> FloatArray:
        """Return the mean score of the nearest held-out rows, shrunk towards the mean of all."""
        if not self._is_local:
            return np.ones(len(points))
        distances = np.where(is_excluded, np.inf, self._process.compute_squared_distances(points)[self._rows])
        neighbors = np.argpartition(distances, self._neighbor_count, axis=0)[: self._neighbor_count]
        return LOCAL_WEIGHT * self._scores[neighbors].mean(axis=0) + (1 - LOCAL_WEIGHT) * self._scores.mean()

    def compute_factors(
        self, points: Points, variance: FloatArray, total_variance: FloatArray, ensemble_variance: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the factors for the variance of the mean and for that of a measurement.

        Args:
            points: Where to predict.
            variance: Of the noise-free process, at the best hyperparameters.
            total_variance: `variance` plus the noise.
            ensemble_variance: Of a measurement, averaged over the hyperparameters. The factors multiply this.
        """
        local_scales = self._compute_local_scales(points)
        ratio = (local_scales / Z_95) ** 2 * (total_variance + self._added_variance) / ensemble_variance
        # The residuals are those of unmeasured designs, and say nothing of a design that the data determine.
        relevance = np.minimum(1, variance / (FULL_CALIBRATION_VARIANCE * self.median_variance))
        mean_factor = np.maximum(1, 1 + relevance * (self._plain_quantile**2 * ratio - 1))
        min_factor = np.minimum(1, (local_scales / self._mean_local_scale) ** 2)
        return mean_factor, np.maximum(min_factor, 1 + relevance * (self._quantile**2 * ratio - 1))


class UncertaintyModel:
    """The predictive distribution of `process`. `is_exact` says that a repeated trial gives the same value."""

    def __init__(self, process: GaussianProcess, held_out: HeldOutPredictions | None, is_exact: bool) -> None:
        self._process = process
        self._is_exact = is_exact
        self._is_noise_known = is_exact or bool(np.mean(process.observations.errors > 0) > 0.5)
        self._calibration = ResidualCalibration(process, held_out) if held_out else None
        self._ensemble = self._sample_ensemble()
        self._inferred_noise = float(np.mean([member.inferred_noise for member in self._ensemble]))
        self._lack_of_fit = self._estimate_lack_of_fit_fraction() * self._inferred_noise

    def _sample_ensemble(self) -> list[GaussianProcess]:
        process = self._process
        start = process.theta.copy()
        if not self._is_noise_known:
            start[-1] = max(start[-1], np.log(MIN_INITIAL_NOISE))
        noise_prior = DEFAULT_NOISE_PRIOR if self._is_noise_known else UNSTATED_NOISE_PRIOR
        posterior = process.create_hyperparameter_posterior(noise_prior)
        count = min(max(MAX_ENSEMBLE_ROWS // len(process.points), MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
        samples = posterior.sample(posterior.find_mode(start), count, np.random.default_rng(0))
        return [process.replace_hyperparameters(theta) for theta in samples]

    def _estimate_lack_of_fit_fraction(self) -> float:
        """Return the fraction of the inferred noise that is variation of the mean, and not of the measurements."""
        process = self._process
        fraction = 1.0
        if not self._is_noise_known and self._calibration:
            # Scatter among densely placed designs is noise. Among sparse ones it may as well be unresolved signal.
            fraction = 1 / (1 + (self._inferred_noise / self._calibration.median_variance) ** 2)
        rows = np.flatnonzero(process.observations.censoring == 0)
        designs = np.unique(process.observations.get_design_indices()[rows], return_inverse=True)[1]
        counts = np.bincount(designs)
        degrees_of_freedom = len(rows) - len(counts)
        if self._is_exact or not degrees_of_freedom:
            return fraction
        deviations = process.targets[rows] - (np.bincount(designs, process.targets[rows]) / counts)[designs]
        stated_sum = process.stated_variances[rows] @ (1 - 1 / counts[designs])
        pure_error = (deviations @ deviations - stated_sum) / degrees_of_freedom
        pure_error *= 1 + np.sqrt(2 / degrees_of_freedom)  # an excess within one standard error is no lack of fit
        replicate_fraction = np.clip(1 - pure_error / self._inferred_noise, 0, 1)
        return float(np.average([replicate_fraction, fraction], weights=[degrees_of_freedom, PRIOR_REPLICATE_COUNT]))

    def predict(self, points: Points) -> PredictiveDistribution:
        return PredictiveDistribution(*np.hstack([self._predict_chunk(chunk) for chunk in split_chunks(points)]))

    def _predict_chunk(self, points: Points) -> FloatArray:
        process = self._process
        median, variance = process.predict_latent(points)
        means, variances = np.stack([member.predict_latent(points) for member in self._ensemble], axis=1)
        stated_variance = process.predict_stated_variance(points)
        mean_variance = ((means - median) ** 2 + variances).mean(axis=0) + self._lack_of_fit
        noise = stated_variance + self._inferred_noise - self._lack_of_fit
        measurement_variance = mean_variance + noise
        if self._calibration:
            total_variance = variance + stated_variance + process.inferred_noise
            mean_factor, measurement_factor = self._calibration.compute_factors(
                points, variance, total_variance, measurement_variance
            )
            if self._is_exact:
                mean_factor = np.maximum(mean_factor, measurement_factor)
            mean_variance = mean_factor * mean_variance
            measurement_variance = np.maximum(measurement_factor * measurement_variance, mean_variance)
        skew_shift = process.transform.sign * process.unit * noise / 2
        return np.array([median, means.mean(axis=0), mean_variance, measurement_variance, skew_shift])

    def predict_covariance(self, points: Points) -> FloatArray:
        """Return the covariance of the noise-free process over the ensemble, without calibration."""
        means, covariances = zip(*(member.predict_latent(points, joint=True) for member in self._ensemble), strict=True)
        return sum(covariances) / len(covariances) + np.cov(means, rowvar=False)
