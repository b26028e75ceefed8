"""The radius and the shape of an aggregate against its size."""

import numpy as np

from mesoloop.analysis.aggregates import Aggregates
from mesoloop.analysis.micelles import SHAPE_NAMES
from mesoloop.analysis.micellization.splines import fit_mean_curves
from mesoloop.system.system import FloatArray

SHAPE_ROW_COUNT = 1 + len(SHAPE_NAMES)
_RADIUS_EXPONENT = 0.5  # of the size, past the observed sizes, where aggregates are strings of micelles


def sum_shapes_by_size(aggregates: Aggregates, size_count: int) -> FloatArray:
    """Return a (SHAPE_ROW_COUNT, sizes) table: the count of aggregates that do not span the box, and shape sums."""
    is_finite = ~aggregates.spanning
    rows = [np.ones(len(is_finite)), *(getattr(aggregates, name) for name in SHAPE_NAMES)]
    return np.array([np.bincount(aggregates.sizes[is_finite] - 1, row[is_finite], size_count) for row in rows], float)


def fit_shape_curves(table: FloatArray) -> dict[str, FloatArray]:
    """Return each shape at every size, from a sum of tables of `sum_shapes_by_size`."""
    scales = np.ones_like(table[1:])
    scales[SHAPE_NAMES.index("rg")] = np.arange(1, table.shape[1] + 1) ** _RADIUS_EXPONENT
    return dict(zip(SHAPE_NAMES, scales * fit_mean_curves(table[1:] / scales, table[0]), strict=True))
