"""Ranking and selection for Minimize and Maximize.

The best of many noisy values is biased. So the best few designs are run again, the winner is selected from all the
data, and its value comes from further runs that took no part in the selection.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.goals import Minimize
from mesoloop.learn.objectives.measured import MeasuredDesigns, Measurements
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.replicates import group_by_design, select_informative_trials
from mesoloop.learn.space.space import Design
from mesoloop.learn.space.variables import FloatArray
from mesoloop.learn.surrogates.validation import Z_95
from mesoloop.learn.trial import Trial, select_measured_trials

MAX_COMPARED_DESIGNS = 500
STATED_ERROR_DEGREES_OF_FREEDOM = 20
SIGNIFICANCE_LEVEL = 0.01


@dataclass(frozen=True)
class RankedDesign:
    """A measured design in a ranking.

    Attributes:
        value: The surrogate's estimate, which is shrunk towards similar designs; or the measured value, if it is exact.
        runs: The number of trials of `design`.
    """

    design: Design
    value: Estimate
    runs: int


@dataclass(frozen=True)
class Ranking:
    """The best design, and the designs that do not differ significantly from it, best first."""

    winner: RankedDesign
    ties: list[RankedDesign]


def rank_designs(
    posterior: Posterior, goal: Minimize, trials: Sequence[Trial], noisy: bool | None, calibrate: bool = True
) -> Ranking:
    """Rank the designs that `trials` measured and that are eligible under the constraints.

    `noisy` is None for unreplicated values without errors. They may be noisy, so the surrogate gives their values.
    They may be exact, so the best measured design wins unless the surrogate finds another significantly better.
    Without `calibrate`, the errors of noisy values are the quick plug-in ones; the order is the same.
    """
    space, surrogate = posterior.space, posterior.surrogates[goal.output]
    informative_trials = select_informative_trials(trials, goal.output)
    measured = MeasuredDesigns.for_answer(space, informative_trials)
    measured = measured.select(posterior.feasibility.select_eligible(measured.points))
    measurements = Measurements(space, informative_trials, goal.output)
    values = measurements.get_values(measured.points)
    rows = np.argsort(goal.sign * values, kind="stable")[:MAX_COMPARED_DESIGNS]
    points = measured.points[rows]
    noisy = noisy if measured.run_counts.all() else True  # only the surrogate gives values of unmeasured designs
    is_noise_unknown = noisy is None and not surrogate.is_exact
    if noisy:
        predict = surrogate.predict if calibrate else surrogate.predict_plug_in
        estimates = list(map(Estimate, *predict(points), strict=True))
        means, covariance = surrogate.predict_latent(points, joint=True)
    elif is_noise_unknown:
        means, errors, covariance = surrogate.estimate_measured_means(points)
        estimates = list(map(Estimate, means, errors, strict=True))
    else:
        estimates = list(filter(None, measurements.get_exact_estimates(points)))
        means = values[rows]
        covariance = np.diag([(estimate.error or 0) ** 2 for estimate in estimates])
    order = np.argsort(goal.sign * means, kind="stable")
    best = order[0]
    if is_noise_unknown and _find_ties(means, covariance, best)[0]:
        best = 0
    is_tied = _find_ties(means, covariance, best)
    indices = [best, *(index for index in order if is_tied[index] and index != best)]
    winner, *ties = (
        RankedDesign(measured.designs[rows[index]], estimates[index], int(measured.run_counts[rows[index]]))
        for index in indices
    )
    return Ranking(winner, ties)


def _find_ties(means: FloatArray, covariance: FloatArray, index: int) -> np.ndarray:
    """Return a mask of the designs whose difference from design `index` is not significant at 5%."""
    variances = covariance.diagonal() + covariance[index, index] - 2 * covariance[index]
    return (means - means[index]) ** 2 <= Z_95**2 * np.maximum(variances, 0)


def has_design_effect(runs: Sequence[Trial], output: str) -> bool:
    """Return whether an F test finds more variance between designs than the stated errors and replicates explain."""
    trial_groups = group_by_design(select_measured_trials(runs, output))
    groups = [[trial.outputs[output] for trial in group] for group in trial_groups]
    if len(groups) < 2:
        return False
    estimates = [estimate for group in groups for estimate in group]
    has_errors = all(estimate.error for estimate in estimates)

    def compute_sum_of_squares(group: list[Estimate]) -> float:
        values = np.array([estimate.value for estimate in group])
        weights = np.array([(estimate.error or 1) ** -2 if has_errors else 1 for estimate in group])
        return weights @ (values - np.average(values, weights=weights)) ** 2

    within = sum(map(compute_sum_of_squares, groups))
    between = compute_sum_of_squares(estimates) - within
    prior_count = STATED_ERROR_DEGREES_OF_FREEDOM * has_errors
    if not within + prior_count:
        return False
    degrees_of_freedom = len(estimates) - len(groups) + prior_count
    ratio = between / (len(groups) - 1) / ((within + prior_count) / degrees_of_freedom)
    return bool(special.fdtrc(len(groups) - 1, degrees_of_freedom, ratio) < SIGNIFICANCE_LEVEL)
