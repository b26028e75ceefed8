"""Newton's method for the convex likelihoods of size distributions."""

from collections.abc import Callable

import numpy as np

from mesoloop.system.system import FloatArray

_MAX_ITERATIONS = 200
_MAX_LOG_STEP = 2
_TOLERANCE = 1e-9  # of the decrease in the loss that a step predicts


def fit_log_linear(
    basis: FloatArray,
    observed: FloatArray,
    compute_moments: Callable[[FloatArray], tuple[FloatArray, FloatArray]],
    penalty: FloatArray,
    coefficients: FloatArray,
) -> FloatArray:
    """Return the coefficients that maximize the penalized likelihood of counts from an exponential family.

    Args:
        basis: (counts, coefficients). The natural parameters are `basis @ coefficients`.
        observed: The counts.
        compute_moments: Maps the natural parameters to the expected counts, and to their covariance times `basis`.
        penalty: The precision matrix of the coefficients' prior, whose mean is 0.
        coefficients: The starting point.
    """
    for _ in range(_MAX_ITERATIONS):
        expected, projected_covariance = compute_moments(basis @ coefficients)
        gradient = (observed - expected) @ basis - penalty @ coefficients
        step = np.linalg.solve(basis.T @ projected_covariance + penalty, gradient)
        # Only a rise can overshoot, and a negligible count may rise further.
        headroom = np.maximum(np.log(np.maximum(observed, 1e-3 * observed.max()) / np.maximum(expected, 1e-300)), 0)
        coefficients = coefficients + step / max((basis @ step / (_MAX_LOG_STEP + headroom)).max(), 1)
        if gradient @ step < _TOLERANCE:
            break
    return coefficients


def fit_poisson_regression(
    basis: FloatArray, observed: FloatArray, exposures: FloatArray, penalty: FloatArray, coefficients: FloatArray
) -> FloatArray:
    """Return `fit_log_linear` for independent counts with the means `exposures * exp(basis @ coefficients)`."""

    def compute_moments(log_rates: FloatArray) -> tuple[FloatArray, FloatArray]:
        expected = exposures * np.exp(np.minimum(log_rates, 100))
        return expected, basis * expected[:, None]

    return fit_log_linear(basis, observed, compute_moments, penalty, coefficients)
