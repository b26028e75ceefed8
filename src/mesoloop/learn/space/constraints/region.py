"""The feasible region of a group of variables that constraints connect."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mesoloop.learn.space.constraints.clauses import Clause
from mesoloop.learn.space.constraints.enumeration import enumerate_values
from mesoloop.learn.space.constraints.feasibility import find_feasible_values, solve_linear_clauses
from mesoloop.learn.space.constraints.projection import approach_targets, repair_values
from mesoloop.learn.space.constraints.sampling import ChainSampler
from mesoloop.learn.space.constraints.system import ConstraintSystem, Values
from mesoloop.learn.space.variables import Points, Real

type Design = dict[str, Any]

_POPULATION_SIZE = 512
_ACCEPTANCE_SAMPLE_COUNT = 4096
_MIN_ACCEPTANCE = 0.02  # of rejection sampling; below it, Markov chains are faster
_BURN_IN_STAGE_COUNT = 5
_JITTER = 0.1  # standard deviations of the population
_EXTREME_START_COUNT = 16
_EXTREME_ROUND_COUNT = 4
_ROUNDING_DIGITS = range(4, 13)  # significant digits of a variable's range
_ROUNDING_CANDIDATE_COUNT = 128


class FeasibleRegion:
    """Samples, enumerates and projects onto the feasible values of a `ConstraintSystem`.

    All cached results come from fixed seeds, so a method's result depends only on its arguments.

    Args:
        system: The variables and their clauses.
        spans: The columns of each variable in a point.
    """

    def __init__(self, system: ConstraintSystem, spans: Mapping[str, slice]) -> None:
        self.system = system
        self._spans = spans
        self._known_values: Values | None = None
        self._ranges: dict[str, tuple[float, float]] = {}

    def read_points(self, points: Points) -> Values:
        """Return the values of the region's variables at `points`."""
        columns = []
        for name, variable in self.system.variables.items():
            block = points[:, self._spans[name]]
            columns.append(variable.decode_array(block) if isinstance(variable, Real) else block.argmax(axis=1))
        return np.column_stack(columns).astype(float)

    def write_points(self, points: Points, values: Values) -> None:
        """Set the region's columns of `points` to `values`."""
        for (name, variable), column in zip(self.system.variables.items(), values.T, strict=True):
            is_numeric = isinstance(variable, Real)
            block = variable.encode(column) if is_numeric else column[:, None] == np.arange(variable.columns)
            points[:, self._spans[name]] = block

    def require_feasible(self) -> Values:
        """Return some feasible values. Raise `InputError` if the constraints conflict."""
        if self._known_values is None:
            self._known_values = find_feasible_values(self.system)
        return self._known_values

    @cached_property
    def enumerated_values(self) -> Values | None:
        """All feasible values, or None if there are too many."""
        return enumerate_values(self.system)

    @cached_property
    def _accepted_values(self) -> Values:
        """The feasible part of a sample of the ranges."""
        values = self.system.sample_ranges(_ACCEPTANCE_SAMPLE_COUNT, np.random.default_rng(0))
        return values[self.system.are_feasible(values)]

    @property
    def _acceptance(self) -> float:
        return len(self._accepted_values) / _ACCEPTANCE_SAMPLE_COUNT

    @cached_property
    def _sampler(self) -> ChainSampler:
        return ChainSampler(self.system)

    @cached_property
    def population(self) -> Values:
        """Feasible values that are spread over the region."""
        system = self.system
        rng = np.random.default_rng(0)
        if self._acceptance >= _MIN_ACCEPTANCE or self.enumerated_values is not None:
            return self.sample_values(_POPULATION_SIZE, rng)
        repaired = repair_values(system, system.sample_ranges(_POPULATION_SIZE, rng))
        starts = np.vstack([self._accepted_values, repaired[system.are_feasible(repaired)], self.require_feasible()])
        values = starts[np.arange(_POPULATION_SIZE) % len(starts)]
        for _ in range(_BURN_IN_STAGE_COUNT):
            values = self._sampler.advance_chains(values, values, 4 + len(system.names), rng)
        return values

    def sample_values(self, count: int, rng: np.random.Generator) -> Values:
        """Return `count` random feasible values: by rejection, from the enumeration, or from Markov chains."""
        system = self.system
        if self._acceptance >= _MIN_ACCEPTANCE:
            values = self._accepted_values[:0]
            while len(values) < count:
                samples = system.sample_ranges(int(1.1 * (count - len(values) + 4) / self._acceptance), rng)
                values = np.vstack([values, samples[system.are_feasible(samples)]])
            return values[:count]
        if (enumerated := self.enumerated_values) is not None:
            weights = 1 / enumerated[:, system.log_spans > 0].prod(axis=1)
            return enumerated[rng.choice(len(enumerated), count, p=weights / weights.sum())]
        starts = self.population[rng.permutation(max(count, _POPULATION_SIZE))[:count] % _POPULATION_SIZE]
        values = self._sampler.advance_chains(starts, self.population, 4 + len(system.names) // 4, rng)
        is_stuck = (values == starts).all(axis=1)
        if system.general and is_stuck.any():  # straight moves leave a thin curved region
            deviations = _JITTER * self.population.std(axis=0) * system.is_continuous * (starts[is_stuck] != 0)
            values[is_stuck] = self.project_values(rng.normal(starts[is_stuck], deviations))
        return values

    def project_values(self, targets: Values) -> Values:
        """Return feasible values near `targets`. If the local search fails, start from the nearest known ones."""
        system = self.system
        values = repair_values(system, targets)
        failed_rows = np.flatnonzero(~system.are_feasible(values))
        if len(failed_rows):
            nearest = [system.compute_distances(self.population, target).argmin() for target in targets[failed_rows]]
            values[failed_rows] = approach_targets(system, self.population[nearest], values[failed_rows])
        return values

    def restrict_points(self, points: Points) -> None:
        """Project the infeasible rows of `points` onto the region, in place."""
        values = self.read_points(points)
        rows = np.flatnonzero(~self.system.are_feasible(values))
        if len(rows):
            projected = points[rows]
            self.write_points(projected, self.project_values(values[rows]))
            points[rows] = projected

    def project_design(self, design: Design) -> Design:
        """Return a feasible design near `design`."""
        return design | self.system.convert_values(self.project_values(self.system.convert_design(design))[0])

    def find_violation(self, design: Design) -> str | None:
        """Return a clause that names the first constraint that `design` violates, or None."""
        (is_violated,) = self.system.find_violated_clauses(self.system.convert_design(design))
        if not is_violated.any():
            return None
        return f'the constraint "{self.system.ordered_clauses[is_violated.argmax()].text}" does not hold'

    def restore_equalities(self, design: Design, changes: Design) -> Design:
        """Return `design`, made feasible by the variables outside `changes` if the region has an equality."""
        system = self.system
        if not system.is_equality.any() or changes.keys().isdisjoint(system.names):
            return design
        values = system.convert_design(design)
        if system.are_feasible(values).all():
            return design
        values = repair_values(system, values, np.isin(system.names, list(changes)))
        return design | system.convert_values(values[0]) | changes if system.are_feasible(values).all() else design

    def list_extreme_designs(self, center: Design) -> list[Design]:
        """Return a feasible design near the feasible `center` for each variable and each of its extremes."""
        system = self.system
        targets = [
            system.convert_design(center | {name: value})
            for name, variable in system.variables.items()
            for value in variable.select_levels(2)
        ]
        starts = system.convert_design(center).repeat(len(targets), axis=0)
        values = self._push_values(starts, np.clip(np.vstack(targets), system.low, system.high))
        return [center | system.convert_values(row) for row in values]

    @cached_property
    def extents(self) -> dict[str, float]:
        """The fraction of each numeric variable's encoded range that the region spans."""
        return {
            name: float(np.ptp(variable.encode(column)))
            for (name, variable), column in zip(self.system.variables.items(), self.population.T, strict=True)
            if isinstance(variable, Real)
        }

    def _push_values(self, starts: Values, targets: Values) -> Values:
        """Return feasible values near `starts` that take, or approach, the entries of `targets` that differ."""
        system = self.system
        is_pushed = targets != starts
        values = repair_values(system, targets, is_pushed)
        rows = np.flatnonzero(~system.are_feasible(values))
        values[rows] = starts[rows]
        for _ in range(_EXTREME_ROUND_COUNT if len(rows) else 0):
            repaired = repair_values(system, np.where(is_pushed[rows], targets[rows], values[rows]))
            values[rows] = np.where(system.are_feasible(repaired)[:, None], repaired, values[rows])
        return values

    def compute_range(self, name: str) -> tuple[float, float]:
        """Return the lowest and highest feasible value of `name`. With nonlinear clauses, it is a local search's."""
        if name not in self._ranges:
            self._ranges[name] = self._search_range(name)
        return self._ranges[name]

    def _search_range(self, name: str) -> tuple[float, float]:
        system = self.system
        column = system.names.index(name)
        if (enumerated := self.enumerated_values) is not None:
            return enumerated[:, column].min().item(), enumerated[:, column].max().item()
        is_target = np.array(system.names) == name
        extremes = [self.require_feasible()]
        for sign, bound in (1, system.low[column]), (-1, system.high[column]):
            if system.general:
                starts = self.population[np.argsort(sign * self.population[:, column])[:_EXTREME_START_COUNT]]
                extremes += [starts, self._push_values(starts, np.where(is_target, bound, starts))]
            else:
                objective = sign * is_target / system.widths
                extremes.append(solve_linear_clauses(system, objective)[0])
        values = np.vstack(extremes)[:, column]
        return values.min().item(), values.max().item()

    def round_design(self, design: Design) -> Design:
        """Round the region's variables to 1e-4 of their ranges, or as much finer as keeps `design` feasible."""
        system = self.system
        values = system.convert_design(design)
        offsets = np.random.default_rng(0).random((_ROUNDING_CANDIDATE_COUNT, len(system.names)))
        offsets[0] = 0.5  # to the nearest; the other candidates round up or down at random
        is_rounded = system.is_continuous & (values != system.low) & (values != system.high)
        for digit_count in _ROUNDING_DIGITS:
            factors = 10.0 ** count_decimals(np.where(system.log_spans > 0, values, system.widths), digit_count)
            rounded = np.clip(np.floor(values * factors + offsets) / factors, system.low, system.high)
            candidates = np.where(is_rounded, rounded, values)
            candidates = candidates[~system.find_violated_clauses(candidates).any(axis=1)]
            if len(candidates):
                return design | system.convert_values(candidates[system.compute_violations(candidates).argmin()])
        return design


def count_decimals(scales: Any, digit_count: int = _ROUNDING_DIGITS[0]) -> Any:
    """Return the number of decimals that resolves 10 ** -digit_count of each of `scales`."""
    return digit_count - np.floor(np.log10(scales))


def build_regions(
    variables: Mapping[str, Any],
    spans: Mapping[str, slice],
    clauses: Sequence[Clause],
    fixed: Mapping[str, Any],
    reusable: Sequence[FeasibleRegion],
) -> list[FeasibleRegion]:
    """Return a region for each group of clauses that share variables. An equal one of `reusable` keeps its caches."""
    groups: list[frozenset[str]] = []
    for clause in clauses:
        merged = clause.names.union(*(group for group in groups if group & clause.names))
        groups = [group for group in groups if not group & merged] + [merged]
    regions = []
    for group in groups:
        group_clauses = [clause for clause in clauses if clause.names <= group]
        group_fixed = {name: value for name, value in fixed.items() if name in group}
        matches = (old for old in reusable if old.system.clauses == group_clauses and old.system.fixed == group_fixed)
        regions.append(
            next(matches, None) or FeasibleRegion(ConstraintSystem(variables, group_clauses, group_fixed), spans)
        )
    return regions
