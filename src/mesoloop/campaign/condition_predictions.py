"""Predict the conditions that have no target, from runs at the answer and at designs displaced from it.

The runs at the answer give the value and its noise. One run along each principal axis of the answer's uncertainty
gives the gradient, through which that uncertainty is propagated to first order.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from mesoloop.campaign.conditions import ConditionSet
from mesoloop.core.estimate import Estimate, combine_estimates
from mesoloop.learn.objectives.goals import Objective
from mesoloop.learn.objectives.prediction import Prediction
from mesoloop.learn.objectives.summaries import Table, format_interval, format_label
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray
from mesoloop.learn.trial import Evaluation, Stage, State, Trial

_DISPLACEMENT = 2.0  # standard deviations
_MIN_AXIS_FRACTION = 1e-3  # of the longest principal axis
_MAX_AXES = 8
_Z_95 = float(special.ndtri(0.975))


@dataclass(frozen=True)
class PredictionDesigns:
    """The designs at which the predicted conditions are run.

    Attributes:
        center: The answer's design.
        displaced: One design along each principal axis of the answer's uncertainty.
        weights: The matrix, of shape (axes, axes), that maps the output's changes at `displaced` to its changes over
            one standard deviation along each axis.
        warning: The part of the answer's uncertainty that these designs do not cover, if any.
    """

    center: Design
    displaced: list[Design]
    weights: FloatArray
    warning: str | None

    @classmethod
    def from_answer(cls, space: Space, answer: Any) -> PredictionDesigns:
        center = space.encode([answer.design])
        # The answer of Minimize or Maximize is a measured design, and not an estimate of unknown parameters.
        solutions = getattr(answer, "solutions", [])
        if not solutions:
            return cls(answer.design, [], np.empty((0, 0)), None)
        optima = space.encode(answer.region)
        centers = space.encode([solution.design for solution in solutions])
        offsets = optima[space.compute_distances(optima, centers).argmin(axis=1) == 0] - center
        columns = [space.spans[name].start for name in space.numeric_variables]
        warning = None
        if len(solutions) > 1 or np.delete(offsets, columns, axis=1).any():
            warning = "the interval covers only the first solution, with its choices and sequences held fixed"
        numeric_offsets = np.zeros_like(offsets)
        numeric_offsets[:, columns] = offsets[:, columns]
        _, lengths, directions = np.linalg.svd(numeric_offsets / math.sqrt(len(offsets) or 1), full_matrices=False)
        axis_count = min(np.count_nonzero(lengths > _MIN_AXIS_FRACTION * lengths.max(initial=0)), _MAX_AXES)
        if not axis_count:
            return cls(answer.design, [], np.empty((0, 0)), warning)
        lengths, directions = lengths[:axis_count], directions[:axis_count]
        steps = _DISPLACEMENT * lengths[:, None] * directions
        forward, backward = (space.project_points(np.clip(center + sign * steps, 0, 1)) for sign in (1, -1))
        is_forward = np.linalg.norm(forward - center - steps, axis=1) <= np.linalg.norm(
            backward - center + steps, axis=1
        )
        points = np.where(is_forward[:, None], forward, backward)
        weights = np.linalg.pinv((points - center) @ directions.T / lengths)
        return cls(answer.design, space.decode(points), weights, warning)


def plan_prediction_runs(
    designs: PredictionDesigns, names: list[str], runs: Sequence[Trial], center_run_count: int
) -> list[tuple[Design, list[str]]]:
    """Return each design that needs a new trial, with those of the conditions `names` that lack a run there."""
    plan = []
    requested_designs = [designs.center] * center_run_count + designs.displaced
    for index, design in enumerate(requested_designs):
        required_count = requested_designs[: index + 1].count(design)
        if missing_names := [name for name in names if len(_find_evaluations(runs, design, name)) < required_count]:
            plan.append((design, missing_names))
    return plan


def predict_conditions(
    designs: PredictionDesigns, conditions: ConditionSet, goal: Objective, runs: Sequence[Trial]
) -> dict[str, Prediction]:
    """Return the prediction of each predicted condition that has been run at `designs.center`."""
    logarithmic_outputs = {
        conditions.split_output(output)[1]
        for output in goal.outputs
        if (target := goal.get_target(output)) and target.log
    }
    predictions = {}
    for name in conditions.predicted_names:
        center_runs = _find_evaluations(runs, designs.center, name)
        displaced_runs = [_find_evaluations(runs, design, name) for design in designs.displaced]
        warnings = dict.fromkeys(
            [designs.warning, *(f"a run failed: {run.failure}" for run in center_runs if run.failure)]
        )
        prediction = Prediction(dict(designs.center), {}, {}, None, {})
        for output in dict.fromkeys(output for run in center_runs for output in run.outputs):
            estimates = _select_estimates(center_runs, output)
            displaced = [_select_estimates(design_runs, output) for design_runs in displaced_runs]
            if not estimates:
                prediction.outputs[output] = next(run.outputs[output] for run in center_runs if output in run.outputs)
            elif all(displaced):
                is_logarithmic = output in logarithmic_outputs
                _add_output(prediction, output, estimates, displaced, designs.weights, is_logarithmic)
            else:
                _add_output(prediction, output, estimates, [], np.empty((0, 0)), False)
                warnings[f"the interval of {output} omits the fit's uncertainty, since a run gave no value"] = None
        if any(run.state is not State.PENDING for run in center_runs):
            predictions[name] = replace(prediction, warning="; ".join(filter(None, warnings)) or None)
    return predictions


def tabulate_predictions(
    predictions: Mapping[str, Prediction], conditions: ConditionSet, units: Mapping[str, str]
) -> Table:
    """Return a row for each predicted output that the goal uses under another condition, or else for every output."""
    table: Table = [("predicted output", "simulated at the answer", "95% interval", "warning")]
    for name in conditions.predicted_names:
        if name not in predictions:
            table.append((name, "", "", "no run at this answer yet"))
            continue
        prediction = predictions[name]
        outputs = [output for output in conditions.list_local_outputs() if output in prediction.outputs]
        for output in outputs or prediction.outputs:
            estimate = prediction.outputs[output]
            interval = format_interval(prediction.intervals[output]) if output in prediction.intervals else ""
            warning = "; ".join(filter(None, [estimate.warning, prediction.warning]))
            table.append((format_label(f"{name}.{output}", units), str(estimate), interval, warning))
        if not prediction.outputs:
            table.append((name, "", "", prediction.warning or ""))
    return table


def _find_evaluations(runs: Sequence[Trial], design: Design, name: str) -> list[Evaluation]:
    trials = [trial for trial in runs if trial.stage is Stage.PREDICTION and trial.design == design]
    return [evaluation for trial in trials for evaluation in trial.evaluations if evaluation.condition == name]


def _select_estimates(runs: Sequence[Evaluation], output: str) -> list[Estimate]:
    return [run.outputs[output] for run in runs if output in run.outputs and math.isfinite(run.outputs[output].value)]


def _add_output(
    prediction: Prediction,
    output: str,
    estimates: list[Estimate],
    displaced: list[list[Estimate]],
    weights: FloatArray,
    is_logarithmic: bool,
) -> None:
    """Add the mean of `estimates` to `prediction`, with the noise and the propagated uncertainty of the answer."""
    mean = combine_estimates(estimates)
    if mean.bound:
        prediction.outputs[output] = mean
        return
    values = np.array([mean.value, *(group[0].value for group in displaced)])
    is_logarithmic = is_logarithmic and bool(values.min() > 0)
    scale = mean.value if is_logarithmic else 1
    if is_logarithmic:
        values = np.log(values)
    mean_variance = ((mean.error or 0) / scale) ** 2
    run_variance = mean_variance * len(estimates)
    # The noise of the runs inflates the squared gradient by this amount on average.
    noise_bias = run_variance * np.sum(weights**2) + mean_variance * np.sum(weights.sum(axis=1) ** 2)
    fit_variance = max(np.sum((weights @ (values[1:] - values[0])) ** 2) - noise_bias, 0)
    variance = mean_variance + fit_variance
    # Without stated errors, the noise is estimated from a few runs, and has Student's t distribution.
    is_sampled = len(estimates) > 1 and all(estimate.error is None for estimate in estimates)
    noise_quantile = float(special.stdtrit(len(estimates) - 1, 0.975)) if is_sampled else _Z_95

    def compute_interval(noise_variance: float) -> tuple[float, float]:
        half_width = math.sqrt(noise_quantile**2 * noise_variance + _Z_95**2 * fit_variance)
        ends = values[0] + np.array([-half_width, half_width])
        low, high = (np.exp(ends) if is_logarithmic else ends).tolist()
        return low, high

    prediction.outputs[output] = replace(mean, error=scale * math.sqrt(variance), effective_samples=None)
    prediction.intervals[output] = compute_interval(mean_variance)
    prediction.measurement_intervals[output] = compute_interval(mean_variance + run_variance)
