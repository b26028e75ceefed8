"""Count the evaluations that each method needs for 99% of the hypervolume of a problem's feasible designs.

    python benchmarks/pareto.py [--problems dispersants ...] [--methods auto botorch ...] [--seeds 20] [--cache FILE]
    python benchmarks/pareto.py --timing

With one objective, that is 99% of the way from the worst feasible value to the constrained optimum. The hypervolume
is that of the evaluated designs' true values. A search that does not reach it counts its whole budget, so a mean that
includes one is a lower bound. The peers need `pip install optuna botorch`. `--cache` keeps finished searches in a file.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pareto_peers
from pareto_peers import Search, search_randomly, search_with_botorch, search_with_optuna
from pareto_problems import PROBLEMS, Problem, create_random_problem
from scipy.stats import sem

import mesoloop as ml

TARGET_FRACTION = 0.99
TIMING_CASES = (1, 2, 50), (1, 2, 300), (3, 0, 50), (3, 0, 300), (6, 0, 300)  # objectives, constraints and trials
MAX_BOTORCH_OBJECTIVES = 3


class SearchResult(NamedTuple):
    fractions: list[float]  # of the maximum hypervolume, after each evaluation
    seconds: float  # CPU time


def create_campaign(problem: Problem, seed: int) -> ml.Campaign:
    """Return a campaign for `problem`, whose outputs are named y0, y1 and so on."""
    names = [f"y{index}" for index in range(problem.values.shape[1])]
    objectives = names[: problem.objective_count]
    goal = ml.Pareto(minimize=objectives) if len(objectives) > 1 else ml.Minimize(objectives[0])
    return ml.Campaign(problem.space, goal, seed, constraints=[f"{name} <= 0" for name in names[len(objectives) :]])


def convert_outputs(problem: Problem, outputs: np.ndarray) -> dict[str, ml.Estimate]:
    return {f"y{index}": ml.Estimate(value, problem.noise or None) for index, value in enumerate(outputs)}


def search_with_mesoloop(problem: Problem, seed: int) -> Search:
    campaign = create_campaign(problem, seed)
    indices = {tuple(design.values()): index for index, design in enumerate(problem.designs or [])}
    while True:
        trial = campaign.ask()
        coordinates = tuple(trial.design.values())
        outputs = yield indices[coordinates] if indices else np.array(coordinates)
        campaign.tell(trial, convert_outputs(problem, outputs))


METHODS = {
    "auto": search_with_mesoloop,
    "random": search_randomly,
    "nsga2": partial(search_with_optuna, "NSGAIISampler"),
    "tpe": partial(search_with_optuna, "TPESampler"),
    "optuna-gp": partial(search_with_optuna, "GPSampler"),
    "botorch": search_with_botorch,
}


def run_search(problem: Problem, method: str, seed: int) -> SearchResult:
    """Run `method` until it reaches TARGET_FRACTION or spends the budget."""
    rng = np.random.default_rng(seed)
    max_hypervolume = problem.max_hypervolume
    start_time = time.process_time()
    search = METHODS[method](problem, seed)
    proposal = next(search)
    true_values = []
    fractions = []
    while True:
        true_values.append(problem.values[proposal] if problem.designs else problem.compute_outputs(proposal))
        fractions.append(problem.compute_hypervolume(np.array(true_values)) / max_hypervolume)
        if fractions[-1] >= TARGET_FRACTION or len(fractions) == problem.budget:
            return SearchResult(fractions, time.process_time() - start_time)
        proposal = search.send(true_values[-1] + problem.noise * rng.normal(size=len(true_values[-1])))


def load_or_run_search(cache_path: Path | None, problem_name: str, method: str, seed: int) -> SearchResult:
    key = [problem_name, method, seed]
    if cache_path and cache_path.exists():
        for stored_key, result in map(json.loads, cache_path.read_text().splitlines()):
            if stored_key == key:
                return SearchResult(*result)
    result = run_search(PROBLEMS[problem_name](seed), method, seed)
    if cache_path:
        with cache_path.open("a") as file:
            print(json.dumps([key, result]), file=file)
    return result


def summarize_results(results: list[SearchResult]) -> str:
    counts = np.array([len(result.fractions) for result in results])
    fractions = np.array([result.fractions[-1] for result in results])
    milliseconds = 1000 * sum(result.seconds for result in results) / counts.sum()
    return (
        f"{counts.mean():.1f} ± {sem(counts):.1f} evaluations, {(fractions >= TARGET_FRACTION).sum()} of "
        f"{len(results)} reached, final fraction {fractions.mean():.3f}, {milliseconds:.0f} ms per evaluation"
    )


def compare_proposal_times(objective_count: int, constraint_count: int, trial_count: int) -> str:
    """Return the CPU time of one proposal, fit included, after random noisy trials in five real variables."""
    import torch

    torch.set_num_threads(1)
    problem = create_random_problem(0, 5, objective_count, constraint_count, trial_count, noise=0.1, is_pool=False)
    campaign = create_campaign(problem, seed=0)
    trials = campaign.ask_batch(trial_count)
    points = problem.space.encode([trial.design for trial in trials])
    measurements = problem.compute_outputs(points)
    measurements += problem.noise * np.random.default_rng(0).normal(size=measurements.shape)
    for trial, outputs in zip(trials, measurements, strict=True):
        campaign.tell(trial, convert_outputs(problem, outputs))

    def propose_with_botorch() -> None:
        model = pareto_peers.fit_botorch_model(problem, torch.tensor(points), measurements)
        acquisition = pareto_peers.create_botorch_acquisition(problem, model, torch.tensor(points))
        pareto_peers.optimize_botorch_acquisition(problem, acquisition)

    seconds = measure_seconds(campaign.ask)
    text = f"{seconds:.2f} s, a batch of 8 {measure_seconds(partial(campaign.ask_batch, 8)):.2f} s"
    text += f", the answer {measure_seconds(campaign.best):.2f} s"
    if objective_count <= MAX_BOTORCH_OBJECTIVES:
        peer_seconds = measure_seconds(propose_with_botorch)
        text += f"; BoTorch {peer_seconds:.2f} s, ratio {peer_seconds / seconds:.0f}"
    return text


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--timing", action="store_true")
    arguments = parser.parse_args()
    if arguments.timing:
        compare_proposal_times(2, 1, 14)  # imports and compiles
        for case in TIMING_CASES:
            print("{} objectives, {} constraints, {} trials:".format(*case), compare_proposal_times(*case), flush=True)
        raise SystemExit
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for problem_name in arguments.problems:
        for method in arguments.methods:
            results = [load_or_run_search(arguments.cache, problem_name, method, seed) for seed in seeds]
            print(f"{problem_name}, {method}: {summarize_results(results)}", flush=True)
