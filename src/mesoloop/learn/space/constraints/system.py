"""A set of clauses and their variables as arrays, with the residuals and derivatives that the solvers need."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mesoloop.learn.space.constraints.clauses import (
    Clause,
    ConstrainedVariable,
    CountClause,
    GeneralClause,
    LinearClause,
)
from mesoloop.learn.space.variables import Choice, FloatArray, Integer, Real

type Mask = NDArray[np.bool]
type Values = FloatArray  # (designs, variables); a Choice has the index of its value

ROUNDING_TOLERANCE = 1e-12  # relative to the terms of a clause
_EQUALITY_MEASUREMENT_TOLERANCE = 1e-3  # of the ranges of the continuous variables
_DIFFERENCE_STEP = 1e-8  # of a variable's range
_SCALE_SAMPLE_COUNT = 128
_MAX_RELATIVE_RESIDUAL = 1e9  # an undefined clause has an infinite residual


class ConstraintSystem:
    """Clauses over `variables`, of which those in `fixed` have equal bounds.

    A residual is positive where a clause is violated, and an equality's is zero where it holds. Arrays by clause have
    the linear clauses, then the general ones. Count clauses have no derivative, so they are kept apart.
    """

    def __init__(
        self, variables: Mapping[str, ConstrainedVariable], clauses: Sequence[Clause], fixed: Mapping[str, Any]
    ) -> None:
        used_names = frozenset().union(*(clause.names for clause in clauses))
        self.variables = {name: variable for name, variable in variables.items() if name in used_names}
        self.names = list(self.variables)
        self.clauses = list(clauses)
        self.fixed = {name: value for name, value in fixed.items() if name in used_names}
        self._options = {
            name: np.array(variable.values, object if any(isinstance(v, str) for v in variable.values) else float)
            for name, variable in self.variables.items()
            if isinstance(variable, Choice)
        }
        axes = [self._describe_axis(name) for name in self.names]
        self.low, self.high, self.steps, self.log_spans = np.array(axes, float).T
        self.is_choice = np.array([name in self._options for name in self.names])
        self.is_fixed = self.low == self.high
        self.is_continuous = (self.steps == 0) & ~self.is_fixed
        self.is_lattice = (self.steps > 0) & ~self.is_choice & ~self.is_fixed
        self.widths = np.where(self.is_fixed, 1, self.high - self.low)

        self.linear = [clause for clause in clauses if isinstance(clause, LinearClause)]
        self.general = [clause for clause in clauses if isinstance(clause, GeneralClause)]
        self.counts = [clause for clause in clauses if isinstance(clause, CountClause)]
        rows = [[clause.coefficients.get(name, 0) for name in self.names] for clause in self.linear]
        self.matrix = np.array(rows, float).reshape(-1, len(self.names))
        self.bounds = np.array([clause.bound for clause in self.linear], float)
        self.is_strict = np.array([clause.relation == "<" for clause in self.linear], bool)
        self.is_linear_equality = np.array([clause.relation == "==" for clause in self.linear], bool)
        self.is_equality = np.array(
            [*self.is_linear_equality, *(clause.constraint.is_equality for clause in self.general)], bool
        )
        masks = [[name in clause.names for name in self.names] for clause in self.counts]
        self.count_masks = np.array(masks, bool).reshape(-1, len(self.names))
        self.max_counts = np.array([clause.max_count for clause in self.counts], int)

    def _describe_axis(self, name: str) -> tuple[float, float, float, float]:
        """Return the bounds, the step (0 if continuous), and ln(high / low) for a logarithmic scale or else 0."""
        variable = self.variables[name]
        if name in self.fixed:
            value = self._convert_value(name, self.fixed[name])
            return value, value, 0, 0
        if isinstance(variable, Choice):
            return 0, variable.size - 1, 1, 0
        log_span = math.log(variable.high / variable.low) if variable.log else 0
        return variable.low, variable.max_value, variable.spacing, log_span

    def _convert_value(self, name: str, value: Any) -> float:
        variable = self.variables[name]
        return float(variable.encode([value]).argmax() if isinstance(variable, Choice) else value)

    def select_clauses(self, clauses: Sequence[Clause]) -> ConstraintSystem:
        """Return the system of `clauses` alone, over the variables that they use."""
        return ConstraintSystem(self.variables, clauses, self.fixed)

    def convert_design(self, design: Mapping[str, Any]) -> Values:
        """Return the values of one design, as an array with one row."""
        return np.array([[self._convert_value(name, design[name]) for name in self.names]])

    def convert_values(self, row: FloatArray) -> dict[str, Any]:
        """Return one row of values as part of a design."""
        design = {}
        for (name, variable), value in zip(self.variables.items(), row.tolist(), strict=True):
            if isinstance(variable, Choice):
                design[name] = variable.values[int(value)]
            else:
                design[name] = int(value) if isinstance(variable, Integer) else value
        return design

    def sample_ranges(self, count: int, rng: np.random.Generator) -> Values:
        """Return a Latin hypercube sample of the variables' ranges, regardless of the clauses."""
        return np.column_stack([self.sample_column(column, count, rng) for column in range(len(self.names))])

    def sample_column(self, column: int, count: int, rng: np.random.Generator) -> FloatArray:
        """Return a stratified sample of one variable's range."""
        if self.is_fixed[column]:
            return np.full(count, self.low[column])
        variable = self.variables[self.names[column]]
        points = variable.sample(count, rng)
        return variable.decode_array(points) if isinstance(variable, Real) else points.argmax(axis=1).astype(float)

    def snap_values(self, values: Values) -> Values:
        """Return the nearest values within the bounds and on the steps."""
        snapped = np.clip(values, self.low, self.high)
        for column in np.flatnonzero(self.is_lattice).tolist():
            snapped[..., column] = self.snap_column(column, snapped[..., column])
        return snapped

    def snap_column(self, column: int, values: FloatArray) -> FloatArray:
        """Return the nearest valid values of one variable."""
        variable = self.variables[self.names[column]]
        return variable.snap_values(values) if isinstance(variable, Real) else values

    def compute_scales(self, values: Values) -> FloatArray:
        """Return the derivative of each value with respect to its encoded column."""
        return np.where(self.log_spans > 0, values * self.log_spans, self.widths)

    def compute_distances(self, values: Values, targets: Values) -> FloatArray:
        """Return the squared distance between corresponding rows, in units of the ranges."""
        return np.square((values - targets) / self.compute_scales(np.maximum(values, targets))).sum(axis=-1)

    def _get_named_values(self, values: Values) -> dict[str, Any]:
        named_values = {name: values[..., column] for column, name in enumerate(self.names)}
        for name, options in self._options.items():
            named_values[name] = options[named_values[name].astype(int)]
        return named_values

    def compute_term_magnitudes(self, values: Values) -> FloatArray:
        """Return the magnitude of each linear clause's terms, which its rounding error is proportional to."""
        return (np.abs(values) + self.compute_scales(values) * self.is_continuous) @ np.abs(self.matrix.T)

    def compute_residuals(self, values: Values) -> FloatArray:
        """Return the residual of each linear and general clause, along the last axis."""
        return np.concatenate([values @ self.matrix.T - self.bounds, self._compute_general_residuals(values)], axis=-1)

    def _compute_general_residuals(self, values: Values) -> FloatArray:
        residuals = np.empty((*values.shape[:-1], len(self.general)))
        named_values = self._get_named_values(values) if self.general else {}
        for index, clause in enumerate(self.general):
            residuals[..., index] = clause.constraint.compute_residual(named_values)
        return residuals

    def compute_jacobian(self, values: Values) -> FloatArray:
        """Return d residual / d value, with shape (designs, clauses, variables). It is 0 where it is undefined."""
        jacobian = np.zeros((len(values), len(self.is_equality), len(self.names)))
        jacobian[:, : len(self.linear)] = self.matrix
        if self.general:
            increments = _DIFFERENCE_STEP * self.compute_scales(values) * np.where(values < self.high, 1, -1)
            shifted = np.repeat(values.T[:, :, None], len(self.names) + 1, axis=2)  # each variable is contiguous
            for column in np.flatnonzero(~self.is_choice & ~self.is_fixed):
                shifted[column, :, column] += increments[:, column]
            residuals = self._compute_general_residuals(np.moveaxis(shifted, 0, -1))
            with np.errstate(all="ignore"):
                slopes = (residuals[:, :-1] - residuals[:, -1:]) / increments[:, :, None]
            jacobian[:, len(self.linear) :] = np.where(np.isfinite(slopes), slopes, 0).swapaxes(1, 2)
        return jacobian

    @cached_property
    def residual_scales(self) -> FloatArray:
        """The typical magnitude of each clause's residual within the variables' ranges."""
        residuals = np.abs(self.compute_residuals(self.sample_ranges(_SCALE_SAMPLE_COUNT, np.random.default_rng(0))))
        magnitudes = [column[np.isfinite(column) & (column > 0)] for column in residuals.T]
        return np.array([np.median(column) if len(column) else 1.0 for column in magnitudes])

    def check_clauses(self, values: Values) -> Mask:
        """Return whether each linear and general clause holds up to rounding errors, along the last axis."""
        residuals = values @ self.matrix.T - self.bounds
        tolerances = ROUNDING_TOLERANCE * self.compute_term_magnitudes(values)
        residuals = np.where(self.is_linear_equality, np.abs(residuals), residuals)
        columns = [np.where(self.is_strict, residuals < -tolerances, residuals <= tolerances)]
        named_values = self._get_named_values(values) if self.general else {}
        for index, clause in enumerate(self.general, len(self.linear)):
            is_satisfied = clause.constraint.is_satisfied(named_values)
            if clause.constraint.is_equality:  # a relative tolerance is zero if one side is
                tolerance = ROUNDING_TOLERANCE * self.residual_scales[index]
                is_satisfied = is_satisfied | (np.abs(clause.constraint.compute_residual(named_values)) <= tolerance)
            columns.append(is_satisfied[..., None])
        return np.concatenate(columns, axis=-1)

    def count_excess(self, values: Values) -> FloatArray:
        """Return the number of nonzero variables beyond each count clause's limit, along the last axis."""
        return (values != 0).astype(float) @ self.count_masks.T - self.max_counts

    def are_feasible(self, values: Values) -> Mask:
        """Return whether all clauses hold up to rounding errors. The bounds and the steps are not checked."""
        is_feasible = self.check_clauses(values).all(axis=-1)
        return is_feasible & (self.count_excess(values) <= 0).all(axis=-1) if self.counts else is_feasible

    def sum_violations(self, residuals: FloatArray, is_violated: Mask) -> FloatArray:
        """Return the sum of the violated clauses' residuals, each relative to its typical magnitude."""
        magnitudes = np.minimum(np.abs(residuals), _MAX_RELATIVE_RESIDUAL * self.residual_scales) / self.residual_scales
        return np.where(is_violated, magnitudes + ROUNDING_TOLERANCE, 0).sum(axis=-1)

    def compute_violations(self, values: Values) -> FloatArray:
        """Return the total violation of all clauses, which is zero exactly where the values are feasible."""
        violations = self.sum_violations(self.compute_residuals(values), ~self.check_clauses(values))
        return violations + np.maximum(self.count_excess(values), 0).sum(axis=-1)

    def find_violated_clauses(self, values: Values) -> Mask:
        """Return a mask by design and by element of `ordered_clauses`, with an allowance for measured equalities."""
        is_satisfied = self.check_clauses(values)
        if self.is_equality.any() and not is_satisfied.all():
            scales = self.compute_scales(values) * self.is_continuous
            tolerances = _EQUALITY_MEASUREMENT_TOLERANCE * (np.abs(self.compute_jacobian(values)) @ scales[:, :, None])
            for index, clause in enumerate(self.linear):
                if clause.measurement_tolerance is not None:
                    tolerances[:, index] = clause.measurement_tolerance
            is_satisfied |= self.is_equality & (np.abs(self.compute_residuals(values)) <= tolerances[:, :, 0])
        return np.hstack([~is_satisfied, self.count_excess(values) > 0])

    @property
    def ordered_clauses(self) -> list[Clause]:
        """The linear clauses, then the general ones, then the count clauses."""
        return [*self.linear, *self.general, *self.counts]
