"""Smooth curves of a property against the size of an aggregate. Index k is for k + 1 chains."""

import numpy as np
from scipy.interpolate import CubicSpline

from mesoloop.system.system import FloatArray

_MEAN_CURVE_PENALTY = 0.3  # on the roughness, in units of one observation
_SLOPE_PENALTY_RATIO = 0.1  # to the penalty on the curvature


def build_spline_basis(weights: FloatArray, penalty_exponent: float) -> tuple[FloatArray, FloatArray]:
    """Return a (sizes, knots) basis in ln n that is constant past the last weighted size, and its roughness matrix.

    The roughness at size n has the weight n ** `penalty_exponent`.
    """
    sizes = np.arange(1, len(weights) + 1)
    max_exponent = max(np.log2(sizes[weights > 0].max(initial=1)), 1)
    knots = np.linspace(0, max_exponent, round(max_exponent) + 1)
    identity = np.eye(len(knots))
    basis = CubicSpline(knots, identity, bc_type="natural")(np.minimum(np.log2(sizes), max_exponent))
    knot_weights = 2 ** (penalty_exponent * knots)
    curvatures, slopes = np.diff(identity, 2, axis=0), np.diff(identity, axis=0)
    roughness = curvatures.T * knot_weights[1:-1] @ curvatures
    roughness += _SLOPE_PENALTY_RATIO * slopes.T * knot_weights[:-1] @ slopes
    return basis, roughness + 1e-9 * identity


def fit_mean_curves(sums: FloatArray, weights: FloatArray) -> FloatArray:
    """Return smooth curves through `sums / weights` at every size. `sums` is (sizes,) or (curves, sizes)."""
    basis, roughness = build_spline_basis(weights, penalty_exponent=0)
    return np.linalg.solve(basis.T * weights @ basis + _MEAN_CURVE_PENALTY * roughness, (sums @ basis).T).T @ basis.T


def pad_sizes(table: FloatArray, size_count: int) -> FloatArray:
    """Return `table` with zeros appended to its last axis, up to `size_count`."""
    return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, size_count - table.shape[-1])])
