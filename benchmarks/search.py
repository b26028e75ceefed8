"""Count the distinct designs that each search method evaluates until it finds one of the best.

    python benchmarks/search.py [--problems sige noisy ...] [--methods auto tpe ...] [--seeds 30]
    python benchmarks/search.py --paper

The Optuna methods need `pip install optuna torch`. An unsuccessful search counts all the designs that it evaluated, so
a mean that includes one is a lower bound. Repeated designs are not counted, up to eight proposals for each design of
the budget. On a noisy problem every trial counts, and each method also selects an answer at the end of the budget.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from landscapes import PROBLEMS, Problem
from scipy.stats import norm, sem

import mesoloop as ml

GOAL = ml.Minimize("y")
MAX_PROPOSALS_PER_DESIGN = 8
PLAIN_GP_INITIAL_COUNT = 5
MAX_PLAIN_GP_DESIGNS = 2000
EXPLORATION_CONSTANTS = 0.3, 1, 3, 10, 30

type Measure = Callable[[dict], float]
type GetAnswer = Callable[[], dict]
type Search = Callable[[Problem, int, Measure], Iterator[GetAnswer]]  # takes a seed, and yields after each trial


class SearchResult(NamedTuple):
    evaluation_count: int
    is_successful: bool
    excess: float  # the answer's true value minus the success threshold; NaN without noise


def create_mesoloop_search(strategy: object) -> Search:
    def run_trials(problem: Problem, seed: int, measure: Measure) -> Iterator[GetAnswer]:
        campaign = ml.Campaign(problem.space, GOAL, seed, strategy)
        while True:
            trial = campaign.ask()
            campaign.tell(trial, ml.Estimate(measure(trial.design), problem.noise or None))
            yield lambda: campaign.best().design

    return run_trials


def suggest_design(trial, space: ml.Space) -> dict:
    """Return a design from an Optuna `trial`. A sequence of fixed composition is encoded as random sort keys."""
    design = {}
    for name, variable in space.items():
        if isinstance(variable, ml.Sequence) and variable.counts:
            sort_keys = [trial.suggest_float(f"{name}{site}", 0, 1) for site in range(variable.length)]
            letters = "".join(letter * count for letter, count in variable.counts.items())
            design[name] = "".join(letters[rank] for rank in np.argsort(np.argsort(sort_keys)))
        elif isinstance(variable, ml.Sequence):
            site_names = [f"{name}{site}" for site in range(variable.length)]
            design[name] = "".join(trial.suggest_categorical(site, list(variable.alphabet)) for site in site_names)
        elif isinstance(variable, ml.Choice):
            design[name] = trial.suggest_categorical(name, variable.values)
        else:
            suggest_number = trial.suggest_int if isinstance(variable, ml.Integer) else trial.suggest_float
            design[name] = suggest_number(name, variable.low, variable.high)
    return design


class SequencePool:
    """A pool of sequences for Optuna, which searches it by length, block density and composition."""

    def __init__(self, space: ml.Space) -> None:
        self._designs = space.decode(space.pool)
        rows = []
        for design in self._designs:
            sequence = design["sequence"]
            boundary_count = sum(first != second for first, second in pairwise(sequence))
            fractions = [sequence.count(letter) / len(sequence) for letter in space["sequence"].alphabet]
            rows.append([len(sequence), boundary_count / len(sequence), *fractions])
        features = np.array(rows)
        self._features = (features - features.min(axis=0)) / np.ptp(features, axis=0)

    def suggest_design(self, trial) -> dict:
        """Return the unused design that is nearest to the features from an Optuna `trial`."""
        suggested = [trial.suggest_float(f"feature{index}", 0, 1) for index in range(self._features.shape[1])]
        nearest_index = np.nanargmin(((self._features - suggested) ** 2).sum(axis=1))
        self._features[nearest_index] = np.nan
        return self._designs[nearest_index]


def create_optuna_search(sampler_name: str) -> Search:
    def run_trials(problem: Problem, seed: int, measure: Measure) -> Iterator[GetAnswer]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        options = {"deterministic_objective": not problem.noise} if sampler_name == "GPSampler" else {}
        study = optuna.create_study(sampler=getattr(optuna.samplers, sampler_name)(seed=seed, **options))
        pool = None if problem.space.pool is None else SequencePool(problem.space)
        designs = []
        while True:
            trial = study.ask()
            designs.append(pool.suggest_design(trial) if pool else suggest_design(trial, problem.space))
            study.tell(trial, measure(designs[-1]))
            yield lambda: designs[study.best_trial.number]

    return run_trials


def run_plain_gp_trials(problem: Problem, seed: int, measure: Measure) -> Iterator[GetAnswer]:
    """Search a finite space by expected improvement, with scikit-learn's Gaussian process and five random designs.

    The Matérn 5/2 kernel has a length scale for each number, or one for all the sites of a sequence.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    warnings.simplefilter("ignore", ConvergenceWarning)
    space = problem.space
    points = space.enumerated_points
    length_scale = np.sqrt(space.columns) / 2 * (1 if space.sequences else np.ones(space.columns))
    kernel = ConstantKernel(1, (0.01, 100)) * Matern(length_scale, (0.05, 100), 2.5) + WhiteKernel(0.1, (1e-6, 1))
    order = np.random.default_rng(seed).permutation(len(points))
    indices, values = [], []
    while True:
        index = order[len(indices)]
        if len(indices) >= PLAIN_GP_INITIAL_COUNT:
            process = GaussianProcessRegressor(kernel, normalize_y=True).fit(points[indices], values)
            mean, deviation = process.predict(points, return_std=True)
            z = (min(values) - mean) / deviation
            improvement = deviation * (z * norm.cdf(z) + norm.pdf(z))
            improvement[indices] = -np.inf
            index = improvement.argmax()
        indices.append(index)
        values.append(measure(space.decode(points[[index]])[0]))
        yield lambda: space.decode(points[[indices[np.argmin(values)]]])[0]


METHODS = {name: create_mesoloop_search(name) for name in ("auto", "random", "mcts", "mcts-forest")}
METHODS["plain-gp"] = run_plain_gp_trials
METHODS |= {"tpe": create_optuna_search("TPESampler"), "optuna-gp": create_optuna_search("GPSampler")}


def is_supported(method: str, space: ml.Space) -> bool:
    """Return whether `method` can search `space`. The plain Gaussian process needs a list of all designs."""
    if method == "plain-gp":
        return space.size <= MAX_PLAIN_GP_DESIGNS
    return method not in ("tpe", "optuna-gp") or space.pool is None or bool(space.sequences)


def run_search(problem: Problem, search: Search, seed: int) -> SearchResult:
    """Run `search` until it succeeds or its budget is spent. On a noisy problem it always spends the budget."""
    rng = np.random.default_rng(seed)
    true_values = {}  # one entry for each counted evaluation

    def measure_design(design: dict) -> float:
        key = len(true_values) if problem.noise or problem.get_replicates else tuple(design.values())
        true_values[key] = problem.compute_value(design)
        return problem.measure_design(design, rng)

    for proposal_count, get_answer in enumerate(search(problem, seed, measure_design), 1):
        success_indices = np.flatnonzero(np.array(list(true_values.values())) <= problem.success_threshold)
        is_successful = len(success_indices) > 0
        is_spent = len(true_values) >= problem.budget or proposal_count >= MAX_PROPOSALS_PER_DESIGN * problem.budget
        if is_spent or (is_successful and not problem.noise):
            excess = problem.compute_value(get_answer()) - problem.success_threshold if problem.noise else np.nan
            return SearchResult(success_indices[0] + 1 if is_successful else len(true_values), is_successful, excess)
    raise AssertionError("The search ended before its budget was spent.")


def summarize_searches(problem_name: str, search: Search, seeds: range) -> tuple[float, str]:
    """Run `search` with each of `seeds`, and return the mean evaluation count and a line of statistics."""
    start_time = time.process_time()
    results = [run_search(PROBLEMS[problem_name](seed), search, seed) for seed in seeds]
    counts, successes, excesses = np.array(results).T
    text = f"{counts.mean():.1f} ± {sem(counts):.1f}, median {np.median(counts):g}, "
    text += f"{successes.sum():.0f} of {len(seeds)} reached, {time.process_time() - start_time:.0f} s"
    if np.isfinite(excesses).all():
        text += f"; answer's excess {excesses.mean():.2f} ± {sem(excesses):.2f}"
    return counts.mean(), text


def run_paper_comparison(seed_count: int) -> None:
    """Repeat the star-copolymer paper's test. The exploration constant c is tuned and scored on different seeds."""
    scoring_seeds = range(seed_count)
    tuning_seeds = range(seed_count, 2 * seed_count)
    for name in "surfactant8", "surfactant10":
        for method in "auto", "random", "tpe":
            print(f"{name}, {method}: {summarize_searches(name, METHODS[method], scoring_seeds)[1]}", flush=True)
        for method, use_forest in ("mcts", False), ("mcts-forest", True):
            searches = {c: create_mesoloop_search(ml.MCTS(GOAL, c, forest=use_forest)) for c in EXPLORATION_CONSTANTS}
            mean_counts = {c: summarize_searches(name, search, tuning_seeds)[0] for c, search in searches.items()}
            best_c = min(mean_counts, key=mean_counts.get)
            print(f"{name}, {method}, c = {best_c}: {summarize_searches(name, searches[best_c], scoring_seeds)[1]}")
            print("  tuning: " + ", ".join(f"{mean:.1f} at {c}" for c, mean in mean_counts.items()), flush=True)


if __name__ == "__main__":
    default_problems = [name for name in PROBLEMS if not name.startswith("surfactant")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=default_problems)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--paper", action="store_true")
    arguments = parser.parse_args()
    if arguments.paper:
        run_paper_comparison(arguments.seeds)
    else:
        for method in arguments.methods:
            for problem_name in arguments.problems:
                space = PROBLEMS[problem_name](0).space
                if not is_supported(method, space):
                    continue
                _, statistics = summarize_searches(problem_name, METHODS[method], range(arguments.seeds))
                print(f"{problem_name}, {method}: {statistics}", flush=True)
