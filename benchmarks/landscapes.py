"""Search problems with known optima, for benchmarks/search.py: lookup tables and generated landscapes."""

import csv
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from regression_tables import load_table

import mesoloop as ml

TABLE_DIRECTORY = Path(__file__).parent / "tables"
PUBLIC_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Problem:
    """A function to minimize.

    Attributes:
        success_threshold: A search succeeds when it evaluates a design whose true value is at most this.
        budget: The maximum number of evaluations.
        noise: The standard deviation of a measurement, which the search is told.
        get_replicates: Returns the laboratory measurements of a design. A trial gives a random one, without an error.
    """

    space: ml.Space
    compute_value: Callable[[dict], float]
    success_threshold: float
    budget: int
    noise: float = 0.0
    get_replicates: Callable[[dict], np.ndarray] | None = None

    def measure_design(self, design: dict, rng: np.random.Generator) -> float:
        """Return the result of one trial."""
        if self.get_replicates:
            return float(rng.choice(self.get_replicates(design)))
        return self.compute_value(design) + self.noise * rng.normal()


@functools.cache
def load_table_problem(path: Path, column: str, top_count: int, budget: int) -> Problem:
    """Return the problem of finding one of the `top_count` sequences with the smallest `column` in a CSV file."""
    with path.open() as file:
        values = {row["sequence"]: float(row[column]) for row in csv.DictReader(file)}
    space = ml.Space.of_pool({"sequence": sequence} for sequence in values)
    return Problem(space, lambda design: values[design["sequence"]], sorted(values.values())[top_count - 1], budget)


@functools.cache
def load_pool_problem(path: str, column: int, sign: int, top_count: int, has_header: bool = True) -> Problem:
    """Return the problem of finding one of the `top_count` designs with the smallest mean of `sign` times `column`."""
    space, designs, replicates = load_table(path, column, has_header)
    values = {tuple(design.values()): sign * rows for design, rows in zip(designs, replicates, strict=True)}

    def get_replicates(design: dict) -> np.ndarray:
        return values[tuple(design.values())]

    threshold = sorted(rows.mean() for rows in values.values())[top_count - 1]
    return Problem(
        space.among(designs), lambda design: get_replicates(design).mean(), threshold, 50, get_replicates=get_replicates
    )


def create_pool_problem(seed: int) -> Problem:
    """Return a pool of 200 designs in 3 to 8 variables, with ridge functions and three replicates of unstated noise."""
    rng = np.random.default_rng([seed, 1])
    dimension = rng.integers(3, 9)
    points = rng.beta(*rng.uniform(0.7, 3, (2, dimension)), (200, dimension))
    directions = rng.normal(size=(dimension, 3)) * rng.exponential(size=(dimension, 1))
    ridges = (points - points.mean(axis=0)) @ directions
    means = np.sin(1.3 * ridges / ridges.std(axis=0) + rng.uniform(0, 2 * np.pi, 3)) @ rng.normal(size=3)
    means /= means.std()
    replicates = means[:, None] + rng.uniform(0.1, 0.5) * rng.standard_t(4, (200, 3))
    designs = [{f"x{column}": value for column, value in enumerate(point)} for point in points.tolist()]
    rows = {tuple(design.values()): row for row, design in enumerate(designs)}
    return Problem(
        ml.Space.of_pool(designs),
        lambda design: means[rows[tuple(design.values())]],
        np.sort(means)[2],
        budget=50,
        get_replicates=lambda design: replicates[rows[tuple(design.values())]],
    )


def _create_enumerated_problem(
    variable: ml.Sequence, compute_energies: Callable, top_count: int, budget: int, noise: float = 0.0
) -> Problem:
    """Return the problem of finding one of the `top_count` lowest energies, standardized over all sequences."""
    space = ml.Space(sequence=variable)
    energies = compute_energies(space.enumerated_points.astype(int))
    energies = (energies - energies.mean()) / energies.std()
    values = dict(zip(variable.decode(space.enumerated_points), energies.tolist(), strict=True))
    return Problem(space, lambda design: values[design["sequence"]], np.sort(energies)[top_count - 1], budget, noise)


def create_rugged_problem(seed: int) -> Problem:
    """Return a Kauffman NK landscape: each of 16 sites adds a random energy that depends on it and the next two."""
    site_energies = np.random.default_rng(seed).normal(size=(16, 2, 2, 2))

    def compute_energies(letters: np.ndarray) -> np.ndarray:
        return site_energies[np.arange(16), letters, np.roll(letters, -1, 1), np.roll(letters, -2, 1)].sum(axis=1)

    variable = ml.Sequence("AB", counts={"A": 8, "B": 8})
    return _create_enumerated_problem(variable, compute_energies, top_count=5, budget=70)


def create_noisy_problem(seed: int) -> Problem:
    """Return an Ising chain of 14 spins with a smooth field and decaying couplings, and noise of 0.3 deviations."""
    rng = np.random.default_rng(seed)
    sites = np.arange(14)
    field = np.cos(np.pi * np.outer(sites + 0.5, [1, 2, 3]) / 14) @ rng.normal(size=3) * 0.4
    coupling_by_distance = rng.normal(size=14) * 0.75**sites
    couplings = np.triu(coupling_by_distance[np.abs(sites[:, None] - sites)], 1) * 1.5

    def compute_energies(letters: np.ndarray) -> np.ndarray:
        spins = 2 * letters - 1
        return spins @ field + ((spins @ couplings) * spins).sum(axis=1)

    variable = ml.Sequence("AB", counts={"A": 7, "B": 7})
    return _create_enumerated_problem(variable, compute_energies, top_count=5, budget=40, noise=0.3)


def create_peptide_problem(seed: int) -> Problem:
    """Return a peptide of ten residues, whose site and contact energies depend on three latent letter properties."""
    rng = np.random.default_rng(seed)
    alphabet = "ACDEFGHIKLMNPQRSTVWY"
    properties = rng.normal(size=(20, 3))
    site_energies = (rng.normal(size=(10, 3)) + 0.5 * rng.normal(size=3)) @ properties.T
    contact_energies = 0.4 * properties @ rng.normal(size=(3, 3)) @ properties.T

    def compute_value(design: dict) -> float:
        letters = np.array([alphabet.index(letter) for letter in design["sequence"]])
        return float(site_energies[np.arange(10), letters].sum() + contact_energies[letters[:-1], letters[1:]].sum())

    min_energies = site_energies[0]  # by last letter, for the Viterbi recursion
    for energies in site_energies[1:]:
        min_energies = (min_energies[:, None] + contact_energies).min(axis=0) + energies
    mean_energy = site_energies.mean(axis=1).sum() + 9 * contact_energies.mean()
    threshold = mean_energy + 0.6 * (min_energies.min() - mean_energy)
    return Problem(ml.Space(sequence=ml.Sequence(alphabet, 10)), compute_value, threshold, budget=60)


def create_formulation_problem(seed: int) -> Problem:
    """Return a curved valley with a sinusoidal term, in three real variables, an integer and a choice."""
    rng = np.random.default_rng(seed)
    center = rng.uniform(0.2, 0.8, 4)
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    offsets = dict(zip("abc", rng.permutation([0.0, 0.2, 0.5]), strict=True))

    def compute_value(design: dict) -> float:
        rotated = rotation @ (np.array([design["x"], design["y"], design["z"], design["n"] / 20]) - center)
        valley = 12 * (rotated[0] - rotated[1] ** 2) ** 2 + np.array([1, 3, 6]) @ rotated[1:] ** 2
        return float(valley + 0.1 * np.sin(6 * rotated[2]) ** 2 + offsets[design["solvent"]])

    space = ml.Space(**dict.fromkeys("xyz", ml.Real(0, 1)), n=ml.Integer(0, 20), solvent=ml.Choice("abc"))
    return Problem(space, compute_value, success_threshold=0.03, budget=60)


# Each factory takes a seed.
PROBLEMS: dict[str, Callable[[int], Problem]] = {
    "sige": lambda seed: load_table_problem(PUBLIC_DATA_DIRECTORY / "mdts_sige16.csv", "value", 2, budget=120),
    "dispersants": lambda seed: load_table_problem(
        PUBLIC_DATA_DIRECTORY / "jablonka_dispersants.csv", "deltaGmin", 3, budget=60
    ),
    "noisy": create_noisy_problem,
    "rugged": create_rugged_problem,
    "peptide": create_peptide_problem,
    "formulation": create_formulation_problem,
    "agnp": lambda seed: load_pool_problem("data/AgNP_dataset.csv", 5, 1, top_count=3),
    "p3ht": lambda seed: load_pool_problem("files/P3HT_dataset.csv", 5, -1, top_count=3),
    "hplc": lambda seed: load_pool_problem("data/olympus_hplc.csv", 6, -1, top_count=10, has_header=False),
    "cofs": lambda seed: load_pool_problem("data/cofs.csv", 14, -1, top_count=2),
    "pool": create_pool_problem,
    "surfactant8": lambda seed: load_table_problem(TABLE_DIRECTORY / "surfactant8.csv", "tension", 3, budget=70),
    "surfactant10": lambda seed: load_table_problem(TABLE_DIRECTORY / "surfactant10.csv", "tension", 5, budget=252),
}
