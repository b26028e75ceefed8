"""The acquisition function for Minimize and Maximize: the expected improvement of the final answer."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mesoloop.learn.acquisition.base import JointPrediction
from mesoloop.learn.acquisition.candidates import rank_candidates, select_feasible_points, select_shortlist
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import remove_duplicates
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.surrogate import Surrogate

_INCUMBENT_COUNT = 12
_SHORTLIST_SIZE = 100


def maximize_expected_improvement(
    posterior: Posterior, taken: Points, pending: Points, n: int, noisy: bool, rng: np.random.Generator
) -> Points:
    """Greedily select up to `n` points; see `Acquisition`.

    The final answer is the measured design with the best mean. A trial improves it by being better than that design,
    or by showing that another incumbent is. For exact values this is the usual expected improvement, which is 0 for
    a replicate.
    """
    surrogate, sign = _get_surrogate_and_sign(posterior)
    space = posterior.space

    def sort_points(points: Points) -> Points:
        return points[np.argsort(sign * surrogate.predict_latent_mean(points), kind="stable")]

    evaluated = remove_duplicates(np.vstack([surrogate.points, pending]))
    # Trials at other fidelity levels or fixed values show where to look, but none of them can be the answer.
    parents = sort_points(remove_duplicates(space.assign_values(evaluated, space.fixed)))
    incumbents = select_feasible_points(space, sort_points(evaluated), _INCUMBENT_COUNT)
    incumbents = remove_duplicates(np.vstack([incumbents, select_feasible_points(space, pending)]))
    shortlist_size = max(_SHORTLIST_SIZE, 3 * n)
    best_point = incumbents[:1] if len(incumbents) else parents[:1]
    candidates = _rank_candidates(posterior, best_point, parents, taken, pending, shortlist_size, rng)
    points = np.vstack([incumbents, select_shortlist(candidates, shortlist_size)])
    if not len(points):
        return points

    prediction = JointPrediction.from_surrogate(surrogate.condition_on_pending(pending), points)
    log_weights = posterior.compute_log_success_weight(points)
    is_measured = np.arange(len(points)) < len(incumbents)
    selected: list[int] = []
    while len(selected) < n and (noisy or not is_measured.all()):
        log_gains = _compute_log_gains(prediction, sign, is_measured, noisy)
        index = int(np.argmax(log_gains + log_weights))
        selected.append(index)
        prediction.condition_on_point(index)
        is_measured[index] = True
    return points[selected]


def _get_surrogate_and_sign(posterior: Posterior) -> tuple[Surrogate, int]:
    """Return the surrogate of the goal's only output, and 1 if that is minimized or -1 if it is maximized."""
    ((name, surrogate),) = posterior.surrogates.items()
    return surrogate, posterior.goal.penalty({name: 1})


def _compute_log_gains(
    prediction: JointPrediction, sign: int, is_measured: NDArray[np.bool], noisy: bool
) -> FloatArray:
    """Return the log of the expected improvement of the best measured mean, for a trial at each point."""
    mean = sign * prediction.mean
    if not is_measured.any():  # the trial's design becomes the answer
        return -mean
    best = np.flatnonzero(is_measured)[mean[is_measured].argmin()]
    # Entry (i, j) is the change of mean i for one standard deviation of the result at point j.
    shifts = prediction.covariance / np.sqrt(prediction.measurement_variance)
    if not noisy:
        return np.where(is_measured, -np.inf, _compute_log_improvement(mean[best] - mean, shifts.diagonal()))

    # After a trial, the answer may be the trial's own design or any other measured one.
    gains = _compute_log_improvement(mean[best] - mean, np.abs(shifts.diagonal() - shifts[best]))
    gains[best] = -np.inf
    others = np.flatnonzero(is_measured & (np.arange(len(mean)) != best))
    other_gains = _compute_log_improvement(mean[best] - mean[others, None], np.abs(shifts[others] - shifts[best]))
    return np.vstack([gains, other_gains]).max(axis=0)


def _rank_candidates(
    posterior: Posterior,
    best_point: Points,
    parents: Points,
    taken: Points,
    pending: Points,
    min_count: int,
    rng: np.random.Generator,
) -> Points:
    """Return points that are not in `taken`, by descending expected improvement on `best_point`."""
    space = posterior.space
    surrogate, sign = _get_surrogate_and_sign(posterior)
    conditioned = surrogate.condition_on_pending(pending)
    best_mean = sign * surrogate.predict_latent_mean(best_point)[0]

    def compute_scores(points: Points) -> FloatArray:
        mean, variance = conditioned.predict_latent(points)
        log_improvement = _compute_log_improvement(best_mean - sign * mean, np.sqrt(variance))
        return log_improvement + posterior.compute_log_success_weight(points)

    return rank_candidates(space, compute_scores, parents, taken, min_count, rng)


def _compute_log_improvement(mean: FloatArray, deviation: FloatArray) -> FloatArray:
    """Return ln E[max(mean + deviation Z, 0)] for a standard normal Z, without underflow in the tail."""
    deviation = np.maximum(deviation, 1e-12)
    z = mean / deviation
    magnitude = np.minimum(np.abs(z), 1e4)
    scaled_tail = 1 / np.sqrt(2 * np.pi) - 0.5 * magnitude * special.erfcx(magnitude / np.sqrt(2))
    log_tail = -0.5 * magnitude**2 + np.log(scaled_tail)
    return np.log(deviation) + np.where(z > 0, np.log(np.abs(z) + np.exp(log_tail) + 1e-300), log_tail)
