"""Design spaces. Surrogates and strategies work on points: designs encoded as rows of numbers."""

import contextlib
import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mesoloop.core.display import render_html_table
from mesoloop.core.errors import InputError, resolve_name
from mesoloop.core.expressions import Constraint
from mesoloop.core.settings import resolve_keys
from mesoloop.learn.space.constraints.clauses import Clause, split_constraint
from mesoloop.learn.space.constraints.region import FeasibleRegion, build_regions, count_decimals
from mesoloop.learn.space.inference import infer_variable
from mesoloop.learn.space.mixture import Mixture
from mesoloop.learn.space.sequence import Sequence
from mesoloop.learn.space.variables import Choice, Fidelity, FloatArray, Integer, Points, Real

type Design = dict[str, Any]
Variable = Real | Choice | Sequence
MAX_VARIABLES = 100
MAX_ENUMERATED_DESIGNS = 200_000  # designs; a larger space is sampled and never enumerated
MAX_CONSTRAINTS = 200
# Equalities can leave few designs in a space that cannot be enumerated, so sampling stops when it finds few new ones.
_MAX_LOW_YIELD_ROUNDS = 4
_MIN_RETRY_COUNT = 100


class Space(Mapping[str, Variable]):
    """A design space: a read-only mapping from names to variables.

    A design is a dict with a value for each variable. `among` and `of_pool` restrict a space to a finite pool of
    designs, `adding_up` to a mixture, `with_constraints` to inequalities, and `with_fixed` to given values of some
    variables. Strategies work on points, which are designs encoded as rows of numbers.

    Args:
        **variables: A `Real`, `Integer`, `Choice`, `Sequence` or `Fidelity` for each name.

    Raises:
        InputError: If there are no variables or more than 100, or an argument is not a variable.

    Example:
        >>> space = Space(chains=Integer(10, 100), arms=Choice([2, 3, 5]))
        >>> space.size
        273
        >>> space.decode(space.encode([{"chains": 40, "arms": 3}]))
        [{'chains': 40, 'arms': 3}]
    """

    def __init__(self, /, **variables: Variable) -> None:
        if not 0 < len(variables) <= MAX_VARIABLES:
            raise InputError(f"A space needs from 1 to {MAX_VARIABLES} variables, not {len(variables)}.")
        self._variables = variables
        self.spans: dict[str, slice] = {}  # the columns of each variable in a point
        self.columns = 0
        for name, variable in variables.items():
            if not isinstance(variable, Variable):
                raise InputError(
                    f"The variable '{name}' must be a Real, Integer, Choice or Sequence, not {variable!r}."
                )
            self.spans[name] = slice(self.columns, self.columns + variable.columns)
            self.columns += variable.columns
        fidelity_names = [name for name, variable in variables.items() if isinstance(variable, Fidelity)]
        if len(fidelity_names) > 1:
            raise InputError(f"A space can have one fidelity variable, not {' and '.join(fidelity_names)}.")
        self.fidelity = fidelity_names[0] if fidelity_names else None  # the variable's name
        self.fixed: Design = {}
        self.pool: Points | None = None
        self.mixtures: tuple[Mixture, ...] = ()
        self.constraints: tuple[Constraint, ...] = ()
        self.regions: list[FeasibleRegion] = []  # one for each group of variables that constraints connect
        self._clauses: list[Clause] = []
        self._unfixed_space: Space | None = None
        self._pool_designs: dict[bytes, Design] = {}  # the original values, since decoding may round

    @classmethod
    def of_pool(cls, designs: Iterable[Design]) -> Space:
        """Return the space of exactly `designs`, with each variable inferred from its values.

        Numbers give an `Integer` or a `Real`, and strings a `Choice`. More than 20 distinct alphanumeric strings give a
        `Sequence` if the variable's name contains "seq" or "peptide", if they are peptides or have a small alphabet, or
        if they are too many for a `Choice`. To set the types yourself, use `among`.

        Args:
            designs: The candidate designs, all with the same keys.

        Raises:
            InputError: If `designs` is empty, or no variable can hold the values of a key.

        Example:
            >>> Space.of_pool([{"n": 2, "solvent": "water"}, {"n": 5, "solvent": "ethanol"}])
            Space(n=Integer(low=2, high=5, log=False), solvent=Choice(['water', 'ethanol'])).among(<2 designs>)
        """
        rows = list(designs)
        if not rows:
            raise InputError("A pool needs at least one design.")
        variables = {}
        for name in rows[0]:
            try:
                variables[name] = infer_variable(name, [row.get(name) for row in rows])
            except InputError as error:
                raise InputError(f"The pool's '{name}': {error}") from error
        return cls(**variables).among(rows)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Space:
        """Build a space from the result of `describe`."""
        return cls(**{name: _build_variable(**fields) for name, fields in description.items()})

    def among(self, designs: Iterable[Design]) -> Self:
        """Return a copy of the space that is restricted to a pool of designs.

        Args:
            designs: The candidate designs. Those outside the ranges or the constraints are dropped. A design that
                omits the fidelity variable exists at each of its levels.

        Raises:
            InputError: If no design remains.

        Example:
            >>> Space(x=Real(0, 1)).among([{"x": 0.2}, {"x": 0.7}, {"x": 5.0}]).size
            2
        """
        if name := self.fidelity:
            levels = [{name: level} for level in self[name].select_levels(1)]
            designs = [level | design for design in designs for level in levels]
        members = [design for design in designs if self.contains(design)]
        if not members:
            raise InputError("No design of the pool lies within the variables' ranges.")
        points = self.encode(members)
        keys = make_point_keys(points)
        is_reversible = any(variable.reversible for variable in self.sequences.values())
        if not self.is_constrained and not self.fixed and len(set(keys)) == self.size and not is_reversible:
            return self
        restricted = copy.copy(self)
        restricted._pool_designs = dict(zip(keys, members, strict=True))
        restricted.pool = remove_duplicates(points)
        return restricted._apply_restrictions()

    def adding_up(self, parts: Iterable[str], total: float, max_parts: int | None = None) -> Self:
        """Return a copy of the space with one more mixture constraint: the sum of `parts` is `total`.

        Args:
            parts: The names of two or more `Real` or `Integer` variables without `log`.
            total: Their sum, in their unit.
            max_parts: The maximum number of parts that are not zero.

        Raises:
            InputError: If `parts` are not such variables, or no design satisfies all constraints.

        Example:
            >>> blend = Space(oil=Real(0, 100), water=Real(0, 100)).adding_up(["oil", "water"], 100)
            >>> blend.is_feasible({"oil": 30, "water": 70})
            True
        """
        names = [resolve_name("part of the mixture", name, self) for name in parts]
        mixture = Mixture.from_variables({name: self[name] for name in names}, self.spans, total, max_parts)
        constrained = copy.copy(self)
        constrained.mixtures = (*self.mixtures, mixture)
        constrained._clauses = self._clauses + mixture.list_clauses()
        return constrained._apply_restrictions()

    def with_constraints(self, constraints: str | Iterable[str]) -> Self:
        """Return a copy of the space in which every design also satisfies `constraints`.

        Args:
            constraints: Inequalities or equalities of the variables, which need not be linear.

        Raises:
            InputError: If a constraint has invalid syntax or an unknown name, or no design satisfies them all.

        Example:
            >>> Space(a=Integer(0, 10), b=Integer(0, 10)).with_constraints(["a + b <= 3", "a * b >= 2"]).size
            2
        """
        variables = {name: variable for name, variable in self.items() if not isinstance(variable, Sequence)}
        constrained = copy.copy(self)
        for text in _list_constraint_texts(constraints):
            constraint = Constraint(text, self)
            if sequence_names := constraint.names & self.sequences.keys():
                raise InputError(
                    f'In the constraint "{constraint.text}": {min(sequence_names)} is a sequence. '
                    "Restrict it with its length and counts."
                )
            if constraint not in constrained.constraints:
                constrained.constraints = (*constrained.constraints, constraint)
                constrained._clauses = constrained._clauses + split_constraint(constraint, variables)
        return self if constrained.constraints == self.constraints else constrained._apply_restrictions()

    def absorb_constraints(
        self, constraints: str | Iterable[str], outputs: Collection[str] = ()
    ) -> tuple[Self, list[str]]:
        """Return the space with those `constraints` that use only its variables, and the other constraints.

        `outputs` are the known output names. A constraint that cannot be parsed with them is among the others.
        """
        texts = _list_constraint_texts(constraints)
        own_texts = []
        for text in texts:
            with contextlib.suppress(InputError):
                if Constraint(text, [*self, *outputs]).names <= self.keys():
                    own_texts.append(text)
        return self.with_constraints(own_texts), [text for text in texts if text not in own_texts]

    def with_fixed(self, values: Mapping[str, Any]) -> Self:
        """Return the subspace in which some variables have fixed values. Its points have the same columns.

        Args:
            values: The value of each fixed variable.

        Raises:
            InputError: If a name is unknown, a value is outside its range, or no feasible design has these values.

        Example:
            >>> Space(n=Integer(1, 5), batch=Choice(["old", "new"])).with_fixed({"batch": "new"}).size
            5
        """
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise InputError(f'The fixed variables must be a dict, such as {{"batch": "new"}}, not {values!r}.')
        fixed = dict(self.fixed)
        for name, value in resolve_keys(values, self, "fixed variable").items():
            variable = self[name]
            value = value.item() if isinstance(value, np.generic) else value
            if isinstance(variable, Choice) and isinstance(value, str) and value not in variable:
                options = {str(option): option for option in variable.values}
                with contextlib.suppress(InputError):
                    value = options[resolve_name(name, value, options)]
            if variable.find_violation(value) or value not in variable:
                raise InputError(f"Cannot fix {name} at {value!r}: its values are {variable.describe_values()}.")
            is_continuous = variable.size == math.inf
            fixed[name] = float(value) if is_continuous else variable.decode(variable.encode([value]))[0]
        if fixed == self.fixed:
            return self
        subspace = copy.copy(self)
        subspace.fixed = fixed
        subspace._unfixed_space = self.without_fixed()
        return subspace._apply_restrictions()

    def without_fixed(self) -> Space:
        """Return the space as it was before `with_fixed`."""
        return self._unfixed_space or self

    def _apply_restrictions(self) -> Self:
        """Update a new copy's regions and pool for its constraints and fixed values, and check that it has a design."""
        for cached_name in "size", "enumerated_points", "_center":
            vars(self).pop(cached_name, None)
        self.regions = build_regions(self, self.spans, self._clauses, self.fixed, reusable=self.regions)
        if self.pool is None:
            for region in self.regions:
                region.require_feasible()
            return self
        self.pool = self.pool[self.are_feasible(self.pool)]
        if not len(self.pool):
            texts = [*self._describe_constraints(), *(f"{name} = {value!r}" for name, value in self.fixed.items())]
            raise InputError(f"No design of the pool has {' and '.join(texts)}.")
        return self

    def _describe_constraints(self) -> list[str]:
        return list(dict.fromkeys(clause.text for clause in self._clauses))

    def with_target_fidelity(self) -> Self:
        """Return the subspace at the last fidelity level, which answers are for, unless a level is already fixed."""
        if not self.fidelity or self.fidelity in self.fixed:
            return self
        return self.with_fixed({self.fidelity: self[self.fidelity].select_levels(1)[-1]})

    def get_role(self, name: str) -> Literal["design", "fixed", "fidelity"]:
        """Return whether a search optimizes the variable `name`, holds it fixed, or chooses it by cost."""
        if name in self.fixed:
            return "fixed"
        return "fidelity" if name == self.fidelity else "design"

    def get_costs(self, points: Points) -> FloatArray:
        """Return the cost of each point's fidelity level, or 1 without a fidelity variable."""
        for name, variable in self.items():
            if isinstance(variable, Fidelity):
                return points[:, self.spans[name]] @ np.array(variable.costs)
        return np.ones(len(points))

    def assign_values(self, points: Points, values: Mapping[str, Any]) -> Points:
        """Return a copy of `points` in which the variables in `values` have those values."""
        assigned = points.copy()
        for name, value in values.items():
            assigned[:, self.spans[name]] = self[name].encode([value])
        return assigned

    @property
    def is_constrained(self) -> bool:
        """Whether the space has a mixture or a constraint."""
        return bool(self.regions)

    def _have_fixed_values(self, points: Points) -> NDArray[np.bool]:
        return np.abs(self.assign_values(points, self.fixed) - points).max(axis=1) < 1e-11

    def are_feasible(self, points: Points) -> NDArray[np.bool]:
        """Return whether each point has the fixed values and satisfies the constraints. The pool is ignored."""
        is_feasible = self._have_fixed_values(points)
        for region in self.regions:
            is_feasible &= ~region.system.find_violated_clauses(region.read_points(points)).any(axis=1)
        return is_feasible

    def find_violation(self, design: Design) -> str | None:
        """Return a clause that names the first mixture or constraint that `design` violates, or None.

        >>> Space(a=Real(0, 100), b=Real(0, 100)).adding_up("ab", 100).find_violation({"a": 60, "b": 42})
        "a + b is 102, but the mixture's total is 100"
        """
        restrictions: list[Mixture | FeasibleRegion] = [*self.mixtures, *self.regions]
        return next(filter(None, (restriction.find_violation(design) for restriction in restrictions)), None)

    def rebalance_points(self, points: Points, is_fixed: NDArray[np.bool]) -> Points:
        """Scale the parts of each mixture, except where the mask `is_fixed` is true, to restore its total."""
        for mixture in self.mixtures:
            points = mixture.rebalance_points(points, is_fixed)
        return points

    def list_extreme_designs(self) -> list[Design]:
        """Return the center, and unless the space is a pool, a feasible design near it at each variable's extremes."""
        center = self.center
        if self.pool is not None:
            return [center]
        designs = [center]
        for name, variable in self.items():
            if name not in self.fixed and not self._find_region(name):
                designs += [center | {name: value} for value in variable.select_levels(2)]
        return designs + [design for region in self.regions for design in region.list_extreme_designs(center)]

    def round_design(self, design: Design) -> Design:
        """Return `design` with each real value rounded to about 1e-4 of its range, as far as the constraints allow.

        >>> Space(a=Real(0, 100), b=Real(0, 100)).adding_up("ab", 100).round_design({"a": 100 / 3, "b": 200 / 3})
        {'a': 33.33, 'b': 66.67}
        """
        rounded = dict(design)
        for name, variable in self.numeric_variables.items():
            if self.spans[name].start in self.continuous and not self._find_region(name):
                scale = design[name] if variable.log else variable.high - variable.low
                rounded[name] = float(variable.snap_values(round(design[name], int(count_decimals(scale)))))
        for region in self.regions if self.pool is None else ():
            rounded = region.round_design(rounded)
        return rounded

    def _find_region(self, name: str) -> FeasibleRegion | None:
        return next((region for region in self.regions if name in region.system.variables), None)

    def __getitem__(self, name: str) -> Variable:
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        text = f"Space({', '.join(f'{name}={variable}' for name, variable in self.items())})"
        for mixture in self.mixtures:
            max_parts = f", max_parts={mixture.max_parts}" if mixture.max_parts else ""
            text += f".adding_up({mixture.parts}, {mixture.total:g}{max_parts})"
        if self.constraints:
            text += f".with_constraints({[constraint.text for constraint in self.constraints]})"
        if self.fixed:
            text += f".with_fixed({self.fixed})"
        return text if self.pool is None else f"{text}.among(<{len(self.pool):,} designs>)"

    def _repr_html_(self) -> str:
        rows = [(name, type(variable).__name__, variable.describe_values()) for name, variable in self.items()]
        caption = "Design space"
        if texts := [*self._describe_constraints(), *(f"{name} = {value}" for name, value in self.fixed.items())]:
            caption += f", where {' and '.join(texts)}"
        if self.pool is not None:
            caption += f", restricted to a pool of {len(self.pool):,} designs"
        return render_html_table(("variable", "type", "values"), rows, caption)

    @property
    def sequences(self) -> dict[str, Sequence]:
        """The Sequence variables."""
        return {name: variable for name, variable in self.items() if isinstance(variable, Sequence)}

    @property
    def numeric_variables(self) -> dict[str, Real]:
        """The Real and Integer variables."""
        return {name: variable for name, variable in self.items() if isinstance(variable, Real)}

    @property
    def continuous(self) -> list[int]:
        """The columns that may take any value from 0 to 1, within the constraints."""
        names = [name for name, variable in self.numeric_variables.items() if not variable.spacing]
        return [self.spans[name].start for name in names if self.pool is None and name not in self.fixed]

    @cached_property
    def size(self) -> float:
        """The number of designs. It ignores the constraints on variables that have too many designs to enumerate."""
        if self.pool is not None:
            return len(self.pool)
        if self.continuous:
            return math.inf
        sizes = {name: variable.size for name, variable in self.items() if name not in self.fixed}
        for region in self.regions:
            if region.enumerated_values is not None:
                sizes |= dict.fromkeys(region.system.names, 1) | {region.system.names[0]: len(region.enumerated_values)}
        return math.prod(sizes.values())

    @cached_property
    def enumerated_points(self) -> Points:
        """All points of a finite space."""
        if self.pool is not None:
            return self.pool
        if self.size > MAX_ENUMERATED_DESIGNS:
            raise InputError(f"The space has more than {MAX_ENUMERATED_DESIGNS:,} designs, so it cannot be enumerated.")
        points = np.zeros((1, self.columns))
        for name, variable in self.items():
            region = self._find_region(name)
            if not region or region.enumerated_values is None:
                levels = [self.fixed[name]] if name in self.fixed else variable.select_levels(MAX_ENUMERATED_DESIGNS)
                block = np.tile(variable.encode(levels), (len(points), 1))
                points = np.repeat(points, len(levels), axis=0)
                points[:, self.spans[name]] = block
            elif name == region.system.names[0]:
                values = np.tile(region.enumerated_values, (len(points), 1))
                points = np.repeat(points, len(region.enumerated_values), axis=0)
                region.write_points(points, values)
        return points[self.are_feasible(points)] if self.regions else points

    @property
    def center(self) -> Design:
        """A feasible design at the center of the space, at the last fidelity level."""
        return dict(self._center)

    @cached_property
    def _center(self) -> Design:
        if self.fidelity and self.fidelity not in self.fixed:
            return self.with_target_fidelity().center
        if self.pool is not None:
            return self.decode(self.pool[[len(self.pool) // 2]])[0]
        design = {}
        for name, variable in self.items():
            levels = [self.fixed[name]] if name in self.fixed else variable.select_levels(3)
            design[name] = levels[len(levels) // 2]
        for region in self.regions:
            design = region.project_design(design)
        return design

    def contains(self, design: Design) -> bool:
        """Return whether each value of `design` is within its variable's range."""
        return all(design.get(name) in variable for name, variable in self.items())

    def is_feasible(self, design: Design) -> bool:
        """Return whether `design` is within the ranges, the constraints and the pool, and has the fixed values."""
        if not self.contains(design) or self.find_violation(design):
            return False
        if self.fixed and not self._have_fixed_values(self.encode([design]))[0]:
            return False
        return self.pool is None or make_point_keys(self.encode([design]))[0] in self._pool_designs

    def vary_design(self, design: Design, changes: Design) -> Design:
        """Return `design` with `changes` applied, and other variables adjusted to keep the equalities.

        The other parts of a mixture are scaled in proportion. If `changes` make a total unreachable or violate an
        inequality, `find_violation` reports the result.
        """
        varied = design | changes
        is_fixed = np.zeros(self.columns, bool)
        for name in changes.keys() | self.fixed.keys():
            is_fixed[self.spans[name]] = True
        for mixture in self.mixtures:
            if not changes.keys().isdisjoint(mixture.parts):
                (rebalanced,) = self.decode(mixture.rebalance_points(self.encode([varied]), is_fixed))
                varied |= {name: rebalanced[name] for name in mixture.parts if name not in changes}
        for region in self.regions:
            varied = region.restore_equalities(varied, changes)
        return varied

    def get_levels(self, name: str, count: int) -> list[Any]:
        """Return up to `count` values of the variable `name`, spread over the range that the constraints allow it."""
        if name in self.fixed:
            return [self.fixed[name]]
        variable = self[name]
        if isinstance(variable, Real) and (region := self._find_region(name)):
            low, high = region.compute_range(name)
            if low == high:
                return variable.decode(variable.encode([low]))[:count]
            variable = replace(variable, low=low, high=high)
        return variable.select_levels(count)[:count]

    def describe(self) -> dict[str, Any]:
        """Return the variables as JSON data."""
        return {name: _describe_variable(variable) for name, variable in self.items()}

    def encode(self, designs: list[Design]) -> Points:
        """Convert designs to points.

        Args:
            designs: Dicts with a value for each variable.

        Returns:
            An array of shape (designs, columns). A number has one column, which is 0 at `low` and 1 at `high`. A
            `Choice` has a column for each value, and a `Sequence` one for each site.
        """
        return np.hstack([variable.encode([design[name] for design in designs]) for name, variable in self.items()])

    def decode(self, points: Points) -> list[Design]:
        """Convert points to designs. This is the inverse of `encode`.

        Args:
            points: An array of shape (designs, columns).
        """
        columns = [variable.decode(points[:, self.spans[name]]) for name, variable in self.items()]
        designs = []
        for key, values in zip(make_point_keys(points), zip(*columns, strict=True), strict=True):
            member = self._pool_designs.get(key)
            designs.append({name: member[name] for name in self} if member else dict(zip(self, values, strict=True)))
        if self.fixed:  # the original values, since decoding may round
            for index in np.flatnonzero(self._have_fixed_values(points)):
                designs[index] |= self.fixed
        return designs

    def compute_distances(self, row_points: Points, column_points: Points) -> FloatArray:
        """Return the matrix of squared distances. Each variable contributes at most 1."""
        total = np.zeros((len(row_points), len(column_points)))
        for name, span in self.spans.items():
            total += self[name].compute_distances(row_points[:, span], column_points[:, span])
        return total

    def project_points(self, points: Points) -> Points:
        """Return a nearby point that has valid values and satisfies the constraints. The pool is ignored."""
        projected = np.hstack([variable.project_points(points[:, self.spans[name]]) for name, variable in self.items()])
        return self._restrict_points(projected)

    def _restrict_points(self, points: Points) -> Points:
        """Apply the fixed values and the constraints to `points`, whose values are valid."""
        points = self.assign_values(points, self.fixed)
        for region in self.regions:
            region.restrict_points(points)
        return points

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        """Return random points: a Latin hypercube sample, uniform within constraints, or members of the pool.

        Args:
            count: The number of points.
            rng: The random number generator.

        Returns:
            An array of shape (count, columns).
        """
        if self.pool is not None:
            return self.pool[rng.choice(len(self.pool), count, replace=count > len(self.pool))]
        points = np.hstack([variable.sample(count, rng) for variable in self.values()])
        for region in self.regions:
            region.write_points(points, region.sample_values(count, rng))
        return self.assign_values(points, self.fixed)

    def sample_unevaluated(self, taken: Points, count: int, rng: np.random.Generator) -> Points:
        """Return `count` distinct random points that are not in `taken`, or all that remain."""
        if self.size <= min(4 * (len(taken) + count), MAX_ENUMERATED_DESIGNS):
            return rng.permutation(exclude_points(self.enumerated_points, taken))[:count]
        points = taken[:0]
        low_yield_count = 0
        while (found_count := len(points)) < count and low_yield_count < _MAX_LOW_YIELD_ROUNDS:
            sample_count = max(2 * (count - found_count) if found_count else count, _MIN_RETRY_COUNT * low_yield_count)
            points = exclude_points(np.vstack([points, self.sample(sample_count, rng)]), taken)
            low_yield_count += self.is_constrained and len(points) - found_count < sample_count / 10
        return points[:count]

    def near(self, points: Points, steps: FloatArray, rng: np.random.Generator) -> Points:
        """Return a random feasible neighbor of each point.

        Args:
            points: An array of shape (points, columns).
            steps: The typical displacements, as fractions of the feasible ranges, with shape (points,) or
                (points, variables).
            rng: The random number generator.

        Returns:
            An array with the shape of `points`.
        """
        steps = np.broadcast_to(steps.reshape(len(points), -1), (len(points), len(self)))
        if self.pool is not None:
            parents, parent_indices = np.unique(points, axis=0, return_inverse=True)
            ranks = len(self.pool) ** (rng.random(len(points)) * np.minimum(0.5 + steps.mean(axis=1), 1))
            nearest = np.array(
                [self.compute_distances(point[None], self.pool)[0].argsort(kind="stable") for point in parents]
            )
            return self.pool[nearest[parent_indices, np.minimum(ranks.astype(int), len(self.pool) - 1)]]
        extents = {name: extent for region in self.regions for name, extent in region.extents.items()}
        blocks = [
            self[name].sample_neighbors(points[:, span], steps[:, index] * extents.get(name, 1), rng)
            for index, (name, span) in enumerate(self.spans.items())
        ]
        if self.sequences and len(self) > 1:  # a sequence always mutates, so let the other variables move without it
            for index, span in enumerate(self.spans.values()):
                blocks[index] = np.where(rng.random((len(points), 1)) < 0.5, blocks[index], points[:, span])
        return self._restrict_points(np.hstack(blocks))


def make_point_keys(points: Points) -> list[bytes]:
    """Return a hashable key for each point. Points that agree to 12 decimals have equal keys."""
    rows = np.ascontiguousarray(points.round(12) + 0.0)  # adding 0.0 turns -0.0 into 0.0
    return rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0].tolist()


def exclude_points(points: Points, taken: Points) -> Points:
    """Return the distinct `points` that are not in `taken`, in their original order."""
    seen_keys = set(make_point_keys(taken))
    indices = []
    for index, key in enumerate(make_point_keys(points)):
        if key not in seen_keys:
            seen_keys.add(key)
            indices.append(index)
    return points[indices]


def remove_duplicates(points: Points) -> Points:
    """Return the distinct `points`, in their original order."""
    return exclude_points(points, points[:0])


def upgrade_description(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return the `stored` description of a space, with the `current` description of each pool column of names.

    Version 0.1.0 stored any column of more than 20 alphanumeric names as the narrowest Sequence that contains them.
    """
    upgraded = dict(stored)
    for name in stored.keys() & current.keys():
        texts = current[name].get("values", [])
        if texts and all(isinstance(text, str) for text in texts):
            with contextlib.suppress(InputError):  # the texts fit no Sequence
                if stored[name] == _describe_variable(Sequence.from_texts(texts)):
                    upgraded[name] = current[name]
    return upgraded


def _list_constraint_texts(constraints: str | Iterable[str]) -> list[str]:
    texts = (
        list(constraints) if isinstance(constraints, Iterable) and not isinstance(constraints, str) else [constraints]
    )
    if len(texts) > MAX_CONSTRAINTS:
        raise InputError(f"{len(texts):,} constraints exceed the limit of {MAX_CONSTRAINTS}.")
    return texts


def _describe_variable(variable: Variable) -> dict[str, Any]:
    fields = {key: value for key, value in asdict(variable).items() if value is not None}  # as stored without `step`
    return {"type": type(variable).__name__.lower(), **fields}


def _build_variable(type: str, shortest: int = 0, **fields: Any) -> Variable:
    if type == "sequence":
        return Sequence(length=(shortest, fields.pop("length")), **fields)
    if type == "fidelity":
        return Fidelity(dict(zip(fields["values"], fields["costs"], strict=True)))
    return {"real": Real, "integer": Integer, "choice": Choice}[type](**fields)
