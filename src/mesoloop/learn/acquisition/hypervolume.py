"""The acquisition function for Pareto, and for Minimize and Maximize with constraints on outputs.

It is the expected improvement of the hypervolume that the feasible measured designs dominate, times the probability
of feasibility. The region that they do not dominate is partitioned into boxes, and the outputs are independent, so the
expectation is a sum of products of one-dimensional integrals. With one objective it is the expected improvement.

All values are on the surrogates' latent scales, with their signs chosen so that smaller is better.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from mesoloop.learn.acquisition.base import JointPrediction
from mesoloop.learn.acquisition.candidates import rank_candidates, select_shortlist
from mesoloop.learn.objectives.goals import get_signs
from mesoloop.learn.objectives.pareto import find_non_dominated
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import remove_duplicates
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.gaussian_process import Indices

MAX_BOX_COUNT = 1500  # more boxes are replaced by a weighted random sample
_MAX_SEARCH_COUNT = 8
_SHORTLIST_SIZE = 100
_REPLICATE_COUNT = 50  # measured designs that compete with the shortlist
_CHUNK_ENTRY_COUNT = 50_000  # boxes times points, so that the temporary arrays stay in the CPU cache
_REFERENCE_MARGIN = 0.1
_MIN_EMPTY_REFERENCE = 3.0  # without a feasible design, any value is an improvement
_REPLICATE_WEIGHT = 0.3  # the formula counts a rise of a measured design's estimate, but not a fall
_UNBOUNDED = -1e3  # stands for minus infinity on a latent scale


@dataclass(frozen=True)
class BoxPartition:
    """Disjoint boxes that cover the points below a reference that a front does not dominate.

    Attributes:
        levels: The coordinates of the boxes' faces, with shape (levels, objectives).
        lower, upper: The indices in `levels` of each box's faces, with shape (boxes, objectives).
        weights: The inverse of the probability with which each box was kept.
    """

    levels: FloatArray
    lower: Indices
    upper: Indices
    weights: FloatArray

    @classmethod
    def from_front(cls, front: FloatArray, reference: FloatArray, rng: np.random.Generator) -> BoxPartition:
        """Split the box below `reference` at each point of `front` in turn."""
        front = front[np.argsort(front[:, 0], kind="stable")]
        objective_count = len(reference)
        levels = np.sort(np.vstack([np.full(objective_count, _UNBOUNDED), np.minimum(front, reference), reference]), 0)
        ranks = np.column_stack([np.searchsorted(levels[:, axis], front[:, axis]) for axis in range(objective_count)])
        lower = np.zeros((1, objective_count), int)
        upper = np.full((1, objective_count), len(levels) - 1)
        weights = np.ones(1)
        # Piece j of a box lies below the point on axis j, and above it on all earlier axes.
        is_same_axis = np.eye(objective_count, dtype=bool)[:, None]
        is_earlier_axis = np.tri(objective_count, k=-1, dtype=bool)[:, None]
        for point in ranks:
            is_split = (upper > point).all(axis=1)
            piece_lower = np.where(is_earlier_axis, np.maximum(lower[is_split], point), lower[is_split])
            piece_upper = np.where(is_same_axis, point, upper[is_split])
            is_nonempty = (piece_lower < piece_upper).all(axis=2)
            lower = np.vstack([lower[~is_split], piece_lower[is_nonempty]])
            upper = np.vstack([upper[~is_split], piece_upper[is_nonempty]])
            weights = np.append(weights[~is_split], weights[is_split][is_nonempty.nonzero()[1]])
            if len(weights) > MAX_BOX_COUNT:
                # Predictions rarely exceed the front's best values by much, so those limit the relevant volume.
                bounded = np.maximum(levels, levels[1] - _REFERENCE_MARGIN * (reference - levels[1]))
                widths = np.take_along_axis(bounded, upper, 0) - np.take_along_axis(bounded, lower, 0)
                kept, probabilities = _sample_by_size(weights * widths.prod(axis=1), MAX_BOX_COUNT * 3 // 4, rng)
                lower, upper, weights = lower[kept], upper[kept], weights[kept] / probabilities
        return cls(levels, lower, upper, weights)

    def compute_expected_improvement(self, means: FloatArray, deviations: FloatArray) -> FloatArray:
        """Return the expected volume of the boxes that normal values dominate. Both have shape (points, objectives)."""
        improvements = np.empty(len(means))
        chunk_size = 1 + _CHUNK_ENTRY_COUNT // len(self.weights)
        for start in range(0, len(means), chunk_size):
            rows = slice(start, start + chunk_size)
            volumes = np.ones((1, 1))
            for axis in range(means.shape[1]):
                integrals = _integrate_normal_cdf(self.levels[:, [axis]], means[rows, axis], deviations[rows, axis])
                volumes = volumes * (integrals[self.upper[:, axis]] - integrals[self.lower[:, axis]])
            improvements[rows] = self.weights @ volumes
        return np.maximum(improvements, 0)


def _sample_by_size(sizes: FloatArray, count: int, rng: np.random.Generator) -> tuple[Indices, FloatArray]:
    """Return `count` indices by priority sampling (Duffield, Lund and Thorup), and their inclusion probabilities."""
    sizes = sizes + 1e-300
    priorities = sizes / (1 - rng.random(len(sizes)))
    order = np.argsort(-priorities)
    return order[:count], np.minimum(sizes[order[:count]] / priorities[order[count]], 1)


def _integrate_normal_cdf(levels: FloatArray, means: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return E[max(level - Y, 0)] for a normal Y, with shape (levels, points)."""
    deviations = np.maximum(deviations, 1e-9)
    z = (levels - means) / deviations
    return deviations * (z * special.ndtr(z) + np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi))


def maximize_hypervolume_improvement(
    posterior: Posterior, taken: Points, pending: Points, n: int, noisy: bool, rng: np.random.Generator
) -> Points:
    """Greedily select up to `n` points; see `Acquisition`.

    A pending or selected point joins the front at its predicted values, and reduces the variances around it.
    """
    selected = taken[:0]
    # A search for candidates converges on one gap in the front, so a batch takes several searches.
    for search_index in range(min(n, _MAX_SEARCH_COUNT)):
        count = len(range(search_index, n, _MAX_SEARCH_COUNT))
        points = _select_points(
            posterior, np.vstack([taken, selected]), np.vstack([pending, selected]), count, noisy, rng
        )
        selected = np.vstack([selected, points])
    return selected


def _select_points(
    posterior: Posterior, taken: Points, pending: Points, n: int, noisy: bool, rng: np.random.Generator
) -> Points:
    """Search for candidates once, and greedily select up to `n` of them."""
    space = posterior.space
    incumbents = np.vstack([posterior.measured.points, pending[space.are_feasible(pending)]])
    values = posterior.estimate_objectives(incumbents, latent=True)
    is_on_front = find_non_dominated(values, posterior.feasibility.are_medians_feasible(incumbents))
    front = values[is_on_front]
    reference = _select_reference(posterior, incumbents)
    partition = BoxPartition.from_front(front, reference, rng)
    conditioned = {name: surrogate.condition_on_pending(pending) for name, surrogate in posterior.surrogates.items()}

    def compute_scores(points: Points) -> FloatArray:
        latents = {name: surrogate.predict_latent(points) for name, surrogate in conditioned.items()}
        noises = {name: posterior.surrogates[name].predict_noise(points) for name in posterior.goal.outputs}
        log_gains = _compute_log_gains(posterior, partition, latents, noises)
        return log_gains + posterior.compute_log_success_weight(points, latents)

    ranked_incumbents = incumbents[np.argsort(-compute_scores(incumbents))] if len(incumbents) else incumbents
    parents = np.vstack([rng.permutation(incumbents[is_on_front]), ranked_incumbents])
    shortlist_size = max(_SHORTLIST_SIZE, 3 * n)
    candidates = rank_candidates(space, compute_scores, remove_duplicates(parents), taken, shortlist_size, rng)
    replicates = remove_duplicates(ranked_incumbents)[: _REPLICATE_COUNT * noisy]
    points = np.vstack([replicates, select_shortlist(candidates, shortlist_size)])
    if not len(points):
        return points

    predictions = {
        name: JointPrediction(*conditioned[name].predict_latent(points, joint=True), surrogate.predict_noise(points))
        for name, surrogate in posterior.surrogates.items()
    }
    noises = {name: prediction.noise for name, prediction in predictions.items()}
    is_measured = np.arange(len(points)) < len(replicates)
    selected: list[int] = []
    while len(selected) < n and (noisy or not is_measured.all()):
        if selected:
            point = points[selected[-1:]]
            if posterior.feasibility.are_medians_feasible(point)[0]:
                front = np.vstack([front, posterior.estimate_objectives(point, latent=True)])
                partition = BoxPartition.from_front(front, reference, rng)
        latents = {name: (item.mean, item.covariance.diagonal()) for name, item in predictions.items()}
        scores = _compute_log_gains(posterior, partition, latents, noises)
        scores += posterior.compute_log_success_weight(points, latents)
        scores[is_measured] += np.log(_REPLICATE_WEIGHT) if noisy else -np.inf
        selected.append(int(scores.argmax()))
        is_measured[selected[-1]] = True
        for prediction in predictions.values():
            prediction.condition_on_point(selected[-1])
    return points[selected]


def _select_reference(posterior: Posterior, points: Points) -> FloatArray:
    """Return the reference point: somewhat beyond the worst values at `points`, unless those are outliers."""
    space = posterior.space
    if space.fixed:  # trials at other values, such as cheap fidelity levels, show how far the front extends
        points = np.vstack([points, space.assign_values(posterior.evaluated_points, space.fixed)])
    all_values = posterior.estimate_objectives(points, latent=True)
    front = all_values[find_non_dominated(all_values, posterior.feasibility.are_medians_feasible(points))]
    if not len(front):
        return all_values.max(axis=0, initial=_MIN_EMPTY_REFERENCE)
    worst = all_values.max(axis=0)
    nadir = front.max(axis=0)
    extent = np.maximum(np.maximum(nadir, np.median(all_values, axis=0)) - front.min(axis=0), 1e-3)
    return np.minimum(worst, nadir + extent) + _REFERENCE_MARGIN * extent


def _compute_log_gains(
    posterior: Posterior,
    partition: BoxPartition,
    latents: Mapping[str, tuple[FloatArray, FloatArray]],
    noises: Mapping[str, FloatArray],
) -> FloatArray:
    """Return the log of the expected hypervolume improvement by a trial at each point, if it is feasible."""
    means = []
    deviations = []
    for name, sign in get_signs(posterior.goal).items():
        mean, variance = latents[name]
        variance = np.maximum(variance, 0)
        means.append(sign * mean)
        if posterior.noise_states[name]:  # the front holds estimates, which a noisy trial moves by less
            deviations.append(variance / np.sqrt(variance + noises[name]))
        else:
            deviations.append(np.sqrt(variance + noises[name]))
    return np.log(partition.compute_expected_improvement(np.column_stack(means), np.column_stack(deviations)) + 1e-300)
