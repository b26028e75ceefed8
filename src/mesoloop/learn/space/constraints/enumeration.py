"""Enumerate the feasible values of discrete variables, without listing all their combinations."""

import numpy as np

from mesoloop.learn.space.constraints.system import ConstraintSystem, Values
from mesoloop.learn.space.variables import FloatArray

_MAX_CELLS = 8_000_000  # of the array of partial designs
_LEVEL_TOLERANCE = 1e-6  # fraction of a step


def enumerate_values(system: ConstraintSystem) -> Values | None:
    """Return all feasible values in lexicographic order, or None if they, or their prefixes, are too many.

    Variables are assigned one at a time. Interval arithmetic on the linear clauses bounds each one's levels, and any
    other clause is applied as soon as its variables have values.
    """
    if system.is_continuous.any():
        return None
    values = np.clip(0, system.low, system.high)[None]  # an unassigned variable is zero if it can be
    last_columns = [max(map(system.names.index, clause.names)) for clause in system.general]
    for column in range(len(system.names)):
        if not system.is_fixed[column]:
            first_levels, level_counts = _bound_levels(system, values, column)
            if level_counts.sum() * len(system.names) > _MAX_CELLS:
                return None
            repeats = level_counts.astype(int)
            levels = np.arange(repeats.sum()) + np.repeat(first_levels - (repeats.cumsum() - repeats), repeats)
            values = np.repeat(values, repeats, axis=0)
            values[:, column] = system.snap_column(column, system.low[column] + levels * system.steps[column])
        if system.counts:
            values = values[(system.count_excess(values) <= 0).all(axis=1)]
        if column in last_columns:
            is_pending = np.array([True] * len(system.linear) + [last > column for last in last_columns])
            values = values[(system.check_clauses(values) | is_pending).all(axis=1)]
    return values[system.are_feasible(values)]


def _bound_levels(system: ConstraintSystem, values: Values, column: int) -> tuple[FloatArray, FloatArray]:
    """Return the first level of `column` that each prefix allows, and the number of levels."""
    low = np.full(len(values), system.low[column])
    high = np.full(len(values), system.high[column])
    rows = np.vstack([system.matrix, -system.matrix[system.is_linear_equality]])
    bounds = np.append(system.bounds, -system.bounds[system.is_linear_equality])
    for row, bound in zip(rows, bounds, strict=True):
        if row[column]:
            min_remainder = np.minimum(row * system.low, row * system.high)[column + 1 :].sum()
            limits = (bound - min_remainder - values[:, :column] @ row[:column]) / row[column]
            if row[column] > 0:
                high = np.minimum(high, limits)
            else:
                low = np.maximum(low, limits)
    first_levels = np.ceil((low - system.low[column]) / system.steps[column] - _LEVEL_TOLERANCE)
    last_levels = np.floor((high - system.low[column]) / system.steps[column] + _LEVEL_TOLERANCE)
    level_counts = np.maximum(last_levels - first_levels + 1, 0)
    return np.where(level_counts > 0, first_levels, 0), level_counts
