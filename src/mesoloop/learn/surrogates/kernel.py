"""The covariance of two designs: a Matérn or RBF function of a weighted sum of squared distances.

A numeric or categorical variable contributes one distance, and a sequence one for each of its feature blocks. The
weights are fitted, and so is the correlation between a sequence and the reverse of another.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from scipy import sparse, special

from mesoloop.learn.space.space import Space, make_point_keys
from mesoloop.learn.space.variables import Choice, FloatArray, Points
from mesoloop.learn.surrogates.fidelity_kernel import FidelityKernel
from mesoloop.learn.surrogates.kmers import FeatureMatrix, compute_feature_blocks
from mesoloop.learn.surrogates.levels import Levels

type Shape = Literal["matern", "rbf"]
type Features = Any
# From theta to the covariance matrix K, and a function from a matrix W to the gradient of sum(W * K) by theta.
type KernelEvaluator = Callable[[FloatArray], tuple[FloatArray, Callable[[FloatArray], FloatArray]]]

OFFSET_VARIANCE = 1.0  # of the constant mean, since the trials of a search are a biased sample of it
_MAX_TASK_COUNT = 8  # each task has three hyperparameters
_PRIOR_SAMPLE_COUNT = 32  # random points, whose mean distances set the priors of the weights
_MIN_MEAN_DISTANCE = 1e-3  # a sequence's feature block with a smaller one is constant, and is dropped
_CHUNK_ENTRY_COUNT = 12_000  # covariances computed at a time, so that the temporary arrays stay in the CPU cache


class Kernel(Protocol):
    """A covariance function whose parameters `theta` are unbounded and have independent normal priors."""

    prior_mean: FloatArray
    prior_deviation: FloatArray
    levels: Levels

    def compute_features(self, points: Points) -> Features:
        """Return the representation of `points` that the other methods take. It does not depend on `theta`."""

    def compute_covariance(self, theta: FloatArray, left: Features, right: Features) -> FloatArray:
        """Return the covariance matrix, with a row for each point of `left` and a column for each of `right`."""

    def compute_variance(self, theta: FloatArray, features: Features) -> FloatArray:
        """Return the prior variance at each point."""

    def create_evaluator(self, points: Points) -> KernelEvaluator:
        """Return the covariance of `points` and its gradient as a function of `theta`, with distances precomputed."""


def create_kernel(space: Space, shape: Shape = "matern") -> Kernel:
    """Return the default kernel of `space`, which models the bias of cheap fidelity levels or of other tasks.

    A task variable is a fixed `Choice` of a few values, in a space without a fidelity variable.
    """
    kernel = DistanceKernel(space, shape)
    choices = (name for name in space.fixed if isinstance(space[name], Choice))
    name = space.fidelity or next((name for name in choices if 1 < space[name].size <= _MAX_TASK_COUNT), None)
    if name is None:
        return kernel
    last_index = int(space[name].encode([space.fixed[name]]).argmax()) if name in space.fixed else -1
    return FidelityKernel(kernel, Levels(space.spans[name], last_index))


def compute_correlation(shape: Shape, squared_distances: FloatArray) -> tuple[FloatArray, Callable[[], FloatArray]]:
    """Return the Matérn 5/2 or RBF correlation, and a function for its derivative by the squared distance."""
    if shape == "rbf":
        correlation = np.exp(-0.5 * squared_distances)
        return correlation, lambda: -0.5 * correlation
    r = np.sqrt(5 * np.maximum(squared_distances, 0))
    decay = np.exp(-r)
    linear_term = (1 + r) * decay
    return linear_term + r * r * decay / 3, lambda: -5 / 6 * linear_term


@dataclass(frozen=True)
class _FeatureBlock:
    """One feature vector for each point."""

    vectors: FeatureMatrix
    squared_norms: FloatArray

    @classmethod
    def from_vectors(cls, vectors: FeatureMatrix) -> _FeatureBlock:
        return cls(vectors, (vectors * vectors).sum(axis=1))

    def select_rows(self, rows: slice) -> _FeatureBlock:
        return _FeatureBlock(self.vectors[rows], self.squared_norms[rows])

    def compute_distances(self, other: _FeatureBlock) -> FloatArray:
        """Return the matrix of squared distances between the points of this block and those of `other`."""
        if self.vectors.shape[1] == 1:  # broadcasting is faster than a matrix product of rank 1
            distances = (-2 * self.vectors) * other.vectors.T
        else:
            products = self.vectors @ other.vectors.T
            distances = products.toarray() if sparse.issparse(products) else products
            distances *= -2
        distances += self.squared_norms[:, None]
        distances += other.squared_norms
        return distances

    def compute_paired_distances(self, other: _FeatureBlock) -> FloatArray:
        """Return the diagonal of `compute_distances`."""
        return self.squared_norms + other.squared_norms - 2 * (self.vectors * other.vectors).sum(axis=1)


@dataclass(frozen=True)
class _Features:
    blocks: list[_FeatureBlock]
    reversed_blocks: list[_FeatureBlock]  # with each sequence reversed; empty in a space without sequences
    design_hashes: np.ndarray  # likewise empty


class DistanceKernel:
    """The kernel for the points of `space` at one fidelity level.

    `theta` holds the logs of the variance and of each distance's weight. With sequences, it ends with the log of
    each design's independent variance, and the logit of the relative weight of the reversed sequences.
    """

    levels = Levels()

    def __init__(self, space: Space, shape: Shape = "matern") -> None:
        self._space = space
        self._shape = shape
        self._has_sequences = bool(space.sequences)
        self._is_reversible = all(variable.reversible for variable in space.sequences.values())
        self._is_block_used: list[bool] = []
        self._cached_features: tuple[Points, _Features] | None = None

        rng = np.random.default_rng(0)
        samples = space.sample(_PRIOR_SAMPLE_COUNT, rng)
        for name in space.sequences:
            if name in space.fixed:  # the trials may have other values
                samples[:, space.spans[name]] = space[name].sample(_PRIOR_SAMPLE_COUNT, rng)
        priors = [(np.log(1.5), 1.5)]
        for name, matrices in zip(space, self._compute_matrices_by_variable(samples), strict=True):
            if name in space.sequences:
                blocks = map(_FeatureBlock.from_vectors, matrices)
                mean_distances = [float(block.compute_distances(block).mean()) for block in blocks]
                self._is_block_used += [distance > _MIN_MEAN_DISTANCE for distance in mean_distances]
                used_distances = [distance for distance in mean_distances if distance > _MIN_MEAN_DISTANCE]
                priors += [(np.log(0.5 / distance / len(used_distances)), 1.5) for distance in used_distances]
            else:
                self._is_block_used.append(True)
                priors.append((np.log((1 if isinstance(space[name], Choice) else 4) / len(space)), 2.0))
        self._weight_slice = slice(1, len(priors))
        if self._has_sequences:
            priors += [(np.log(0.02), 2.0), (0.0, 3.0)]
        self.prior_mean, self.prior_deviation = np.array(priors).T

    def _compute_matrices_by_variable(self, points: Points) -> list[list[FeatureMatrix]]:
        sequences = self._space.sequences
        return [
            compute_feature_blocks(sequences[name], points[:, span]) if name in sequences else [points[:, span]]
            for name, span in self._space.spans.items()
        ]

    def _compute_blocks(self, points: Points) -> list[_FeatureBlock]:
        matrices = itertools.chain.from_iterable(self._compute_matrices_by_variable(points))
        return list(map(_FeatureBlock.from_vectors, itertools.compress(matrices, self._is_block_used)))

    def compute_features(self, points: Points) -> _Features:
        if not self._has_sequences:
            return _Features(self._compute_blocks(points), [], np.empty(0))
        # Counting k-mers is slow, and consecutive calls often have the same points: one call for each process.
        cached = self._cached_features
        if cached and np.array_equal(cached[0], points):
            return cached[1]
        points = points.copy()
        reversed_points = points.copy()
        for name, variable in self._space.sequences.items():
            span = self._space.spans[name]
            reversed_points[:, span] = variable.reverse_points(points[:, span])
        design_hashes = np.array([hash(key) for key in make_point_keys(points)])
        features = _Features(self._compute_blocks(points), self._compute_blocks(reversed_points), design_hashes)
        self._cached_features = points, features
        return features

    def _split_variance(self, theta: FloatArray) -> list[float]:
        """Return the variance of the direct term and, with sequences, that of the reversed term."""
        variance = np.exp(theta[0])
        if not self._has_sequences:
            return [variance]
        ratio = 1.0 if self._is_reversible else special.expit(theta[-1])
        return [variance / (1 + ratio), variance * ratio / (1 + ratio)]

    def _correlate_distances(self, theta: FloatArray, block_distances: Iterable[FloatArray]) -> FloatArray:
        total: Any = 0
        for weight, distances in zip(np.exp(theta[self._weight_slice]), block_distances, strict=True):
            total += weight * distances
        return compute_correlation(self._shape, total)[0]

    def _correlate_blocks(self, theta: FloatArray, left: list[_FeatureBlock], right: list[_FeatureBlock]) -> FloatArray:
        return self._correlate_distances(theta, map(_FeatureBlock.compute_distances, left, right, strict=True))

    def compute_covariance(self, theta: FloatArray, left: _Features, right: _Features) -> FloatArray:
        variances = self._split_variance(theta)
        if self._has_sequences:
            direct_term = variances[0] * self._correlate_blocks(theta, left.blocks, right.blocks)
            reversed_term = variances[1] * self._correlate_blocks(theta, left.blocks, right.reversed_blocks)
            is_same_design = left.design_hashes[:, None] == right.design_hashes
            return OFFSET_VARIANCE + (direct_term + reversed_term) + np.exp(theta[-2]) * is_same_design

        row_count = len(left.blocks[0].squared_norms)
        column_count = len(right.blocks[0].squared_norms)
        covariance = np.empty((row_count, column_count))
        chunk_row_count = 1 + _CHUNK_ENTRY_COUNT // max(column_count, 1)
        for start in range(0, row_count, chunk_row_count):
            rows = slice(start, start + chunk_row_count)
            chunk = [block.select_rows(rows) for block in left.blocks]
            covariance[rows] = OFFSET_VARIANCE + variances[0] * self._correlate_blocks(theta, chunk, right.blocks)
        return covariance

    def compute_variance(self, theta: FloatArray, features: _Features) -> FloatArray:
        variances = self._split_variance(theta)
        if not self._has_sequences:
            return np.full(len(features.blocks[0].squared_norms), OFFSET_VARIANCE + variances[0])
        distances = map(_FeatureBlock.compute_paired_distances, features.blocks, features.reversed_blocks, strict=True)
        reversed_term = variances[1] * self._correlate_distances(theta, distances)
        return OFFSET_VARIANCE + variances[0] + reversed_term + np.exp(theta[-2])

    def create_evaluator(self, points: Points) -> KernelEvaluator:
        features = self.compute_features(points)
        count = len(points)
        orientations = [features.blocks, features.reversed_blocks] if self._has_sequences else [features.blocks]
        matrices = [
            list(map(_FeatureBlock.compute_distances, features.blocks, blocks, strict=True)) for blocks in orientations
        ]
        distances = np.array(matrices, float).reshape(len(orientations), -1, count * count)  # by block and pair
        is_same_design = (features.design_hashes[:, None] == features.design_hashes).ravel()

        def evaluate_kernel(theta: FloatArray) -> tuple[FloatArray, Callable[[FloatArray], FloatArray]]:
            weights = np.exp(theta[self._weight_slice])
            variances = np.array(self._split_variance(theta))
            correlations, compute_slopes = compute_correlation(self._shape, weights @ distances)
            independent_term = np.exp(theta[-2]) * is_same_design if self._has_sequences else 0

            def compute_gradient(covariance_gradient: FloatArray) -> FloatArray:
                by_entry = covariance_gradient.ravel()
                by_variance = correlations @ by_entry
                by_weight = variances @ (distances @ (compute_slopes() * by_entry)[:, :, None])[:, :, 0]
                gradient = [variances @ by_variance, *(weights * by_weight)]
                if self._has_sequences:
                    ratio = variances[1] / variances[0]
                    gradient.append(independent_term @ by_entry)
                    gradient.append(variances[1] * (1 - ratio) / (1 + ratio) * (by_variance[1] - by_variance[0]))
                return np.array(gradient)

            covariance = OFFSET_VARIANCE + variances @ correlations + independent_term
            return covariance.reshape(count, count), compute_gradient

        return evaluate_kernel
