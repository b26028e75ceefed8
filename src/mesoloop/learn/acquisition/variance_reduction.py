"""The acquisition function for Match: the reduction of the residuals' variance at Thompson-sampled optima.

A pending trial reduces the variance as if it had ended, since the reduction does not depend on its result.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mesoloop.learn.acquisition.base import JointPrediction
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.objectives.posterior import Draws, Posterior
from mesoloop.learn.space.space import make_point_keys
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.surrogate import Surrogate

DRAW_COUNT = 256
_DIFFERENCE_STEP = 1e-3  # on the latent scale


def maximize_variance_reduction(
    posterior: Posterior, taken: Points, pending: Points, n: int, noisy: bool, rng: np.random.Generator
) -> Points:
    """Greedily select up to `n` points; see `Acquisition`."""
    draws = posterior.sample_optima(DRAW_COUNT, rng)
    points = np.vstack([draws.candidates, pending])
    predictions = {name: JointPrediction.from_surrogate(item, points) for name, item in posterior.surrogates.items()}
    weights = compute_variance_weights(posterior, draws, predictions)
    for prediction in predictions.values():
        for index in range(len(draws.candidates), len(points)):
            prediction.condition_on_point(index)

    log_weights = posterior.compute_log_success_weight(points)
    taken_keys = set(make_point_keys(taken))
    is_allowed = np.array([noisy or key not in taken_keys for key in make_point_keys(points)])
    selected: list[int] = []
    while len(selected) < n and is_allowed.any():
        reductions = sum(item.compute_variance_reduction(weights[name]) for name, item in predictions.items())
        index = int(np.argmax(np.where(is_allowed, np.log(reductions + 1e-300) + log_weights, -np.inf)))
        selected.append(index)
        is_allowed[index] = noisy
        for prediction in predictions.values():
            prediction.condition_on_point(index)
    return points[selected]


def compute_variance_weights(
    posterior: Posterior, draws: Draws, predictions: Mapping[str, JointPrediction]
) -> dict[str, FloatArray]:
    """Return the cost of a unit of each output's latent variance at each of `draws.candidates`.

    `predictions` are on points that start with those candidates.
    """
    goal = posterior.goal
    count = len(draws.candidates)
    optimum_counts = np.bincount(draws.best_indices, minlength=count)
    variances = {name: np.maximum(item.covariance.diagonal()[:count], 1e-12) for name, item in predictions.items()}
    weights: dict[str, FloatArray] = {name: np.zeros(count) for name in predictions}
    for name in goal.outputs:
        sensitivity: FloatArray = np.ones(count)
        if target := goal.get_target(name):
            mean = predictions[name].mean[:count]
            sensitivity = _compute_sensitivity(target, posterior.surrogates[name], mean, variances[name])
        weights[name] += optimum_counts * sensitivity**2
    if goal.constraints:
        # Doubt about feasibility costs as much as the residuals' variance plus the spread of the optima's misfits.
        penalties = goal.penalty(draws.outputs)[np.arange(len(draws.best_indices)), draws.best_indices]
        residual_variance = sum(weights[name] @ variances[name] for name in weights) / optimum_counts.sum()
        cost = residual_variance + np.sqrt(np.abs(penalties)).var()
        is_feasible = posterior.feasibility.compute_margins(draws.candidates, draws.outputs) >= 0
        for name in goal.constrained_outputs:
            # Exchanging an output between draws changes the feasibility where that output's error decides it.
            exchanged = draws.outputs | {name: draws.outputs[name][::-1]}
            is_changed = is_feasible != (posterior.feasibility.compute_margins(draws.candidates, exchanged) >= 0)
            weights[name] += optimum_counts * cost * 2 * is_changed.mean(axis=0) / variances[name]
    return weights


def _compute_sensitivity(target: Target, surrogate: Surrogate, mean: FloatArray, variance: FloatArray) -> FloatArray:
    """Return the slope of the residual in the latent value near the target, or 0 where a bound is certainly met."""

    def compute_residual(latent: FloatArray) -> FloatArray:
        return replace(target, bound=None).compute_residual(surrogate.to_output(latent))

    nearest = mean[np.abs(compute_residual(mean)).argmin()]
    slope = (compute_residual(nearest + _DIFFERENCE_STEP) - compute_residual(nearest)) / _DIFFERENCE_STEP
    interval = surrogate.to_output(mean + np.outer([-2, 2], np.sqrt(np.abs(variance))))
    return slope * target.compute_residual(interval).any(axis=0)
