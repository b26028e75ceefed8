"""Markov chains that spread a population of feasible values over the feasible region, however small it is."""

import itertools
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from mesoloop.learn.space.constraints.projection import repair_values
from mesoloop.learn.space.constraints.system import ROUNDING_TOLERANCE, ConstraintSystem, Mask, Values
from mesoloop.learn.space.variables import FloatArray

type Move = Callable[[Values, Values, np.random.Generator], Values]  # (chains, reference population, rng)

_MAX_STEP_RATIO = 1000  # between the steps of two variables that move together
_WINDOW_DEVIATIONS = 8
_SWEEPS_PER_RETRACTION = 10


class ChainSampler:
    """Advances many chains at once, by moves that keep the clauses satisfied.

    Most moves are hit-and-run steps, whose stationary distribution is uniform on the variables' scales: along one
    variable, along two variables that keep a linear clause's sum, or along the difference of two members of a
    reference population, which follows thin regions. On a nonlinear equality, the spread is only roughly uniform.
    """

    def __init__(self, system: ConstraintSystem) -> None:
        self._system = system
        self._is_numeric = system.is_continuous | system.is_lattice
        equalities = list(itertools.compress(system.ordered_clauses, system.is_equality))
        self._is_unbound = ~system.is_fixed & [all(name not in c.names for c in equalities) for name in system.names]
        self._pair_lengths: dict[int, FloatArray] = {}
        self._equalities = system.select_clauses(equalities) if equalities else None
        overlaps = (system.matrix[system.is_linear_equality] != 0).sum(axis=0) > 1
        self._needs_retraction = bool(overlaps.any() or system.is_equality[len(system.linear) :].any())

        has_pair = ((system.matrix != 0) & self._is_numeric).sum(axis=1) > 1
        inequality_rows = np.flatnonzero(has_pair & ~system.is_linear_equality)
        self._moves: list[Move] = [self._move_along_differences]
        self._moves += [
            partial(self._move_pair, [int(row)]) for row in np.flatnonzero(has_pair & system.is_linear_equality)
        ]
        if len(inequality_rows):
            self._moves.append(partial(self._move_pair, inequality_rows.tolist()))
        if (self._is_unbound & self._is_numeric).any():
            self._moves.append(self._move_variable)
        if (self._is_unbound & (system.is_choice | (system.log_spans > 0))).any():
            self._moves.append(self._resample_variable)
        if system.counts:
            self._moves.append(self._swap_variables)

    def advance_chains(self, values: Values, population: Values, sweep_count: int, rng: np.random.Generator) -> Values:
        """Apply each move `sweep_count` times to the feasible `values`. `population` sets directions and scales."""
        for sweep_index in range(sweep_count):
            is_retracted = self._needs_retraction and sweep_index % _SWEEPS_PER_RETRACTION == 0
            for move in self._moves + [self._perturb_and_retract] * is_retracted:
                proposals = move(values, population, rng)
                values = np.where(self._system.are_feasible(proposals)[:, None], proposals, values)
        return values

    def _find_movable(self, values: Values) -> Mask:
        """Return the numeric variables, except the zeros that a count clause at its limit holds at zero."""
        system = self._system
        if not system.counts:
            return np.broadcast_to(self._is_numeric, values.shape)
        is_saturated = (system.count_excess(values) >= 0) @ system.count_masks
        return self._is_numeric & ~(is_saturated & (values == 0))

    def _move_variable(self, values: Values, population: Values, rng: np.random.Generator) -> Values:
        system = self._system
        columns = _choose_columns(self._find_movable(values) & self._is_unbound, rng)
        directions = np.diag(np.where(system.is_lattice, system.steps, system.widths) * self._is_numeric)[columns]
        return self._move_along(values, directions, population, rng)

    def _move_pair(
        self, clause_rows: list[int], values: Values, population: Values, rng: np.random.Generator
    ) -> Values:
        clause_row = clause_rows[rng.integers(len(clause_rows))]
        coefficients = self._system.matrix[clause_row]
        if clause_row not in self._pair_lengths:
            self._pair_lengths[clause_row] = self._compute_pair_lengths(coefficients)
        rows = np.arange(len(values))
        is_eligible = self._find_movable(values) & (coefficients != 0)
        first = _choose_columns(is_eligible, rng)
        is_eligible[rows, first] = False
        second = _choose_columns(is_eligible, rng)
        transfers = self._pair_lengths[clause_row][first, second]
        divisors = np.where(coefficients != 0, coefficients, 1)
        directions = np.zeros(values.shape)
        directions[rows, first] = transfers / divisors[first]
        directions[rows, second] = -transfers / divisors[second]
        return self._move_along(values, directions, population, rng)

    def _compute_pair_lengths(self, coefficients: FloatArray) -> FloatArray:
        """Return for each pair of variables the smallest transfer between their terms that stays on their steps."""
        system = self._system
        term_steps = np.abs(coefficients) * system.steps * system.is_lattice
        lengths = np.maximum.outer(term_steps, term_steps)
        for first, second in itertools.permutations(np.unique(term_steps[term_steps > 0]), 2):
            ratio = Fraction(first / second).limit_denominator(_MAX_STEP_RATIO)
            lengths[np.ix_(term_steps == first, term_steps == second)] = first * ratio.denominator
        is_used = (coefficients != 0) & self._is_numeric
        is_pair = np.outer(is_used, is_used) & ~np.eye(len(is_used), dtype=bool)
        return np.where(lengths > 0, lengths, 1) * is_pair

    def _move_along_differences(self, values: Values, population: Values, rng: np.random.Generator) -> Values:
        first, second = rng.integers(len(population), size=(2, len(values)))
        return self._move_along(values, (population[first] - population[second]) * self._is_numeric, population, rng)

    def _move_along(self, values: Values, directions: Values, population: Values, rng: np.random.Generator) -> Values:
        """Return uniform points of the chords along `directions`, with a Metropolis test for logarithmic scales."""
        system = self._system
        low, high = self._compute_chords(values, directions)
        is_discrete = (directions[:, system.is_lattice] != 0).any(axis=1)
        low = np.where(is_discrete, np.ceil(low - 1e-9) - 0.5, low)
        high = np.where(is_discrete, np.floor(high + 1e-9) + 0.5, high)
        if system.general:  # the chord ignores nonlinear clauses, so a random window limits the rejections
            spreads = np.maximum(population[:64].std(axis=0), system.widths * 10 ** rng.uniform(-9, 0))
            rates = np.abs(directions / spreads).max(axis=1)
            windows = _WINDOW_DEVIATIONS * np.exp(rng.uniform(-2, 0, len(values))) / np.maximum(rates, 1e-100)
            windows = np.maximum(windows, 4 * is_discrete)
            window_starts = -windows * rng.random(len(values))
            low, high = np.maximum(low, window_starts), np.minimum(high, window_starts + windows)
        lengths = low + (high - low) * rng.random(len(values))
        proposals = system.snap_values(values + np.where(is_discrete, lengths.round(), lengths)[:, None] * directions)
        is_logarithmic = system.log_spans > 0
        if not is_logarithmic.any():
            return proposals
        density_ratios = (values[:, is_logarithmic] / proposals[:, is_logarithmic]).prod(axis=1, keepdims=True)
        return np.where(rng.random((len(values), 1)) < density_ratios, proposals, values)

    def _compute_chords(self, values: Values, directions: Values) -> tuple[FloatArray, FloatArray]:
        """Return the range of t for which values + t * directions is within the bounds and linear inequalities."""
        system = self._system
        matrix = system.matrix[~system.is_linear_equality]
        slacks = np.maximum(system.bounds[~system.is_linear_equality, None] - matrix @ values.T, 0)
        rates = matrix @ directions.T
        rates[np.abs(rates) <= ROUNDING_TOLERANCE * (np.abs(matrix) @ np.abs(directions.T))] = 0
        with np.errstate(all="ignore"):  # 0 / 0 is a limit that does not apply, and fmax and fmin skip NaN
            inverse_lengths = np.vstack(
                [(directions / (system.high - values)).T, (-directions / (values - system.low)).T, rates / slacks]
            )
            low, high = 1 / np.fmin.reduce(inverse_lengths), 1 / np.fmax.reduce(inverse_lengths)
        is_bounded = np.isfinite(low) & np.isfinite(high)
        return np.where(is_bounded, low, 0), np.where(is_bounded, high, 0)

    def _resample_variable(self, values: Values, population: Values, rng: np.random.Generator) -> Values:
        system = self._system
        column = rng.choice(np.flatnonzero(self._is_unbound & (system.is_choice | (system.log_spans > 0))))
        proposals = values.copy()
        proposals[:, column] = system.sample_column(int(column), len(values), rng)
        return proposals

    def _swap_variables(self, values: Values, population: Values, rng: np.random.Generator) -> Values:
        """Exchange a nonzero variable of a count clause with a zero one, which changes the ingredients in use."""
        system = self._system
        mask = system.count_masks[rng.integers(len(system.counts))] & self._is_numeric
        rows = np.arange(len(values))
        first, second = _choose_columns(mask & (values != 0), rng), _choose_columns(mask & (values == 0), rng)
        # A variable outside all equalities keeps the fraction of its range, and any other one keeps its amount.
        factors = np.where(self._is_unbound[first], system.widths[second] / system.widths[first], 1)
        proposals = values.copy()
        proposals[rows, first], proposals[rows, second] = values[rows, second], values[rows, first] * factors
        is_valid = mask[first] & mask[second] & ((proposals >= system.low) & (proposals <= system.high)).all(axis=1)
        return np.where(is_valid[:, None], system.snap_values(proposals), values)

    def _perturb_and_retract(self, values: Values, population: Values, rng: np.random.Generator) -> Values:
        """Take a random step, and return to the equalities by Newton's method."""
        system = self._system
        assert self._equalities
        spreads = np.maximum(population[:64].std(axis=0), 0.01 * system.compute_scales(values))
        deviations = spreads * np.exp(rng.uniform(-3, 0, (len(values), 1))) * self._find_movable(values)
        perturbed = values + deviations * rng.normal(size=values.shape)
        reflected = np.minimum(np.maximum(perturbed, 2 * system.low - perturbed), 2 * system.high - perturbed)
        proposals = system.snap_values(reflected)
        columns = [system.names.index(name) for name in self._equalities.names]
        proposals[:, columns] = repair_values(self._equalities, proposals[:, columns], deviations[:, columns] == 0)
        is_clipped = ((proposals == system.low) | (proposals == system.high)) & (proposals != values)
        return np.where((is_clipped & system.is_continuous).any(axis=1, keepdims=True), values, proposals)


def _choose_columns(is_eligible: Mask, rng: np.random.Generator) -> np.ndarray:
    """Return a random eligible column of each row, or 0 for a row that has none."""
    return (rng.random(is_eligible.shape, np.float32) * is_eligible).argmax(axis=1)
