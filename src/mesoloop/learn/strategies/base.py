"""The strategy protocol, the validation of proposals, and space-filling selection."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mesoloop.core.errors import InputError, MesoloopError, describe_error
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.trial import Trial

_CANDIDATE_COUNT = 500
_MAX_DISTANCES_PER_CHUNK = 4_000_000
_MIN_SQUARED_DISTANCE = 1e-24  # closer points are equal up to rounding
_COPY_TOLERANCE = 0.005  # fraction of a real variable's range


class Strategy(Protocol):
    """Chooses the next designs. A strategy that limits a campaign's size also has the attribute `max_trials`."""

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        """Return `n` designs, or fewer if the space is exhausted. `trials` includes pending and failed trials."""


def require_trial_budget(strategy: Strategy, trial_count: int) -> None:
    """Raise InputError if `trial_count` exceeds the strategy's `max_trials`."""
    max_trials = getattr(strategy, "max_trials", math.inf)
    if trial_count > max_trials:
        raise InputError(
            f"{trial_count:,} trials exceed the limit of {max_trials:,} for the strategy {type(strategy).__name__}. "
            'Lower trials, or use the strategy "auto".'
        )


def collect_proposals(
    strategy: Strategy, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator
) -> list[Design]:
    """Call `strategy`, which may be user code, and validate the designs that it returns."""
    require_trial_budget(strategy, len(trials) + n)
    try:
        designs = [_copy_design(space, design) for design in strategy.propose(space, trials, n, rng)][:n]
    except MesoloopError, MemoryError:
        raise
    except Exception as error:
        raise MesoloopError(f"The strategy failed: {describe_error(error)}") from error
    for design in designs:
        if not space.contains(design):
            raise InputError(f"The strategy proposed {design}, which is outside the space.")
        if violation := space.find_violation(design):
            raise InputError(f"The strategy proposed {design}, in which {violation}.")
        for name, value in space.fixed.items():
            if design[name] != value:
                raise InputError(
                    f"The strategy proposed {design}, but {name} is fixed at {value!r}. "
                    "Take the designs from space.sample, or apply space.fixed to them."
                )
    return designs


def _copy_design(space: Space, design: Design) -> Design:
    """Return the values of the variables of `space`, with NumPy scalars converted to Python's."""
    return {name: design[name].item() if isinstance(design[name], np.generic) else design[name] for name in space}


def merge_near_copies(space: Space, points: Points, pending: Points, allow_replicates: bool) -> Points:
    """Remove from a batch the points that almost equal a pending point or an earlier point of the batch.

    With `allow_replicates`, such a point becomes an exact replicate instead, which the campaign labels as one.
    """
    tolerances = np.zeros(space.columns)
    tolerances[space.continuous] = _COPY_TOLERANCE
    accepted = pending
    for point in points:
        originals = accepted[(np.abs(accepted - point) <= tolerances).all(axis=1)]
        if not len(originals):
            accepted = np.vstack([accepted, point])
        elif allow_replicates:
            accepted = np.vstack([accepted, originals[0]])
    return accepted[len(pending) :]


def select_maximin(
    space: Space, candidates: Points, taken: Points, n: int, max_distance: float | FloatArray = np.inf
) -> list[int]:
    """Select up to `n` candidates by greedy maximin distance from `taken` and each other, and return their indices.

    `max_distance` caps the distance of each candidate.
    """
    squared_distances = np.broadcast_to(np.square(max_distance), len(candidates))
    for chunk in np.array_split(taken, len(taken) * len(candidates) // _MAX_DISTANCES_PER_CHUNK + 1):
        chunk_distances = space.compute_distances(candidates, chunk).min(axis=1, initial=np.inf)
        squared_distances = np.minimum(squared_distances, chunk_distances)
    selected: list[int] = []
    while len(selected) < n and squared_distances.max(initial=0) > _MIN_SQUARED_DISTANCE:
        selected.append(int(squared_distances.argmax()))
        new_distances = space.compute_distances(candidates, candidates[selected[-1:]])[:, 0]
        squared_distances = np.minimum(squared_distances, new_distances)
    return selected


def count_degrees_of_freedom(space: Space) -> int:
    """Return the number of design variables that can vary independently, and at least 1."""
    return max(sum(space.get_role(name) == "design" for name in space) - len(space.mixtures), 1)


def sample_space_filling(space: Space, taken: Points, n: int, rng: np.random.Generator) -> Points:
    """Return up to `n` space-filling points that are not in `taken`.

    Plain maximin favors the boundary, so a candidate's distance is capped in proportion to its boundary distance.
    In a pool it favors outliers, so a pool of few variables offers only a few candidates for each point.
    """
    if n <= 0:
        return taken[:0]
    candidate_count = max(_CANDIDATE_COUNT, 2 * n)
    if space.pool is not None and not space.sequences:
        candidate_count = min(candidate_count, n * 2 ** max(count_degrees_of_freedom(space) - 3, 2))
    candidates = space.sample_unevaluated(taken, candidate_count, rng)
    coordinates = candidates[:, [] if space.is_constrained else space.continuous]
    boundary_distances = np.minimum(coordinates, 1 - coordinates).min(axis=1, initial=1)
    return candidates[select_maximin(space, candidates, taken, n, max_distance=2 * len(space) * boundary_distances)]
