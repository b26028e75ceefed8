"""The search for points with a high acquisition value: enumeration of a small space, or else mutation."""

import itertools
from collections.abc import Callable

import numpy as np

from mesoloop.learn.space.space import Space, exclude_points
from mesoloop.learn.space.variables import FloatArray, Points

_RANDOM_CANDIDATE_COUNT = 300
_PARENT_COUNT = 8
_CHILD_COUNT = 300  # in each round of mutation
_MIN_MUTATION_ROUNDS = 3
_INITIAL_STEP = 0.2  # fraction of a range
_STEP_DECAY = 0.6  # for each round
_MAX_ENUMERATED_SIZE = 1500  # designs; a larger space is searched by mutation


def rank_candidates(
    space: Space,
    compute_scores: Callable[[Points], FloatArray],
    parents: Points,
    taken: Points,
    min_count: int,
    rng: np.random.Generator,
) -> Points:
    """Return feasible points that are not in `taken`, by descending score; `min_count` or more if there are as many.

    The search starts from random points and from `parents`, which has the best first, and their neighbors.
    """
    if space.size <= _MAX_ENUMERATED_SIZE:
        points = exclude_points(space.enumerated_points, taken)
        round_count = 0
    else:
        points = space.sample_unevaluated(taken, max(_RANDOM_CANDIDATE_COUNT, min_count), rng)
        if len(parents):
            children = _mutate_candidates(space, parents[:_PARENT_COUNT], _INITIAL_STEP, rng)
            untried_parents = select_feasible_points(space, exclude_points(parents, taken), _PARENT_COUNT)
            points = exclude_points(np.vstack([points, children, untried_parents]), taken)
        round_count = _MIN_MUTATION_ROUNDS + len(space.continuous) // 3
    if not len(points):
        return points
    scores = compute_scores(points)
    for round_index in range(round_count):
        parents = points[np.argsort(-scores)[:_PARENT_COUNT]]
        children = _mutate_candidates(space, parents, _INITIAL_STEP * _STEP_DECAY**round_index, rng)
        children = exclude_points(children, np.vstack([taken, points]))
        if len(children):
            points = np.vstack([points, children])
            scores = np.append(scores, compute_scores(children))
    return points[np.argsort(-scores)]


def select_feasible_points(space: Space, points: Points, max_count: int | None = None) -> Points:
    """Return the first `max_count` of `points` that are in `space`. Imported and cheap trials may be outside it."""
    columns = [space.spans[name].start for name in space.numeric_variables]
    is_in_range = (np.abs(points[:, columns] - 0.5) < 0.5 + 1e-9).all(axis=1)  # decoding would clip them
    points = points[is_in_range & space.are_feasible(points)]
    indices = (index for index, design in enumerate(space.decode(points)) if space.is_feasible(design))
    return points[list(itertools.islice(indices, max_count))]


def _mutate_candidates(space: Space, parents: Points, step: float, rng: np.random.Generator) -> Points:
    """Return random neighbors of `parents`, with more of the earlier ones."""
    steps = step * np.exp(rng.uniform(-2.5, 0.5, _CHILD_COUNT))
    parent_indices = (len(parents) * rng.random(_CHILD_COUNT) ** 2).astype(int)
    return space.near(parents[parent_indices], steps, rng)


def select_shortlist(ranked: Points, count: int) -> Points:
    """Return up to `count` points: half from the top ranks, and half at geometrically spaced ranks for diversity."""
    top_count = count // 2
    spaced_ranks = np.geomspace(top_count, max(len(ranked), count), count - top_count) + 0.5
    ranks = np.append(np.arange(top_count), spaced_ranks)
    return ranked[np.unique(ranks[ranks < len(ranked)].astype(int))]
