"""Predictions of the surrogates at designs that the user names."""

from dataclasses import dataclass

import numpy as np

from mesoloop.core.display import render_html_table
from mesoloop.core.errors import InputError
from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.objectives.summaries import format_assignments, format_interval
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import Real
from mesoloop.learn.surrogates.validation import describe_validation_failures


@dataclass(frozen=True)
class Prediction:
    """The predicted outputs at one design, as `Campaign.predict` returns them.

    Attributes:
        design: The value of each variable.
        outputs: The median of each noise-free output, with its standard error.
        intervals: The 95% interval of each output's mean, which many measurements of `design` would average to.
        warning: The reason to distrust the prediction, if there is one.
        measurement_intervals: The 95% interval of one new measurement of each output, noise included.
    """

    design: Design
    outputs: dict[str, Estimate]
    intervals: dict[str, tuple[float, float]]
    warning: str | None
    measurement_intervals: dict[str, tuple[float, float]]

    def __repr__(self) -> str:
        outputs = format_assignments(self.outputs)
        return f"<Prediction at {format_assignments(self.design)}: {outputs}{self._format_warning()}>"

    def _repr_html_(self) -> str:
        header = "output", "predicted", "95% interval of the mean", "95% interval of a new measurement"
        rows = [
            (name, estimate, format_interval(self.intervals[name]), format_interval(self.measurement_intervals[name]))
            for name, estimate in self.outputs.items()
        ]
        caption = f"Prediction at {format_assignments(self.design)}{self._format_warning()}"
        return render_html_table(header, rows, caption)

    def _format_warning(self) -> str:
        return f". Warning: {self.warning}" if self.warning else ""


def require_valid_values(space: Space, values: Design) -> None:
    """Raise `InputError` unless each of `values` suits its variable. A number may lie outside the range."""
    for name, variable in space.items():
        if name in values and (problem := variable.find_violation(values[name])):
            raise InputError(f"{name}: {problem}")


def _require_valid_designs(space: Space, designs: list[Design]) -> None:
    for index, design in enumerate(designs):
        if missing := [name for name in space if name not in design]:
            raise InputError(f"A prediction needs a value for '{missing[0]}'.")
        require_valid_values(space, design)
        for mixture in space.mixtures:
            if violation := mixture.find_violation(design):
                prefix = f"Design {index + 1}: " if len(designs) > 1 else ""
                raise InputError(f"{prefix}{violation}. Correct the amounts so that they add up.")


def _get_learned_ranges(posterior: Posterior) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, variable in posterior.space.items():
        if isinstance(variable, Real):
            values = [trial.design[name] for trial in posterior.trials]
            ranges[name] = min(variable.low, *values), max(variable.high, *values)
    return ranges


def predict_designs(posterior: Posterior, designs: list[Design]) -> list[Prediction]:
    """Return a prediction for each of `designs`. A fixed variable, such as the fidelity level, may be omitted."""
    designs = [posterior.space.fixed | design for design in designs]
    _require_valid_designs(posterior.space, designs)
    if not designs:
        return []
    points = posterior.space.encode(designs)
    ranges = _get_learned_ranges(posterior)
    validation = posterior.cross_validate()
    validation_warnings = [f"the {failure}" for failure in describe_validation_failures(validation)]

    predictions = []
    for design in designs:
        range_warnings = [
            f"{name} = {design[name]:g} is outside the learned range, {low:g} to {high:g}"
            for name, (low, high) in ranges.items()
            if not low <= design[name] <= high
        ]
        warnings = filter(None, [*range_warnings, posterior.space.find_violation(design), *validation_warnings])
        predictions.append(Prediction(design, {}, {}, "; ".join(warnings) or None, {}))
    for name, surrogate in posterior.surrogates.items():
        summary = surrogate.summarize(points)
        columns = summary.values, summary.errors, *summary.mean_interval, *summary.measurement_interval
        for prediction, row in zip(predictions, np.column_stack(columns).tolist(), strict=True):
            value, error, mean_low, mean_high, measurement_low, measurement_high = row
            prediction.outputs[name] = Estimate(value, error, warning=prediction.warning)
            prediction.intervals[name] = mean_low, mean_high
            prediction.measurement_intervals[name] = measurement_low, measurement_high
    return predictions
