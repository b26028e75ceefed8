"""Problems with several objectives or with constraints, for benchmarks/pareto.py."""

import csv
import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import moocore
import numpy as np
from scipy.stats import qmc

import mesoloop as ml

DISPERSANT_PATH = Path(__file__).parents[2] / "shared" / "data" / "jablonka_dispersants.csv"
POOL_SIZE = 1000
FOURIER_TERM_COUNT = 40


@dataclass(frozen=True)
class Problem:
    """Objectives to minimize, followed by constrained outputs that must be at most 0.

    Attributes:
        designs: The members of the pool, or None for the unit cube.
        features: The coordinates of the members in the unit cube, by which the peers search a pool.
        values: The true outputs of all members, or of a dense sample of the cube.
        compute_outputs: The true outputs at a point of the cube; None for a pool.
        noise: The standard deviation of a measurement of each output.
    """

    space: ml.Space
    designs: list[dict] | None
    features: np.ndarray
    values: np.ndarray
    objective_count: int
    budget: int
    compute_outputs: Callable[[np.ndarray], np.ndarray] | None = None
    noise: float = 0.0

    @property
    def dimension(self) -> int:
        return self.features.shape[1]

    @property
    def constraint_count(self) -> int:
        return self.values.shape[1] - self.objective_count

    @functools.cached_property
    def reference(self) -> np.ndarray:
        """The reference point of the hypervolume: the worst value of each objective among the feasible designs."""
        return self.select_feasible(self.values).max(axis=0)

    @functools.cached_property
    def max_hypervolume(self) -> float:
        return self.compute_hypervolume(self.values)

    def select_feasible(self, values: np.ndarray) -> np.ndarray:
        """Return the objectives of the rows of `values` that satisfy the constraints."""
        return values[(values[:, self.objective_count :] <= 0).all(axis=1), : self.objective_count]

    def compute_hypervolume(self, values: np.ndarray) -> float:
        """Return the hypervolume of the feasible rows. With one objective, it is the distance to the reference."""
        objectives = self.select_feasible(values)
        return moocore.hypervolume(objectives, ref=self.reference) if len(objectives) else 0.0


@functools.cache
def load_dispersants(is_constrained: bool) -> Problem:
    """Return the three objectives of Jablonka et al., or the first with limits on the other two."""
    with DISPERSANT_PATH.open() as file:
        rows = list(csv.DictReader(file))
    values = np.array([[float(row["deltaGmin"]), -float(row["deltaGmax"]), -float(row["Rg"])] for row in rows])
    if is_constrained:  # deltaGmax in its top quarter, and Rg in its bottom half
        values[:, 1] -= np.quantile(values[:, 1], 0.25)
        values[:, 2] = np.median(values[:, 2]) - values[:, 2]
    designs = [{"sequence": row["sequence"]} for row in rows]
    features = np.array([_describe_sequence(row["sequence"]) for row in rows])
    features = (features - features.min(axis=0)) / np.ptp(features, axis=0)
    objective_count, budget = (1, 80) if is_constrained else (3, 200)
    return Problem(ml.Space.of_pool(designs), designs, features, values, objective_count, budget)


def _describe_sequence(sequence: str) -> list[float]:
    """Return the length, the block density and the composition."""
    boundary_count = sum(first != second for first, second in pairwise(sequence))
    return [len(sequence), *(count / len(sequence) for count in [boundary_count, *map(sequence.count, "ARTW")])]


def create_random_problem(
    seed: int, dimension: int, objective_count: int, constraint_count: int, budget: int, noise: float, is_pool: bool
) -> Problem:
    """Return smooth random functions of unit variance. Each constraint holds in 35% of the space."""
    rng = np.random.default_rng([seed, dimension, objective_count])
    shape = objective_count + constraint_count, FOURIER_TERM_COUNT
    scales = np.exp(rng.uniform(np.log(1), np.log(5), (shape[0], 1, dimension)))  # inverse length scales
    frequencies = scales * rng.standard_t(5, (*shape, dimension))
    phases = rng.uniform(0, 2 * np.pi, shape)

    def compute_sums(points: np.ndarray) -> np.ndarray:
        return np.cos(np.einsum("...d,otd->...ot", points, frequencies) + phases).sum(axis=-1)

    if is_pool:
        points = rng.random((POOL_SIZE, dimension))
    else:  # a sample that includes the faces of the cube
        points = np.clip(1.1 * qmc.Sobol(dimension, rng=rng).random(2**15) - 0.05, 0, 1)
    sums = compute_sums(points)
    offsets = np.quantile(sums, 0.35, axis=0)
    if not (sums <= offsets)[:, objective_count:].all(axis=1).mean() > 0.02:
        return create_random_problem(seed + 10**6, dimension, objective_count, constraint_count, budget, noise, is_pool)
    deviations = sums.std(axis=0)
    values = (sums - offsets) / deviations
    space = ml.Space(**{f"x{index}": ml.Real(0, 1) for index in range(dimension)})
    if is_pool:
        designs = [dict(zip(space, point, strict=True)) for point in points.tolist()]
        return Problem(space.among(designs), designs, points, values, objective_count, budget, noise=noise)

    def compute_outputs(point: np.ndarray) -> np.ndarray:
        return (compute_sums(point) - offsets) / deviations

    return Problem(space, None, points, values, objective_count, budget, compute_outputs, noise)


# Each factory takes a seed.
PROBLEMS: dict[str, Callable[[int], Problem]] = {
    "dispersants": lambda seed: load_dispersants(is_constrained=False),
    "dispersants-constrained": lambda seed: load_dispersants(is_constrained=True),
    "two-noisy": lambda seed: create_random_problem(seed, 4, 2, 0, budget=60, noise=0.1, is_pool=True),
    "two-constrained": lambda seed: create_random_problem(seed, 3, 2, 1, budget=60, noise=0, is_pool=True),
    "one-constrained": lambda seed: create_random_problem(seed, 3, 1, 2, budget=50, noise=0, is_pool=False),
}
