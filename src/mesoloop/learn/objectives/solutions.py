"""Separate solutions of a fit to targets: the connected components of the designs that match as well as the best.

Thompson sampling alone concentrates on whichever solution has the nearest candidates. This module instead descends
from many starting points, and joins two matching points if the misfit stays low on the segment between them.
The misfit is the square root of the penalty, so it has the scale of a residual.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csgraph

from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.goals import get_targets
from mesoloop.learn.objectives.posterior import Posterior, Region
from mesoloop.learn.space.space import Design, Space, remove_duplicates
from mesoloop.learn.space.variables import FloatArray, Points

type Indices = NDArray[np.intp]

MAX_SOLUTIONS = 20
_SAMPLE_COUNT = 2000
_SCREENED_COUNT = 800  # the best samples, among which local minima are sought
_LOCAL_START_COUNT = 64
_GLOBAL_START_COUNT = 32
_DESCENT_STEPS = 60
_MIN_STEP = 2e-4  # fraction of a range, at which a descent has converged
_CHILD_COUNT = 8  # for each point, in each descent step
_RESOLUTION = 0.01  # fraction of a range; matching points in one cell of this size are merged
_NEIGHBOR_COUNT = 6
_SEGMENT_FRACTIONS = np.linspace(0.1, 0.9, 9)
_BRIDGING_ROUNDS = 5
_MIN_BARRIER = 0.05  # fraction of the median misfit over the space
_MAX_BARRIER_ERROR = 0.25  # likewise; an unexplored gap between solutions is no evidence that they are connected


@dataclass(frozen=True)
class Solution:
    """One of the separate designs that match the targets.

    Attributes:
        design: The best design of this solution.
        errors: The standard error of its location, by numeric variable.
        intervals: The 95% interval of its location, by numeric variable.
        predicted: The surrogates' outputs at `design`.
    """

    design: Design
    errors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    predicted: dict[str, Estimate]


def find_solution_regions(posterior: Posterior, best: Points, rng: np.random.Generator) -> list[Region]:
    """Partition the space into one region for each solution: first that of the point `best`, then by expected penalty.

    A region's `points` are the matching points that were found in it.
    """
    space = posterior.space
    samples = remove_duplicates(posterior.sample_candidates(_SAMPLE_COUNT, rng))
    misfits = _compute_misfit(posterior, samples)
    if not np.isfinite(misfits).any():
        return [Region(best, lambda points: np.ones(len(points), bool))]
    typical_misfit = float(np.median(misfits[np.isfinite(misfits)]))
    tolerance = min(target.tolerance for target in get_targets(posterior.goal).values())
    max_misfit = _compute_misfit(posterior, best)[0] + max(tolerance, 2 * _compute_misfit_error(posterior, best)[0])

    matches = best
    starts = _select_starts(space, samples, misfits)
    for _ in range(_BRIDGING_ROUNDS):
        minima = _minimize_misfit(posterior, starts, rng)
        matches = _merge_cells(np.vstack([matches, minima[_compute_misfit(posterior, minima) <= max_misfit]]))
        labels, gaps = _label_components(posterior, matches, max_misfit, typical_misfit)
        if not len(gaps) or space.pool is not None:
            break
        # A curved valley leaves the straight segment between two of its points, so look for it from the midpoint.
        starts = space.project_points(matches[gaps].mean(axis=1))

    def is_in_region(label: int, points: Points) -> NDArray[np.bool]:
        return labels[space.compute_distances(points, matches).argmin(axis=1)] == label

    penalties = posterior.compute_expected_penalty(matches)
    ordered_labels = dict.fromkeys([labels[0], *labels[np.argsort(penalties, kind="stable")]])
    return [Region(matches[labels == label], partial(is_in_region, label)) for label in ordered_labels]


def _compute_misfit(posterior: Posterior, points: Points) -> FloatArray:
    return np.sqrt(np.maximum(posterior.compute_median_penalty(points), 0))


def _compute_misfit_error(posterior: Posterior, points: Points) -> FloatArray:
    """Return the norm of the residuals' standard errors. The expected penalty exceeds the median's by its square."""
    with np.errstate(invalid="ignore"):  # both are infinite where trials fail
        variances = posterior.compute_expected_penalty(points) - posterior.compute_median_penalty(points)
    return np.sqrt(np.fmax(variances, 0))


def _get_numeric_mask(space: Space) -> NDArray[np.bool]:
    return np.isin(np.arange(space.columns), [space.spans[name].start for name in space.numeric_variables])


def _select_starts(space: Space, samples: Points, misfits: FloatArray) -> Points:
    """Return the best samples overall, and the best of those that are better than all their nearest neighbors."""
    ranked = samples[np.argsort(misfits, kind="stable")[:_SCREENED_COUNT]]
    neighbors = space.compute_distances(ranked, ranked).argsort(axis=1)[:, : 2 * _NEIGHBOR_COUNT]
    local_minima = ranked[neighbors.min(axis=1) == np.arange(len(ranked))]
    return np.vstack([local_minima[:_LOCAL_START_COUNT], ranked[:_GLOBAL_START_COUNT]])


def _minimize_misfit(posterior: Posterior, starts: Points, rng: np.random.Generator) -> Points:
    """Minimize the misfit over the numeric variables from all `starts` at once, by a (1 + λ) evolution strategy."""
    space = posterior.space
    is_numeric = _get_numeric_mask(space)
    if space.pool is not None or not is_numeric.any():
        return starts
    points = starts.copy()
    misfits = _compute_misfit(posterior, points)
    steps = np.full(len(points), 0.03)
    for _ in range(_DESCENT_STEPS):
        rows = np.flatnonzero(steps > _MIN_STEP)
        if not len(rows):
            break
        offsets = rng.normal(size=(len(rows), _CHILD_COUNT, space.columns)) * is_numeric * steps[rows, None, None]
        children = space.project_points((points[rows, None] + offsets).reshape(-1, space.columns))
        child_misfits = _compute_misfit(posterior, children)
        best_children = np.arange(len(rows)) * _CHILD_COUNT + child_misfits.reshape(-1, _CHILD_COUNT).argmin(axis=1)
        is_improved = child_misfits[best_children] < misfits[rows]
        points[rows[is_improved]] = children[best_children[is_improved]]
        misfits[rows] = np.minimum(misfits[rows], child_misfits[best_children])
        steps[rows] = np.minimum(steps[rows] * np.where(is_improved, 1.3, 0.5), 0.1)
    return points


def _merge_cells(points: Points) -> Points:
    """Keep the first point in each grid cell."""
    first_indices = np.unique((points / _RESOLUTION).round(), axis=0, return_index=True)[1]
    return points[np.sort(first_indices)]


def _label_components(
    posterior: Posterior, matches: Points, max_misfit: float, typical_misfit: float
) -> tuple[Indices, Indices]:
    """Return the component of each matching point, and the index pairs of the shortest gaps between components."""
    space = posterior.space
    categories = np.unique(matches[:, ~_get_numeric_mask(space)], axis=0, return_inverse=True)[1]
    is_same_category = categories[:, None] == categories
    distances = np.sqrt(space.compute_distances(matches, matches))
    tree_edges = np.column_stack(csgraph.minimum_spanning_tree(distances * is_same_category).nonzero())
    is_neighbor = distances.argsort(axis=1).argsort(axis=1) <= _NEIGHBOR_COUNT
    edges = np.vstack([tree_edges, np.argwhere(np.triu((is_neighbor | is_neighbor.T) & is_same_category))])

    origins, ends = matches[edges.T]
    path = (origins + _SEGMENT_FRACTIONS[:, None, None] * (ends - origins)).reshape(-1, space.columns)
    margins = np.minimum(2 * _compute_misfit_error(posterior, path), _MAX_BARRIER_ERROR * typical_misfit)
    is_barrier = _compute_misfit(posterior, path) - margins > max_misfit + _MIN_BARRIER * typical_misfit
    open_edges = edges[~is_barrier.reshape(-1, len(edges)).any(axis=0)]
    graph = coo_array((np.ones(len(open_edges)), tuple(open_edges.T)), shape=distances.shape)
    labels = csgraph.connected_components(graph, directed=False)[1]
    return labels, tree_edges[labels[tree_edges[:, 0]] != labels[tree_edges[:, 1]]]
