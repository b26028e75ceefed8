"""The probability that a design satisfies a goal's constraints on outputs.

A constraint is any expression of outputs and variables, so the probability is estimated from a fixed sample of the
surrogates' predictions. The outputs are independent, and all constraints are tested on the same sample.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.goals import Objective
from mesoloop.learn.objectives.measured import Measurements, NoiseStates
from mesoloop.learn.objectives.summaries import MIN_FEASIBILITY, format_probability
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.surrogate import Surrogate
from mesoloop.learn.trial import Trial

if TYPE_CHECKING:
    from mesoloop.learn.objectives.fit import Fit
    from mesoloop.learn.objectives.learned import Learned
    from mesoloop.learn.objectives.pareto import ParetoFit

type LatentPredictions = Mapping[str, tuple[FloatArray, FloatArray]]  # mean and variance, by output

REQUIRED_PROBABILITY = 0.95  # of an answer, if any design reaches it
_WARNING_PROBABILITY = 0.9  # confirmation runs move the probability of an answer in both directions
_SEARCH_SAMPLE_COUNT = 64
_ANSWER_SAMPLE_COUNT = 1000
_MAX_STANDARD_SCORE = 1e4


@cache
def _get_normal_sample(count: int, stream: int) -> FloatArray:
    """Return the quantiles of the standard normal distribution as a column, in an order that `stream` determines."""
    quantiles = special.ndtri((np.arange(count) + 0.5) / count)
    return np.random.default_rng(stream).permutation(quantiles)[:, None]


class FeasibilityModel:
    """The constraints of `goal`, evaluated on the `surrogates` of its outputs.

    At a design that `trials` measured, an output that is not noisy has its measured value instead.
    """

    def __init__(
        self,
        space: Space,
        goal: Objective,
        surrogates: Mapping[str, Surrogate],
        trials: Sequence[Trial],
        noise_states: NoiseStates,
    ) -> None:
        self._space = space
        self._constraints = goal.constraints
        self._surrogates = {name: surrogates[name] for name in goal.constrained_outputs}
        self._variable_names = [name for name in space if any(name in item.names for item in goal.constraints)]
        self._noise_states = noise_states
        self._measurements = {
            name: Measurements(space, trials, name) for name in self._surrogates if not noise_states[name]
        }

    def compute_margins(self, points: Points, outputs: Mapping[str, FloatArray]) -> FloatArray:
        """Return the smallest slack of any constraint, for `outputs` whose last axis follows `points`."""
        values = {**outputs, **self._get_variables(points)}
        return np.min(np.broadcast_arrays(*(item.compute_margin(values) for item in self._constraints)), axis=0)

    def are_medians_feasible(self, points: Points) -> NDArray[np.bool]:
        """Return whether the median outputs satisfy the constraints, which is quick to compute."""
        values = self._get_variables(points)
        for name, surrogate in self._surrogates.items():
            values[name] = self._insert_measurements(name, points, surrogate.predict_median(points))
        return self._are_satisfied(values, (len(points),))

    def predict_log_probability(self, points: Points, latents: LatentPredictions | None = None) -> FloatArray:
        """Return ln P(feasible) for a search, from the given `latents` or else from the best hyperparameters."""
        if not self._constraints:
            return np.zeros(len(points))
        values = self._get_variables(points)
        for stream, (name, surrogate) in enumerate(self._surrogates.items()):
            mean, variance = latents[name] if latents else surrogate.predict_latent(points)
            deviations = np.sqrt(np.maximum(variance, 0)) * _get_normal_sample(_SEARCH_SAMPLE_COUNT, stream)
            values[name] = self._insert_measurements(name, points, surrogate.to_output(mean + deviations))
        return self._estimate_log_probability(values, (_SEARCH_SAMPLE_COUNT, len(points)))

    def _compute_shortfalls(self, points: Points) -> FloatArray:
        """Return how far the calibrated ln P(feasible) is below that of REQUIRED_PROBABILITY, or 0."""
        if not self._constraints:
            return np.zeros(len(points))
        shape = _ANSWER_SAMPLE_COUNT, len(points)
        log_probabilities = self._estimate_log_probability(self._sample_values(points), shape)
        return np.maximum(np.log(REQUIRED_PROBABILITY) - log_probabilities, 0)

    def select_eligible(self, points: Points) -> NDArray[np.bool]:
        """Return a mask of the points that may be an answer: the nearly certain ones, or else the most probable."""
        shortfalls = self._compute_shortfalls(points)
        # Values without errors or replicates may be exact, and then a measured violation is certain.
        shortfalls += np.log(1 / MIN_FEASIBILITY) * (~self.are_medians_feasible(points))
        return shortfalls == shortfalls.min()

    def _sample_values(self, points: Points, count: int = _ANSWER_SAMPLE_COUNT) -> dict[str, Any]:
        """Return the constrained variables, and calibrated samples of the outputs with the shape (count, points)."""
        values = self._get_variables(points)
        for stream, (name, surrogate) in enumerate(self._surrogates.items()):
            medians, errors = surrogate.predict(points)
            normals = _get_normal_sample(count, stream)
            deviations = normals * errors / surrogate.compute_output_scale(medians)
            values[name] = surrogate.to_output(surrogate.predict_latent_mean(points) + deviations)
            if self._noise_states[name] is False:
                for index, estimate in enumerate(self._measurements[name].get_exact_estimates(points)):
                    if estimate:
                        values[name][:, index] = estimate.value + normals[:, 0] * (estimate.error or 0)
        return values

    def sample_feasibility(self, points: Points, count: int) -> NDArray[np.bool]:
        """Return whether each of `count` calibrated samples satisfies the constraints at each point."""
        return self._are_satisfied(self._sample_values(points, count), (count, len(points)))

    def assess_design(self, design: Design, confirmed: Mapping[str, Estimate]) -> tuple[float | None, dict[str, float]]:
        """Return the probability that `design` satisfies all constraints, or None without any, and that of each.

        The `confirmed` outputs are from runs that the surrogates exclude, so they update the sample.
        """
        if not self._constraints:
            return None, {}
        values = self._sample_values(self._space.encode([design]))
        for stream, name in enumerate(self._surrogates, len(self._surrogates)):
            if name in confirmed:
                values[name] = _update_sample(values[name], confirmed[name], stream)
        probability = self._are_satisfied(values, (_ANSWER_SAMPLE_COUNT, 1)).mean()
        return float(probability), {item.text: float(item.is_satisfied(values).mean()) for item in self._constraints}

    def _get_variables(self, points: Points) -> dict[str, Any]:
        designs = self._space.decode(points) if self._variable_names else []
        return {name: np.array([design[name] for design in designs]) for name in self._variable_names}

    def _insert_measurements(self, name: str, points: Points, values: FloatArray) -> FloatArray:
        if name not in self._measurements:
            return values
        measured = self._measurements[name].get_values(points)
        return np.where(np.isnan(measured), values, measured)

    def _are_satisfied(self, values: Mapping[str, Any], shape: tuple[int, ...]) -> NDArray[np.bool]:
        is_satisfied = np.ones(shape, bool)
        for constraint in self._constraints:
            is_satisfied &= constraint.is_satisfied(values)
        return is_satisfied

    def _estimate_log_probability(self, values: Mapping[str, Any], shape: tuple[int, int]) -> FloatArray:
        """Return the log of the feasible fraction of a sample. Where it is 0, normal margins extrapolate it."""
        counts = self._are_satisfied(values, shape).sum(axis=0)
        log_tails = np.zeros(shape[1])
        for clause in (clause for constraint in self._constraints for clause in constraint.clauses):
            margins = np.broadcast_to(clause.compute_margin(values), shape)
            with np.errstate(all="ignore"):  # an undefined margin is -inf
                means = margins.mean(axis=0)
                # The lower limit orders exact values by the size of their violation.
                min_deviation = 1e-3 * np.abs(means[np.isfinite(means)]).max(initial=1e-300)
                scores = means / np.maximum(margins.std(axis=0), min_deviation)
            log_tails += special.log_ndtr(np.fmax(scores, -_MAX_STANDARD_SCORE))
        return np.where(counts > 0, np.log(np.maximum(counts, 1)), log_tails) - np.log(shape[0])


def _update_sample(sample: FloatArray, measurement: Estimate, stream: int) -> FloatArray:
    """Condition a `sample` of a value on an independent `measurement` of it, by the ensemble Kalman update."""
    if measurement.bound:
        return (np.maximum if measurement.bound == "lower" else np.minimum)(sample, measurement.value)
    if not measurement.error:
        return np.full_like(sample, measurement.value)
    gain = sample.var() / (sample.var() + measurement.error**2)
    perturbed = measurement.value + measurement.error * _get_normal_sample(len(sample), stream)
    return sample + gain * (perturbed - sample)


@dataclass(frozen=True, kw_only=True, repr=False)
class ConstrainedAnswer:
    """The base class of the answers, which states whether their `design` satisfies the constraints on outputs."""

    feasibility: float | None = None
    constraint_probabilities: dict[str, float] = field(default_factory=dict)

    @property
    def is_feasible(self) -> bool:
        """Whether `design` probably satisfies the constraints on outputs. If not, no feasible design was found."""
        return self.feasibility is None or self.feasibility >= MIN_FEASIBILITY


def add_feasibility[Answer: (Fit, Learned, ParetoFit)](
    answer: Answer, model: FeasibilityModel, confirmed: Mapping[str, Estimate]
) -> Answer:
    """Return `answer` with the feasibility of its design, and a leading warning if that is doubtful."""
    probability, by_constraint = model.assess_design(answer.design, confirmed)
    warnings: list[str] = answer.warnings
    if probability is not None and probability < _WARNING_PROBABILITY:
        text = min(by_constraint, key=by_constraint.__getitem__)
        remedy = "Relax it, widen the ranges, or run more trials."
        if probability >= MIN_FEASIBILITY:
            remedy = "Run more trials, or more precise ones."
        message = f"The constraint {text} holds with probability {format_probability(by_constraint[text])}. {remedy}"
        warnings = [message, *warnings]
    return replace(answer, feasibility=probability, constraint_probabilities=by_constraint, warnings=warnings)
