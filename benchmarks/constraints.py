"""Time the sampling of small feasible regions of 30 variables, against BoTorch's hit-and-run sampler.

The seconds are CPU time for 1,000 samples: of the first call, set-up included, and of a later call. Where the exact
distribution of the variables is known, the Kolmogorov-Smirnov distance from it, averaged over them, measures the
spread. It is 0.027 for independent samples. The peer needs `pip install botorch`, and takes only linear constraints.
"""

import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

import mesoloop as ml

SAMPLE_COUNT = 1000
VARIABLE_COUNT = 30
NAMES = [f"x{index}" for index in range(VARIABLE_COUNT)]
UNIT_CUBE = ml.Space(**dict.fromkeys(NAMES, ml.Real(0, 1)))

type Sampler = Callable[[], np.ndarray]
type LinearRows = list[tuple[list[int], list[float], float]]  # columns, coefficients, and the lower bound or the value


@dataclass(frozen=True)
class Problem:
    """A region of the unit cube, with the exact distribution of each variable and its form for BoTorch, if any."""

    build_space: Callable[[], ml.Space]
    marginals: list | None = None
    inequalities: LinearRows | None = None
    equalities: LinearRows | None = None


def create_problems() -> dict[str, Problem]:
    columns = list(range(VARIABLE_COUNT))
    ball = " + ".join(f"({name} - 0.5)^2" for name in NAMES)
    return {
        "mixture": Problem(
            lambda: UNIT_CUBE.adding_up(NAMES, 1),
            [stats.beta(1, VARIABLE_COUNT - 1)] * VARIABLE_COUNT,
            equalities=[(columns, [1.0] * VARIABLE_COUNT, 1.0)],
        ),
        "sum <= 1": Problem(
            lambda: UNIT_CUBE.with_constraints(f"{' + '.join(NAMES)} <= 1"),
            [stats.beta(1, VARIABLE_COUNT)] * VARIABLE_COUNT,
            inequalities=[(columns, [-1.0] * VARIABLE_COUNT, -1.0)],
        ),
        "ordered": Problem(
            lambda: UNIT_CUBE.with_constraints(" <= ".join(NAMES)),
            [stats.beta(column + 1, VARIABLE_COUNT - column) for column in columns],
            inequalities=[([column, column + 1], [-1.0, 1.0], 0.0) for column in columns[:-1]],
        ),
        "ball": Problem(
            lambda: UNIT_CUBE.with_constraints(f"{ball} <= 0.2^2"),
            [stats.beta((VARIABLE_COUNT + 1) / 2, (VARIABLE_COUNT + 1) / 2, loc=0.3, scale=0.4)] * VARIABLE_COUNT,
        ),
        "3 of 30 parts": Problem(lambda: UNIT_CUBE.adding_up(NAMES, 1, max_parts=3)),
    }


def create_sampler(problem: Problem) -> Sampler:
    space = problem.build_space()
    rng = np.random.default_rng(1)
    return lambda: space.sample(SAMPLE_COUNT, rng)


def create_botorch_sampler(problem: Problem) -> Sampler:
    """Return BoTorch's sampler, with the burn-in and thinning that its `optimize_acqf` uses."""
    import torch
    from botorch.utils.sampling import HitAndRunPolytopeSampler, sparse_to_dense_constraints

    def convert_rows(rows: LinearRows | None) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not rows:
            return None
        sparse = [(torch.tensor(columns), torch.tensor(weights).double(), bound) for columns, weights, bound in rows]
        matrix, bounds = sparse_to_dense_constraints(VARIABLE_COUNT, sparse)
        return -matrix, -bounds

    sampler = HitAndRunPolytopeSampler(
        convert_rows(problem.inequalities),
        convert_rows(problem.equalities),
        torch.tensor([[0.0], [1.0]]).double().expand(2, VARIABLE_COUNT),
        n_burnin=10_000,
        n_thinning=32,
        seed=1,
    )
    return lambda: sampler.draw(SAMPLE_COUNT).numpy()


def measure_sampler(create: Callable[[Problem], Sampler], problem: Problem) -> str:
    start_time = time.process_time()
    draw_samples = create(problem)
    samples = draw_samples()
    first_time = time.process_time()
    draw_samples()
    text = f"{first_time - start_time:.2f} s, then {time.process_time() - first_time:.3f} s"
    if not problem.marginals:
        return text
    pairs = zip(samples.T, problem.marginals, strict=True)
    return f"{text}, distance {np.mean([stats.kstest(column, exact.cdf).statistic for column, exact in pairs]):.3f}"


def main() -> None:
    has_botorch = importlib.util.find_spec("botorch") is not None
    if has_botorch:
        importlib.import_module("botorch")  # keeps the import out of the timings
    for name, problem in create_problems().items():
        print(f"{name}: {measure_sampler(create_sampler, problem)}")
        if has_botorch and (problem.inequalities or problem.equalities):
            print(f"  BoTorch: {measure_sampler(create_botorch_sampler, problem)}")


if __name__ == "__main__":
    main()
