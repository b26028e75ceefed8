"""The peers of benchmarks/pareto.py. Each is a generator that yields a proposal and receives its measured outputs.

A proposal is the index of a pool's member, or a point of the unit cube.
"""

import warnings
from collections.abc import Generator

import numpy as np
from pareto_problems import Problem
from scipy.stats import qmc

type Search = Generator[int | np.ndarray, np.ndarray]

SHORTLIST_SIZE = 128
PREDICTION_CHUNK_SIZE = 400
MONTE_CARLO_SAMPLE_COUNT = 32
FIT_ITERATION_COUNT = 15


def search_randomly(problem: Problem, seed: int) -> Search:
    rng = np.random.default_rng(seed)
    for index in rng.permutation(len(problem.features)):
        yield index if problem.designs else rng.random(problem.dimension)


def search_with_optuna(sampler_name: str, problem: Problem, seed: int) -> Search:
    """Search the unit cube with an Optuna sampler. In a pool, the nearest unused member is evaluated."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    options = {
        "GPSampler": {"deterministic_objective": not problem.noise and not problem.designs},
        "NSGAIISampler": {"population_size": 10},  # the default of 50 is random search at these budgets
    }
    sampler = getattr(optuna.samplers, sampler_name)(seed=seed, **options.get(sampler_name, {}))
    study = optuna.create_study(sampler=sampler, directions=["minimize"] * problem.objective_count)
    unused_features = problem.features.copy()
    while True:
        trial = study.ask()
        proposal = np.array([trial.suggest_float(f"x{index}", 0, 1) for index in range(problem.dimension)])
        if problem.designs:
            proposal = np.nanargmin(((unused_features - proposal) ** 2).sum(axis=1))
            unused_features[proposal] = np.nan
        outputs = yield proposal
        for index, value in enumerate(outputs[problem.objective_count :]):
            trial.set_constraint(f"c{index}", float(value))
        study.tell(trial, outputs[: problem.objective_count].tolist())


def search_with_botorch(problem: Problem, seed: int) -> Search:
    """Search with qLogNEHVI, or qLogNEI for one objective, after 2 (d + 1) random or Sobol points.

    To make many seeds affordable, each fit starts from the last, and the acquisition function is optimized over a
    shortlist of a pool, or from few starting points in the cube. Three exact objectives use qLogEHVI, to which
    qLogNEHVI reduces without noise, and which partitions the objective space once instead of once for each sample.
    """
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    initial_count = 2 * (problem.dimension + 1)
    if problem.designs:
        proposals = list(rng.choice(len(problem.designs), initial_count, replace=False))
    else:
        proposals = list(qmc.Sobol(problem.dimension, rng=rng).random(initial_count))
    measurements = []
    for proposal in proposals:
        measurements.append((yield proposal))
    model = None
    while True:
        points = torch.tensor(problem.features[proposals] if problem.designs else np.array(proposals))
        model = fit_botorch_model(problem, points, np.array(measurements), model)
        if problem.objective_count > 2 and not problem.noise and not problem.constraint_count:
            acquisition = _create_noise_free_acquisition(problem, model, np.array(measurements))
        else:
            acquisition = create_botorch_acquisition(problem, model, points)
        if problem.designs:
            shortlist = _select_shortlist(problem, model, proposals, np.array(measurements))
            with torch.no_grad():
                proposals.append(shortlist[acquisition(torch.tensor(problem.features[shortlist, None])).argmax()])
        else:
            proposals.append(optimize_botorch_acquisition(problem, acquisition))
        measurements.append((yield proposals[-1]))


def fit_botorch_model(problem: Problem, points, measurements: np.ndarray, previous_model=None):
    """Fit BoTorch's default Gaussian process to the negated outputs, since BoTorch maximizes."""
    import torch
    from botorch.models import SingleTaskGP
    from botorch.optim.fit import fit_gpytorch_mll_scipy
    from gpytorch.mlls import ExactMarginalLogLikelihood

    targets = torch.tensor(-measurements)
    model = SingleTaskGP(points, targets, torch.full_like(targets, problem.noise**2) if problem.noise else None)
    options = None
    if previous_model:
        model.load_state_dict(dict(previous_model.named_parameters()), strict=False)
        options = {"maxiter": FIT_ITERATION_COUNT}
    fit_gpytorch_mll_scipy(ExactMarginalLogLikelihood(model.likelihood, model), options=options)
    return model.eval()


def create_botorch_acquisition(problem: Problem, model, points):
    """Return the acquisition function. Unlike the other methods, BoTorch is told the true reference point."""
    import torch
    from botorch.acquisition import GenericMCObjective, qLogNoisyExpectedImprovement
    from botorch.acquisition.multi_objective import IdentityMCMultiOutputObjective
    from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
    from botorch.sampling import SobolQMCNormalSampler

    count = problem.objective_count
    constraints = [lambda samples, index=index: -samples[..., index] for index in range(count, model.num_outputs)]
    options = {
        "X_baseline": points,
        "sampler": SobolQMCNormalSampler(torch.Size([MONTE_CARLO_SAMPLE_COUNT])),
        "constraints": constraints or None,
        "prune_baseline": True,
    }
    if count == 1:
        objective = GenericMCObjective(lambda samples, X=None: samples[..., 0])
        return qLogNoisyExpectedImprovement(model, objective=objective, **options)
    objective = IdentityMCMultiOutputObjective(list(range(count)))
    return qLogNoisyExpectedHypervolumeImprovement(model, (-problem.reference).tolist(), objective=objective, **options)


def optimize_botorch_acquisition(problem: Problem, acquisition) -> np.ndarray:
    import torch
    from botorch.optim import optimize_acqf

    bounds = torch.tensor([[0.0], [1.0]], dtype=torch.double).repeat(1, problem.dimension)
    options = {"maxiter": 20, "sample_around_best": True}
    point, _ = optimize_acqf(
        acquisition, bounds, q=1, num_restarts=4, raw_samples=256, options=options, retry_on_optimization_warning=False
    )
    return point[0].numpy()


def _create_noise_free_acquisition(problem: Problem, model, measurements: np.ndarray):
    import torch
    from botorch.acquisition.multi_objective.logei import qLogExpectedHypervolumeImprovement
    from botorch.sampling import SobolQMCNormalSampler
    from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning

    reference = torch.tensor(-problem.reference)
    partitioning = FastNondominatedPartitioning(reference, torch.tensor(-measurements))
    sampler = SobolQMCNormalSampler(torch.Size([MONTE_CARLO_SAMPLE_COUNT]))
    return qLogExpectedHypervolumeImprovement(model, reference, partitioning, sampler)


def _select_shortlist(problem: Problem, model, used_indices: list[int], measurements: np.ndarray) -> np.ndarray:
    """Return the unused members that are most likely to be feasible and not dominated by a measurement."""
    import torch

    with torch.no_grad():
        posteriors = list(map(model.posterior, torch.tensor(problem.features).split(PREDICTION_CHUNK_SIZE)))
        means = -torch.cat([posterior.mean for posterior in posteriors]).numpy()
        deviations = torch.cat([posterior.variance for posterior in posteriors]).sqrt().numpy()
    count = problem.objective_count
    front = problem.select_feasible(measurements)
    margins = ((front[:, None] - means[:, :count]) / deviations[:, :count]).max(axis=2).min(axis=0, initial=np.inf)
    margins = np.minimum(margins, (-means / deviations)[:, count:].min(axis=1, initial=np.inf))
    margins[used_indices] = -np.inf
    return np.argsort(-margins)[:SHORTLIST_SIZE]
