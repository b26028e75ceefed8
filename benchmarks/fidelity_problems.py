"""Finite search problems with a cheap and an expensive fidelity level, for benchmarks/fidelity.py."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from landscapes import PUBLIC_DATA_DIRECTORY


@dataclass(frozen=True)
class FidelityProblem:
    """A pool in which to find the row with the largest expensive value.

    Attributes:
        points: The rows' features, scaled to the unit cube.
        cheap_values: The value of each row at the cheap level.
        values: The value of each row at the expensive level, which costs 1.
        cheap_cost: The cost of the cheap level.
    """

    points: np.ndarray
    cheap_values: np.ndarray
    values: np.ndarray
    cheap_cost: float


@functools.cache
def _load_cofs() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    table = pd.read_csv(PUBLIC_DATA_DIRECTORY / "cofs.csv")
    features = table.iloc[:, :-2].to_numpy()
    return (features - features.min(axis=0)) / np.ptp(features, axis=0), table.LF.to_numpy(), table.HF.to_numpy()


def _compute_ridges(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random sum of four ridge functions, with zero mean and unit variance."""
    directions = rng.normal(size=(points.shape[1], 4)) * rng.exponential(size=(points.shape[1], 1))
    ridges = (points - points.mean(axis=0)) @ directions
    values = np.sin(1.5 * ridges / ridges.std(axis=0) + rng.uniform(0, 2 * np.pi, 4)) @ rng.normal(size=4)
    return (values - values.mean()) / values.std()


def create_cofs_problem(seed: int, cheap_level: str = "real") -> FidelityProblem:
    """Return Gantzler et al.'s frameworks, with their cheap level or a useless or misleading substitute."""
    points, cheap_values, values = _load_cofs()
    rng = np.random.default_rng([seed, 2])
    threshold = np.quantile(cheap_values, 0.95)
    substitutes = {
        "real": cheap_values,
        "shuffled": rng.permutation(cheap_values),
        "unrelated": values.mean() + values.std() * _compute_ridges(points, rng),
        "reversed": cheap_values.max() + cheap_values.min() - cheap_values,
        # Accurate, except that the best 5% of the rows are reflected to mediocre or poor values.
        "deceptive": np.maximum(np.minimum(cheap_values, 2 * threshold - cheap_values), cheap_values.min()),
    }
    return FidelityProblem(points, substitutes[cheap_level], values, 0.065)


def create_ridge_problem(seed: int, correlation: float) -> FidelityProblem:
    """Return 500 rows of 4 to 8 features. The cheap level has a smooth bias, another unit and an offset."""
    rng = np.random.default_rng([seed, 3])
    points = rng.random((500, rng.integers(4, 9)))
    values = _compute_ridges(points, rng)
    cheap_values = correlation * values + np.sqrt(1 - correlation**2) * _compute_ridges(points, rng)
    return FidelityProblem(points, rng.lognormal() * cheap_values + 3 * rng.normal(), values, 0.1)


def create_hartmann_problem(seed: int) -> FidelityProblem:
    """Return 1,000 random rows of the Hartmann function in six variables. The cheap level has perturbed weights."""
    exponents = np.array(
        [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
    )
    centers = 1e-4 * np.array(
        [
            [1312, 1696, 5569, 124, 8283, 5886],
            [2329, 4135, 8307, 3736, 1004, 9991],
            [2348, 1451, 3522, 2883, 3047, 6650],
            [4047, 8828, 8732, 5743, 1091, 381],
        ]
    )
    weights = np.array([1, 1.2, 3, 3.2])
    rng = np.random.default_rng([seed, 4])
    points = rng.random((1000, 6))
    peaks = np.exp(-(exponents * (points[:, None] - centers) ** 2).sum(axis=2))
    return FidelityProblem(points, peaks @ (weights + 0.5 * rng.normal(size=4)), peaks @ weights, 0.1)


# Each factory takes a seed.
PROBLEMS: dict[str, Callable[[int], FidelityProblem]] = {
    "cofs": create_cofs_problem,
    **{
        f"cofs-{cheap_level}": functools.partial(create_cofs_problem, cheap_level=cheap_level)
        for cheap_level in ("shuffled", "unrelated", "reversed", "deceptive")
    },
    "ridges": functools.partial(create_ridge_problem, correlation=0.95),
    "ridges-unrelated": functools.partial(create_ridge_problem, correlation=0),
    "hartmann": create_hartmann_problem,
}
