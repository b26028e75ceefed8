"""The bulk size distribution from a box of few chains.

A box of N chains cannot hold a larger aggregate, and an aggregate of n leaves only N - n chains for the others. For
independent aggregates with the partition functions q(n), the mean counts in the box are q(n) Z(N - n) / Z(N), where
Z sums over the partitions of N (Kindt, J. Chem. Theory Comput. 9, 147, 2013). A spline for ln q(n) is fitted to the
counts, and gives the bulk distribution q(n) z^n. It is linear at large n, where micelles touch or form rods.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicSpline

from mesoloop.analysis.micelle_threshold import compute_micelle_threshold, compute_submicellar_fractions
from mesoloop.analysis.micelles import bound_sizes
from mesoloop.analysis.micellization.bulk import conserve_mass
from mesoloop.analysis.micellization.shapes import fit_shape_curves
from mesoloop.analysis.micellization.splines import pad_sizes
from mesoloop.analysis.newton import fit_log_linear
from mesoloop.core.estimate import Estimate
from mesoloop.core.time_series import estimate_logarithms_by_jackknife
from mesoloop.system.system import FloatArray

_KNOTS = np.array([0, 0.4, 0.8, 1.2])  # in units of the aggregation number in the box
_BULK_SIZE_RANGE = 12  # in the same units
_MIN_SIZE_SCALE = 4
_RIDGE_PENALTY = 1e-5
# Past either limit, the correction is under 2% or too costly, and it is left out.
_MAX_MICELLE_COUNT = 40
_MAX_CHAIN_COUNT = 2000
_MAX_CORRECTION_FACTOR = 2  # Past it, the fitted tail decides the result.
_BIAS_FRACTION = 0.2  # of the correction, which is its scatter between boxes of 34 to 270 chains of L64


def correct_finite_size(
    estimates: Mapping[str, Estimate], counts: FloatArray, shape_tables: FloatArray, concentration: float
) -> tuple[dict[str, Estimate], dict[str, float]]:
    """Return the bulk values of `estimates`, and the systematic errors of the corrections.

    Args:
        estimates: The outputs of `MicelleAnalysis`, with the radius in the unit of `shape_tables`. Bounds are kept.
        counts: (frames, sizes) numbers of aggregates.
        shape_tables: (frames, rows, sizes) results of `sum_shapes_by_size`.
        concentration: The weight percent of all chains.
    """
    sizes = np.arange(1, counts.shape[1] + 1)
    chain_count = round(counts[0] @ sizes)
    aggregation = counts.mean(axis=0) @ sizes**2 / chain_count
    names = [name for name, estimate in estimates.items() if estimate.error and estimate.value > 0]
    if chain_count > min(_MAX_MICELLE_COUNT * aggregation, _MAX_CHAIN_COUNT) or not names:
        return dict(estimates), {}
    basis = _build_basis(max(aggregation, _MIN_SIZE_SCALE), min_size_count=len(sizes))

    def compute_outputs(frame_weights: FloatArray) -> FloatArray:
        bulk_counts = _fit_bulk_counts(frame_weights @ counts, chain_count, basis)
        bulk_sizes = np.arange(1, len(bulk_counts) + 1)
        weights = bulk_counts * bulk_sizes / chain_count
        shape_table = pad_sizes(np.tensordot(len(counts) * frame_weights, shape_tables, 1), len(weights))
        free_fractions = compute_submicellar_fractions(compute_micelle_threshold(bulk_counts), len(weights))
        outputs = {
            "cmc": concentration * weights @ free_fractions,
            "aggregation": weights @ bulk_sizes,
            "unimer_concentration": concentration * weights[0],
        } | {name: weights @ values for name, values in fit_shape_curves(shape_table).items()}
        return np.array([outputs[name] for name in names])

    corrected = dict(estimates)
    systematic_errors = {}
    for name, estimate in zip(names, estimate_logarithms_by_jackknife(compute_outputs, len(counts)), strict=True):
        corrected[name] = replace(estimates[name], value=estimate.value, error=estimate.error)
        systematic_errors[name] = _BIAS_FRACTION * abs(estimate.value - estimates[name].value)
    if corrected["aggregation"].value > _MAX_CORRECTION_FACTOR * aggregation:
        return bound_sizes(estimates, "the box holds too few micelles to extrapolate their size to the bulk"), {}
    return corrected, systematic_errors


def _build_basis(size_scale: float, min_size_count: int) -> FloatArray:
    """Return the (sizes, coefficients) basis of ln q(n): a power law at small n, and a natural spline."""
    sizes = np.arange(1.0, max(math.ceil(_BULK_SIZE_RANGE * size_scale), min_size_count) + 1)
    knots = _KNOTS * size_scale
    spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    inner_sizes = np.minimum(sizes, knots[-1])
    spline_columns = spline(inner_sizes) + spline(inner_sizes, 1) * (sizes - inner_sizes)[:, None]
    return np.column_stack([spline_columns, np.log(inner_sizes), 1 / sizes])


def _fit_bulk_counts(box_counts: FloatArray, chain_count: int, basis: FloatArray) -> FloatArray:
    """Return the bulk numbers of aggregates for each `chain_count` chains, at every size of `basis`."""
    box_basis = basis[:chain_count]
    counts = pad_sizes(box_counts, len(box_basis))
    sizes = np.arange(1, len(box_basis) + 1)

    def compute_moments(log_partition_functions: FloatArray) -> tuple[FloatArray, FloatArray]:
        # The counts do not depend on the activity. This one keeps Z within the range of floating point.
        partition_functions = np.exp(conserve_mass(-log_partition_functions, chain_count))
        ratios = _compute_removal_ratios(partition_functions, chain_count)
        expected = partition_functions * ratios[sizes]
        pair_counts = np.outer(partition_functions, partition_functions) * ratios[sizes[:, None] + sizes]
        return expected, (pair_counts + np.diag(expected) - np.outer(expected, expected)) @ box_basis

    weights = counts + 1e-4 * counts.max()
    penalty = _RIDGE_PENALTY * np.eye(basis.shape[1])
    initial = np.linalg.solve(box_basis.T * weights @ box_basis + penalty, (weights * np.log(weights)) @ box_basis)
    coefficients = fit_log_linear(box_basis, counts, compute_moments, penalty, initial)
    bulk_counts = np.exp(conserve_mass(-basis @ coefficients, chain_count))

    # Scaling by the observed over the fitted counts restores the detail that the spline lacks at small sizes.
    fitted_counts = compute_moments(box_basis @ coefficients)[0]
    bulk_counts[0] *= counts[0] / fitted_counts[0]
    return bulk_counts


def _compute_removal_ratios(partition_functions: FloatArray, chain_count: int) -> FloatArray:
    """Return Z(N - k) / Z(N) for k from 0 to 2 N, which is 0 past N."""
    size_count = len(partition_functions)
    reversed_weights = (np.arange(1, size_count + 1) * partition_functions)[::-1]
    sums = np.zeros(2 * chain_count + 1)  # Z(k) is at the index N + k.
    sums[chain_count] = 1
    for count in range(1, chain_count + 1):
        end = chain_count + count
        sums[end] = reversed_weights @ sums[end - size_count : end] / count
        if sums[end] > 1e100:
            sums /= sums[end]
    return sums[::-1] / sums[-1]
