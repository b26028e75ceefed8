"""The answer of a campaign with the goal Pareto: the non-dominated designs and their uncertainty.

Measured values on a noisy front are biased, because lucky runs get onto it. So the front is that of the surrogates'
estimates, which are shrunk towards similar designs, and confirmation runs take no part in selecting it.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import moocore
import numpy as np
from numpy.typing import NDArray

from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives import diagnostics
from mesoloop.learn.objectives.confirmation import evaluate_confirmation, get_confirmation_runs
from mesoloop.learn.objectives.feasibility import ConstrainedAnswer, add_feasibility
from mesoloop.learn.objectives.goals import Pareto, get_signs
from mesoloop.learn.objectives.measured import (
    MeasuredDesigns,
    NoiseStates,
    get_noise_states,
    select_fixed_trials,
    select_training_trials,
)
from mesoloop.learn.objectives.posterior import Posterior, factorize_covariance
from mesoloop.learn.objectives.ranking_selection import MAX_COMPARED_DESIGNS, has_design_effect
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.validation import Z_95, Validation
from mesoloop.learn.trial import Trial

MAX_FRONT_SIZE = 1000  # designs; the cost of their joint sample is cubic
NORMALIZED_REFERENCE = 1.1  # the reference point of a hypervolume, after `normalize_columns`
_DRAW_COUNT = 400
_MIN_TIE_PROBABILITY = 0.2
_SIGNIFICANCE_LEVEL = 0.025


@dataclass(frozen=True)
class FrontMember:
    """A measured design on or near the Pareto front.

    Attributes:
        design: The value of each variable.
        predicted: Each output at `design`, from the surrogates, or as measured if it is exact.
        intervals: The 95% interval of each output's mean.
        probability: The probability that `design` is feasible and that no other feasible measured design dominates it.
        feasibility: The probability that `design` satisfies the constraints on outputs, or None without any.
        runs: The number of search trials of `design`.
        confirmed: Each output from confirmation runs, if `design` has any.
    """

    design: Design
    predicted: dict[str, Estimate]
    intervals: dict[str, tuple[float, float]]
    probability: float
    feasibility: float | None
    runs: int
    confirmed: dict[str, Estimate] = field(default_factory=dict)


@dataclass(frozen=True)
class ParetoFit(ConstrainedAnswer):
    """The Pareto front of a campaign, as `Campaign.best` and `Campaign.run` return it for the goal `Pareto`.

    Attributes:
        front: The non-dominated measured designs, from the best value of the first output to the worst. If no design
            is feasible, it holds the closest one.
        ties: The other designs that are on the front with a probability of 20% or more, the most probable first.
        design: The best compromise: the member of `front` that alone dominates the largest hypervolume.
        predicted: Each output at `design`.
        confirmed: Each output at `design`, from confirmation runs.
        validation: The cross-validated accuracy of each surrogate.
        warnings: Reasons to distrust the answer.
        feasibility: The probability that `design` satisfies the constraints on outputs, or None without any.
        constraint_probabilities: The probability that `design` satisfies each of those constraints, by its text.

    Example:
        >>> import mesoloop as ml
        >>> campaign = ml.Campaign(ml.Space(n=ml.Integer(1, 5)), ml.Pareto(maximize="gain", minimize="cost"))
        >>> fit = campaign.run(lambda design, seed: {"gain": min(design["n"], 3), "cost": design["n"]}, trials=5)
        >>> [member.design["n"] for member in fit.front]
        [3, 2, 1]
    """

    front: list[FrontMember]
    ties: list[FrontMember]
    design: Design
    predicted: dict[str, Estimate]
    confirmed: dict[str, Estimate]
    validation: dict[str, Validation]
    warnings: list[str]
    posterior: Posterior = field(compare=False)
    goal: Pareto = field(compare=False)
    _cache: tuple[Any, ParetoFit] | None = field(default=None, compare=False)  # arguments, and the unconfirmed fit

    def __repr__(self) -> str:
        return self.goal.summarize_answer(self, {}).format_repr("ParetoFit", self.warnings)

    def _repr_html_(self) -> str:
        return self.goal.summarize_answer(self, {}).render_html(self.warnings)

    def select_representatives(self, count: int) -> list[Design]:
        """Select a few designs that span the front, by adding the one that gains the most hypervolume.

        Args:
            count: The maximum number of designs.

        Returns:
            The designs in the order of their selection. The first is `design`.
        """
        return [self.front[index].design for index in _select_representatives(self.goal, self.front, count)]


def fit_front(space: Space, goal: Pareto, runs: Sequence[Trial], previous: ParetoFit | None = None) -> ParetoFit:
    """Find the Pareto front, and compare it with the confirmation runs; see `Objective.build_answer`."""
    trials = select_training_trials(runs)
    arguments = space, goal, trials, get_noise_states(runs, goal.required_outputs)
    cache = previous._cache if previous else None
    fit = cache[1] if cache and cache[0] == arguments else _find_front(*arguments)

    front = []
    warnings = list(fit.warnings)
    for member in fit.front:
        if confirmation_runs := get_confirmation_runs(runs, member.design):
            confirmation = evaluate_confirmation(fit.posterior, member.predicted, confirmation_runs)
            feasibility = fit.posterior.feasibility.assess_design(member.design, confirmation.outputs)[0]
            member = replace(member, confirmed=confirmation.outputs, feasibility=feasibility)
            warnings += confirmation.warnings
        front.append(member)
    confirmed = next(member.confirmed for member in front if member.design == fit.design)
    answer = replace(fit, front=front, confirmed=confirmed, warnings=warnings, _cache=(arguments, fit))
    return add_feasibility(answer, fit.posterior.feasibility, confirmed)


@dataclass(frozen=True)
class _OutputEstimates:
    """One output at the compared designs. `draws` are joint samples of its means, with shape (draws, designs)."""

    estimates: list[Estimate]
    intervals: FloatArray  # shape (designs, 2)
    draws: FloatArray


def _find_front(space: Space, goal: Pareto, trials: list[Trial], noise_states: NoiseStates) -> ParetoFit:
    """Return the front of the designs of `trials`, without the results of confirmation runs."""
    posterior = Posterior(space, goal, trials, noise_states=noise_states)
    signs = get_signs(goal)
    measured = MeasuredDesigns.for_answer(posterior.space, posterior.successful_trials)
    ranks = _rank_by_dominance(posterior, measured.points)
    front_size = np.count_nonzero(ranks == 0)
    order = np.lexsort([np.random.default_rng(0).random(len(ranks)), ranks])
    compared_count = np.clip(front_size, MAX_COMPARED_DESIGNS, MAX_FRONT_SIZE)
    measured = measured.select(np.isin(np.arange(len(ranks)), order[:compared_count]))
    points = measured.points
    rng = np.random.default_rng(0)
    outputs = {name: _estimate_output(posterior, name, points, rng) for name in goal.required_outputs}
    is_feasible = posterior.feasibility.sample_feasibility(points, _DRAW_COUNT)
    draws = np.stack([sign * outputs[name].draws for name, sign in signs.items()], axis=-1)
    probabilities = np.mean(list(map(find_non_dominated, draws, is_feasible, strict=True)), axis=0)

    # Values without errors or replicates are compared as measured, unless a design is significantly dominated.
    values = posterior.estimate_objectives(points)
    is_eligible = posterior.feasibility.select_eligible(points)
    if None in noise_states.values() and (is_plausible := is_eligible & (probabilities > _SIGNIFICANCE_LEVEL)).any():
        is_eligible = is_plausible
    is_on_front = find_non_dominated(values, is_eligible)

    def build_member(index: int) -> FrontMember:
        return FrontMember(
            design=dict(measured.designs[index]),
            predicted={name: output.estimates[index] for name, output in outputs.items()},
            intervals={name: tuple(output.intervals[index].tolist()) for name, output in outputs.items()},
            probability=float(probabilities[index]),
            feasibility=float(is_feasible[:, index].mean()) if goal.constraints else None,
            runs=int(measured.run_counts[index]),
        )

    front = [build_member(index) for index in np.lexsort(values.T[::-1]) if is_on_front[index]]
    is_tied = ~is_on_front & (probabilities >= _MIN_TIE_PROBABILITY)
    ties = [build_member(index) for index in np.argsort(-probabilities, kind="stable") if is_tied[index]]
    compromise = front[_select_representatives(goal, front, 1)[0]]
    validation = posterior.cross_validate()
    warnings = _get_front_warnings(posterior, trials, validation)
    if front_size > MAX_FRONT_SIZE:
        warnings.append(f"The front has {front_size:,} designs, of which {MAX_FRONT_SIZE:,} random ones are compared.")
    return ParetoFit(front, ties, compromise.design, compromise.predicted, {}, validation, warnings, posterior, goal)


def find_non_dominated(values: FloatArray, is_included: NDArray[np.bool]) -> NDArray[np.bool]:
    """Return a mask of the included rows of `values` that no other included row dominates. Smaller is better."""
    mask = is_included.copy()
    if mask.any():
        mask[is_included] = moocore.is_nondominated(values[is_included], keep_weakly=True)
    return mask


def _rank_by_dominance(posterior: Posterior, points: Points) -> FloatArray:
    """Return each point's Pareto layer, from 0. Infeasible points follow, the least probably feasible last."""
    values = posterior.estimate_objectives(points)
    is_feasible = posterior.feasibility.are_medians_feasible(points)
    ranks = np.full(len(points), len(points)) - posterior.feasibility.predict_log_probability(points)
    if is_feasible.any():
        layers = moocore.pareto_rank(values[is_feasible])
        ranks[is_feasible] = layers - layers.min()
    return ranks


def _estimate_output(posterior: Posterior, name: str, points: Points, rng: np.random.Generator) -> _OutputEstimates:
    surrogate = posterior.surrogates[name]
    is_noisy = posterior.noise_states[name]
    if is_noisy is None and not surrogate.is_exact:
        values, errors, covariance = surrogate.estimate_measured_means(points)
        intervals = values[:, None] + np.outer(errors, [-Z_95, Z_95])
    else:
        summary = surrogate.summarize(points)
        values, errors, intervals = summary.values, summary.errors, summary.mean_interval.T
        scales = surrogate.compute_output_scale(values)
        covariance = surrogate.predict_latent(points, joint=True)[1] * np.outer(scales, scales)
    # The variance that calibration adds is independent between designs.
    covariance += np.diag(np.maximum(errors**2 - covariance.diagonal(), 0))
    root = factorize_covariance(covariance)
    draws = values + rng.normal(size=(_DRAW_COUNT, root.shape[1])) @ root.T
    estimates = list(map(Estimate, values, errors, strict=True))
    if not is_noisy and surrogate.is_exact:
        for index, estimate in enumerate(posterior.measurements[name].get_exact_estimates(points)):
            if estimate:
                error = estimate.error or 0
                estimates[index] = estimate
                intervals[index] = estimate.value - Z_95 * error, estimate.value + Z_95 * error
                draws[:, index] = estimate.value + error * rng.normal(size=_DRAW_COUNT)
    return _OutputEstimates(estimates, intervals, draws)


def _select_representatives(goal: Pareto, front: Sequence[FrontMember], count: int) -> list[int]:
    """Return the indices of up to `count` members, by greedy hypervolume subset selection."""
    signs = get_signs(goal)
    values = np.array([[sign * member.predicted[name].value for name, sign in signs.items()] for member in front])
    values = normalize_columns(values)
    compute_hypervolume = moocore.Hypervolume(ref=np.full(len(signs), NORMALIZED_REFERENCE))
    # A member's gain only falls as others are selected, so an outdated gain is an upper bound.
    queue = sorted(zip((-(NORMALIZED_REFERENCE - values).prod(axis=1)).tolist(), itertools.count()))
    selected: list[int] = []
    selected_volume = 0.0
    while queue and len(selected) < count:
        index = heapq.heappop(queue)[1]
        gain = compute_hypervolume(values[[*selected, index]]) - selected_volume
        if selected and queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, index))
        else:
            selected.append(index)
            selected_volume += gain
    return selected


def normalize_columns(values: FloatArray) -> FloatArray:
    """Scale each column to the range from 0 to 1. A constant column becomes 0."""
    extents = np.ptp(values, axis=0)
    return (values - values.min(axis=0)) / np.where(extents > 0, extents, 1)


def _get_front_warnings(posterior: Posterior, trials: Sequence[Trial], validation: dict[str, Validation]) -> list[str]:
    noise_states = posterior.noise_states
    messages = diagnostics.get_fixed_value_warnings(posterior.space, trials)
    for name in posterior.goal.outputs:
        if validation[name].is_predictive or has_design_effect(select_fixed_trials(posterior.space, trials), name):
            continue
        if noise_states[name]:
            messages.append(
                f"The designs' differences in {name} are consistent with noise, so its trade-offs may not be real."
            )
        elif noise_states[name] is None:
            messages.append(
                f"The values of {name} have no errors and no replicates. If they are noisy, the front may be due to "
                "noise."
            )
    noisy_validation = {name: score for name, score in validation.items() if noise_states[name]}
    return messages + diagnostics.get_validation_warnings(noisy_validation, trials)
