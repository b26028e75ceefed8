"""The size that separates micelles from smaller aggregates: the first minimum of the number distribution.

That minimum is often shallow, and noise creates and shifts local minima. The distribution is therefore smoothed by
fitting the form from micellization theory, ln N(n) = c + b ln n + a n + d n^2: a power law for small clusters,
followed by a peak. As the peak weakens, it merges with the minimum at the point of maximum slope. That point is the
threshold if there is no minimum, so the threshold varies continuously with the distribution. A second
fit leaves out the large sizes, where micelles in contact form a tail that grows with the box.
"""

import numpy as np

from mesoloop.analysis.newton import fit_poisson_regression
from mesoloop.system.system import FloatArray

# A gap between consecutive observed sizes is the minimum if it has at least this size ratio and this width.
_MIN_GAP_RATIO = 2.5
_MIN_GAP_WIDTH = 3
_MIN_SHOULDER_SLOPE = -0.5  # d ln N / dn; a distribution that is steeper everywhere has no micelles
_RIDGE_PENALTY = np.diag([0, 2e-4, 2e-4, 2e-4])
_WINDOW_FACTOR = 1.5  # of the aggregation number or the first threshold, whichever is larger
_MIN_WINDOW_END = 12
_MIN_THRESHOLD_LIMIT = 13  # Without a peak, the threshold is at most this or the aggregation number.


def compute_micelle_threshold(counts: FloatArray) -> float:
    """Return the threshold size, or infinity without micelles. `counts[k]` is the mean count of size k + 1."""
    observed_sizes = np.union1d([1], np.flatnonzero(counts) + 1)
    smaller_sizes, larger_sizes = observed_sizes[:-1], observed_sizes[1:]
    is_gap = (larger_sizes >= _MIN_GAP_RATIO * smaller_sizes) & (larger_sizes - smaller_sizes >= _MIN_GAP_WIDTH)
    if is_gap.any():
        return float(np.sqrt(smaller_sizes * larger_sizes)[is_gap.argmax()])
    max_size = observed_sizes[-1]
    if max_size < 3:
        return np.inf
    counts = counts[: 2 * max_size]
    sizes = np.arange(1, len(counts) + 1)
    threshold = _fit_threshold(counts, np.ones(len(counts)), max_size)
    if threshold == np.inf:
        return threshold
    window_end = max(_WINDOW_FACTOR * max(threshold, float(counts @ sizes**2 / (counts @ sizes))), _MIN_WINDOW_END)
    window_threshold = _fit_threshold(counts, np.clip(window_end + 1 - sizes, 0, 1), min(window_end, max_size))
    return threshold if window_threshold == np.inf else window_threshold


def compute_submicellar_fractions(threshold: float, max_size: int) -> FloatArray:
    """Return the non-micellar fraction of each size from 1 to `max_size`, interpolated linearly at `threshold`."""
    return np.clip(threshold + 0.5 - np.arange(1, max_size + 1), 0, 1)


def _fit_threshold(counts: FloatArray, weights: FloatArray, max_size: float) -> float:
    """Return the threshold, up to `max_size`, of a Poisson regression in which each size has its weight."""
    sizes = np.arange(1.0, len(counts) + 1)
    size_scale = counts @ sizes**2 / (counts @ sizes)
    basis = np.column_stack([np.ones_like(sizes), np.log(sizes), sizes / size_scale, (sizes / size_scale) ** 2])
    initial_coefficients = np.array([np.log(counts.sum() / 2), -1, 0, -0.1])
    coefficients = fit_poisson_regression(basis, weights * counts, weights, _RIDGE_PENALTY, initial_coefficients)
    b, a, d = coefficients[1:] / [1, size_scale, size_scale**2]
    fine_sizes = np.geomspace(1, max_size, 5000)
    slopes = b / fine_sizes + a + 2 * d * fine_sizes
    if slopes.max() < _MIN_SHOULDER_SLOPE:
        return np.inf
    threshold = float(fine_sizes[np.argmax(np.minimum(slopes, 0))])
    has_peak = d < 0 < slopes.max()
    # The distribution of rods flattens up to its largest size, which would count all of them as submicellar.
    return threshold if has_peak else min(threshold, max(float(size_scale), _MIN_THRESHOLD_LIMIT))
