"""The choice of a fidelity level for each design that an acquisition function selects, whatever the goal.

A design runs at the level with the most information per cost. The information is the fraction of the variance of the
design's last-level outputs that the trial removes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mesoloop.learn.acquisition.base import JointPrediction
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import Space, make_point_keys
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.levels import Levels

_LOOKAHEAD_COUNT = 4  # further designs, whose cheap trials may precede a trial at the last level
_MIN_INFORMATION = 0.1  # relative to the last level's
# Cheap trials since the latest trial at the last level, as a multiple of its cost:
_SCREENING_COST = 0.6  # up to this, they take precedence over the last level
_MAX_CHEAP_COST = 2.0  # from this on, they are not selected
_MAX_CHEAP_COUNT = 25  # limits the same run of trials if a level costs almost nothing


class LevelSelector:
    """Assigns levels to last-level points of `space`, other than `rejected_levels`.

    Attributes:
        taken: The points of all trials, in order.
        has_choice: Whether there is more than one level to choose from. If not, points keep their level.
        lookahead_count: The number of designs that `select_trials` needs beyond those that it returns.
    """

    def __init__(self, space: Space, taken: Points, rejected_levels: Sequence[Any]) -> None:
        self._space = space
        self._rejected_levels = rejected_levels
        self.taken = taken
        self.levels = Levels.from_space(space)
        self.has_choice = self.levels.count - len(rejected_levels) > 1
        self.lookahead_count = _LOOKAHEAD_COUNT if self.has_choice else 0

    def assign_cheapest_levels(self, points: Points) -> Points:
        """Return `points`, each at the cheapest level at which it can run."""
        if not self.has_choice or not len(points):
            return points
        variants = self._list_variants(points)
        costs = np.where(self._are_available(variants), self._space.get_costs(variants), np.inf)
        return variants[
            self.levels.count * np.arange(len(points)) + costs.reshape(-1, self.levels.count).argmin(axis=1)
        ]

    def select_trials(self, posterior: Posterior, ranked: Points, pending: Points, n: int) -> Points:
        """Return up to `n` of the points `ranked`, which have the best first, each at its most efficient level.

        While cheap trials are informative, they go first for a limited cost, so that only the best of several
        promising designs runs at the last level.
        """
        if not self.has_choice or not len(ranked):
            return ranked
        level_count = self.levels.count
        variants = self._list_variants(ranked)
        points = np.vstack([variants, pending])
        predictions = [JointPrediction.from_surrogate(surrogate, points) for surrogate in posterior.surrogates.values()]
        costs = self._space.get_costs(variants).reshape(-1, level_count)
        costs = costs / costs[:, -1:]
        is_available = self._are_available(variants).reshape(-1, level_count)
        selected = list(range(len(variants), len(points)))
        remaining = list(range(len(ranked)))
        history = self.taken
        while remaining and len(history) < len(self.taken) + n:
            while selected:
                index = selected.pop()
                for prediction in predictions:
                    prediction.condition_on_point(index)
            information = np.sum([self._compute_information(joint, len(ranked)) for joint in predictions], axis=0)
            information = information / np.maximum(information[:, -1:], 1e-300)
            information[:, -1] = 1
            cheap_cost = self._compute_cheap_cost(history)
            is_useful = is_available & (information >= _MIN_INFORMATION)
            is_useful[:, :-1] &= cheap_cost < _MAX_CHEAP_COST
            best_levels = np.where(is_useful, information / costs, -np.inf).argmax(axis=1)
            is_screening = (best_levels < level_count - 1) & (
                cheap_cost < _SCREENING_COST * information[np.arange(len(ranked)), best_levels]
            )
            rank = remaining[0]
            if best_levels[rank] == level_count - 1:
                rank = next((other for other in remaining[: 1 + _LOOKAHEAD_COUNT] if is_screening[other]), rank)
            remaining.remove(rank)
            selected.append(rank * level_count + best_levels[rank])
            is_available[(ranked == ranked[rank]).all(axis=1), :-1] = False
            history = np.vstack([history, variants[selected]])
        return history[len(self.taken) :]

    def _list_variants(self, points: Points) -> Points:
        """Return each point at each level. The level varies fastest."""
        variants = np.repeat(points, self.levels.count, axis=0)
        variants[:, self.levels.span] = np.tile(np.eye(self.levels.count), (len(points), 1))
        return variants

    def _are_available(self, variants: Points) -> NDArray[np.bool]:
        """Return whether each variant can run. A cheap one must be feasible, and new at that level and above."""
        highest_levels: dict[bytes, int] = {}
        taken_keys = make_point_keys(self.levels.move_to_last(self.taken))
        for key, level in zip(taken_keys, self.levels.get_indices(self.taken), strict=True):
            highest_levels[key] = max(level, highest_levels.get(key, -1))
        highest = [highest_levels.get(key, -1) for key in make_point_keys(self.levels.move_to_last(variants))]
        space = self._space
        is_feasible = np.array(
            [
                design[str(space.fidelity)] not in self._rejected_levels and space.is_feasible(design)
                for design in space.decode(variants)
            ]
        )
        return self.levels.is_last(variants) | (is_feasible & (self.levels.get_indices(variants) > highest))

    def _compute_information(self, prediction: JointPrediction, design_count: int) -> FloatArray:
        """Return the squared correlation of each trial with its design's last level, by design and level."""
        indices = np.arange(design_count * self.levels.count).reshape(design_count, -1)
        last_indices = indices[:, -1:]
        last_variances = np.maximum(prediction.covariance[last_indices, last_indices], 1e-12)
        covariances = prediction.covariance[indices, last_indices]
        return covariances**2 / (last_variances * prediction.measurement_variance[indices])

    def _compute_cheap_cost(self, history: Points) -> float:
        """Return the cost of the trials since the latest one at the last level, as a multiple of that one's cost.

        It is infinite if there is none, since the bias of the cheap levels is then unknown.
        """
        last_indices = np.flatnonzero(self.levels.is_last(history))
        if not len(last_indices):
            return np.inf
        costs = self._space.get_costs(history[last_indices[-1] :])
        return float(np.maximum(costs[1:] / costs[0], _MAX_CHEAP_COST / _MAX_CHEAP_COUNT).sum())
