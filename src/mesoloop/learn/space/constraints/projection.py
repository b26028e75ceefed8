"""Move values to nearby feasible ones. These are local methods, so the caller checks the result."""

import numpy as np

from mesoloop.learn.space.constraints.system import ROUNDING_TOLERANCE, ConstraintSystem, Mask, Values
from mesoloop.learn.space.variables import FloatArray

_MAX_NEWTON_STEPS = 40
_MAX_STEPS_WITHOUT_PROGRESS = 5
_PROGRESS_RATIO = 0.9  # of the violation to its lowest value so far
_MAX_LATTICE_MOVES = 30
_MAX_CELLS_PER_CHUNK = 2_000_000
_REGULARIZATION = 1e-10
_STALL_THRESHOLD = 1e-14  # displacement, as a fraction of a range
_INTERIOR_OFFSET = 1e-9  # fraction of a range by which a nonlinear or strict inequality is overshot
_BISECTION_STEPS = 12


def repair_values(system: ConstraintSystem, targets: Values, is_frozen: Mask | bool = False) -> Values:
    """Return values near `targets` that are on the steps and, unless the search fails, feasible.

    The continuous relaxation is solved first, then the excess variables of count clauses are set to zero, and then
    the variables with steps are rounded. Choices, and values where `is_frozen` is true, do not change.
    """
    is_frozen = np.broadcast_to(is_frozen | system.is_choice | system.is_fixed, targets.shape)
    cells_per_row = len(system.names) * (len(system.names) + len(system.clauses))
    chunk_size = max(_MAX_CELLS_PER_CHUNK // cells_per_row, 1)
    if len(targets) > chunk_size:
        chunks = [slice(start, start + chunk_size) for start in range(0, len(targets), chunk_size)]
        return np.vstack([repair_values(system, targets[chunk], is_frozen[chunk]) for chunk in chunks])

    relaxed = _solve_relaxation(system, np.clip(targets, system.low, system.high), is_frozen)
    if system.counts:
        is_dropped = _select_dropped_variables(system, relaxed, targets, is_frozen)
        is_frozen = is_frozen | is_dropped
        relaxed = _solve_relaxation(system, np.where(is_dropped, 0, relaxed), is_frozen)
    if not system.is_lattice.any():
        return relaxed
    values = _solve_relaxation(system, system.snap_values(relaxed), is_frozen | system.is_lattice)
    values = _descend_lattice(system, values, relaxed, is_frozen)
    return _solve_relaxation(system, values, is_frozen | system.is_lattice)


def approach_targets(system: ConstraintSystem, starts: Values, targets: Values) -> Values:
    """Return feasible values on the way from the feasible `starts` to `targets`, by bisection."""
    targets = np.where(system.is_choice, starts, targets)
    values = starts
    for _ in range(_BISECTION_STEPS):
        midpoints = system.snap_values((values + targets) / 2)
        is_feasible = system.are_feasible(midpoints)[:, None]
        values = np.where(is_feasible, midpoints, values)
        targets = np.where(is_feasible, targets, midpoints)
    return values


def _solve_relaxation(system: ConstraintSystem, values: Values, is_frozen: Mask) -> Values:
    """Take minimum-norm Newton steps onto the violated clauses, ignoring the steps and the count clauses.

    A clause that was violated stays active, and a variable that reached a bound stays there, until the iteration
    stalls. For one linear clause, this is Michelot's exact projection.
    """
    values = values.copy()
    is_active = np.zeros((len(values), len(system.is_equality)), bool)
    is_clamped = is_frozen.copy()
    rows = np.flatnonzero(~is_frozen.all(axis=1))
    lowest_violations = np.full(len(values), np.inf)
    last_progress_steps = np.zeros(len(values))
    for step_index in range(_MAX_NEWTON_STEPS):
        is_violated = ~system.check_clauses(values[rows])
        is_unfinished = is_violated.any(axis=1)
        is_unfinished &= step_index - last_progress_steps[rows] <= _MAX_STEPS_WITHOUT_PROGRESS
        rows, is_violated = rows[is_unfinished], is_violated[is_unfinished]
        if not len(rows):
            break
        current = values[rows]
        residuals = system.compute_residuals(current)
        violations = system.sum_violations(residuals, is_violated)
        last_progress_steps[rows[violations < _PROGRESS_RATIO * lowest_violations[rows]]] = step_index
        lowest_violations[rows] = np.minimum(lowest_violations[rows], violations)

        was_reset = ~is_active[rows].any(axis=1)
        is_active[rows] |= is_violated | system.is_equality
        scales = system.compute_scales(current)
        moved = current + _compute_newton_step(system, current, residuals, scales * ~is_clamped[rows], is_active[rows])
        values[rows] = np.clip(moved, system.low, system.high)
        is_newly_clamped = values[rows] != moved
        is_clamped[rows] |= is_newly_clamped
        is_stalled = ((np.abs(values[rows] - current) <= _STALL_THRESHOLD * scales) & ~is_newly_clamped).all(axis=1)
        is_active[rows[is_stalled]] = False
        is_clamped[rows[is_stalled]] = is_frozen[rows[is_stalled]]
        rows = rows[~(is_stalled & was_reset)]
    return values


def _compute_newton_step(
    system: ConstraintSystem, values: Values, residuals: FloatArray, scales: Values, is_active: Mask
) -> Values:
    """Return the shortest displacement, in units of `scales`, that zeroes the linearized active residuals."""
    jacobian = system.compute_jacobian(values) * scales[:, None]
    norms = np.linalg.norm(jacobian, axis=2)
    # Aiming just inside makes an inequality hold in the user's own floating-point arithmetic too.
    offsets = _INTERIOR_OFFSET * norms
    offsets[:, : len(system.linear)] = system.compute_term_magnitudes(values) * np.where(
        system.is_strict, _INTERIOR_OFFSET, 0.1 * ROUNDING_TOLERANCE
    )
    residuals = residuals + offsets * ~system.is_equality
    is_used = is_active & (norms > 0) & np.isfinite(norms) & np.isfinite(residuals)
    weights = is_used / np.where(is_used, norms, 1)
    normals = jacobian * weights[:, :, None]
    multipliers = (np.where(is_used, residuals, 0) * weights)[:, :, None]
    if normals.shape[1] > 1:
        gram = normals @ normals.swapaxes(1, 2) + _REGULARIZATION * np.eye(normals.shape[1])
        multipliers = np.linalg.solve(gram, multipliers)
        multipliers += _REGULARIZATION * np.linalg.solve(gram, multipliers)  # removes the bias of the regularization
    step = -(normals * multipliers).sum(axis=1)
    return scales * step / np.maximum(np.abs(step).max(axis=1, keepdims=True), 1)


def _select_dropped_variables(system: ConstraintSystem, relaxed: Values, targets: Values, is_frozen: Mask) -> Mask:
    """Return the smallest variables of each count clause beyond its limit, among those that can be zero."""
    can_be_zero = ~is_frozen & (system.low <= 0) & (system.high >= 0)
    sizes = (np.abs(relaxed) + ROUNDING_TOLERANCE * np.abs(targets)) / system.widths
    priorities = np.where(can_be_zero | (relaxed == 0), sizes, np.inf)
    is_dropped = np.zeros(relaxed.shape, bool)
    for mask, max_count in zip(system.count_masks, system.max_counts, strict=True):
        order = np.argsort(np.where(mask & ~is_dropped, -priorities, np.inf), axis=1, kind="stable")
        is_dropped |= mask & can_be_zero & (order.argsort(axis=1) >= max_count)
    return is_dropped


def _descend_lattice(system: ConstraintSystem, values: Values, relaxed: Values, is_frozen: Mask) -> Values:
    """Move one variable by one step at a time while the violation falls. Ties go to the move nearest `relaxed`."""
    columns = np.tile(np.flatnonzero(system.is_lattice), 2)
    moves = np.diag(system.steps)[columns] * np.repeat([1, -1], len(columns) // 2)[:, None]
    values = values.copy()
    violations = system.compute_violations(values)
    rows = np.flatnonzero(violations > 0)
    for _ in range(_MAX_LATTICE_MOVES):
        if not len(rows):
            break
        candidates = np.clip(values[rows, None] + moves, system.low, system.high)
        candidate_violations = np.where(is_frozen[rows][:, columns], np.inf, system.compute_violations(candidates))
        lowest = candidate_violations.min(axis=1)
        is_tied = candidate_violations <= lowest[:, None] * (1 + 1e-9)
        step_offsets = ((values[rows] - relaxed[rows]) @ moves.T) / np.square(system.steps[columns])
        selected = candidates[np.arange(len(rows)), np.where(is_tied, step_offsets, np.inf).argmin(axis=1)]
        is_improved = lowest < violations[rows] * (1 - 1e-9)
        values[rows[is_improved]] = system.snap_values(selected[is_improved])
        violations[rows] = lowest
        rows = rows[is_improved & (lowest > 0)]
    return values
