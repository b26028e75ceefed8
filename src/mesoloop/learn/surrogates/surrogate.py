"""The surrogate model of one output: a Gaussian process, its cross-validation, and calibrated intervals."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mesoloop.core.estimate import Estimate
from mesoloop.learn.space.space import Space
from mesoloop.learn.space.variables import FloatArray, Points, Real
from mesoloop.learn.surrogates import validation
from mesoloop.learn.surrogates.gaussian_process import GaussianProcess, Observations
from mesoloop.learn.surrogates.kernel import DistanceKernel, Kernel
from mesoloop.learn.surrogates.transforms import LOG, Transform, list_candidate_transforms
from mesoloop.learn.surrogates.uncertainty import UncertaintyModel
from mesoloop.learn.surrogates.validation import FOLD_COUNT, Z_95, Fold, HeldOutPredictions, Validation


@dataclass(frozen=True)
class PredictionSummary:
    """Calibrated predictions in the output's units. Each 95% interval has the shape (2, points), lower ends first."""

    values: FloatArray  # medians of the noise-free output
    errors: FloatArray  # standard errors of `values`
    mean_interval: FloatArray
    measurement_interval: FloatArray  # of one new measurement


class Surrogate:
    """A Gaussian-process model of one output, with an error for each observation and support for censored data.

    The process is defined on a latent scale: the output is transformed, then standardized. Noise beyond the stated
    errors is inferred. `predict`, `interval`, `summarize` and `cross_validate` account for the uncertainty of the
    hyperparameters; the first call costs about twenty fits. The latent methods use the best hyperparameters alone.

    Args:
        points: The designs, with shape (points, columns). They lie in the unit cube unless `kernel` is for another
            space.
        estimates: The output at each of `points`. An estimate with a `bound` is a censored observation.
        transform: "identity", "log", or "auto" for the transform that makes the data most likely.
        kernel: The covariance function. The default is Matérn 5/2 with a length scale for each column.
        sign: 1 if the output is minimized, -1 if it is maximized, and 0 otherwise. With 1 or -1, "auto" may compress
            a long tail of poor values.
        exact: Whether a replicate is known to give the same value.

    Raises:
        InputError: If `transform` is "log" and a value is not positive.

    Example:
        >>> points = np.linspace(0, 1, 9)[:, None]
        >>> surrogate = Surrogate(points, [Estimate(x * x, 0.01) for x in points[:, 0]])
        >>> values, errors = surrogate.predict(np.array([[0.3]]))
        >>> values.round(2)
        array([0.09])
    """

    def __init__(
        self,
        points: Points,
        estimates: Sequence[Estimate],
        transform: Transform = "auto",
        kernel: Kernel | None = None,
        sign: int = 0,
        exact: bool = False,
    ) -> None:
        observations = Observations.from_estimates(points, estimates)
        self.values = observations.values
        self.is_exact = exact or all(estimate.error == 0 for estimate in estimates)
        self.kernel = kernel or DistanceKernel(Space(**{str(column): Real(0, 1) for column in range(points.shape[1])}))
        processes: list[GaussianProcess] = []
        for candidate in list_candidate_transforms(self.values, transform, sign):
            initial_theta = processes[-1].theta if processes else None
            processes.append(GaussianProcess(observations, self.kernel, candidate, initial_theta=initial_theta))
        self._process = max(processes, key=lambda process: process.likelihood)

    def __repr__(self) -> str:
        return f"<Surrogate: {len(self.values):,} observations, {self._process.transform.name} scale>"

    @property
    def points(self) -> Points:
        """The training points."""
        return self._process.points

    @property
    def likelihood(self) -> float:
        """The log marginal likelihood of the untransformed values."""
        return self._process.likelihood

    @property
    def is_logarithmic(self) -> bool:
        """Whether the process models the logarithm of the output."""
        return self._process.transform == LOG

    @property
    def inferred_noise(self) -> float:
        """The latent variance beyond the stated errors."""
        return self._process.inferred_noise

    def to_output(self, latent: Any) -> Any:
        """Convert from the latent scale to the output's units."""
        return self._process.to_output(latent)

    def to_latent(self, values: FloatArray) -> FloatArray:
        """Convert from the output's units to the latent scale. This is the inverse of `to_output`."""
        process = self._process
        return (process.transform.apply(values) - process.offset) / process.unit

    def compute_output_scale(self, values: Any) -> Any:
        """Return the size of one latent unit in the output's units, at the output `values`."""
        return self._process.compute_output_scale(values)

    def predict_latent_mean(self, points: Points) -> FloatArray:
        """Return the latent mean, which costs far less than the variance."""
        return self._process.predict_mean(points)

    def predict_median(self, points: Points) -> FloatArray:
        """Return the median of the noise-free output, which costs far less than its error."""
        return self.to_output(self._process.undo_alignment(points, self.predict_latent_mean(points))[0])

    def predict_latent(self, points: Points, joint: bool = False) -> tuple[FloatArray, FloatArray]:
        """Return the latent mean of the noise-free process, and its variance or, with `joint`, its covariance."""
        return self._process.predict_latent(points, joint)

    def predict_noise(self, points: Points) -> FloatArray:
        """Return the latent noise variance of a new measurement: stated and inferred."""
        return self._process.predict_noise(points)

    def condition_on_pending(self, points: Points) -> Self:
        """Return a copy whose latent methods are conditioned on their own means at `points`, with lower variances."""
        if not len(points):
            return self
        surrogate = copy.copy(self)
        surrogate._process = self._process.condition_on_pending(points)
        return surrogate

    @cached_property
    def _cross_validation(self) -> tuple[list[Fold], HeldOutPredictions | None]:
        return validation.refit_folds(self._process, FOLD_COUNT)

    @cached_property
    def _uncertainty(self) -> UncertaintyModel:
        return UncertaintyModel(self._process, self._cross_validation[1], self.is_exact)

    def _to_value_and_error(self, mean: FloatArray, variance: FloatArray) -> tuple[FloatArray, FloatArray]:
        values = self.to_output(mean)
        return values, np.sqrt(variance) * self.compute_output_scale(values)

    def summarize(self, points: Points) -> PredictionSummary:
        """Return the calibrated predictions at `points`."""
        distribution = self._uncertainty.predict(points)
        quantiles = np.array([[-Z_95], [Z_95]])
        mean_interval = distribution.median + quantiles * np.sqrt(distribution.mean_variance)
        # On a log scale the mean of noisy measurements differs from their median, so one end moves outwards.
        mean_interval += np.where(quantiles * distribution.skew_shift > 0, distribution.skew_shift, 0)
        low, high = distribution.median + quantiles * np.sqrt(distribution.measurement_variance)
        measurement_interval = np.array([np.minimum(low, mean_interval[0]), np.maximum(high, mean_interval[1])])
        undo_alignment = partial(self._process.undo_alignment, points)
        return PredictionSummary(
            *self._to_value_and_error(*undo_alignment(distribution.median, distribution.mean_variance)),
            self.to_output(undo_alignment(mean_interval)[0]),
            self.to_output(undo_alignment(measurement_interval)[0]),
        )

    def predict(self, points: Points) -> tuple[FloatArray, FloatArray]:
        """Predict the noise-free output.

        Args:
            points: An array of shape (points, columns).

        Returns:
            The medians and their standard errors, in the output's units, each with shape (points,).
        """
        summary = self.summarize(points)
        return summary.values, summary.errors

    def interval(self, points: Points) -> FloatArray:
        """Predict the 95% interval of the mean output.

        Args:
            points: An array of shape (points, columns).

        Returns:
            An array of shape (3, points): the lower ends, the medians and the upper ends, in the output's units.
        """
        summary = self.summarize(points)
        return np.insert(summary.mean_interval, 1, summary.values, axis=0)

    def predict_plug_in(self, points: Points) -> tuple[FloatArray, FloatArray]:
        """Return the median and its standard error at the best hyperparameters: quick, but overconfident."""
        return self._to_value_and_error(*self._process.undo_alignment(points, *self.predict_latent(points)))

    def estimate_measured_means(self, points: Points) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the mean outputs of designs with unknown noise, their standard errors, and their covariance.

        The values are averaged over the hyperparameters, the noise among them. The best hyperparameters often
        interpolate a few noisy values, which leaves the best of those biased.
        """
        distribution = self._uncertainty.predict(points)
        values, errors = self._to_value_and_error(
            distribution.ensemble_mean + distribution.skew_shift, distribution.mean_variance
        )
        scales = self.compute_output_scale(values)
        covariance = self._uncertainty.predict_covariance(points) * np.outer(scales, scales)
        measured = self.values[self.kernel.levels.is_last(self._process.observations.points)]
        return np.clip(values, measured.min(), measured.max()) if len(measured) else values, errors, covariance

    def cross_validate(self, folds: int = FOLD_COUNT, refit: bool = True) -> Validation:
        """Run k-fold cross-validation. Replicates of a design are in the same fold.

        Args:
            folds: The number of folds.
            refit: Whether to refit the hyperparameters in each fold. Without it, the result is optimistic.

        Returns:
            The scores `r2`, `relative_error` and `coverage`, and the `scale` on which `r2` is computed.
        """
        if not refit:
            held_out = validation.predict_folds_without_refit(self._process, folds)
        elif folds == FOLD_COUNT:
            held_out = self._cross_validation[1]
        else:
            held_out = validation.refit_folds(self._process, folds)[1]
        return validation.score_predictions(self._process, held_out)

    def compute_leave_one_out_error(self, refit: bool = False) -> float:
        """Return the relative root-mean-square error when each design is predicted from all the others.

        With `refit`, the hyperparameters are those of the cross-validation fold that holds the design out.
        """
        return validation.compute_leave_one_out_error(self._process, self._cross_validation[0] if refit else [])

    def get_parity(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the measured values, their cross-validated predictions, and the standard errors of those."""
        held_out = self._cross_validation[1]
        if held_out is None:
            return np.empty(0), np.empty(0), np.empty(0)
        means = self._process.targets[held_out.rows] - held_out.residuals
        return self.values[held_out.rows], *self._to_value_and_error(means, held_out.variances + held_out.noise)

    def compute_learning_curve(self, sizes: Sequence[int]) -> FloatArray:
        """Return the cross-validated R2 when each fold is conditioned on only its first `sizes` training points."""
        return validation.compute_learning_curve(self._process, self._cross_validation[0], np.array(sizes))
