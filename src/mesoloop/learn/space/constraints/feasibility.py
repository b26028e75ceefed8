"""Find the first feasible values of a system, or the constraints that conflict."""

import numpy as np

from mesoloop.core.errors import InputError
from mesoloop.learn.space.constraints.enumeration import enumerate_values
from mesoloop.learn.space.constraints.projection import repair_values
from mesoloop.learn.space.constraints.system import ConstraintSystem, Values
from mesoloop.learn.space.variables import FloatArray

_START_COUNT = 32
_SEARCH_ROUND_COUNT = 6
_SEARCH_SAMPLE_COUNT = 4096
_MAX_NODE_COUNT = 20_000  # of branch and bound; unlike a time limit, it is reproducible
_STRICT_OFFSET = 1e-6  # fraction of a clause's range; above the solver's tolerance
_MAX_FILTERED_CONSTRAINTS = 8  # the search for a nonlinear conflict is repeated once for each
_INFEASIBLE_STATUS = 2


def find_feasible_values(system: ConstraintSystem) -> Values:
    """Return some feasible values. Raise `InputError`, which names the conflicting constraints, if none is found."""
    values, is_proven = _search_values(system, only_proofs=False)
    if len(values):
        return values
    texts = list(dict.fromkeys(clause.text for clause in system.clauses))
    for text in texts.copy() if is_proven or len(texts) <= _MAX_FILTERED_CONSTRAINTS else []:
        remaining = [clause for clause in system.clauses if clause.text in texts and clause.text != text]
        if remaining:
            values, is_subset_proven = _search_values(system.select_clauses(remaining), only_proofs=is_proven)
            if is_subset_proven or not (is_proven or len(values)):
                texts.remove(text)
    conflict = system.select_clauses([clause for clause in system.clauses if clause.text in texts])
    ranges = [
        f"{name} fixed at {conflict.fixed[name]!r}" if name in conflict.fixed else f"{name}: {v.describe_values()}"
        for name, v in conflict.variables.items()
    ]
    quoted_texts = " and ".join(f'"{text}"' for text in texts)
    raise InputError(
        f"No design {'satisfies' if is_proven else 'was found that satisfies'} the "
        f"{'constraints' if len(texts) > 1 else 'constraint'} {quoted_texts} ({'; '.join(ranges)}). "
        "Relax a constraint, or widen a range."
    )


def solve_linear_clauses(system: ConstraintSystem, objective: FloatArray) -> tuple[Values, bool]:
    """Minimize `objective` @ values under the linear and count clauses, by mixed-integer linear programming.

    Returns:
        The solution as an array of one row or none, and whether the clauses are proven infeasible.
    """
    from scipy import optimize

    # The unknowns are (value - low) / unit for each variable, then an indicator of each being nonzero.
    variable_count = len(system.names)
    units = np.where(system.steps > 0, system.steps, system.widths)
    rows = system.matrix * units
    bounds = system.bounds - system.matrix @ system.low
    bounds -= _STRICT_OFFSET * system.is_strict * (np.abs(system.matrix) @ system.widths)
    norms = np.abs(rows).max(axis=1, initial=0)
    norms[norms == 0] = 1
    identity = np.diag(units / system.widths)
    constraints = [
        (
            np.hstack([rows / norms[:, None], np.zeros_like(rows)]),
            np.where(system.is_linear_equality, bounds / norms, -np.inf),
            bounds / norms,
        ),
        (np.hstack([np.zeros(system.count_masks.shape), system.count_masks]), -np.inf, system.max_counts),
        (np.hstack([identity, -np.diag(system.high / system.widths)]), -np.inf, -system.low / system.widths),
        (np.hstack([identity, -np.diag(system.low / system.widths)]), -system.low / system.widths, np.inf),
    ]
    upper_bounds = (system.high - system.low) / units
    result = optimize.milp(
        np.append(objective * units, np.zeros(variable_count)),
        integrality=np.append(system.steps > 0, system.count_masks.any(axis=0)),
        bounds=optimize.Bounds(0, np.append(upper_bounds.round(), np.ones(variable_count))),
        constraints=[optimize.LinearConstraint(*constraint) for constraint in constraints if len(constraint[0])],
        options={"node_limit": _MAX_NODE_COUNT, "mip_rel_gap": 0},
    )
    if result.x is None:
        return np.empty((0, variable_count)), result.status == _INFEASIBLE_STATUS
    values = system.low + result.x[:variable_count] * units
    is_zero = system.count_masks.any(axis=0) & (result.x[variable_count:] < 0.5)
    return system.snap_values(np.where(is_zero, 0, values)[None]), False


def _search_values(system: ConstraintSystem, only_proofs: bool) -> tuple[Values, bool]:
    """Return feasible values, by ever costlier methods, and whether it is proven that there is none."""
    rng = np.random.default_rng(0)
    values = repair_values(system, system.sample_ranges(_START_COUNT, rng))
    if (is_feasible := system.are_feasible(values)).any():
        return values[is_feasible], False
    solution, is_proven = solve_linear_clauses(system, np.zeros(len(system.names)))
    if is_proven:
        return solution, True
    if (enumerated := enumerate_values(system)) is not None:
        return enumerated, not len(enumerated)
    values = np.vstack([repair_values(system, solution), values])
    for _ in range(0 if only_proofs else _SEARCH_ROUND_COUNT):
        if system.are_feasible(values).any():
            break
        candidates = np.vstack([values, _recombine_values(system, values, rng)])
        starts = candidates[np.argsort(system.compute_violations(candidates), kind="stable")[: 2 * _START_COUNT]]
        values = np.vstack([starts, repair_values(system, starts)])
    return values[system.are_feasible(values)], False


def _recombine_values(system: ConstraintSystem, parents: Values, rng: np.random.Generator) -> Values:
    """Return copies of `parents` in which a random fraction of the values is resampled or set to a bound."""
    samples = system.sample_ranges(_SEARCH_SAMPLE_COUNT, rng)
    bounds = np.where(rng.random(samples.shape) < 0.5, system.low, system.high)
    samples = np.where(rng.random(samples.shape) < rng.random((len(samples), 1)) ** 2, bounds, samples)
    is_inherited = rng.random(samples.shape) < rng.uniform(-0.5, 1, (len(samples), 1))
    return np.where(is_inherited, parents[rng.integers(len(parents), size=len(samples))], samples)
