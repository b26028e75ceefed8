"""The acquisition function for Learn: the reduction of the relative variance, integrated over the space."""

from typing import Any

import numpy as np

from mesoloop.core.estimate import Estimate
from mesoloop.learn.acquisition.base import JointPrediction
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import exclude_points
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.surrogate import Surrogate
from mesoloop.learn.trial import State

_CANDIDATE_COUNT = 400
_INTEGRATION_POINT_COUNT = 400
_COST_EXPONENT = 0.2  # a gain is divided by this power of its cost; below 1, since the budget counts trials
# Wall times serve as costs only if they differ by much more than timing noise.
_MIN_SECONDS_RATIO = 4
_MIN_SECONDS = 0.05


def minimize_integrated_variance(
    posterior: Posterior, taken: Points, pending: Points, n: int, noisy: bool, rng: np.random.Generator
) -> Points:
    """Greedily select up to `n` points that most reduce the squared relative errors, given their cost and noise."""
    space = posterior.space
    columns = space.continuous
    integration_points = space.sample(_INTEGRATION_POINT_COUNT, rng)
    # Errors are largest near the bounds, so the integration points are denser there, and some candidates lie on them.
    integration_points[:, columns] = (1 - np.cos(np.pi * integration_points[:, columns])) / 2
    candidates = space.sample_unevaluated(taken, max(_CANDIDATE_COUNT, 2 * n), rng)
    candidates[:, columns] = np.clip(0.5 + 1.2 * (candidates[:, columns] - 0.5), 0, 1)
    candidates = exclude_points(space.project_points(candidates), taken)
    if not len(candidates):
        return candidates

    points = np.vstack([space.project_points(integration_points), pending, candidates])
    first_candidate = _INTEGRATION_POINT_COUNT + len(pending)
    feasibility = posterior.predict_feasibility(points[:_INTEGRATION_POINT_COUNT])
    predictions = []
    weights = []
    for surrogate in posterior.surrogates.values():
        prediction = JointPrediction.from_surrogate(surrogate, points)
        for index in range(_INTEGRATION_POINT_COUNT, first_candidate):
            prediction.condition_on_point(index)
        predictions.append(prediction)
        weights.append(feasibility * _compute_relative_weights(surrogate, prediction.mean[:_INTEGRATION_POINT_COUNT]))

    log_costs = _predict_log_costs(posterior, candidates)
    log_weights = posterior.compute_log_success_weight(candidates) - _COST_EXPONENT * log_costs
    selected: list[int] = []
    while len(selected) < min(n, len(candidates)):
        reductions: Any = sum(map(JointPrediction.compute_variance_reduction, predictions, weights, strict=True))
        index = int(np.argmax(np.log(reductions[first_candidate:] + 1e-300) + log_weights))
        selected.append(index)
        log_weights[index] = -np.inf
        for prediction in predictions:
            prediction.condition_on_point(first_candidate + index)
    return candidates[selected]


def _compute_relative_weights(surrogate: Surrogate, latent_means: FloatArray) -> FloatArray:
    """Return the factors that convert latent variances to squared relative errors."""
    values = surrogate.to_output(latent_means)
    measured = surrogate.values
    has_one_sign = (measured > 0).all() or (measured < 0).all()
    magnitudes = np.maximum(np.abs(values), np.abs(measured).min()) if has_one_sign else measured.std() or 1
    return (surrogate.compute_output_scale(values) / magnitudes) ** 2


def _predict_log_costs(posterior: Posterior, points: Points) -> FloatArray:
    """Return the log cost of a trial at each point, from the output `cost`, or else from the wall times."""
    trials = [trial for trial in posterior.trials if trial.state is State.DONE]
    costs = np.array([trial.outputs["cost"].value if "cost" in trial.outputs else np.nan for trial in trials])
    if not (costs > 0).all():
        costs = np.array([trial.seconds or np.nan for trial in trials])
        low, high = np.quantile(costs, [0.2, 0.8])
        if not high > max(_MIN_SECONDS_RATIO * low, _MIN_SECONDS):
            return np.zeros(len(points))
    training_points = posterior.space.encode([trial.design for trial in trials])
    surrogate = Surrogate(training_points, list(map(Estimate, costs)), "log", posterior.kernel)
    return np.log(surrogate.predict_plug_in(points)[0])
