"""Non-adaptive strategies, which ignore the results. With a fidelity variable, they use the last level."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mesoloop.core.errors import InputError
from mesoloop.learn.space.grid import list_grid_designs
from mesoloop.learn.space.space import Design, Space, exclude_points
from mesoloop.learn.space.variables import Points
from mesoloop.learn.strategies.base import select_maximin
from mesoloop.learn.trial import Trial

_MAXIMIN_CANDIDATE_COUNT = 1000


class Random:
    """Uniform sampling without replacement."""

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        taken = [] if space.continuous else [trial.design for trial in trials]
        return space.decode(space.with_target_fidelity().sample_unevaluated(space.encode(taken), n, rng))


class Maximin:
    """Greedy maximin selection: each design is the one of 1,000 random candidates farthest from all earlier ones."""

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        taken = space.encode([trial.design for trial in trials])
        candidates = space.with_target_fidelity().sample_unevaluated(taken, max(_MAXIMIN_CANDIDATE_COUNT, 2 * n), rng)
        return space.decode(candidates[select_maximin(space, candidates, taken, n)])


class Exhaustive:
    """Enumeration of a finite space, in order."""

    def list_designs(self, space: Space) -> Points:
        """Return all points of `space`, which must be finite."""
        if space.continuous:
            raise InputError('The exhaustive strategy cannot enumerate a real variable. Use "grid".')
        return space.with_target_fidelity().enumerated_points

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        taken = space.encode([trial.design for trial in trials])
        return space.decode(exclude_points(self.list_designs(space)[: len(taken) + n], taken)[:n])


class Grid:
    """A strategy that evaluates a fixed grid, as in the Pluronic paper.

    The points come in maximin order, so that the trials are spread over the space at any time. The search ends when
    the grid is exhausted.

    Args:
        levels: By variable, its values, or the number of evenly spaced values. The default gives about 40 points in
            total, with every value of a `Choice` or a `Sequence`.

    Example:
        >>> import mesoloop as ml
        >>> campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Minimize("y"), strategy=Grid({"x": 3}))
        >>> [trial.design["x"] for trial in campaign.ask_batch(5)]
        [0.0, 1.0, 0.5]
    """

    def __init__(self, levels: Mapping[str, int | Sequence[Any]] | None = None) -> None:
        self._levels = dict(levels or {})

    def list_designs(self, space: Space) -> list[Design]:
        """Return all feasible designs of the grid in `space`.

        Raises:
            InputError: If `space` is a pool, `levels` has a name or a value that is not in `space`, or the grid has
                more than 20,000 points or no feasible one.
        """
        return list_grid_designs(
            space if space.fidelity in self._levels else space.with_target_fidelity(), self._levels
        )

    def __repr__(self) -> str:
        return f"Grid({self._levels or ''})"

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        """Return up to `n` grid designs that are not among `trials`. `rng` is not used."""
        grid = self.list_designs(space)
        taken = space.encode([trial.design for trial in trials])
        return [grid[index] for index in select_maximin(space, space.encode(grid), taken, n)]


STRATEGIES = {
    "exhaustive": lambda goal: Exhaustive(),
    "grid": lambda goal: Grid(),
    "maximin": lambda goal: Maximin(),
    "random": lambda goal: Random(),
}
