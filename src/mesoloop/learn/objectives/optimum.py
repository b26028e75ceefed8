"""Minimization of a posterior's penalty, and the uncertainty of the optimum."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray, Points

_DECIMALS = 5  # of a real variable's range
_CHILD_COUNT = 100  # in each step of a random search
_SEARCH_STEPS = np.geomspace(0.2, 0.001, 14)  # fractions of the ranges
_GRID_POINTS = 2000
_MAX_GRID_POINTS = 5000


def select_optimum(posterior: Posterior, candidates: Points, refine: bool = False) -> Design:
    """Return the candidate with the smallest expected penalty; with `refine`, after a local search from it.

    With constraints on outputs, only the candidates that `FeasibilityModel.select_eligible` accepts are compared.
    """
    space = posterior.space
    if posterior.goal.constraints:
        return space.decode(_search_eligible_points(posterior, candidates, refine))[0]
    point = candidates[[posterior.compute_expected_penalty(candidates).argmin()]]
    if refine and space.continuous:
        point = _minimize_locally(posterior, point)
    return space.decode(_round_points(space, point))[0]


def _round_points(space: Space, points: Points) -> Points:
    """Round the continuous variables, and restore the constraints on them.

    Rounding errors in the linear algebra must not change a design, or its stored confirmations would not apply.
    """
    rounded = points.copy()
    rounded[:, space.continuous] = points[:, space.continuous].round(_DECIMALS)
    return space.project_points(rounded) if space.continuous and space.is_constrained else rounded


def _search_eligible_points(posterior: Posterior, candidates: Points, refine: bool) -> Points:
    """Return the best eligible point. The refinement is a random search, since eligibility is discontinuous."""
    space = posterior.space

    def select_best(points: Points) -> Points:
        eligible = points[posterior.feasibility.select_eligible(points)]
        return eligible[[posterior.compute_expected_penalty(eligible).argmin()]]

    if not refine:
        return select_best(_round_points(space, candidates))
    rng = np.random.default_rng(0)
    # Sampled optima lie on the boundary of the feasible region, where few are eligible.
    best = select_best(_round_points(space, np.vstack([candidates, posterior.sample_candidates(_CHILD_COUNT, rng)])))
    for step in _SEARCH_STEPS:
        children = space.near(best.repeat(_CHILD_COUNT, axis=0), step * np.exp(rng.uniform(-2, 1, _CHILD_COUNT)), rng)
        best = select_best(np.vstack([best, _round_points(space, children)]))
    return best


def _minimize_locally(posterior: Posterior, start: Points) -> Points:
    """Run Nelder-Mead on the continuous columns of `start`."""
    space = posterior.space
    columns = space.continuous

    def build_point(coordinates: FloatArray) -> Points:
        point = start.copy()
        point[0, columns] = coordinates
        return space.project_points(point)

    result = optimize.minimize(
        lambda coordinates: posterior.compute_expected_penalty(build_point(coordinates))[0],
        start[0, columns],
        method="Nelder-Mead",
        bounds=[(0, 1)] * len(columns),
        options={"xatol": 10.0**-_DECIMALS, "fatol": np.inf, "maxfev": 1000},
    )
    return build_point(result.x)


def search_adaptive_grid(posterior: Posterior) -> Design:
    """Minimize the median penalty on successively finer grids over the numeric variables, as in the Pluronic paper."""
    space = posterior.space
    columns = [space.spans[name].start for name in space.numeric_variables]
    level_count = max(2, int(_GRID_POINTS ** (1 / max(len(columns), 1))))
    lattice = itertools.product(np.linspace(-1, 1, level_count), repeat=len(columns))
    rows = list(itertools.islice(lattice, _MAX_GRID_POINTS))
    offsets = np.zeros((len(rows), space.columns))
    offsets[:, columns] = rows
    starts = space.project_points(posterior.evaluated_points)
    best = starts[[posterior.compute_median_penalty(starts).argmin()]]
    half_width = 1.0
    while half_width > 2 * 10.0**-_DECIMALS:
        grid = space.project_points(np.vstack([best, best + half_width * offsets]))
        best = grid[[posterior.compute_median_penalty(grid).argmin()]]
        half_width /= 2
    return select_optimum(posterior, best, refine=bool(posterior.goal.constraints))


def compute_errors(space: Space, design: Design, optima: Sequence[Design]) -> dict[str, float]:
    """Return the root-mean-square distance of the sampled `optima` from `design`, by numeric variable."""
    errors = {}
    for name, variable in space.numeric_variables.items():
        error = float(np.sqrt(np.mean([(optimum[name] - design[name]) ** 2 for optimum in optima])))
        # At a vertex of the constraints, only the tolerance of the projection separates the optima.
        is_resolved = not space.is_constrained or error > 10.0**-_DECIMALS * (variable.high - variable.low)
        errors[name] = error if is_resolved else 0.0
    return errors


def compute_intervals(space: Space, design: Design, optima: Sequence[Design]) -> dict[str, tuple[float, float]]:
    """Return the central 95% interval of the sampled `optima` by numeric variable, extended to include `design`."""
    intervals = {}
    for name in space.numeric_variables:
        low, high = np.quantile([optimum[name] for optimum in optima], [0.025, 0.975]).tolist()
        intervals[name] = min(low, design[name]), max(high, design[name])
    return intervals
