"""Diagnostics of an answer, as messages for the user."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from mesoloop.core.expressions import Constraint
from mesoloop.learn.objectives.goals import Objective, get_targets
from mesoloop.learn.objectives.measured import select_fixed_trials
from mesoloop.learn.objectives.posterior import Draws
from mesoloop.learn.objectives.summaries import format_assignments
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray, Points, Real
from mesoloop.learn.surrogates.validation import Validation, describe_validation_failures
from mesoloop.learn.trial import Trial

# Distances are fractions of a variable's range.
_BOUND_DISTANCE = 0.01
_MAX_BOUND_PROBABILITY = 0.25
_MAX_INTERVAL_WIDTH = 0.7
_MIN_CATEGORY_PROBABILITY = 0.9
_MIN_TRADE_OFF_DEVIATION = 0.02
_MAX_CORRELATION = 0.7
_MAX_SOLUTIONS_NAMED = 4


def get_solution_warnings(designs: Sequence[Design], is_truncated: bool) -> list[str]:
    """Warn if there are several solutions. `is_truncated` means that more exist than `designs` lists."""
    if len(designs) < 2:
        return []
    count = f"more than {len(designs)}" if is_truncated else str(len(designs))
    locations = [f"({format_assignments(design)})" for design in designs[:_MAX_SOLUTIONS_NAMED]]
    if len(designs) > _MAX_SOLUTIONS_NAMED:
        locations.append("and others")
    return [
        f"The targets have {count} separate solutions: {', '.join(locations)}. Confirmation runs test only the first. "
        "To choose among them, add a target or narrow the ranges."
    ]


def get_conflict_warnings(goal: Objective, draws: Draws) -> list[str]:
    """Warn of targets that nearly every drawn function misses on the same side, even at its own optimum."""
    targets = get_targets(goal)
    clauses = []
    for name, target in targets.items():
        values = draws.outputs[name][np.arange(len(draws.best_indices)), draws.best_indices]
        low, median, high = np.quantile(target.compute_residual(values), [0.025, 0.5, 0.975])
        if low * high > 0 and abs(median) > target.tolerance:
            clauses.append(f"{name} is {np.median(values):.3g} instead of {target.value:g}")
    if not clauses:
        return []
    if len(targets) > 1:
        cause = "The targets conflict: no design in the ranges meets them all"
    else:
        cause = "The target is unreachable in these ranges"
    if goal.constraints:
        cause += " under the constraints"
    return [f"{cause}. At the best compromise {'; '.join(clauses)}."]


def get_identifiability_warnings(space: Space, goal: Objective, design: Design, optima: Points) -> list[str]:
    """Warn of variables whose sampled `optima` are widely spread or lie on a bound."""
    point = space.encode([design])[0]
    messages = []
    for name, variable in space.items():
        span = space.spans[name]
        if name in space.fixed:
            continue
        if isinstance(variable, Real):
            # No range can widen the limits that a mixture sets for its parts.
            limits = {limit for item in space.mixtures if name in item.parts for limit in (0, item.total)}
            messages += _get_range_warnings(name, variable, point[span.start], optima[:, span.start], limits)
        elif get_targets(goal):
            probability = (optima[:, span] == point[span]).all(axis=1).mean()
            if probability < _MIN_CATEGORY_PROBABILITY:
                messages.append(
                    f"The data do not determine {name}: {design[name]} is the best with probability {probability:.0%}."
                )
    return messages


def _get_range_warnings(
    name: str, variable: Real, best: float, optima: FloatArray, limits: Collection[float]
) -> list[str]:
    """Warn of an optimum on a bound of `variable`, or with a wide interval. `best` and `optima` are encoded."""
    messages = []
    for end, side, bound in (0, "lower", variable.low), (1, "upper", variable.high):
        if bound in limits:
            continue
        is_on_bound = abs(best - end) < _BOUND_DISTANCE
        if is_on_bound or np.mean(np.abs(optima - end) < _BOUND_DISTANCE) > _MAX_BOUND_PROBABILITY:
            verb = "lies" if is_on_bound else "may lie"
            messages.append(f"The optimum {verb} on the {side} bound of {name} ({bound:g}); try a wider range.")
    if np.ptp(np.quantile(optima, [0.025, 0.975])) > _MAX_INTERVAL_WIDTH:
        messages.append(f"The data do not determine {name}: most of its range fits about as well.")
    return messages


def get_trade_off_warnings(space: Space, goal: Objective, design: Design, optima: Points) -> list[str]:
    """Warn of active constraints on variables, and of other pairs whose sampled `optima` are strongly correlated."""
    columns = {name: optima[:, space.spans[name].start] for name in space.numeric_variables}
    uncertain_names = [name for name, column in columns.items() if column.std() > _MIN_TRADE_OFF_DEVIATION]
    active_clauses = _find_active_clauses(space, design)
    messages = [
        f"The optimum lies on the constraint {text}." for text in dict.fromkeys(item.text for item in active_clauses)
    ]
    for first, second in itertools.combinations(uncertain_names, 2):
        if any({first, second} <= clause.names for clause in active_clauses):
            continue
        correlation = np.corrcoef(columns[first], columns[second])[0, 1]
        if abs(correlation) > _MAX_CORRELATION:
            messages.append(
                f"{first} and {second} trade off (correlation {correlation:+.2f}): raising one and "
                f"{'raising' if correlation > 0 else 'lowering'} the other fits about as well."
            )
    if not messages and 0 < len(get_targets(goal)) < len(uncertain_names):
        messages.append(f"{', '.join(uncertain_names)} trade off: there are fewer targets than variables to fit.")
    return messages


def _find_active_clauses(space: Space, design: Design) -> list[Constraint]:
    """Return the inequalities on variables that a small change of `design` violates."""
    neighbors = [
        design | {name: np.clip(design[name] + step * (variable.high - variable.low), variable.low, variable.high)}
        for name, variable in space.numeric_variables.items()
        for step in (-_BOUND_DISTANCE, _BOUND_DISTANCE)
    ]
    clauses = [clause for constraint in space.constraints for clause in constraint.clauses if not clause.is_equality]
    return [clause for clause in clauses if not all(map(clause.is_satisfied, neighbors))]


def get_fixed_value_warnings(space: Space, trials: Sequence[Trial]) -> list[str]:
    """Warn if no successful trial has the fixed values of `space`, such as its last fidelity level."""
    if any(trial.outputs for trial in select_fixed_trials(space, trials)):
        return []
    return [f"No trial has {format_assignments(space.fixed)}, so the answer is inferred from trials with other values."]


def get_validation_warnings(validation: dict[str, Validation], trials: Sequence[Trial]) -> list[str]:
    """Warn of surrogates that fail cross-validation, and of trials whose outputs carry a warning."""
    messages = [
        f"The {failure}, so the fit is unreliable. Run more trials, or more precise ones."
        for failure in describe_validation_failures(validation)
    ]
    trial_warnings = [warning for trial in trials if (warning := _get_first_warning(trial))]
    if trial_warnings:
        messages.append(
            f"{len(trial_warnings)} of {len(trials)} trials have an output with a warning, "
            f"such as: {trial_warnings[-1]}."
        )
    return messages


def _get_first_warning(trial: Trial) -> str | None:
    return next((output.warning for output in trial.outputs.values() if output.warning and not output.bound), None)
