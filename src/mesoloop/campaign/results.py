"""Convert an evaluation's return value to a trial's outputs, and trials to a table."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from mesoloop.core.artifacts import Details, Results
from mesoloop.core.errors import InputError, escape_text, make_unknown_name_error
from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.goals import Objective, compute_trial_penalty
from mesoloop.learn.space.space import Space
from mesoloop.learn.trial import Trial

if TYPE_CHECKING:
    import pandas

UNNAMED_OUTPUT = "value"  # The name of a bare number where the goal gives it none.


def convert_outputs(outputs: Any, goal_outputs: list[str]) -> Results:
    """Return what an evaluation returned as estimates and details that can be pickled and stored.

    Raises:
        InputError: An output is not a number, one of `goal_outputs` is missing, or the details are not plain data.
    """
    outputs = _unwrap_scalar(outputs)
    if isinstance(outputs, Estimate | Real) and len(goal_outputs) <= 1:
        outputs = {goal_outputs[0] if goal_outputs else UNNAMED_OUTPUT: outputs}
    if not isinstance(outputs, Mapping):
        example = goal_outputs[0] if goal_outputs else "y"
        raise InputError(f"A result is a dict like {{'{example}': 1.5}}, not {reprlib.repr(outputs)}.")
    estimates = {escape_text(str(name)): _convert_output(str(name), value) for name, value in outputs.items()}
    for name in goal_outputs:
        if name not in estimates:
            raise make_unknown_name_error("output in the goal", name, estimates)
    try:
        details = Details.from_bytes(outputs.details.to_bytes()) if isinstance(outputs, Results) else Details()
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"The details of a result must be an ml.Details of numbers and text: {error}.") from None
    return Results(estimates, details)


def find_failure(outputs: Mapping[str, Estimate], goal_outputs: list[str]) -> str | None:
    """Return the reason why `outputs` fail their trial, or None."""
    for name in goal_outputs:
        if name not in outputs:
            return str(make_unknown_name_error("output in the goal", name, outputs))
        if outputs[name].warning == Estimate.NOT_FINITE:
            return f"the output '{name}' is not finite"
    return None


def compute_cost(space: Space, trials: Sequence[Trial]) -> float:
    """Return the total cost of `trials`. Each evaluation costs that of its fidelity level, or 1 without levels."""
    if not trials:
        return 0.0
    costs = space.get_costs(space.encode([trial.design for trial in trials]))
    return float(costs @ [len(trial.evaluations) or 1 for trial in trials])


def find_best_trial(space: Space, goal: Objective, trials: list[Trial]) -> Trial | None:
    """Return the first trial with the lowest finite penalty, among those at the fixed values and the last fidelity."""
    goal = goal.resolve(trials)
    if fixed_values := space.with_target_fidelity().fixed:
        trials = [trial for trial in trials if trial.design | fixed_values == trial.design]
    penalties = ((compute_trial_penalty(goal, trial), index) for index, trial in enumerate(trials))
    best = min((pair for pair in penalties if math.isfinite(pair[0])), default=None)
    return None if best is None else trials[best[1]]


def _unwrap_scalar(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        return math.nan if np.ma.is_masked(value) else value.item()
    return value


def _convert_output(name: str, value: Any) -> Estimate:
    try:
        estimate = Estimate.from_value(_unwrap_scalar(value), f"The output '{name}'")
    except OverflowError:
        raise InputError(f"The output '{name}' is too large for a floating-point number.") from None
    return estimate if estimate.warning is None else replace(estimate, warning=escape_text(str(estimate.warning)))


def build_trial_table(trials: list[Trial], space: Space, goal_outputs: list[str]) -> pandas.DataFrame:
    """Return one row per trial: its variables, its outputs with `goal_outputs` first, and its metadata."""
    import pandas

    output_names = dict.fromkeys([*goal_outputs, *(name for trial in trials for name in trial.outputs)])
    columns = [*space, *(name + suffix for name in output_names for suffix in ("", "_error", "_bound"))]
    columns += [f"trial_{name}" if name in columns else name for name in ("state", "seed", "seconds", "failure")]
    missing_estimate = Estimate(math.nan, warning="none")
    rows = []
    for trial in trials:
        row = [trial.design[name] for name in space]
        for name in output_names:
            estimate = trial.outputs.get(name, missing_estimate)
            row += [estimate.value, math.nan if estimate.error is None else estimate.error, estimate.bound]
        rows.append([*row, trial.state.value, trial.seed, trial.seconds, trial.failure])
    return pandas.DataFrame(rows, columns=columns).rename_axis("trial")
