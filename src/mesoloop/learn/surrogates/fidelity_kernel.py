"""The covariance of evaluations at several fidelity levels.

The last level is a process f. Cheap level l is  slope_l f(x) + offset_l + bias_l(x) + roughness_l(x),  where the bias
is a smooth process with its own length scales, and the roughness is independent for each design. A useless level gets
a slope near 0, and then has no effect on f.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mesoloop.learn.space.space import make_point_keys
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.levels import Levels

if TYPE_CHECKING:
    from mesoloop.learn.surrogates.kernel import Kernel, KernelEvaluator

_OFFSET_VARIANCE = 1.0
# The mean and standard deviation of each normal prior.
_SLOPE_PRIOR = 1.0, 0.5
_LOG_BIAS_VARIANCE_PRIOR = np.log(0.05), 2.0
_LOG_ROUGHNESS_VARIANCE_PRIOR = np.log(0.005), 3.0


@dataclass(frozen=True)
class _Features:
    design_features: Any
    level_indices: NDArray[np.intp]
    point_hashes: NDArray[np.int64]


@dataclass(frozen=True)
class _Parameters:
    """The parameters of the base kernel for f and for the biases, and the others with an entry for each level."""

    signal_theta: FloatArray
    bias_theta: FloatArray
    slopes: FloatArray
    bias_variances: FloatArray
    roughness_variances: FloatArray


class FidelityKernel:
    """A multi-fidelity kernel, built from the kernel `base` of the designs, whose first parameter is a log variance.

    `theta` holds the parameters of `base` for f; the same without the variance for the biases; and for the cheap
    levels, the slopes, the log variances of the bias, and the log variances of the roughness.
    """

    def __init__(self, base: Kernel, levels: Levels) -> None:
        self._base = base
        self.levels = levels
        priors = [_SLOPE_PRIOR, _LOG_BIAS_VARIANCE_PRIOR, _LOG_ROUGHNESS_VARIANCE_PRIOR]
        means, deviations = np.repeat(priors, levels.count - 1, axis=0).T
        self.prior_mean = np.concatenate([base.prior_mean, base.prior_mean[1:], means])
        self.prior_deviation = np.concatenate([base.prior_deviation, base.prior_deviation[1:], deviations])
        self._offset_variances = np.append(np.full(levels.count - 1, _OFFSET_VARIANCE), 0)

    def _unpack_parameters(self, theta: FloatArray) -> _Parameters:
        base_count = len(self._base.prior_mean)
        slopes, log_biases, log_roughnesses = theta[2 * base_count - 1 :].reshape(3, -1)
        return _Parameters(
            signal_theta=theta[:base_count],
            bias_theta=np.append(0, theta[base_count : 2 * base_count - 1]),
            slopes=np.append(slopes, 1),
            bias_variances=np.append(np.exp(log_biases), 0),
            roughness_variances=np.append(np.exp(log_roughnesses), 0),
        )

    def compute_features(self, points: Points) -> _Features:
        return _Features(
            self._base.compute_features(self.levels.move_to_last(points)),
            self.levels.get_indices(points),
            np.array([hash(key) for key in make_point_keys(points)], np.int64),
        )

    def _combine_terms(
        self, parameters: _Parameters, left: _Features, right: _Features, signal: FloatArray, bias: FloatArray | float
    ) -> FloatArray:
        """Return the covariance matrix from those of the base kernel for f (`signal`) and for the biases."""
        levels = left.level_indices[:, None]
        is_same_point = left.point_hashes[:, None] == right.point_hashes
        level_terms = self._offset_variances[levels] + parameters.bias_variances[levels] * bias
        return (
            parameters.slopes[levels] * parameters.slopes[right.level_indices] * signal
            + (levels == right.level_indices) * level_terms
            + is_same_point * parameters.roughness_variances[levels]
        )

    def compute_covariance(self, theta: FloatArray, left: _Features, right: _Features) -> FloatArray:
        parameters = self._unpack_parameters(theta)
        designs = left.design_features, right.design_features
        signal = self._base.compute_covariance(parameters.signal_theta, *designs)
        if (left.level_indices == self.levels.count - 1).all():  # as candidates are
            return parameters.slopes[right.level_indices] * signal
        bias = self._base.compute_covariance(parameters.bias_theta, *designs)
        return self._combine_terms(parameters, left, right, signal, bias)

    def compute_variance(self, theta: FloatArray, features: _Features) -> FloatArray:
        parameters = self._unpack_parameters(theta)
        signal = self._base.compute_variance(parameters.signal_theta, features.design_features)
        bias = self._base.compute_variance(parameters.bias_theta, features.design_features)
        levels = features.level_indices
        return (
            parameters.slopes[levels] ** 2 * signal
            + parameters.bias_variances[levels] * bias
            + (self._offset_variances + parameters.roughness_variances)[levels]
        )

    def create_evaluator(self, points: Points) -> KernelEvaluator:
        features = self.compute_features(points)
        evaluate_base = self._base.create_evaluator(self.levels.move_to_last(points))
        levels = features.level_indices
        is_same_level = levels[:, None] == levels
        is_same_point = features.point_hashes[:, None] == features.point_hashes
        cheap_level_masks = (np.arange(self.levels.count - 1)[:, None] == levels).astype(float)

        def evaluate_kernel(theta: FloatArray) -> tuple[FloatArray, Callable[[FloatArray], FloatArray]]:
            parameters = self._unpack_parameters(theta)
            signal, compute_signal_gradient = evaluate_base(parameters.signal_theta)
            bias, compute_bias_gradient = evaluate_base(parameters.bias_theta)

            def compute_gradient(covariance_gradient: FloatArray) -> FloatArray:
                slopes = parameters.slopes[levels]
                by_bias = covariance_gradient * is_same_level * parameters.bias_variances[levels]
                by_roughness = covariance_gradient * is_same_point * parameters.roughness_variances[levels]
                return np.concatenate(
                    [
                        compute_signal_gradient(covariance_gradient * np.outer(slopes, slopes)),
                        compute_bias_gradient(by_bias)[1:],
                        cheap_level_masks @ (((covariance_gradient + covariance_gradient.T) * signal) @ slopes),
                        cheap_level_masks @ (by_bias * bias).sum(axis=1),
                        cheap_level_masks @ by_roughness.sum(axis=1),
                    ]
                )

            return self._combine_terms(parameters, features, features, signal, bias), compute_gradient

        return evaluate_kernel
