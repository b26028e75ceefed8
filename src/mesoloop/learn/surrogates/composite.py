"""The telechelic paper's kernels: sums and products of Matérn 5/2, RBF and dot-product kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import distance

from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.kernel import KernelEvaluator, compute_correlation
from mesoloop.learn.surrogates.levels import Levels

# From the three base kernels to the value of the form and its partial derivatives by each of them.
_FORMULAS: dict[str, Callable[[Any, Any, Any], tuple[Any, Any, Any, Any]]] = {
    "Matern + Dot^2": lambda matern, rbf, dot: (matern + dot**2, 1, 0, 2 * dot),
    "(Matern + Dot^2)^2": lambda matern, rbf, dot: ((total := matern + dot**2) ** 2, 2 * total, 0, 4 * total * dot),
    "Matern * Dot": lambda matern, rbf, dot: (matern * dot, dot, 0, matern),
    "Matern * RBF * Dot": lambda matern, rbf, dot: (matern * rbf * dot, rbf * dot, matern * dot, matern * rbf),
}
FORMS = tuple(_FORMULAS)


class CompositeKernel:
    """One of `FORMS`, times a variance.

    `theta` holds the logs of that variance, of the Matérn kernel's variance and its length scale for each column, of
    the RBF kernel's length scale if the form has one, and of the dot product's offset.
    """

    levels = Levels()

    def __init__(self, form: str, column_count: int) -> None:
        self._formula = _FORMULAS[form]
        self._has_rbf = "RBF" in form
        self._matern_lengths = slice(2, 2 + column_count)
        self.prior_mean = np.log([1.0, 0.3, *[column_count**0.5] * (column_count + self._has_rbf), 0.7])
        self.prior_deviation = np.full(len(self.prior_mean), 1.5)

    def compute_features(self, points: Points) -> Points:
        return points - 0.5

    def _evaluate_formula(
        self, theta: FloatArray, scaled_squares: Any, squares: Any, products: FloatArray
    ) -> tuple[FloatArray, Any]:
        """Return the covariance, and a function for its derivatives.

        `scaled_squares` are squared distances in units of the Matérn length scales, and `squares` are plain ones. The
        derivatives are by `scaled_squares`, and by each entry of `theta` that is not a Matérn length scale.
        """
        variance, matern_variance = np.exp(theta[:2])
        correlation, compute_slope = compute_correlation("matern", scaled_squares)
        rbf_squares = squares * np.exp(-2 * theta[-2])
        rbf = np.exp(-0.5 * rbf_squares) if self._has_rbf else 1
        offset = np.exp(2 * theta[-1])
        value, by_matern, by_rbf, by_dot = self._formula(matern_variance * correlation, rbf, offset + products)

        def compute_derivatives() -> list[FloatArray]:
            by_correlation = by_matern * matern_variance
            rbf_terms = [by_rbf * rbf * rbf_squares] if self._has_rbf else []
            by_squares = by_correlation * compute_slope()
            terms = by_squares, value, by_correlation * correlation, *rbf_terms, 2 * offset * by_dot
            return [variance * term for term in terms]

        return variance * value, compute_derivatives

    def compute_covariance(self, theta: FloatArray, left: Points, right: Points) -> FloatArray:
        lengths = np.exp(theta[self._matern_lengths])
        scaled_squares = distance.cdist(left / lengths, right / lengths, "sqeuclidean")
        squares = distance.cdist(left, right, "sqeuclidean")
        return self._evaluate_formula(theta, scaled_squares, squares, left @ right.T)[0]

    def compute_variance(self, theta: FloatArray, features: Points) -> FloatArray:
        return self._evaluate_formula(theta, 0.0, 0.0, (features**2).sum(axis=1))[0]

    def create_evaluator(self, points: Points) -> KernelEvaluator:
        features = self.compute_features(points)
        column_squares = (features[:, None] - features) ** 2
        squares = column_squares.sum(axis=2)
        products = features @ features.T

        def evaluate_kernel(theta: FloatArray) -> tuple[FloatArray, Any]:
            weights = np.exp(-2 * theta[self._matern_lengths])
            covariance, compute_derivatives = self._evaluate_formula(theta, column_squares @ weights, squares, products)

            def compute_gradient(covariance_gradient: FloatArray) -> FloatArray:
                by_squares, *by_parameters = compute_derivatives()
                by_lengths = -2 * weights * np.tensordot(covariance_gradient * by_squares, column_squares)
                return np.insert([np.vdot(covariance_gradient, term) for term in by_parameters], 2, by_lengths)

            return covariance, compute_gradient

        return evaluate_kernel
