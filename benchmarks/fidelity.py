"""Measure the cost at which each method first evaluates a pool's best row at the expensive fidelity level.

    python benchmarks/fidelity.py [--problems cofs ridges ...] [--methods auto single tpe ...] [--seeds 20]

The unit is the cost of one expensive evaluation. An unsuccessful search counts the whole budget, so a mean that
includes one is a lower bound. The peers need `pip install optuna botorch`.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from fidelity_problems import PROBLEMS, FidelityProblem
from scipy.stats import sem

import mesoloop as ml

COST_BUDGET = 60
MAX_TRIALS = 200
EARLIER_TRIAL_COUNT = 40

type Search = Callable[[FidelityProblem, int], Iterator[tuple[int, bool]]]  # yields a row, and whether it is expensive


def create_campaign(problem: FidelityProblem, seed: int, **extra_variable: ml.Choice) -> tuple[ml.Campaign, Callable]:
    """Return a campaign over the rows, at each value of `extra_variable`, and a function from a trial to its row."""
    variables = {f"x{column}": ml.Real(0, 1) for column in range(problem.points.shape[1])}
    designs = [dict(zip(variables, point, strict=True)) for point in problem.points.tolist()]
    rows = {tuple(design.values()): row for row, design in enumerate(designs)}
    for name, variable in extra_variable.items():
        designs = [design | {name: value} for design in designs for value in variable.values]
    campaign = ml.Campaign(ml.Space(**variables, **extra_variable).among(designs), ml.Maximize("y"), seed)
    return campaign, lambda trial: rows[tuple(trial.design[name] for name in variables)]


def run_mesoloop_trials(problem: FidelityProblem, seed: int, has_levels: bool) -> Iterator[tuple[int, bool]]:
    fidelity = {"level": ml.Fidelity({"low": problem.cheap_cost, "high": 1})} if has_levels else {}
    campaign, get_row = create_campaign(problem, seed, **fidelity)
    while True:
        trial = campaign.ask()
        is_expensive = trial.design.get("level") != "low"
        yield get_row(trial), is_expensive
        campaign.tell(trial, (problem.values if is_expensive else problem.cheap_values)[get_row(trial)])


def run_transfer_trials(problem: FidelityProblem, seed: int) -> Iterator[tuple[int, bool]]:
    """Search the expensive level alone, after an earlier campaign on the cheap level, whose trials are not counted."""
    campaign, get_row = create_campaign(problem, seed, task=ml.Choice(["old", "new"]))
    for _ in range(EARLIER_TRIAL_COUNT // 5):
        for trial in campaign.ask_batch(5, fixed={"task": "old"}):
            campaign.tell(trial, problem.cheap_values[get_row(trial)])
    while True:
        trial = campaign.ask(fixed={"task": "new"})
        yield get_row(trial), True
        campaign.tell(trial, problem.values[get_row(trial)])


def run_random_trials(problem: FidelityProblem, seed: int) -> Iterator[tuple[int, bool]]:
    for row in np.random.default_rng(seed).permutation(len(problem.points)):
        yield row, True


def run_tpe_trials(problem: FidelityProblem, seed: int, prune: bool) -> Iterator[tuple[int, bool]]:
    """Evaluate the unused row nearest to each suggestion. With `prune`, successive halving screens by cheap values."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner, direction="maximize")
    unused_points = problem.points.copy()
    while True:
        trial = study.ask()
        suggested = [trial.suggest_float(f"x{column}", 0, 1) for column in range(unused_points.shape[1])]
        row = np.nanargmin(((unused_points - suggested) ** 2).sum(axis=1))
        unused_points[row] = np.nan
        if prune:
            yield row, False
            trial.report(problem.cheap_values[row], 1)
            if trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                continue
        yield row, True
        study.tell(trial, problem.values[row])


def run_botorch_trials(problem: FidelityProblem, seed: int) -> Iterator[tuple[int, bool]]:
    """Run BoTorch's multi-fidelity max-value entropy search (GIBBON) over the pool, with warm-started fits.

    The initial design has ten random rows at the cheap level, and two of them at the expensive level.
    """
    import torch
    from botorch.acquisition.cost_aware import InverseCostWeightedUtility
    from botorch.acquisition.max_value_entropy_search import qMultiFidelityLowerBoundMaxValueEntropy
    from botorch.acquisition.utils import project_to_target_fidelity
    from botorch.models import SingleTaskMultiFidelityGP
    from botorch.models.cost import AffineFidelityCostModel
    from botorch.optim.fit import fit_gpytorch_mll_scipy
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    row_count, column = problem.points.shape
    points = torch.tensor(np.column_stack([np.tile(problem.points, (2, 1)), np.repeat([0.0, 1.0], row_count)]))
    values = torch.tensor(np.append(problem.cheap_values, problem.values))[:, None]
    cost_model = AffineFidelityCostModel({column: 1 - problem.cheap_cost}, problem.cheap_cost)
    initial_rows = np.random.default_rng(seed).permutation(row_count)[:10]
    indices = [*initial_rows, *(row_count + initial_rows[:2])]
    for index in indices:
        yield index % row_count, index >= row_count
    parameters = {}
    while True:
        model = SingleTaskMultiFidelityGP(points[indices], values[indices], data_fidelities=[column])
        model.load_state_dict(model.state_dict() | parameters)
        fit_gpytorch_mll_scipy(ExactMarginalLogLikelihood(model.likelihood, model), options={"maxiter": 30})
        parameters = {name: value.detach() for name, value in model.named_parameters()}
        acquisition = qMultiFidelityLowerBoundMaxValueEntropy(
            model.eval(),
            points[row_count:],
            cost_aware_utility=InverseCostWeightedUtility(cost_model),
            project=partial(project_to_target_fidelity, target_fidelities={column: 1.0}, d=column + 1),
        )
        with torch.no_grad():
            scores = acquisition(points[:, None])
            scores[indices] = -torch.inf
            index = int(scores.argmax())
            # Entropy search does not exploit, so a row that is predicted to beat every expensive value is verified.
            means = model.posterior(points[row_count:, None]).mean.ravel()
            best_index = row_count + int(means.argmax())
            if best_index not in indices and best_index - row_count in indices:
                index = best_index
        indices.append(index)
        yield index % row_count, index >= row_count


METHODS: dict[str, Search] = {
    "auto": partial(run_mesoloop_trials, has_levels=True),
    "single": partial(run_mesoloop_trials, has_levels=False),
    "transfer": run_transfer_trials,
    "random": run_random_trials,
    "tpe": partial(run_tpe_trials, prune=False),
    "tpe-halving": partial(run_tpe_trials, prune=True),
    "botorch": run_botorch_trials,
}


def run_search(problem: FidelityProblem, search: Search, seed: int) -> tuple[float, bool, int, int]:
    """Return the cost, whether the search succeeded, and its numbers of trials and of expensive trials."""
    cost = 0.0
    expensive_count = 0
    for trial_count, (row, is_expensive) in enumerate(search(problem, seed), 1):
        cost += 1 if is_expensive else problem.cheap_cost
        expensive_count += is_expensive
        is_successful = is_expensive and row == problem.values.argmax()
        if is_successful or cost >= COST_BUDGET or trial_count >= MAX_TRIALS:
            return cost if is_successful else COST_BUDGET, is_successful, trial_count, expensive_count
    raise AssertionError("The search ended before its budget was spent.")


def summarize_searches(problem_name: str, search: Search, seeds: range) -> str:
    """Run `search` with each of `seeds`, and return a line of statistics."""
    start_time = time.process_time()
    results = [run_search(PROBLEMS[problem_name](seed), search, seed) for seed in seeds]
    costs, successes, trial_counts, expensive_counts = np.array(results).T
    milliseconds = 1000 * (time.process_time() - start_time) / trial_counts.sum()
    return (
        f"cost {costs.mean():.1f} ± {sem(costs):.1f}, {successes.sum():.0f} of {len(seeds)} reached, "
        f"{expensive_counts.mean():.1f} of {trial_counts.mean():.1f} trials expensive, {milliseconds:.1f} ms a trial"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for method in arguments.methods:
        for problem_name in arguments.problems:
            print(f"{problem_name}, {method}: {summarize_searches(problem_name, METHODS[method], seeds)}", flush=True)
