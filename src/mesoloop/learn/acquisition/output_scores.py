"""The value of measuring each output alone, by which a campaign selects the condition that teaches most."""

from collections.abc import Mapping

import numpy as np

from mesoloop.learn.acquisition.base import JointPrediction
from mesoloop.learn.acquisition.variance_reduction import DRAW_COUNT, compute_variance_weights
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.variables import FloatArray, Points


def score_outputs(
    posterior: Posterior, points: Points, pending: Mapping[str, Points], rng: np.random.Generator
) -> dict[str, FloatArray]:
    """Return, by required output, how much measuring it at each of `points` reduces the variance at sampled optima.

    The scores are not negative, and those of outputs that are measured together add up.

    Args:
        posterior: The fitted surrogates.
        points: The points to score.
        pending: The points at which each output is already being measured.
        rng: The random number generator.
    """
    draws = posterior.sample_optima(DRAW_COUNT, rng)
    scored = slice(len(draws.candidates), len(draws.candidates) + len(points))
    predictions = {
        name: JointPrediction.from_surrogate(surrogate, np.vstack([draws.candidates, points, *pending.get(name, [])]))
        for name, surrogate in posterior.surrogates.items()
    }
    weights = compute_variance_weights(posterior, draws, predictions)
    scores = {}
    for name, prediction in predictions.items():
        for index in range(scored.stop, len(prediction.mean)):
            prediction.condition_on_point(index)
        scores[name] = prediction.compute_variance_reduction(weights[name])[scored] / DRAW_COUNT
    return scores
